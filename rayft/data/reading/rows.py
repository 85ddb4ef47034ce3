"""What a row is before it has a meaning: its place, its limits, and its JSON."""

import json
import os
from collections.abc import Mapping
from typing import Any

import PIL.Image

from rayft.images import file_of

MAX_ROW_SIZE = 16 * 2**20  # characters
MAX_NESTING = 64

NOT_UTF8 = (
    "it is not UTF-8 text. Save the file as UTF-8 (in Excel: CSV UTF-8), or give its true encoding, "
    "as in {path: FILE, encoding: cp1252}"
)
TOO_LARGE = f"it is longer than {MAX_ROW_SIZE:,} characters. Split it into several rows"
TOO_DEEP = f"it is nested more than {MAX_NESTING} levels deep. Flatten it"


class BadRow(Exception):
    """One row is unusable, and the rest of its file can still be read. The message is the cause."""


class BadFile(Exception):
    """No more of a file can be read."""

    def __init__(self, cause: str, position: int | None = None) -> None:
        self.cause, self.position = cause, position


# A position is a line number, or minus the row number where lines say nothing, as in Parquet.
RawRow = tuple[int, str | dict[str, Any] | BadRow]  # a row's position, and the row or its JSON


class Decimal(float):
    """A JSON number that remembers its spelling, so that an answer of 1.50 is not learned as 1.5."""

    __slots__ = ("text",)  # a row may hold millions
    text: str

    def __new__(cls, text: str) -> "Decimal":
        number = super().__new__(cls, text)
        number.text = text
        return number


class LessNulls(dict[str, Any]):
    """An object from a table, without a null that may have been meant and may have been padding."""


def has_lost_null(value: Any) -> bool:
    if isinstance(value, dict):
        return isinstance(value, LessNulls) or any(map(has_lost_null, value.values()))
    return isinstance(value, list) and any(map(has_lost_null, value))


def plain_data(value: Any) -> Any:
    """The value with lists for tuples and arrays, Python's numbers for NumPy's, and a PIL image's bytes."""
    if isinstance(value, PIL.Image.Image):
        try:
            return {"bytes": file_of(value)}
        except (OSError, ValueError) as error:
            raise BadRow(f"its image is damaged ({error}). Replace it") from None
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [item if type(item) is int else plain_data(item) for item in value]
    if isinstance(value, Mapping):
        kind = LessNulls if isinstance(value, LessNulls) else dict
        return kind({key: plain_data(item) for key, item in value.items()})
    return value


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        seen: set[str] = set()
        for key, _ in pairs:
            if key in seen:
                raise BadRow(f"it has the key {shown(key)} twice. Keep one")
            seen.add(key)
    return fields


# strict=False admits the raw tabs that people type inside strings.
_DECODER = json.JSONDecoder(parse_float=Decimal, object_pairs_hook=_object, strict=False)


def parse_json(text: str) -> Any:
    try:
        value = _DECODER.decode(text)
    except RecursionError:
        raise BadRow(TOO_DEEP) from None
    except json.JSONDecodeError as error:
        raise BadRow(json_fault(error)) from None
    except ValueError:
        raise BadRow("it holds a number with thousands of digits. Put it in quotes") from None
    if text.count("[") + text.count("{") > MAX_NESTING:
        check_nesting(value)
    return value


def parse_row(text: str | dict[str, Any] | BadRow) -> dict[str, Any] | BadRow:
    if not isinstance(text, str):
        return text
    try:
        text.encode()  # bytes that did not decode have become surrogates
        row = BadRow(TOO_LARGE) if len(text) > MAX_ROW_SIZE else parse_json(text)
    except UnicodeError:
        return BadRow(NOT_UTF8)
    except BadRow as fault:
        return fault
    if isinstance(row, dict | BadRow):
        return row
    return BadRow(f'it is {shown(row)}, not a JSON object. Write each row as {{"column": ...}}')


def json_fault(error: json.JSONDecodeError) -> str:
    near = error.doc[max(0, error.pos - 20) : error.pos + 20].strip()
    return f"it is not valid JSON: {error.msg.removesuffix(' at')}, near {shown(near)}. Correct it"


def check_nesting(value: Any) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        level = [item for item in level if isinstance(item, dict | list)]
        if not level:
            return
        level = [inner for item in level for inner in (item.values() if isinstance(item, dict) else item)]
    raise BadRow(TOO_DEEP)


def shown(value: Any) -> str:
    """A user's value, short enough for a message."""
    text = repr(value[:60] if isinstance(value, str | list) else value)
    return text if len(text) <= 60 else f"{text[:57]}..."
