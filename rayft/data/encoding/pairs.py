"""Preference data: a pair of answers to one prompt, or one answer that is labelled good or bad."""

import dataclasses
import os
from typing import Any

import numpy as np

from rayft.batch import IGNORED, Sequence, as_row
from rayft.data.encoding.content import Preference, Side, Text, TokenIds
from rayft.data.encoding.conversation import Conversation
from rayft.data.encoding.encoder import Encoded, EncodedRow, Encoder
from rayft.data.encoding.template import ADVICE
from rayft.data.reading.rows import BadRow

_MOST_UNSHARED_TOKENS = 16  # a thought's opening, or a token that joins the prompt's end to the answer

_Sides = dict[str, Encoded]


class PreferenceEncoder(Encoder):
    """Each row gives one example, which holds its sequences as `as_row` does."""

    def encode(self, content: Side | Preference, use_template: bool = True) -> EncodedRow:
        assert isinstance(content, Preference)
        remarks, unused, given = set[str](), set[str](), list(content.sides.values())
        sides = {name: self._side(side, use_template) for name, side in content.sides.items()}
        for name, one in content.sides.items():
            if isinstance(one, Conversation):  # saying nothing is a fine thing to reject
                remarks |= one.remarks - ({"empty_answer"} if name == "rejected" else set())
                unused |= one.unused
        if isinstance(given[0], Text):
            sides = self._whole_texts(sides)
        cut, unknown = any(side.cut for side in sides.values()), "".join(s.unknown for s in sides.values())
        if cut and self.recipe.too_long == "drop":
            return EncodedRow([Encoded([], None, cut)])
        if len(sides) == 2:
            chosen, rejected = sides.values()
            if chosen.ids == rejected.ids and _first_target(chosen) is not None:
                differ = cut and given[0] != given[1]
                return EncodedRow([], {"equal_once_cut" if differ else "equal_pair"})
        images = {side.images for side in sides.values()}  # cutting may have left one side more of them
        if None in map(_first_target, sides.values()) or len(images) > 1:
            return EncodedRow([Encoded([], None, cut)])
        if len(sides) == 2 and not isinstance(given[0], TokenIds):
            sides = _after_one_prompt(sides)
        for side in sides.values():
            self.check_ids(side.ids, "it")
        row = as_row(
            tuple(
                Sequence(np.array(side.ids), np.array(side.labels), is_chosen=name == "chosen")
                for name, side in sorted(sides.items())
            )
        )
        encoded = Encoded(row.input_ids.tolist(), row.labels.tolist(), cut, unknown, images.pop())
        if self.recipe.kind == "labelled":
            remarks.update(sides)  # counted to see that there are answers of both kinds
        return EncodedRow([encoded], remarks, unused)

    def _side(self, side: Side, use_template: bool) -> Encoded:
        if isinstance(side, Text):
            ids, limit = self._text(side), self.recipe.max_length
            return Encoded(ids[:limit].tolist(), None, len(ids) > limit)
        if isinstance(side, TokenIds):
            return self._pre_tokenized(side).examples[0]
        return self._conversation(side, use_template)[0]

    def _whole_texts(self, texts: _Sides) -> _Sides:
        """Two texts that each hold the prompt, which is the tokens that both begin with. No template."""
        start = _shared([text.ids for text in texts.values()])
        if len(texts) < 2 or start <= len(self.tokenizer.head):
            raise BadRow("it has no prompt. Add one, or name its column in data.columns.prompt")
        if all(len(text.ids) == start and not text.cut for text in texts.values()):
            start -= 1  # equal, and counted as that
        return {
            name: Encoded(text.ids, [IGNORED] * start + text.ids[start:], text.cut)
            for name, text in texts.items()
        }


def _after_one_prompt(sides: _Sides) -> _Sides:
    """The targets of both begin where their tokens part, if that is before their answers."""
    firsts = {name: _first_target(side) or 0 for name, side in sides.items()}
    start = min(_shared([side.ids for side in sides.values()]), *firsts.values())
    if max(firsts.values()) - start > _MOST_UNSHARED_TOKENS or not start:
        raise BadRow(f"the chat template writes its prompt differently before each answer. {ADVICE}")
    aligned = {}
    for name, side in sides.items():
        labels = list(side.labels or ())
        labels[start : firsts[name]] = side.ids[start : firsts[name]]
        aligned[name] = dataclasses.replace(side, labels=labels)
    return aligned


def _first_target(side: Encoded) -> int | None:
    return next((at for at, label in enumerate(side.labels or ()) if at and label != IGNORED), None)


def _shared(sequences: list[list[Any]]) -> int:
    """How many items they all begin with."""
    return len(os.path.commonprefix(sequences))  # noqa: RUF071 - not paths
