"""The known formats of rows, and telling a file's format from its columns."""

import functools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rayft.batch import ExampleKind
from rayft.config.data import Columns
from rayft.data.reading.rows import shown

PAIRS, PROMPTS = "preference pairs", "prompts"
UNTEMPLATED = " with no template"  # ends the format's name, for a source with `template: false`
WHOLE_TEXTS = f"two whole texts{UNTEMPLATED}"
MEDIA = ("images", "videos", "audios", "image", "video", "audio")

_Names = dict[str, tuple[str, ...]]  # parts, and the usual names of the columns that play them
_Formats = tuple[tuple[str, _Names, _Names], ...]  # a name, the parts that it needs, those that it may have

_MEDIA: _Names = {name: (name,) for name in MEDIA}
_CHAT: _Names = {
    "system": ("system", "system_prompt", "system_message", "systeminstruction", "system_instruction"),
    "tools": ("tools", "functions", "toolconfig"),
    "label": ("label", "kto_tag"),
    **_MEDIA,
}
_PROMPTED: _Names = {"input": ("input", "context"), "history": ("history",), **_CHAT}
_BESIDE_IDS: _Names = {"labels": ("labels",), "mask": ("attention_mask",), **_MEDIA}
_LEARNED: _Formats = (
    ("pre-tokenized", {"input_ids": ("input_ids",)}, _BESIDE_IDS),
    ("messages", {"messages": ("messages",)}, _CHAT),
    ("ShareGPT", {"messages": ("conversations", "conversation")}, _CHAT),
    ("Vertex contents", {"messages": ("contents",)}, _CHAT),
    ("prompt/completion", {"prompt": ("prompt",), "completion": ("completion", "response")}, _PROMPTED),
    ("Alpaca", {"prompt": ("instruction",), "completion": ("output", "response")}, _PROMPTED),
    ("question/answer", {"prompt": ("question", "query"), "completion": ("answer", "response")}, _PROMPTED),
)
_SIDES: _Names = {
    side: (side, f"{side}_response", f"{side}_messages", f"response_{side}")
    for side in ("chosen", "rejected")
}
_AROUND_SIDES: _Names = {
    "prompt": ("prompt", "instruction", "question", "query", "input"),
    "messages": ("messages", "conversations", "conversation"),
    **{part: names for part, names in _PROMPTED.items() if part != "label"},
}
_OPENAI: _Names = {"chosen": ("preferred_output",), "rejected": ("non_preferred_output",)}
_PAIRS: _Formats = (
    (PAIRS, _SIDES, _AROUND_SIDES),
    (PAIRS, _OPENAI | {"messages": ("input.messages",)}, _CHAT | {"tools": ("input.tools",)}),
    (PAIRS, _SIDES | {"chosen": ("messages", "response")}, _AROUND_SIDES),  # ms-swift's
)
_CANDIDATES: _Formats = ((PAIRS, {"messages": ("messages",)}, _CHAT),)  # Nova's: both in the last message
_ANSWERED = _PROMPTED | {"completion": ("completion", "response", "output", "answer", "solution")}
_ANSWER_PARTS = ("completion", "chosen", "rejected", "label", "labels")
_TEXT: tuple[str, _Names, _Names] = ("text", {"text": ("text",)}, _MEDIA)
# The first that fits is read, and a row is refused if that leaves out a part of another.
_FORMATS: dict[ExampleKind, _Formats] = {
    "sequences": (*_LEARNED, _TEXT),
    "labelled": (
        *_PAIRS,
        *((name, needed | {"label": _CHAT["label"]}, optional) for name, needed, optional in _LEARNED),
        *((PAIRS, {side: names}, _SIDES | _AROUND_SIDES) for side, names in _SIDES.items()),
        *_CANDIDATES,
    ),
    "prompts": (
        *_PAIRS,
        (PROMPTS, {"prompt": ("prompt",)}, _ANSWERED),
        *(one for one in _LEARNED if "prompt" not in one[1]),
        (PROMPTS, {"prompt": ("instruction", "question", "query", "problem")}, _ANSWERED),
        _TEXT,
    ),
}
CONVERSATIONS = {PAIRS, PROMPTS, *(name for name, needed, _ in _LEARNED if "input_ids" not in needed)}

# Columns that a row must not leave unused, by the part that they seem to play.
_LOOKALIKES: _Names = {
    "prompt": ("prompt", "instruction", "question", "query", "problem", "inputs"),
    "input": ("input", "context", "contexts", "passage", "document", "article", "choices", "options"),
    "completion": ("completion", "response", "output", "answer", "answers", "summary", "target", "reply",
                   "solution", "translation"),
    "messages": ("messages", "conversations", "conversation"),
    "text": ("text",),
}  # fmt: skip
_MORE_CONTEXT = re.compile(  # such as sql_context, or a column for each option of a question
    r".*[_ -](contexts?|passages?)|input[_ -]text|(op|(option|choice)[_ -]?)?[a-d]|(option|choice)[_ -]?\d"
)
_PREFERENCE = re.compile(r"chosen|reject|prefer|winner|loser", re.IGNORECASE)
_METADATA = re.compile(
    r"(.*[_. -])?(id|idx|index|score|rating|source|url|split|unnamed:|wrong|incorrect|bad)([_. -].*)?|"
)


@dataclass(frozen=True)
class RowFormat:
    name: str
    columns: dict[str, str]  # the column that plays each part
    unused: list[str] = field(default_factory=list)  # columns that need not be read
    optional: dict[str, str] = field(default_factory=dict)  # those that later rows may have, and their parts
    paths: dict[str, tuple[str, ...]] = field(default_factory=dict)  # the steps of a name like turns.0.text
    mapping: Columns = field(default_factory=Columns)
    spare: tuple[str, ...] = ()  # unused columns that may hold a prompt, for all that their names say

    @functools.cached_property
    def read(self) -> set[str]:
        """The row's own columns that play a part."""
        return {self.paths.get(name, (name,))[0] for name in self.columns.values()}

    def ignores(self, name: str) -> bool:
        return folded(name) in map(folded, self.mapping.unused)


LINES = RowFormat("text", {"text": "text"})
PASSAGES = RowFormat("text", {part: part for part in ("text", "opens", "closes")})


def detect(names: Iterable[str], mapping: Columns, kind: ExampleKind) -> RowFormat | None:
    """Names match whatever their case and the space around them, unless an exact match exists."""
    return _detected(tuple(names), mapping, kind)


@functools.lru_cache(maxsize=256)
def _detected(names: tuple[str, ...], mapping: Columns, kind: ExampleKind) -> RowFormat | None:
    ignored = set(map(folded, mapping.unused))
    found = _by_spelling([name for name in names if folded(name) not in ignored])
    mapping = _without_absent_answers(mapping, found) if kind == "prompts" else mapping
    mapped = {part: _path(name, found) for part, name in _mapped(mapping).items()}
    for format_name, needed, optional in _FORMATS.get(kind, _PAIRS + _CANDIDATES):
        if not (all(mapped.values()) and mapped.keys() <= needed.keys() | optional.keys()):
            continue
        paths = dict(mapped)
        for part, usual in (needed | optional).items():
            taken = {*paths.values(), *(path[:1] for path in paths.values())}
            free = [path for name in usual if (path := _path(name, found)) and path not in taken]
            if part not in paths and free:
                paths[part] = free[0]
        if needed.keys() <= paths.keys():
            later = {name: part for part, usual in optional.items() if part not in mapped for name in usual}
            later = {name: part for name, part in later.items() if name not in ignored}
            left = [name for name in names if name not in {path[0] for path in paths.values()}]
            checked = [name for name in left if folded(name) in later or looks_like(name, format_name)]
            unused = [name for name in left if name not in checked or folded(name) in ignored]
            spare = [name for name in left if name in found and not _METADATA.fullmatch(folded(name))]
            columns = {part: ".".join(path) for part, path in paths.items()}
            steps = {".".join(path): path for path in paths.values() if len(path) > 1}
            return RowFormat(format_name, columns, unused, later, steps, mapping, tuple(spare))
    return None


@functools.lru_cache(maxsize=1024)
def looks_like(name: str, format_name: str) -> str | None:
    """The part that a column seems to play. Beside plain text, the last word of its name is enough."""
    word = re.split(r"[_ -]", folded(name))[-1] if format_name == "text" else folded(name)
    part = next((part for part, usual in _LOOKALIKES.items() if word in usual), None)
    if format_name == "text" and word in ("label", "labels"):
        part = "completion"
    elif format_name != "text" and _MORE_CONTEXT.fullmatch(word):
        part = "input"
    is_settled = format_name == "pre-tokenized" or (format_name, part) in (
        (PAIRS, "completion"),  # the answer that a pair was made from
        ("text", "text"),
    )
    return None if is_settled else part


def has_rejected_answers(names: Iterable[str]) -> bool:
    return any(folded(name) in _SIDES["rejected"] for name in names)


def why_nothing_fits(names: list[str], mapping: Columns, kind: ExampleKind) -> str:
    listing = ", ".join(shown(name) for name in names[:30]) or "none"
    mapped = _mapped(_without_absent_answers(mapping, _by_spelling(names)) if kind == "prompts" else mapping)
    for part, name in mapped.items():
        if not _path(name, _by_spelling(names)):
            return f"data.columns.{part} is {shown(name)}, but the columns are {listing}. Name one of those."
    if kind == "prompts":
        return (
            f"no prompt is found among the columns {listing}. "
            "Name it with data.columns.prompt=COLUMN, or data.columns.messages=COLUMN."
        )
    if kind != "sequences":
        rows = ", or an answer with a label of true or false" if kind == "labelled" else ""
        labelled = detect(names, mapping, "labelled")
        suited = (
            "kto"
            if labelled and "label" in labelled.columns
            else detect(names, mapping, "sequences") and "sft"
        )
        return (
            f"this objective needs a chosen and a rejected answer in each row{rows}, but the "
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
    given = "" if mapping == Columns() else " with data.columns as given"
    prompt, completion = ("COLUMN", "COLUMN") if caution else _likely_pair(names)
    return (
        f"no format fits the columns {listing}{given}. "
        f"{caution}Say which is which, in one of these ways:\n"
        f"  data.columns.prompt={prompt} data.columns.completion={completion}\n"
        "  data.columns.messages=COLUMN\n"
        "  data.columns.text=COLUMN\n"
        "A path such as turns.0.text reaches inside a column, and a source's transform can reshape its rows."
    )


def _likely_pair(names: list[str]) -> tuple[str, str]:
    """The prompt's and the answer's column, if their names leave no doubt. A wrong guess would be learned."""
    usable = [name for name in names if not _METADATA.fullmatch(folded(name))]
    answers = [name for name in usable if looks_like(name, "text") == "completion"]
    if len(usable) == 2 and len(answers) == 1 and all(re.fullmatch(r"[\w.-]{1,40}", name) for name in usable):
        return next(name for name in usable if name not in answers), answers[0]
    return "COLUMN", "COLUMN"


def _mapped(mapping: Columns) -> dict[str, str]:
    return {part: name for part, name in vars(mapping).items() if isinstance(name, str)}


def _without_absent_answers(mapping: Columns, found: dict[str, str]) -> Columns:
    """The names that a run was trained with also serve for rows that have no answers."""
    answers = {part: name for part, name in _mapped(mapping).items() if part in _ANSWER_PARTS}
    absent: dict[str, Any] = {part: None for part, name in answers.items() if not _path(name, found)}
    return replace(mapping, **absent)


def _by_spelling(names: Sequence[str]) -> dict[str, str]:
    return {folded(name): name for name in reversed(names)} | {name: name for name in names}


def _path(name: str, found: dict[str, str]) -> tuple[str, ...]:
    """The column that a name begins with, and the steps inside it. A column's own name may hold dots."""
    steps = name.split(".")
    for length in range(len(steps), 0, -1):
        start = ".".join(steps[:length])
        if column := found.get(start) or found.get(folded(start)):
            return column, *steps[length:]
    return ()


def folded(name: str) -> str:
    return name.replace("\ufeff", "").replace("\u200b", "").strip().lower()
