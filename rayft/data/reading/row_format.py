"""Telling a file's format from its columns."""

import functools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from rayft.config.data import Columns
from rayft.data.reading.rows import shown

MEDIA = ("images", "videos", "audios", "image", "video", "audio")
_Names = dict[str, tuple[str, ...]]
_CHAT: _Names = {"system": ("system", "system_prompt"), "tools": ("tools", "functions")}
_CHAT |= {name: (name,) for name in ("label", *MEDIA)}
_PAIR = {"history": ("history",), **_CHAT}
# A format's name, the columns that it needs and those that it may have. The first that fits wins.
_FORMATS: tuple[tuple[str, _Names, _Names], ...] = (
    ("pre-tokenized", {"input_ids": ("input_ids",)}, {"labels": ("labels",), "mask": ("attention_mask",)}),
    ("messages", {"messages": ("messages",)}, _CHAT),
    ("ShareGPT", {"messages": ("conversations", "conversation")}, _CHAT),
    (
        "prompt/completion",
        {"prompt": ("prompt",), "completion": ("completion", "response")},
        {"input": (), **_PAIR},
    ),
    (
        "Alpaca",
        {"prompt": ("instruction",), "completion": ("output", "response")},
        {"input": ("input", "context"), **_PAIR},
    ),
    (
        "question/answer",
        {"prompt": ("question",), "completion": ("answer", "response")},
        {"input": ("context",), **_PAIR},
    ),
    ("text", {"text": ("text",)}, {}),
)

CONVERSATIONS = {"messages", "ShareGPT", "prompt/completion", "Alpaca", "question/answer"}

_PREFERENCE = re.compile(r"chosen|reject|prefer|winner|loser", re.IGNORECASE)
_ANSWER = re.compile(r"answer|response|output|completion|summary|target|reply|solution", re.IGNORECASE)
_NOT_TEXT = re.compile(
    r"(.*[_.-])?(id|idx|index|score|rating|source|url|split|wrong|incorrect|bad)([_.-].*)?"
)


@dataclass(frozen=True)
class RowFormat:
    name: str
    columns: dict[str, str]  # the column that plays each part
    unused: list[str] = field(default_factory=list)
    optional: dict[str, str] = field(
        default_factory=dict
    )  # columns that later rows may have, and their parts
    paths: dict[str, tuple[str, ...]] = field(default_factory=dict)  # the steps of a name like turns.0.text

    @functools.cached_property
    def read(self) -> set[str]:
        """The row's own columns that play a part."""
        return {self.paths.get(name, (name,))[0] for name in self.columns.values()}


LINES = RowFormat("text", {"text": "text"})
PASSAGES = RowFormat("text", {part: part for part in ("text", "opens", "closes")})


def detect(names: Iterable[str], mapping: Columns) -> RowFormat | None:
    """Names match whatever their case and the space around them, unless an exact match exists."""
    return _detected(tuple(names), mapping)


@functools.lru_cache(maxsize=256)
def _detected(names: tuple[str, ...], mapping: Columns) -> RowFormat | None:
    found = _by_spelling(names)
    mapped, paths = {}, {}
    for part, name in _mapped(mapping).items():
        if not (path := _path(name, found)):
            return None
        mapped[part] = ".".join(path)
        if len(path) > 1:
            paths[mapped[part]] = path
    for format_name, needed, optional in _FORMATS:
        if not mapped.keys() <= needed.keys() | optional.keys():
            continue
        columns, taken = dict(mapped), {*mapped.values(), *(path[0] for path in paths.values())}
        for part, usual in (needed | optional).items():
            free = [found[name] for name in usual if name in found and found[name] not in taken]
            if part not in columns and free:
                columns[part] = free[0]
                taken.add(free[0])
        if needed.keys() <= columns.keys():
            later = {
                name: part
                for part, usual in optional.items()
                for name in usual
                if part not in mapped and name not in taken
            }
            unused = [name for name in names if name not in taken and name not in later]
            return RowFormat(format_name, columns, unused, later, paths)
    return None


def why_nothing_fits(names: list[str], mapping: Columns) -> str:
    listing = ", ".join(shown(name) for name in names[:30]) or "none"
    mapped = _mapped(mapping)
    for part, name in mapped.items():
        if not _path(name, _by_spelling(names)):
            return f"data.columns.{part} is {shown(name)}, but the columns are {listing}. Name one of those."
    caution = ""
    if any(map(_PREFERENCE.search, names)):
        caution = "These look like preference pairs, of which only the preferred answer should be learned. "
    prompt, completion = ("COLUMN", "COLUMN") if caution else _likely_pair(names)
    return (
        f"no format fits the columns {listing}{' with data.columns as given' if mapped else ''}. "
        f"{caution}Say which is which, in one of these ways:\n"
        f"  data.columns.prompt={prompt} data.columns.completion={completion}\n"
        "  data.columns.messages=COLUMN\n"
        "  data.columns.text=COLUMN\n"
        "A path such as turns.0.text reaches inside a column, and a source's transform can reshape its rows."
    )


def _likely_pair(names: list[str]) -> tuple[str, str]:
    """Only where the names leave no doubt: a wrong guess would be trained on."""
    usable = [name for name in names if name and not _NOT_TEXT.fullmatch(name.lower())]
    answers = [name for name in usable if _ANSWER.search(name)]
    if len(usable) == 2 and len(answers) == 1 and all(re.fullmatch(r"[\w.-]{1,40}", name) for name in usable):
        return next(name for name in usable if name not in answers), answers[0]
    return "COLUMN", "COLUMN"


def _mapped(mapping: Columns) -> dict[str, str]:
    return {part: name for part, name in vars(mapping).items() if name is not None}


def _by_spelling(names: Sequence[str]) -> dict[str, str]:
    return {_folded(name): name for name in reversed(names)} | {name: name for name in names}


def _path(name: str, found: dict[str, str]) -> tuple[str, ...]:
    """The column that a name begins with, and the steps inside it. A column's own name may hold dots."""
    steps = name.split(".")
    for length in range(len(steps), 0, -1):
        start = ".".join(steps[:length])
        if column := found.get(start) or found.get(_folded(start)):
            return column, *steps[length:]
    return ()


def _folded(name: str) -> str:
    return name.replace("\ufeff", "").replace("\u200b", "").strip().lower()
