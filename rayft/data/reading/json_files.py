"""Rows of JSON files: one per line, one after another, in an array, or as pandas writes a frame."""

import itertools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from rayft.data.reading.rows import (
    MAX_ROW_SIZE,
    TOO_DEEP,
    TOO_LARGE,
    BadRow,
    RawRow,
    json_fault,
    parse_json,
    place,
)
from rayft.data.reading.source_file import SourceFile
from rayft.data.reading.streams import numbered_lines
from rayft.errors import DataError

_READ_SIZE = 2**16
_SPACE = re.compile(r"[\s\ufeff\x1a]*")
_SCANNER = json.JSONDecoder(strict=False, parse_int=str)
_BY_LINES = (".jsonl", ".ndjson", ".jsonlines")
_MESSAGE_KEYS = {"role", "from"}


def json_records(
    text: TextIO, head: str, file: SourceFile, fits: Callable[[list[str]], bool], beside: list[str]
) -> Iterator[RawRow]:
    """`head` is the beginning of the text. `fits` says whether columns make a known format.

    `beside` is given the other keys of an object that wraps the rows.
    """
    spans_lines = _spans_lines(head)
    records = _values(text, file.name) if spans_lines else _lines(text)
    by_lines = not spans_lines and file.suffix in _BY_LINES
    first = list(itertools.islice(records, 1))
    if first and isinstance(first[0][1], BadRow):  # reported before anything more is read
        yield first.pop()
    elif not file.reading.transform:  # which is written for the object as the file has it
        first += itertools.islice(records, 1)
        if len(first) == 1 and (rows := _unwrapped(str(first[0][1]), fits, by_lines, beside)):
            first = [(-number, json.dumps(row, ensure_ascii=False)) for number, row in enumerate(rows, 1)]
    yield from first
    yield from records


def _spans_lines(head: str) -> bool:
    lines = [line.rstrip() for line in head.split("\n") if line.strip()]
    if len(lines) < 2 or lines[0].lstrip().startswith("["):
        return head.lstrip().startswith("[")
    if not lines[0].lstrip().startswith("{") or lines[0].endswith("}"):
        return False
    # The first line is not a whole object: it is broken, or the file is indented.
    return not (lines[1].startswith("{") and not lines[0].endswith("["))


def _lines(text: TextIO) -> Iterator[RawRow]:
    for number, line in numbered_lines(text):
        if isinstance(line, BadRow):
            yield number, line
        elif line := line.strip():
            yield number, line.removesuffix(",")


def _values(text: TextIO, name: str) -> Iterator[RawRow]:
    """The items of top-level arrays, and other top-level values, without holding the file in memory."""
    cursor = _Cursor(text, name)
    in_array, row, previous_line = False, 0, 1
    while character := cursor.peek():
        if character == ("]" if in_array else "["):
            in_array = not in_array
            cursor.advance(1)
        elif character == ",":
            cursor.advance(1)
        else:
            row, line = row + 1, cursor.line
            yield (-row if in_array and line == previous_line else line), cursor.value()
            previous_line = line
    if in_array:
        raise DataError(f"{place(name, cursor.line)}: the file ends inside a JSON array. Was it cut short?")


class _Cursor:
    def __init__(self, text: TextIO, name: str) -> None:
        self.text, self.name = text, name
        self.buffer, self.at, self.line = "", 0, 1

    def peek(self) -> str:
        """The next character that is not white space, or nothing at the end."""
        while True:
            space = _SPACE.match(self.buffer, self.at)
            self.advance(space.end() - self.at if space else 0)
            if self.at < len(self.buffer) or not self._read_more():
                return self.buffer[self.at : self.at + 1]

    def advance(self, count: int) -> None:
        self.line += self.buffer.count("\n", self.at, self.at + count)
        self.at += count

    def value(self) -> str:
        while True:
            try:
                _, end = _SCANNER.raw_decode(self.buffer, self.at)
            except RecursionError:
                raise DataError(f"{place(self.name, self.line)}: {TOO_DEEP}.") from None
            except json.JSONDecodeError as error:
                cut_off = error.msg.startswith("Unterminated") or error.pos > len(self.buffer) - 16
                if cut_off and len(self.buffer) - self.at > MAX_ROW_SIZE:
                    raise DataError(f"{place(self.name, self.line)}: {TOO_LARGE}, as JSON lines.") from None
                line = self.line + self.buffer.count("\n", self.at, error.pos)
                if not cut_off or not self._read_more():
                    raise DataError(f"{place(self.name, line)}: {json_fault(error)}.") from None
            else:
                value = self.buffer[self.at : end]
                self.advance(len(value))
                return value

    def _read_more(self) -> bool:
        more = self.text.read(max(_READ_SIZE, len(self.buffer) - self.at))
        self.buffer, self.at = self.buffer[self.at :] + more, 0
        return bool(more)


def _unwrapped(
    text: str, fits: Callable[[list[str]], bool], by_lines: bool, beside: list[str]
) -> list[Any] | None:
    """The rows inside a file's only object, if it is a wrapper or a pandas frame and not itself a row."""
    try:
        whole = parse_json(text)
    except BadRow:
        return None
    if not isinstance(whole, dict) or not whole:
        return None
    values = list(whole.values())
    if all(isinstance(value, dict) and value and value.keys() == values[0].keys() for value in values):
        if all(key.isdigit() for key in values[0]):  # to_json()
            return [{column: cells[key] for column, cells in whole.items()} for key in values[0]]
        if all(key.isdigit() for key in whole):  # to_json(orient="index")
            return values
    if fits(list(whole)):
        return None
    columns, data = whole.get("columns", []), whole.get("data", [])
    others = [key for key in whole if key not in ("columns", "index", "data")]
    is_frame = _is_list_of(columns, str) and _is_list_of(data, list)  # to_json(orient="split")
    if is_frame and all(len(row) == len(columns) for row in data) and not (by_lines and others):
        beside += [f"{key} (beside the rows)" for key in others]
        return [dict(zip(columns, row, strict=True)) for row in data]
    if by_lines:  # a line of JSON lines is a row, even if it is the only one
        return None
    lists = [key for key, value in whole.items() if _is_list_of(value, dict)]
    if len(lists) != 1 or _MESSAGE_KEYS & whole[lists[0]][0].keys():
        return None
    beside += [f"{key} (beside the rows)" for key in whole if key != lists[0]]
    return whole[lists[0]]


def _is_list_of(value: Any, kind: type) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, kind) for item in value)
