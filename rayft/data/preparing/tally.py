"""What became of the rows, kept with the cache so that a later run can announce the same."""

import json
import operator
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import get_args

from rayft.config.data import Flaw
from rayft.data.encoding.recipe import Recipe
from rayft.data.preparing.corpus import Corpus
from rayft.data.reading.row_format import has_rejected_answers
from rayft.data.reading.rows import shown
from rayft.errors import DataError
from rayft.text import counted, place

_NAMED_COLUMNS, _NAMED_CHARACTERS = 20, 200
_OTHER_TEMPLATE = "use a template that keeps it, such as model.chat_template=chatml"
# What is wrong with a row that cannot be learned right, and what would put it right.
_FLAWS = {
    "templated_prompt": ("a prompt that already holds the chat template", "give its source template: false"),
    "no_answer": ("no answer", "add it, or name its column in data.columns"),
    "empty_answer": ("an empty answer", "fill it in"),
    "unknown_token": ("an answer that the tokenizer cannot spell", "add its characters, as in "),
    "lost_thought": ("a thought that the chat template leaves out", _OTHER_TEMPLATE),
    "lost_aside": ("text beside a tool call, which the chat template leaves out", _OTHER_TEMPLATE),
    "lost_schema": ("a tool whose schema the chat template leaves out", _OTHER_TEMPLATE),
    "lost_stop": (
        "an answer or call that the chat template ends with no token",
        "use model.chat_template=chatml",
    ),
}


@dataclass
class Tally:
    rows: int = 0
    formats: list[str] = field(default_factory=list)
    unused_columns: list[str] = field(default_factory=list)
    remarks: dict[str, list[int]] = field(default_factory=dict)  # a count, the first's file and position
    leftover_tokens: int = 0
    sources: dict[str, list[int]] = field(default_factory=dict)  # rows, and those left out for a flaw
    unknown: str = ""  # characters of answers that the tokenizer lacks
    images: int = 0  # of the examples, however often they are the same
    image_bytes: int = 0

    def remark(self, name: str, file: int, position: int) -> None:
        self.remarks.setdefault(name, [0, file, position])[0] += 1

    def extend(self, later: "Tally") -> None:
        self.rows += later.rows
        self.images += later.images
        self.image_bytes += later.image_bytes
        self.formats = list(dict.fromkeys([*self.formats, *later.formats]))
        unused = dict.fromkeys([*self.unused_columns, *later.unused_columns])
        self.unused_columns = list(unused)[: _NAMED_COLUMNS + 1]
        for name, (count, *first) in later.remarks.items():
            self.remarks.setdefault(name, [0, *first])[0] += count
        for source, counts in later.sources.items():
            self.sources[source] = list(map(operator.add, counts, self.sources.get(source, [0, 0])))
        self.unknown = "".join(sorted({*self.unknown, *later.unknown})[:_NAMED_CHARACTERS])

    def count(self, remark: str) -> int:
        return self.remarks.get(remark, [0])[0]

    def check_flaws(self, key: str, names: list[str], recipe: Recipe) -> None:
        """Refuses a source that has lost too much to flaws. One row among others is never too much."""
        for rows, flawed in self.sources.values():
            if flawed > recipe.max_left_out * rows and (flawed > 1 or rows == 1):
                raise DataError(
                    f"{key}: {flawed:,} of a source's {counted(rows, 'row')} cannot be learned right:\n"
                    + "".join(self._remedy(flaw, names, recipe) for flaw in _FLAWS)
                    + "To go on without them, set data.max_left_out=1." * (flawed < self.rows)
                )
        if key == "data.train" and self.count("rejected") and not self.count("chosen"):
            raise DataError(
                f"{key}: {names[0]} has no good answer, and KTO on bad ones alone only unlearns. Check its "
                "labels, name the good answers in data.columns.chosen, or list a source of good answers "
                "beside it, without weights."
            )

    def _remedy(self, flaw: str, names: list[str], recipe: Recipe) -> str:
        if f"dropped_{flaw}" not in self.remarks:
            return ""
        (count, file, position), (what, cure) = self.remarks[f"dropped_{flaw}"], _FLAWS[flaw]
        if flaw == "unknown_token":
            cure += shlex.quote(f"model.add_tokens={json.dumps(list(self.unknown), ensure_ascii=False)}")
        if flaw in get_args(Flaw):
            kept = f"[{','.join([*recipe.keep_rows_with, flaw])}]"
            cure += f". To learn such rows as they come out, set 'data.keep_rows_with={kept}'"
        elif recipe.kind == "sequences" and has_rejected_answers(self.unused_columns):
            cure = "learn from their pairs: set objective.name=dpo"
        first = place(names[file], position)
        return f"  {counted(count, 'row')} with {what} (first: {first}). To mend that, {cure}.\n"

    def description(self, names: list[str], recipe: Recipe) -> str:
        files = (
            ", ".join(names) if len(names) <= 3 else f"{len(names):,} files from {names[0]} to {names[-1]}"
        )
        text = f"{counted(self.rows, 'row')} of {files}, read as {' and '.join(self.formats) or 'nothing'}"
        text += f" with {counted(self.images, 'image')}" * bool(self.images)
        if recipe.uses_template(self.formats):
            plain = "in the plain User:/Assistant: format, as the tokenizer has no chat template"
            text += ", through the chat template" if recipe.templates else f", {plain}"
        if self.unused_columns:
            more = " and more" if len(self.unused_columns) > _NAMED_COLUMNS else ""
            text += (
                f" (columns not used: {', '.join(map(shown, self.unused_columns[:_NAMED_COLUMNS]))}{more})"
            )
        return text

    def warnings(self, names: list[str], recipe: Recipe, report: str | None) -> Iterator[str]:
        limit = f"data.max_length={recipe.max_length}"
        if not recipe.framing.is_causal:
            limit += f" or data.max_target_length={recipe.max_target_length}"
        wording = {
            "cut": f"cut to {limit}",
            "too_long": f"left out: longer than {limit}",
            "continued": f"of text longer than {limit}, which goes on in further examples",
            "split": "split into an example for each answer, as the chat template drops earlier thoughts",
            **{f"dropped_{flaw}": f"left out: {what}" for flaw, (what, _) in _FLAWS.items()},
            **{flaw: f"kept with {what}" for flaw, (what, _) in _FLAWS.items()},
            "own_end": "with an answer that brings its own end token, which is learned once",
            "no_target": "left out: empty, or without a target",
            "equal_pair": "left out: the two answers are equal",
            "equal_once_cut": f"left out: the two answers are equal within {limit}",
            "transformed_away": "left out by the transform",
            "marked_bad": "left out: marked as a bad answer by label: false",
            "lost_name": "with a speaker's name, which the chat template leaves out",
            "lost_null": "with a null in a tool's schema or arguments that is taken as absent, since Parquet "
            "and Arrow store the two alike. To keep a null, store those as JSON text",
            "null_argument": "with a tool call's argument of null, which is learned as written. If the nulls "
            "only pad the rows to the same fields, use the data as Parquet or as a Dataset",
            "flagged_question": "with a flag to learn a message that is no answer, which only "
            "data.train_on=all does",
            "flagged_answer": "with an answer flagged as not to be learned, which data.train_on=all learns",
            "empty_question": "with an empty prompt or user message",
            "unknown": "with characters that the tokenizer lacks, which become its unknown token",
            "bad": "skipped as bad" + (f", listed in {report}" if report else ""),
        }
        for remark, words in wording.items():
            if remark in self.remarks:
                count, file, position = self.remarks[remark]
                yield f"{counted(count, 'row')} {words} (first: {place(names[file], position)})"
        if recipe.kind == "sequences" and has_rejected_answers(self.unused_columns):
            yield "its rejected answers are not used. To learn from its pairs, set objective.name=dpo"
        if self.count("chosen") and not self.count("rejected"):
            yield "it has no bad answer, so KTO only makes its answers likelier, as objective.name=sft does"
        if self.leftover_tokens:
            yield f"the last {counted(self.leftover_tokens, 'token')} left out: no full block of {limit}"


def nothing_left(corpus: Corpus, recipe: Recipe, tally: Tally, report: str | None = None) -> DataError:
    if not tally.rows:
        return DataError(f"{corpus.key}: {corpus.sources[0].path} has no rows. Check the file.")
    tally.check_flaws(corpus.key, corpus.names, recipe)
    causes, advice = "; ".join(tally.warnings(corpus.names, recipe, report)), "Correct the rows."
    if tally.count("too_long"):
        limits = "data.max_length" if recipe.framing.is_causal else "the limit that they exceed"
        may_cut = recipe.too_long == "drop" and recipe.kind != "prompts"
        advice = f"Raise {limits}{', or set data.too_long=cut' if may_cut else ''}."
    elif tally.leftover_tokens:
        advice = "Lower data.max_length, or add text."
    return DataError(f"{corpus.key}: no example remains: {causes}. {advice}")
