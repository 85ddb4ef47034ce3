"""Rows of CSV, TSV and plain text files. A cell is always text."""

import csv
import itertools
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TextIO

from rayft.data.reading.rows import MAX_ROW_SIZE, NOT_UTF8, TOO_LARGE, BadRow, RawRow, place, shown
from rayft.data.reading.streams import numbered_lines
from rayft.errors import DataError

_DELIMITERS = ",\t;|"
_NO_DELIMITER = "\x1f"  # in a file of one column, a comma is text
_TITLE_LINES = 20
_PASSAGE_SIZE = 2**16
_as_json = json.JSONEncoder(ensure_ascii=False).encode


@dataclass(frozen=True)
class Header:
    line: int
    delimiter: str
    spaced: bool  # written as "a, b"
    names: list[str]
    fits: bool


def find_header(head: str, fits: Callable[[list[str]], bool]) -> Header | None:
    """The first line whose names fit a format, under any delimiter; failing that, the likeliest."""
    candidates: list[Header] = []
    for number, line in enumerate(head.split("\n")[:_TITLE_LINES], 1):
        for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True):
            cells = next(csv.reader([line.lstrip("\ufeff")], delimiter=delimiter, skipinitialspace=True), [])
            names = [cell.strip() for cell in cells]
            if any(names) and not line.lower().startswith("sep="):
                header = Header(number, delimiter, f"{delimiter} " in line, names, fits(names))
                # Below a line of several names, a lone "text" is more likely a cell than a header.
                if header.fits and not (len(names) == 1 and any(len(c.names) > 1 for c in candidates)):
                    return header
                candidates.append(header)
    return next((c for c in candidates if sum(map(bool, c.names)) > 1), candidates[0] if candidates else None)


def table_records(text: TextIO, header: Header, name: str) -> Iterator[RawRow]:
    names = header.names
    named = [column.lower() for column in names if column]
    if len(set(named)) < len(named):
        twice = next(column for column in named if named.count(column) > 1)
        raise DataError(f"{place(name, header.line)}: two columns are named {shown(twice)}. Rename one.")
    width = max(index for index, column in enumerate(names, 1) if column)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_SIZE))
    reader = csv.reader(
        _whole_lines(text, header.line, name),
        delimiter=header.delimiter if len(names) > 1 else _NO_DELIMITER,
        skipinitialspace=header.spaced,
        strict=True,
    )
    while True:
        line = header.line + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            # Where the next row begins is now unknown, so this cannot be skipped like a bad row.
            cause = TOO_LARGE if "limit" in str(error) else f"its quotes do not pair up ({error})"
            raise DataError(
                f"{place(name, line)}: {cause}. A cell that begins with a quote must end with one, "
                "and each quote inside it is doubled."
            ) from None
        if not any(cell.strip() for cell in cells) or cells == names:
            continue
        if any(names[len(cells) :]) or any(cell.strip() for cell in cells[width:]):
            advice = f"Fill each column, and quote cells that hold {header.delimiter!r} or a line break"
            yield line, BadRow(f"the header has {width} cells, and this row has {len(cells)}. {advice}")
            continue
        row = {column: cell for column, cell in zip(names, cells, strict=False) if column}
        yield line, _as_json(row)


def _whole_lines(text: TextIO, skip: int, name: str) -> Iterator[str]:
    for number, line in itertools.islice(numbered_lines(text), skip, None):
        if isinstance(line, BadRow):
            raise DataError(f"{place(name, number)}: {line}.")
        yield line


def line_records(text: TextIO) -> Iterator[RawRow]:
    for number, line in numbered_lines(text):
        if isinstance(line, BadRow):
            yield number, line
        elif "\0" in line:
            yield number, BadRow(NOT_UTF8)
        elif line.strip():
            yield number, _as_json({"text": line.removesuffix("\n")})


def passage_records(text: TextIO) -> Iterator[RawRow]:
    """The file as one document, in passages whose ends depend on the text alone."""

    def read() -> str:
        return text.read(_PASSAGE_SIZE) + text.readline(_PASSAGE_SIZE)

    line, opens, passage = 1, True, read()
    while passage:
        following = read()
        row = {
            "text": passage if following else passage.rstrip("\n"),
            "opens": opens,
            "closes": not following,
        }
        yield line, BadRow(NOT_UTF8) if "\0" in passage else _as_json(row)
        line, opens, passage = line + passage.count("\n"), False, following
