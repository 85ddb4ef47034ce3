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
_LABEL = ("label", "kto_tag")
_CHAT |= {"label": _LABEL, **{name: (name,) for name in MEDIA}}
_PAIR = {"history": ("history",), **_CHAT}
# A format's name, the columns that it needs and those that it may have. The first that fits wins.
_Formats = tuple[tuple[str, _Names, _Names], ...]
_FORMATS: _Formats = (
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
PAIRS = "preference pairs"
_SIDES: _Names = {
    side: (side, f"{side}_response", f"{side}_messages", f"response_{side}")
    for side in ("chosen", "rejected")
}
_AROUND_SIDES: _Names = {
    "prompt": ("prompt", "instruction", "question", "input"),
    "input": ("input", "context"),
    "messages": ("messages", "conversations", "conversation"),
    **{part: names for part, names in _PAIR.items() if part != "label"},
}
_PAIR_FORMATS: _Formats = ((PAIRS, _SIDES, _AROUND_SIDES),)
_KTO_FORMATS: _Formats = (
    *_PAIR_FORMATS,
    *((name, needed | {"label": _LABEL}, optional) for name, needed, optional in _FORMATS if name != "text"),
    *((PAIRS, {side: names}, _SIDES | _AROUND_SIDES) for side, names in _SIDES.items()),
)

CONVERSATIONS = {PAIRS, "messages", "ShareGPT", "prompt/completion", "Alpaca", "question/answer"}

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


def detect(names: Iterable[str], mapping: Columns, objective: str) -> RowFormat | None:
    """Names match whatever their case and the space around them, unless an exact match exists."""
    return _detected(tuple(names), mapping, objective)


@functools.lru_cache(maxsize=256)
def _detected(names: tuple[str, ...], mapping: Columns, objective: str) -> RowFormat | None:
    found = _by_spelling(names)
    mapped, paths = {}, {}
    for part, name in _mapped(mapping).items():
        if not (path := _path(name, found)):
            return None
        mapped[part] = ".".join(path)
        if len(path) > 1:
            paths[mapped[part]] = path
    for format_name, needed, optional in {"sft": _FORMATS, "kto": _KTO_FORMATS}.get(objective, _PAIR_FORMATS):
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


def why_nothing_fits(names: list[str], mapping: Columns, objective: str) -> str:
    listing = ", ".join(shown(name) for name in names[:30]) or "none"
    mapped = _mapped(mapping)
    for part, name in mapped.items():
        if not _path(name, _by_spelling(names)):
            return f"data.columns.{part} is {shown(name)}, but the columns are {listing}. Name one of those."
    if objective != "sft":
        rows = ", or an answer with a label of true or false" if objective == "kto" else ""
        suited = next((name for name in ("kto", "sft") if detect(names, mapping, name)), None)
        return (
            f"objective.name={objective} needs a chosen and a rejected answer in each row{rows}, but the "
            f"columns are {listing}. Name them with data.columns.chosen=COLUMN data.columns.rejected=COLUMN"
            f"{' or data.columns.label=COLUMN' if rows else ''}"
            f"{f', or set objective.name={suited}, which these rows suit' if suited else ''}."
        )
    caution = ""
    if any(map(_PREFERENCE.search, [*names, *mapped])):
        caution = (
            "These look like preference pairs, which objective.name=dpo learns from. "
            "Under sft, only the preferred answer should be learned. "
        )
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
