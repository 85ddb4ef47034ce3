"""Tokenizing one chunk: the unit of work, here or in a Ray Data task."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np

from rayft.batch import IGNORED, Image
from rayft.config.data import Flaw
from rayft.data.encoding.cells import read_row
from rayft.data.encoding.content import LeftOut, prompt_key
from rayft.data.encoding.encoder import Encoded, EncodedRow, Encoder
from rayft.data.encoding.encoders import encoder_for
from rayft.data.encoding.image_tokens import with_images
from rayft.data.encoding.prompts import prompts_in
from rayft.data.encoding.recipe import Recipe
from rayft.data.preparing.tally import Tally
from rayft.data.reading.chunks import Chunk
from rayft.data.reading.row_format import CONVERSATIONS, PROMPTS, UNTEMPLATED
from rayft.data.reading.rows import BadRow
from rayft.data.store.examples import TOKEN, Examples, images_as_row, prompt_as_row
from rayft.errors import DataError
from rayft.text import place

_FLAWS = get_args(Flaw)
_REASONS = {"equal_pair", "equal_once_cut"}  # for which a row gives no example


@dataclass(frozen=True)
class Tokenized:
    examples: Examples
    tally: Tally
    bad_rows: list[tuple[int, int, str]]  # the file, position and cause of each


def tokenize(chunk: Chunk, recipe: Recipe, keep: Callable[[Image], object] = lambda _: None) -> Tokenized:
    """Examples hold only their images' hashes. `keep` is given each of those images."""
    encoder, tally, flawed = encoder_for(recipe), Tally(), 0
    kept, prompts, bad_rows, unused = [], [], [], set[str]()
    for position, row in chunk.rows():
        tally.rows += 1
        try:
            if recipe.kind == "prompts":
                encoded = list(_encoded_prompts(row, chunk, encoder, tally))
            else:
                encoded = list(_encoded(row, chunk, encoder, tally, unused))
        except BadRow as fault:
            if not recipe.skip_bad_rows:
                raise DataError(
                    f"{place(chunk.name, position)}: {fault}.\n"
                    "To leave out all such rows, set data.skip_bad_rows=true."
                ) from None
            bad_rows.append((chunk.file, position, str(fault)))
            tally.remark("bad", chunk.file, position)
            continue
        remarks = set() if encoded else {"transformed_away"}
        for one, prompt in encoded:
            if isinstance(one, LeftOut):
                remarks.add(one.reason)
                continue
            stored, said = _stored(one, encoder, tally, keep)
            kept += [(numbers, inputs, chunk.file, position) for numbers, inputs in stored]
            prompts += [prompt] * len(stored)
            unused.update(one.unused)
            remarks |= said
        for remark in remarks:
            tally.remark(remark, chunk.file, position)
        flawed += any(remark.startswith("dropped_") for remark in remarks)
    unread = chunk.row_format.unused if chunk.row_format and recipe.kind != "prompts" else []
    tally.unused_columns = [*unread, *sorted(unused)]
    tally.sources[chunk.options.source] = [tally.rows, flawed]
    return Tokenized(Examples.of(kept, prompts), tally, bad_rows)


def _encoded(
    row: dict[str, Any] | BadRow, chunk: Chunk, encoder: Encoder, tally: Tally, unused: set[str]
) -> Iterator[tuple[EncodedRow | LeftOut, int]]:
    """Each row that this one gives, with the key of its prompt."""
    for one, row_format in chunk.transformed(row):
        read = read_row(one, row_format, encoder.recipe.kind)
        unused.update(read.unused)
        content = read.content
        if isinstance(content, LeftOut):
            yield content, 0
        else:
            _take_format(read.format, row_format.columns, chunk, encoder, tally)
            content = with_images(content, chunk.image_folder, encoder.recipe.processor)
            yield encoder.encode(content, chunk.options.template), prompt_key(content)


def _encoded_prompts(
    row: dict[str, Any] | BadRow, chunk: Chunk, encoder: Encoder, tally: Tally
) -> Iterator[tuple[EncodedRow | LeftOut, int]]:
    """A prompt is never cut: its end is what asks for the answer."""
    for asked, prompt in prompts_in(row, chunk, encoder):
        name = PROMPTS if asked.format == "text" else asked.format
        _take_format(name, (), chunk, encoder, tally)
        if len(prompt.ids) + encoder.recipe.framing.is_causal > encoder.recipe.max_length:
            yield LeftOut("too_long"), 0
        else:
            encoded = Encoded(*prompt_as_row(prompt), images=prompt.images)
            yield EncodedRow([encoded], asked.remarks), asked.key


def _take_format(name: str, parts: Collection[str], chunk: Chunk, encoder: Encoder, tally: Tally) -> None:
    recipe = encoder.recipe
    if recipe.join_text and (name in CONVERSATIONS or "labels" in parts):
        raise DataError(
            f"{chunk.name}: data.join_text joins plain text, but these are {name} rows with "
            "labels. Remove data.join_text, or name a column in data.columns.text."
        )
    if not recipe.framing.is_causal and name == "text":
        raise DataError(
            f"{chunk.name}: an encoder-decoder model needs a source and a target, but these rows are "
            "plain text. Name them in data.columns.prompt and data.columns.completion."
        )
    if recipe.uses_template([name]) and not chunk.options.template:
        name += UNTEMPLATED
    if name not in tally.formats:
        tally.formats.append(name)


def _stored(
    row: EncodedRow, encoder: Encoder, tally: Tally, keep: Callable[[Image], object]
) -> tuple[list[tuple[np.ndarray, int]], set[str]]:
    """The ids and labels of each example that is kept, with the number of ids; and the remarks on the row."""
    recipe, remarks, examples = encoder.recipe, set(row.remarks), row.examples
    if unknown := "".join(encoded.unknown for encoded in examples):
        tally.unknown = "".join({*tally.unknown, *"".join(unknown.split())})
        remarks.add("unknown_token")
    if flaws := [flaw for flaw in _FLAWS if flaw in remarks and flaw not in recipe.keep_rows_with]:
        return [], {f"dropped_{flaws[0]}"}
    cut = any(encoded.cut for encoded in examples)
    examples = [encoded for encoded in examples if _has_target(encoded, recipe)]
    if cut and (recipe.too_long == "drop" or not examples):
        return [], {"too_long"}
    if not examples:
        return [], _REASONS.intersection(remarks) or {"no_target"}
    stored, unknown_id = [], encoder.tokenizer.unknown_id
    for encoded in examples:
        own_labels = encoded.labels is None or (encoded.labels == encoded.ids and recipe.framing.is_causal)
        numbers = np.fromiter(encoded.ids if own_labels else encoded.ids + encoded.labels, TOKEN)
        if unknown_id is not None and not unknown and unknown_id in numbers:
            remarks.add("unknown")
        if encoded.images:
            numbers = np.concatenate([numbers, images_as_row(encoded.images)])
        for image in encoded.images:
            keep(image)
            tally.images += 1
            tally.image_bytes += len(image.content or b"")
        stored.append((numbers, len(encoded.ids)))
    return stored, remarks | {"cut"} if cut else remarks


def _has_target(encoded: Encoded, recipe: Recipe) -> bool:
    if recipe.join_text or not encoded.ids:
        return bool(encoded.ids)
    labels = encoded.ids if encoded.labels is None else encoded.labels
    first = int(recipe.framing.is_causal)  # nothing predicts a sequence's first token
    return any(labels[at] != IGNORED for at in reversed(range(first, len(labels))))
