"""Preference data: a pair of answers to one prompt, or one answer that is labelled good or bad."""

import dataclasses
import itertools
from typing import Any

import numpy as np

from rayft.batch import IGNORED, Example
from rayft.data.encoding.conversation import Conversation, conversation_from, role_of
from rayft.data.encoding.encoder import Encoded, EncodedRow, Encoder
from rayft.data.encoding.values import as_flag, as_list, as_text, decoded, is_empty, is_missing
from rayft.data.reading.rows import BadRow, shown

_SIDES = ("chosen", "rejected")
_MOST_UNSHARED_TOKENS = 16  # a thought's opening, or a token that joins the prompt's end to the answer

_Sides = dict[str, Encoded]


class JudgedEncoder(Encoder):
    """Each row gives one example, which holds its sides as `Example.judged` does."""

    def encode(self, cells: dict[str, Any]) -> EncodedRow:
        remarks, unused = set[str](), set[str]()
        if cells.keys().isdisjoint(_SIDES):
            sides = self._labelled_side(cells, remarks, unused)
        else:
            sides = self._pair(cells, remarks, unused)
        cut = any(side.cut for side in sides.values())
        if len(sides) == 2:
            chosen, rejected = sides.values()
            if chosen.ids == rejected.ids and _first_target(chosen) is not None:
                differ = cut and cells["chosen"] != cells["rejected"]
                return EncodedRow([], {"equal_once_cut" if differ else "equal_pair"})
        if None in map(_first_target, sides.values()):
            return EncodedRow([Encoded([], None, cut)])
        if len(sides) == 2 and not _is_tokenized(cells["chosen"]):
            sides = _after_one_prompt(sides)
        examples = {}
        for name, side in sides.items():
            self._check_ids(side.ids, "it")
            examples[name] = Example(np.array(side.ids), np.array(side.labels))
        judged = Example.judged(examples.get("chosen"), examples.get("rejected"))
        return EncodedRow([Encoded(judged.input_ids.tolist(), judged.labels.tolist(), cut)], remarks, unused)

    def _labelled_side(self, cells: dict[str, Any], remarks: set[str], unused: set[str]) -> _Sides:
        if (good := as_flag(cells.get("label"))) is None:
            raise BadRow(
                f"its label is {shown(cells.get('label'))}, and objective.name=kto needs "
                "true or false. Add it"
            )
        name = _SIDES[not good]
        if "input_ids" in cells:
            return {name: self._tokenized_side(cells, "it")}
        conversation = conversation_from(cells | {"label": None})
        questions = [
            index for index, message in enumerate(conversation.messages) if message["role"] == "user"
        ]
        return {name: self._answer(conversation, max(questions, default=0), remarks, unused)}

    def _pair(self, cells: dict[str, Any], remarks: set[str], unused: set[str]) -> _Sides:
        given = {name: _structured(cells[name]) for name in _SIDES if not is_missing(cells.get(name))}
        if len(given) < (1 if self.recipe.objective == "kto" else 2):
            absent = next(name for name in _SIDES if name not in given)
            raise BadRow(
                f"it has no {absent} answer, which objective.name={self.recipe.objective} needs. Add it"
            )
        if all(map(_is_tokenized, given.values())):
            return {name: self._tokenized_side(side, name) for name, side in given.items()}
        has_prompt = not all(is_empty(cells.get(part)) for part in ("prompt", "messages"))
        if not has_prompt and not any(isinstance(side, list | dict) for side in given.values()):
            return self._whole_texts(given)
        turns = {name: _as_turns(side) for name, side in given.items()}
        if all(role_of(side[0]) == "assistant" for side in turns.values()):
            if not has_prompt:
                raise BadRow("it has no prompt. Add one, or name its column in data.columns.prompt")
            talks = {name: _answering(cells, side, unused) for name, side in turns.items()}
            start = min(len(talks[name].messages) - len(side) for name, side in turns.items())
        else:
            talks = {
                name: conversation_from(_around(cells) | {"messages": side}) for name, side in turns.items()
            }
            start = _end_of_prompt(list(talks.values()))
            prompt, said = cells.get("prompt"), next(iter(talks.values())).messages
            if isinstance(prompt, str) and not any(prompt.strip() in message["content"] for message in said):
                unused.add("prompt")
        return {name: self._answer(talk, start, remarks, unused) for name, talk in talks.items()}

    def _answer(self, conversation: Conversation, start: int, remarks: set[str], unused: set[str]) -> Encoded:
        """With only the assistant's messages from `start` on as targets."""
        answers = [index for index in conversation.answers if index >= start]
        (encoded,) = self._conversation(dataclasses.replace(conversation, answers=answers))
        remarks.update(conversation.remarks)
        unused.update(conversation.unused)
        return encoded

    def _tokenized_side(self, side: dict[str, Any], what: str) -> Encoded:
        if is_missing(side.get("labels")):
            raise BadRow(f"{what} has no labels to tell its answer from its prompt. Add them")
        return self._pre_tokenized({"mask": side.get("attention_mask"), **side})

    def _whole_texts(self, given: dict[str, Any]) -> _Sides:
        """Two texts that each hold the prompt, which is the tokens that both begin with. No template."""
        texts = {name: self._text({"text": as_text(text, name)}) for name, text in given.items()}
        start = _shared([text.ids for text in texts.values()])
        if len(texts) < 2 or start <= len(self._head):
            raise BadRow("it has no prompt. Add one, or name its column in data.columns.prompt")
        if all(len(text.ids) == start and not text.cut for text in texts.values()):
            start -= 1  # equal, and counted as that
        return {
            name: Encoded(text.ids, [IGNORED] * start + text.ids[start:], text.cut)
            for name, text in texts.items()
        }


def _structured(side: Any) -> Any:
    """A table's cell holds messages as text."""
    if isinstance(side, str) and side.lstrip().startswith(("[", "{")):
        try:
            value = decoded(side, "an answer")
        except BadRow:
            return side
        first = value[0] if isinstance(value, list) and value else value
        return value if isinstance(first, dict) and (role_of(first) or "input_ids" in first) else side
    return side


def _is_tokenized(side: Any) -> bool:
    side = _structured(side)
    return isinstance(side, dict) and "input_ids" in side


def _as_turns(side: Any) -> list[Any]:
    if isinstance(side, list) and side:
        return side
    return [side if isinstance(side, dict) else {"role": "assistant", "content": as_text(side, "an answer")}]


def _around(cells: dict[str, Any]) -> dict[str, Any]:
    """What both sides share besides the prompt."""
    return {part: value for part, value in cells.items() if part not in ("prompt", "input", "messages")}


def _answering(cells: dict[str, Any], turns: list[Any], unused: set[str]) -> Conversation:
    if is_empty(cells.get("messages")):
        prompt = {"prompt": cells["prompt"], "input": cells.get("input")}
        return conversation_from(_around(cells) | prompt | {"completion": turns})
    earlier = as_list(cells["messages"], "messages")
    if earlier and role_of(earlier[-1]) == "assistant":  # the column holds one of the answers as well
        earlier = earlier[:-1]
        unused.add("the last answer in messages")
    return conversation_from(_around(cells) | {"messages": earlier + turns})


def _end_of_prompt(talks: list[Conversation]) -> int:
    """The first message in which they differ. If there is none, the last."""
    messages = [talk.messages for talk in talks]
    start = min(_shared(messages), max(map(len, messages)) - 1)
    if not all(start < len(side) and side[start]["role"] == "assistant" for side in messages):
        raise BadRow(
            f"its two sides first differ in message {start + 1}, which is not an answer in both. "
            "Give them the same prompt"
        )
    return start


def _after_one_prompt(sides: _Sides) -> _Sides:
    """The targets of both begin where their tokens part, if that is before their answers."""
    firsts = {name: _first_target(side) or 0 for name, side in sides.items()}
    start = min(_shared([side.ids for side in sides.values()]), *firsts.values())
    if max(firsts.values()) - start > _MOST_UNSHARED_TOKENS or not start:
        raise BadRow(
            "the chat template writes its prompt differently before each answer. "
            "Change the row, or give another template in model.chat_template"
        )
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
    columns = zip(*sequences, strict=False)
    return sum(1 for _ in itertools.takewhile(lambda items: all(item == items[0] for item in items), columns))
