"""What became of the rows, kept with the cache so that a later run can announce the same."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from rayft.config.data import Columns
from rayft.data.encoding.recipe import Recipe
from rayft.data.encoding.tokenizing import Tokenized
from rayft.data.reading.row_format import detect
from rayft.data.reading.rows import place, shown
from rayft.words import counted

_NAMED_COLUMNS = 20


@dataclass
class Tally:
    rows: int = 0
    formats: list[str] = field(default_factory=list)
    unused_columns: list[str] = field(default_factory=list)
    remarks: dict[str, list[int]] = field(default_factory=dict)  # a count, the first's file and position
    leftover_tokens: int = 0

    def add(self, tokenized: Tokenized) -> None:
        positions = tokenized.remarks | {"bad": [position for position, _ in tokenized.bad_rows]}
        remarks = {name: [len(rows), tokenized.file, rows[0]] for name, rows in positions.items() if rows}
        self.extend(Tally(tokenized.rows, tokenized.formats, tokenized.unused, remarks))

    def extend(self, later: "Tally") -> None:
        self.rows += later.rows
        self.formats = list(dict.fromkeys([*self.formats, *later.formats]))
        unused = dict.fromkeys([*self.unused_columns, *later.unused_columns])
        self.unused_columns = list(unused)[: _NAMED_COLUMNS + 1]
        for name, (count, *first) in later.remarks.items():
            self.remarks.setdefault(name, [0, *first])[0] += count

    def count(self, remark: str) -> int:
        return self.remarks.get(remark, [0])[0]

    def description(self, names: list[str], recipe: Recipe) -> str:
        files = (
            ", ".join(names) if len(names) <= 3 else f"{len(names):,} files from {names[0]} to {names[-1]}"
        )
        text = f"{counted(self.rows, 'row')} of {files}, read as {' and '.join(self.formats) or 'nothing'}"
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
        cure = ""
        if recipe.train_on != "each_answer" and recipe.objective == "sft":
            cure = ". If it keeps only a last turn's, data.train_on=each_answer learns them all"
        wording = {
            "cut": f"cut to {limit}",
            "too_long": f"left out: no target lies within {limit}",
            "no_target": "left out: empty, or without a target",
            "equal_pair": "left out: the two answers are equal",
            "equal_once_cut": f"left out: the two answers are equal within {limit}",
            "transformed_away": "left out by the transform",
            "marked_bad": "left out: marked as a bad answer by label: false",
            "lost_thought": f"with a thought that the chat template leaves out{cure}",
            "lost_aside": "with text beside a tool call, which the chat template leaves out",
            "lost_stop": "with a tool call that the chat template ends with no token to stop at",
            "lost_name": "with a speaker's name, which the chat template leaves out",
            "lost_schema": "with a tool whose schema the chat template leaves out. To show it to the model, "
            "put it in a system message",
            "lost_null": "with a null in a tool's schema or arguments that is taken as absent, since Parquet "
            "and Arrow store the two alike. To keep a null, store those as JSON text",
            "second_system": "with a system column that is not used, as a system message comes first",
            "null_argument": "with a tool call's argument of null, which is learned as written. If the nulls "
            "only pad the rows to the same fields, use the data as Parquet or as a Dataset",
            "flagged_question": "with a flag to learn a message that is no answer, which only "
            "data.train_on=all does",
            "flagged_answer": "with an answer flagged as not to be learned, which data.train_on=all learns",
            "empty_question": "with an empty prompt or user message",
            "empty_answer": "with an empty answer, which teaches the model to say nothing",
            "unknown": "with characters that the tokenizer lacks, which become its unknown token",
            "bad": "skipped as bad" + (f", listed in {report}" if report else ""),
        }
        for remark, words in wording.items():
            if remark in self.remarks:
                count, file, position = self.remarks[remark]
                yield f"{counted(count, 'row')} {words} (first: {place(names[file], position)})"
        if recipe.objective == "sft" and detect(self.unused_columns, Columns(), "dpo"):
            yield "its chosen and rejected answers are not used. To learn from them, set objective.name=dpo"
        if self.leftover_tokens:
            yield f"the last {counted(self.leftover_tokens, 'token')} left out: no full block of {limit}"
