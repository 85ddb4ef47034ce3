"""Telling a file's format from its columns."""

import dataclasses
import re
from collections.abc import Iterable
from dataclasses import dataclass

from rayft.config.data import Columns
from rayft.data.reading.rows import shown

_CHAT = {"system": ("system", "system_prompt"), "tools": ("tools",)}
_Names = dict[str, tuple[str, ...]]
# A format's name, the columns that it needs and those that it may have. The first that fits wins.
_FORMATS: tuple[tuple[str, _Names, _Names], ...] = (
    ("pre-tokenized", {"input_ids": ("input_ids",)}, {"labels": ("labels",), "mask": ("attention_mask",)}),
    ("messages", {"messages": ("messages",)}, _CHAT),
    ("ShareGPT", {"messages": ("conversations", "conversation")}, _CHAT),
    (
        "prompt/completion",
        {"prompt": ("prompt",), "completion": ("completion", "response")},
        {"input": (), **_CHAT},
    ),
    (
        "Alpaca",
        {"prompt": ("instruction",), "completion": ("output", "response")},
        {"input": ("input", "context"), **_CHAT},
    ),
    (
        "question/answer",
        {"prompt": ("question",), "completion": ("answer", "response")},
        {"input": ("context",), **_CHAT},
    ),
    ("text", {"text": ("text",)}, {}),
)

CONVERSATIONS = {"messages", "ShareGPT", "prompt/completion", "Alpaca", "question/answer"}


@dataclass(frozen=True)
class RowFormat:
    name: str
    columns: dict[str, str]  # the column that plays each part
    unused: list[str]
    optional: dict[str, list[str]]  # names for parts that the first row lacks and later ones may have


PASSAGES = RowFormat("text", {part: part for part in ("text", "opens", "closes")}, [], {})


def detect(names: Iterable[str], mapping: Columns) -> RowFormat | None:
    """Names match whatever their case and the space around them, unless an exact match exists."""
    names = list(names)
    found = {_folded(name): name for name in reversed(names)} | {name: name for name in names}
    mapped = {part: name for part, name in dataclasses.asdict(mapping).items() if name is not None}
    for format_name, needed, optional in _FORMATS:
        if not mapped.keys() <= needed.keys() | optional.keys():
            continue
        columns = {part: found.get(name) or found.get(_folded(name), "") for part, name in mapped.items()}
        for part, usual in (needed | optional).items():
            free = [found[name] for name in usual if name in found and found[name] not in columns.values()]
            if part not in columns and free:
                columns[part] = free[0]
        if all(columns.values()) and needed.keys() <= columns.keys():
            later = {
                part: [name for name in usual if name not in columns.values()]
                for part, usual in optional.items()
                if part not in columns
            }
            return RowFormat(format_name, columns, [n for n in names if n not in columns.values()], later)
    return None


def why_nothing_fits(names: list[str], mapping: Columns) -> str:
    listing = ", ".join(shown(name) for name in names[:30]) or "none"
    folded = {_folded(name) for name in names}
    mapped = {part: name for part, name in dataclasses.asdict(mapping).items() if name is not None}
    for part, name in mapped.items():
        if _folded(name) not in folded:
            return f"data.columns.{part} is {shown(name)}, but the columns are {listing}. Name one of those."
    usable = [name for name in names if re.fullmatch(r"[\w.-]{1,40}", name) and name.lower() != "id"]
    first, second = usable[:2] if len(usable) > 1 else (*usable, "COLUMN", "COLUMN")[:2]
    return (
        f"no format fits the columns {listing}{' with data.columns as given' if mapped else ''}. "
        f"Say which is which, in one of these ways:\n"
        f"  data.columns.prompt={first} data.columns.completion={second}\n"
        f"  data.columns.messages={first}\n"
        f"  data.columns.text={first}"
    )


def _folded(name: str) -> str:
    return name.replace("\ufeff", "").replace("\u200b", "").strip().lower()
