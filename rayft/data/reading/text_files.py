"""Rows of the files that are text: JSON, CSV and TSV, and plain text."""

import codecs
import collections
import csv
import io
import itertools
import json
import re
import statistics
from collections.abc import Iterator
from typing import Any, TextIO

from rayft.data.reading.rows import (
    MAX_ROW_SIZE,
    NOT_UTF8,
    TOO_DEEP,
    TOO_LARGE,
    BadFile,
    BadRow,
    RawRow,
    json_fault,
    parse_row,
    shown,
)
from rayft.data.reading.source_file import ReadOptions, SourceFile, refuse_other_files

_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16's, with which it begins
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_HEAD_BYTES = 2**16

_READ_SIZE = 2**16
_NEXT_VALUE = re.compile(r"[^\s,\ufeff\x1a]|\Z")
_SCANNER = json.JSONDecoder(strict=False, parse_int=str)
_MESSAGE_KEYS = {"role", "from"}

_DELIMITERS = ",\t;|"
_ONE_COLUMN = "\x1f"  # as the delimiter of such a file, in which a comma is text
_TITLE_LINES = 20
_SAMPLE_ROWS = 20
_PASSAGE_SIZE = 2**16
_HAS_NUL = f"it holds a NUL character. Remove that, unless the cause is that {NOT_UTF8}"
_as_json = json.JSONEncoder(ensure_ascii=False).encode


def as_text(content: Any, encoding: str | None) -> tuple[TextIO, str]:
    """The text with \\n for every line end, and a copy of its beginning."""
    buffered = io.BufferedReader(content, _HEAD_BYTES)
    start = buffered.peek()
    refuse_other_files(start)
    encoding = next((name for mark, name in _MARKS.items() if start.startswith(mark)), encoding or "utf-8")
    head = start.decode(encoding, "replace").replace("\r\n", "\n").replace("\r", "\n").lstrip("\ufeff")
    if "\0" in head[:4]:
        raise BadFile(NOT_UTF8)
    # Bytes that do not decode survive as surrogates, to fail in their own row.
    return io.TextIOWrapper(buffered, encoding, errors="surrogateescape"), head


def _numbered_lines(text: TextIO) -> Iterator[tuple[int, str | BadRow]]:
    number = 0
    while line := text.readline(MAX_ROW_SIZE + 1):
        number += 1
        if len(line) > MAX_ROW_SIZE and not line.endswith("\n"):
            yield number, BadRow(TOO_LARGE)
            while line and not line.endswith("\n"):
                line = text.readline(MAX_ROW_SIZE)
        elif line != "\x1a":  # the end-of-file mark of old Windows tools
            yield number, line.lstrip("\ufeff")  # files joined with cat keep a mark each


def json_records(text: TextIO, head: str, file: SourceFile) -> tuple[Iterator[RawRow], list[str]]:
    """The rows, and the other keys of an object that wraps them. `head` is the beginning of the text."""
    spans_lines = _spans_lines(head)
    records = _values(text) if spans_lines else _lines(text)
    first = list(itertools.islice(records, 1))
    # A transform is written for the object as the file has it.
    if first and not file.options.transform and isinstance(whole := parse_row(first[0][1]), dict):
        first += itertools.islice(records, 1)
        if len(first) == 1:
            rows, beside = _unwrapped(whole, file, is_line=not spans_lines and file.suffix != ".json")
            if rows:
                return zip(itertools.count(-1, -1), rows), [f"{key} (beside the rows)" for key in beside]
    return itertools.chain(first, records), []


def _spans_lines(head: str) -> bool:
    first, _, rest = head.lstrip().partition("\n")
    if first.startswith("[") or first.rstrip().endswith("["):
        return True
    # If an unfinished object is followed by the start of another, it is a broken line.
    is_unfinished = first.startswith("{") and not first.rstrip().endswith("}")
    return is_unfinished and bool(rest.strip()) and not rest.lstrip("\n").startswith("{")


def _lines(text: TextIO) -> Iterator[RawRow]:
    for number, line in _numbered_lines(text):
        if isinstance(line, BadRow):
            yield number, line
        elif line := line.strip():
            yield number, line.removesuffix(",")


def _values(text: TextIO) -> Iterator[RawRow]:
    """The items of top-level arrays, and other top-level values, without holding the file in memory.

    ijson would give no lines, refuse the NaN that Python writes, and turn half an emoji into a question mark.
    """
    buffer, end, line, in_array = "", 0, 1, False
    row, previous_line = 0, 1
    while True:
        start = next(_NEXT_VALUE.finditer(buffer, end)).start()
        line += buffer.count("\n", end, start)
        if buffer.startswith("]" if in_array else "[", start):
            in_array, end = not in_array, start + 1
            continue
        try:
            _, end = _SCANNER.raw_decode(buffer, start)
        except RecursionError:
            raise BadFile(TOO_DEEP, line) from None
        except json.JSONDecodeError as error:
            rest = buffer[start:]
            if more := text.read(min(len(rest) + _READ_SIZE, MAX_ROW_SIZE - len(rest))):
                buffer, end = rest + more, 0
                continue
            if rest or in_array:
                raise _fault(error, start, line) from None
            return
        row += 1
        yield (-row if in_array and line == previous_line else line), buffer[start:end]
        previous_line, line = line, line + buffer.count("\n", start, end)


def _fault(error: json.JSONDecodeError, start: int, line: int) -> BadFile:
    """Why the value that begins at `start`, on `line`, has no end."""
    if start == len(error.doc):
        return BadFile("the file ends inside a JSON array. Check that it is whole", line)
    is_cut_off = error.msg.startswith("Unterminated") or error.pos > len(error.doc) - 16
    if is_cut_off and len(error.doc) - start == MAX_ROW_SIZE:
        return BadFile(f"{TOO_LARGE}, as JSON lines", line)
    return BadFile(json_fault(error), line + error.doc.count("\n", start, error.pos))


def _unwrapped(whole: dict[str, Any], file: SourceFile, is_line: bool) -> tuple[list[Any], list[str]]:
    """The rows inside a file's only object, and its other keys. No rows if it is itself a row."""
    values = list(whole.values())
    if _is_list_of(values, dict) and all(value and value.keys() == values[0].keys() for value in values):
        if all(key.isdigit() for key in values[0]):  # to_json()
            return [{column: cells[key] for column, cells in whole.items()} for key in values[0]], []
        if all(key.isdigit() for key in whole):  # to_json(orient="index")
            return values, []
    if file.options.row_format(whole):
        return [], []
    columns, data = whole.get("columns", []), whole.get("data", [])
    others = [key for key in whole if key not in ("columns", "index", "data")]
    is_frame = _is_list_of(columns, str) and _is_list_of(data, list)  # to_json(orient="split")
    if is_frame and all(len(row) == len(columns) for row in data) and not (is_line and others):
        return [dict(zip(columns, row, strict=True)) for row in data], others
    lists = [key for key, value in whole.items() if _is_list_of(value, dict)]
    if is_line or len(lists) != 1 or _MESSAGE_KEYS & whole[lists[0]][0].keys():
        return [], []
    return whole[lists[0]], [key for key in whole if key != lists[0]]


def _is_list_of(value: Any, kind: type) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, kind) for item in value)


def table_records(text: TextIO, head: str, options: ReadOptions) -> Iterator[RawRow]:
    lines = head.split("\n")
    titles, delimiter = _find_header(lines, options)
    rows = _table_rows(text, titles, delimiter, spaced=f"{delimiter} " in lines[titles])
    line, header = next(rows, (0, []))
    names = [cell.strip() for cell in header]
    for name, count in collections.Counter(name.lower() for name in names if name).items():
        if count > 1:
            raise BadFile(f"two columns are named {shown(name)}. Rename one", line)
    if names and not options.transform and not options.row_format(names):
        raise BadFile(options.why_nothing_fits(names), line)
    width = _width(names)
    for line, cells in rows:
        if len(cells) < width or _width(cells) > width:
            cause = f"the header has {width} cells, and this row has {len(cells)}: {shown(cells)}"
            advice = f"Fill each column, and quote cells that hold {delimiter!r} or a line break"
            yield line, BadRow(f"{cause}. {advice}")
        elif cells != header:  # files joined with cat keep a header each
            yield line, _as_json({name: cell for name, cell in zip(names, cells, strict=False) if name})


def _find_header(lines: list[str], options: ReadOptions) -> tuple[int, str]:
    """The number of lines above the header, and the delimiter. A title has fewer cells than the table."""
    filled = [number for number, line in enumerate(lines) if line.strip()] or [0]
    first = filled[0]
    for delimiter in _likeliest_first(lines[first]):
        if options.row_format(names := next(_parsed([lines[first]], delimiter))):
            return first, delimiter if len(names) > 1 else _ONE_COLUMN
    for number in filled[:_TITLE_LINES]:
        for delimiter in _likeliest_first(lines[number]):
            names, *below = itertools.islice(_parsed(lines[number:], delimiter), _SAMPLE_ROWS)
            rows = [row for row in below if _width(row)]
            is_table = rows and statistics.median_high(map(len, rows)) > 1
            if is_table and _width(names) >= max(statistics.median_low(map(_width, rows)), 2):
                return number, delimiter
    delimiter = _likeliest_first(lines[first])[0]
    return first, delimiter if delimiter in lines[first] else _ONE_COLUMN


def _likeliest_first(line: str) -> list[str]:
    return sorted(_DELIMITERS, key=line.count, reverse=True)


def _parsed(lines: list[str], delimiter: str) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _width(cells: list[str]) -> int:
    """Spreadsheets pad rows with empty cells, which do not count."""
    width = len(cells)
    while width and not cells[width - 1].strip():
        width -= 1
    return width


def _table_rows(text: TextIO, titles: int, delimiter: str, spaced: bool) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, with its first line. After a fault, the next row's start is unknown."""
    first_line, size = titles + 1, 0
    quoting = "A cell that begins with a quote must end with one, and each quote inside it is doubled"

    def lines() -> Iterator[str]:
        nonlocal size
        for _, line in itertools.islice(_numbered_lines(text), titles, None):
            if isinstance(line, BadRow) or (size := size + len(line)) > MAX_ROW_SIZE:
                raise BadFile(f"{TOO_LARGE}. {quoting}", first_line)
            yield line

    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_SIZE))
    reader = csv.reader(lines(), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    try:
        for cells in reader:
            if _width(cells):
                yield first_line, cells
            first_line, size = titles + reader.line_num + 1, 0
    except csv.Error as error:
        raise BadFile(f"its quotes do not pair up ({error}). {quoting}", first_line) from None


def line_records(text: TextIO) -> Iterator[RawRow]:
    for number, line in _numbered_lines(text):
        if isinstance(line, BadRow):
            yield number, line
        elif line.strip():
            yield number, _text_row(line.removesuffix("\n"))


def document_records(text: TextIO) -> Iterator[RawRow]:
    if (document := text.read(MAX_ROW_SIZE + 1)).strip():
        yield 1, BadRow(TOO_LARGE) if len(document) > MAX_ROW_SIZE else _text_row(document.rstrip("\n"))


def passage_records(text: TextIO) -> Iterator[RawRow]:
    """The file as one document, in passages whose ends depend on the text alone."""

    def read() -> str:
        return text.read(_PASSAGE_SIZE) + text.readline(_PASSAGE_SIZE)

    line, opens, passage = 1, True, read()
    while passage:
        following = read()
        yield (
            line,
            _text_row(passage if following else passage.rstrip("\n"), opens=opens, closes=not following),
        )
        line, opens, passage = line + passage.count("\n"), False, following


def _text_row(text: str, **more: bool) -> str | BadRow:
    return BadRow(_HAS_NUL) if "\0" in text else _as_json({"text": text, **more})
