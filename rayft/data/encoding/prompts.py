"""A row of any format as a prompt: all that comes before its last answer, whether or not it has one."""

import base64
import dataclasses
import itertools
import json
import re
from collections.abc import Iterator, Set
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

import numpy as np

from rayft.batch import IGNORED, Prompt, Sequence
from rayft.data.encoding.cells import read_prompt
from rayft.data.encoding.content import Preference, Side, Text, TokenIds, prompt_key
from rayft.data.encoding.conversation import Conversation
from rayft.data.encoding.encoder import Encoder
from rayft.data.encoding.image_cells import MARK, as_written, in_parts, without_bytes
from rayft.data.encoding.image_tokens import sources_in, with_images
from rayft.data.reading.chunks import Chunk
from rayft.data.reading.row_format import WHOLE_TEXTS
from rayft.data.reading.rows import BadRow


@dataclass(frozen=True)
class Asked:
    """How a prompt was read."""

    format: str
    key: int  # its `prompt_key`
    remarks: Set[str]  # what `Tally.warnings` reports


def prompts_in(
    row: dict[str, Any] | BadRow,
    chunk: Chunk,
    encoder: Encoder,
    *,
    system: str | None = None,
    text_is_plain: bool = False,
    as_taught: bool = False,
) -> Iterator[tuple[Asked, Prompt]]:
    """One, or as many as a transform makes of the row. What that gives is added to the row's columns.

    `system` goes before messages that have none. With `text_is_plain`, a text prompt gets no template.
    `as_taught` is for rows that are learned from: their answer is the last that counts, as a model writes it.
    """
    for one, row_format in chunk.transformed(row):
        assert isinstance(row, dict)
        content, is_text = read_prompt(one, row_format)
        content = with_images(content, chunk.image_folder, encoder.recipe.processor)
        side, is_good = _better_side(content)
        name, remarks = row_format.name, set[str]()
        if isinstance(side, TokenIds):
            name, prompt = "pre-tokenized", _of_ids(side, encoder)
        elif isinstance(side, Text):
            assert isinstance(content, Preference)
            name, prompt = WHOLE_TEXTS, _of_messages(_parted(content, side), True, False, as_taught, encoder)
        else:
            use_template = chunk.options.template and not (is_text and text_is_plain)
            prompt = _of_messages(_with_system(side, system), is_text, use_template, as_taught, encoder)
            remarks = side.remarks
        if not prompt.ids:
            raise BadRow("its prompt is empty. Fill it in")
        encoder.check_ids(prompt.ids, "it")
        columns = without_bytes(row | one, sources_in(content)) if prompt.images else row | one
        prompt = dataclasses.replace(
            prompt, answer=prompt.answer if is_good else None, columns=as_plain_data(columns)
        )
        yield Asked(name, prompt_key(content), remarks & {"templated_prompt", "empty_question"}), prompt


def _better_side(content: Side | Preference) -> tuple[Side, bool]:
    """The chosen side if there is one, and whether that side's answer is a good one."""
    if not isinstance(content, Preference):
        return content, True
    return content.sides.get("chosen") or content.sides["rejected"], "chosen" in content.sides


def _with_system(said: Conversation, system: str | None) -> Conversation:
    if not system or said.messages[0]["role"] == "system":
        return said
    messages = [{"role": "system", "content": system}, *said.messages]
    return dataclasses.replace(said, messages=messages, answers=[at + 1 for at in said.answers])


def _of_messages(
    said: Conversation, is_text: bool, use_template: bool, as_taught: bool, encoder: Encoder
) -> Prompt:
    if as_taught := as_taught and bool(said.answers):
        said = said.ending_with(said.answers[-1])
    *before, last = said.messages
    if not before:
        raise BadRow("it has nothing before its answer. Add a prompt")
    ids = encoder.prompt(dataclasses.replace(said, messages=before, answers=[]), use_template)
    answer = encoder.taught(said, use_template) if as_taught else last["content"]
    has_answer = len(before) in said.answers and answer.strip()
    if said.images:
        spoken = as_written if is_text else in_parts
        before = [
            one | {"content": spoken(one["content"])} if MARK.search(one["content"]) else one
            for one in before
        ]
    return Prompt(
        ids,
        before[-1]["content"] if is_text else as_plain_data(before),
        answer if has_answer else None,
        images=tuple(one.image for one in said.images),
    )


def _parted(pair: Preference, side: Text) -> Conversation:
    """The prompt of two whole texts is the words that both begin with."""
    texts = [one.text for one in pair.sides.values() if isinstance(one, Text)]
    shared = commonprefix(texts)  # noqa: RUF071 - not paths
    end = max((gap.start() for gap in re.finditer(r"\s+", shared)), default=len(shared))
    messages = [
        {"role": "user", "content": side.text[:end]},
        {"role": "assistant", "content": side.text[end:]},
    ]
    return Conversation(messages, [1])


def _of_ids(given: TokenIds, encoder: Encoder) -> Prompt:
    """The prompt in token ids: all of them, unless labels set an answer apart."""
    ids, framing, answer = list(itertools.compress(given.ids, given.kept)), encoder.recipe.framing, None
    encoder.check_given_ids(ids)
    labels = None if given.labels is None else encoder.given_labels(given.labels, given.kept)[0]
    if labels and (targets := [label for label in labels if label != IGNORED]):
        encoder.check_ids(targets, "labels")
        before, last = framing.last_exchange(Sequence(np.array(ids), np.array(labels)))
        if len(before):
            ids, answer = before.tolist(), encoder.tokenizer.text(last.tolist(), with_special_tokens=False)
    return Prompt(ids, encoder.tokenizer.text(ids, with_special_tokens=True), answer)


def as_plain_data(value: Any) -> Any:
    """The value in JSON's own types, which have no NaN."""
    return json.loads(json.dumps(value, default=_as_text), parse_constant=lambda _: None)


def _as_text(value: Any) -> str:
    if not isinstance(value, bytes):
        return str(value)
    try:
        return value.decode()
    except UnicodeDecodeError:
        return base64.b64encode(value).decode()
