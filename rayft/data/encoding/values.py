"""A cell's value as the text or the structure that it stands for."""

import ast
import datetime
import decimal
import math
import warnings
from typing import Any

from rayft.data.reading.rows import BadRow, Decimal, check_nesting, parse_json, shown

_FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


def is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))  # pandas writes NaN for none


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip() in ("", "[]", "{}", "null")
    return is_missing(value) or value in ([], {})


def as_text(value: Any, what: str) -> str:
    if isinstance(value, str):
        return value
    if is_missing(value):
        raise BadRow(f"{what} has no value. Fill it in")
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, Decimal):
        return value.text
    if isinstance(value, int | float | decimal.Decimal | datetime.date | datetime.time):
        return str(value)
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise BadRow(f"{what} holds bytes that are not UTF-8. Store it as text") from None
    raise BadRow(f"{what} is {shown(value)}, not text. Store it as a string")


def optional_text(value: Any, what: str) -> str:
    text = "" if is_missing(value) else as_text(value, what)
    return text if text.strip() else ""


def as_list(value: Any, what: str) -> list[Any]:
    items = decoded(value, what)
    if not isinstance(items, list):
        raise BadRow(f"{what} is {shown(value)}, not a list. Correct it")
    return items


def as_flag(value: Any) -> bool | None:
    """None if it is neither."""
    if isinstance(value, str):
        return _FLAGS.get(value.strip().lower())
    return bool(value) if value in (0, 1) else None


def decoded(value: Any, what: str) -> Any:
    """A structure that was stored in a cell, as JSON or as pandas prints it."""
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value)
    except BadRow as fault:
        try:
            with warnings.catch_warnings(action="ignore"):
                literal = ast.literal_eval(value.strip())
        except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            raise BadRow(f"{what} is text, and {fault}") from None
    check_nesting(literal)
    return literal
