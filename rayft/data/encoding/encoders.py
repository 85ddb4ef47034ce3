"""The encoder that a recipe calls for: the plain one, one for encoder-decoder models, or one for pairs."""

import dataclasses
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from rayft.batch import IGNORED, Prompt, Sequence, as_row
from rayft.config.sections import Config
from rayft.data.encoding.content import Preference, Side, Text, TokenIds
from rayft.data.encoding.conversation import CellReader, Conversation, Message
from rayft.data.encoding.encoder import Encoded, EncodedRow, Encoder
from rayft.data.encoding.image_tokens import with_images
from rayft.data.encoding.recipe import LONGEST, PREFERENCES, Recipe, Vocabulary, recipe_for
from rayft.data.encoding.template import ADVICE
from rayft.data.encoding.text_tokenizer import escaped
from rayft.data.reading.image_files import ImageFolder
from rayft.data.reading.row_format import UNTEMPLATED
from rayft.data.reading.rows import BadRow
from rayft.errors import DataError

_encoders: dict[str, Encoder] = {}

_MOST_UNSHARED_TOKENS = 16  # a thought's opening, or a token that joins the prompt's end to the answer

_Sides = dict[str, Encoded]


def encoder_for(recipe: Recipe) -> Encoder:
    """Building one takes up to a second, so a process keeps its last."""
    plain = Encoder if recipe.framing.is_causal else SourceAndTargetEncoder
    key = recipe.digest + recipe.image_digest
    encoder = _encoders.get(key) or (PreferenceEncoder if recipe.kind in PREFERENCES else plain)(recipe)
    _encoders.clear()
    _encoders[key] = encoder
    return encoder


def prompt_ids(
    text: str, config: Config, vocabulary: Vocabulary, format_name: str, system: str | None = None
) -> list[int]:
    """A prompt framed as training framed rows of that format (`PreparedData.format`)."""
    try:
        return encoder_for(recipe_for(config.data, vocabulary)).prompt_ids(
            text, format_name.split(", ")[0], system
        )
    except BadRow as fault:
        advice = " If the template takes no system message, leave out --system." if system else ""
        raise DataError(f"The prompt cannot be used: {fault}.{advice}") from None


def prompt_for(
    text: str,
    config: Config,
    vocabulary: Vocabulary,
    format_name: str,
    system: str | None = None,
    images: Collection[str] = (),
) -> Prompt:
    """As `prompt_ids`, with those image files before the text, or where it says <image>."""
    if not images:
        return Prompt(prompt_ids(text, config, vocabulary, format_name, system), text)
    encoder = encoder_for(recipe_for(config.data, vocabulary))
    try:
        reader = CellReader({"images": list(images), "system": system})
        asked = reader.conversation([({"role": "user", "content": text}, False)])
        asked = with_images(asked, ImageFolder(str(Path.cwd())), encoder.recipe.processor)
        ids = encoder.prompt(asked, use_template=not format_name.split(", ")[0].endswith(UNTEMPLATED))
    except BadRow as fault:
        raise DataError(f"The prompt cannot be used: {fault}.") from None
    return Prompt(ids, text, images=tuple(one.image for one in asked.images))


class SourceAndTargetEncoder(Encoder):
    def prompt_ids(self, text: str, format_name: str, system: str | None = None) -> list[int]:
        joined = f"{system}\n\n{text}" if system else text
        limit = self.recipe.max_length if self.recipe.too_long == "cut" else LONGEST
        return self._framed(self.recipe.prefix + joined, limit).ids

    def prompt(self, asked: Conversation, use_template: bool = True) -> list[int]:
        return self.prompt_ids(_source_text(asked.messages, bool(asked.tools)), "")

    def given_labels(self, labels: list[int] | None, kept: list[bool]) -> tuple[list[int] | None, int]:
        if labels is None:
            raise BadRow("it has no labels. Add them")
        return labels, self.recipe.max_target_length

    def _conversation(self, given: Conversation, use_template: bool) -> list[Encoded]:
        *context, answer = given.messages
        prompt = _source_text(context, bool(given.tools) or "tool_calls" in answer)
        source = self._framed(self.recipe.prefix + prompt, self.recipe.max_length)
        target = self._framed(answer["content"], self.recipe.max_target_length)
        self.check_ids(target.ids, "it")
        if not given.answers:
            return []
        if not answer["content"].strip():
            given.remarks.add("empty_answer")
        for message in given.messages:
            given.unused.update(f"{key} (of a message)" for key in message.keys() - {"role", "content"})
        return [Encoded(source.ids, target.ids, source.cut or target.cut, target.unknown)]

    def _framed(self, text: str, limit: int) -> Encoded:
        """Encodes the text within the limit. As when a tokenizer truncates, the special tokens stay."""
        text, tail = escaped(self._without_end(text), self._boundaries), self.tokenizer.tail or self._eos
        tokens = self.tokenizer.tokens(text, limit)
        ids, room = self._with_head(tokens.ids), max(limit - len(tail), 0)
        unknown = self.tokenizer.unknown_characters(text, tokens, tokens.ids)
        return Encoded((ids[:room] + tail)[:limit], None, len(ids) > room, unknown)


def _source_text(messages: list[Message], has_tools: bool) -> str:
    if has_tools or [message["role"] for message in messages] not in (["user"], ["system", "user"]):
        raise BadRow("an encoder-decoder model takes one prompt and one answer, without tools. Split it")
    return "\n\n".join(message["content"] for message in messages)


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
