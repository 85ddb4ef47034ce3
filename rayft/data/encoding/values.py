"""A cell's value as the text or the structure that it stands for."""

import ast
import datetime
import decimal
import math
import re
import warnings
from typing import Any

from rayft.data.reading.rows import BadRow, Decimal, check_nesting, parse_json, shown

ABSENT = object()  # what a path finds where it leads nowhere
_FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
# NumPy, and so `Dataset.to_csv`, prints a list without commas and an inner one as array([...], dtype=object).
_NUMPY = re.compile(
    r"""(?P<string>'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?)|(?P<gap>(?<=[})])\s+(?=[{a]))|array|,\s*+dtype=\w+"""
)
_MOST_SYNTAX = 2**18  # characters outside strings. Python's parser takes some 500 bytes for each
_PRINTED_MESSAGES = ("[{'role': ", "[{'content': ", "[{'from': ")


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
    """The value as true or false, or None if it is neither."""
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
        if len(_NUMPY.sub("0", value)) > _MOST_SYNTAX:
            raise BadRow(f"{what} is too large to read as Python prints it. Store it as JSON") from None
        try:
            with warnings.catch_warnings(action="ignore"):
                literal = ast.literal_eval(_NUMPY.sub(_as_python, value.strip()))
        except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            raise BadRow(f"{what} is text, and {fault}") from None
    check_nesting(literal)
    return literal


def _as_python(match: re.Match[str]) -> str:
    return match["string"] or ("," if match["gap"] else "")


def structure_in(value: Any) -> Any:
    """The list or object that a cell's text spells, or else the value as it is."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        structure = decoded(value, "a cell that looks like messages")
    except BadRow:
        if value.startswith(_PRINTED_MESSAGES) and value.endswith("}]"):
            raise
        return value
    return structure if isinstance(structure, list | dict) else value


def inside(value: Any) -> dict[str, Any]:
    """An object's fields, or a list's items by their numbers. A table's cell holds either as text."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        value = decoded(value, "a column on the way of a path")
    if isinstance(value, list):
        return {str(number): item for number, item in enumerate(value)}
    return value if isinstance(value, dict) else {}


def at(value: Any, path: tuple[str, ...]) -> Any:
    for step in path:
        value = inside(value).get(step, ABSENT)
    return value


def letters(text: str) -> str:
    """What two copies of a text share although their case, spacing and punctuation were tidied."""
    return re.sub(r"\W+", "", text).casefold()


def token_ids_from(cells: dict[str, Any]) -> tuple[list[int], list[int] | None, list[bool]]:
    ids = _whole_numbers(cells["input_ids"], "input_ids")
    labels = None if is_missing(cells.get("labels")) else _whole_numbers(cells["labels"], "labels")
    if labels is None and "labels" in cells:
        raise BadRow("it has no labels. Add them")
    mask = [] if is_missing(cells.get("mask")) else _whole_numbers(cells["mask"], "attention_mask")
    if 0 in mask and len(mask) != len(ids):
        raise BadRow(f"it has {len(ids)} input_ids and an attention_mask of {len(mask)}. Correct it")
    return ids, labels, list(map(bool, mask)) if 0 in mask else [True] * len(ids)


def _whole_numbers(value: Any, what: str) -> list[int]:
    numbers = as_list(value, what)
    if set(map(type, numbers)) <= {int}:
        return numbers
    for number in numbers:
        if type(number) is not int and not (isinstance(number, float) and number.is_integer()):
            raise BadRow(f"{what} holds {shown(number)}. It must be a flat list of whole numbers")
    return [int(number) for number in numbers]
