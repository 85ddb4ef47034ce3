"""Tokenizing one chunk: the unit of work, here or in a Ray Data task."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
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
from rayft.data.reading.chunks import Chunk
from rayft.data.reading.row_format import CONVERSATIONS, PROMPTS, UNTEMPLATED
from rayft.data.reading.rows import BadRow
from rayft.data.store.examples import TOKEN, Examples, images_as_row, prompt_as_row
from rayft.errors import DataError
from rayft.text import place

_FLAWS = get_args(Flaw)
_REASONS = {"equal_pair", "equal_once_cut"}  # for which a row gives no example


@dataclass
class Tokenized:
    file: int
    progress: float
    source: str
    examples: Examples = field(init=False)
    rows: int = 0
    formats: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    remarks: dict[str, list[int]] = field(default_factory=dict)  # positions of rows that are "cut", ...
    bad_rows: list[tuple[int, str]] = field(default_factory=list)
    unknown: set[str] = field(default_factory=set)  # characters of answers that the tokenizer lacks
    images: int = 0  # of the examples, however often they are the same
    image_bytes: int = 0


def tokenize(chunk: Chunk, recipe: Recipe, keep: Callable[[Image], object] = lambda _: None) -> Tokenized:
    """Examples hold only their images' hashes. `keep` is given each of those images."""
    encoder, result = encoder_for(recipe), Tokenized(chunk.file, chunk.progress, chunk.options.source)
    kept, prompts, unused = [], [], set[str]()
    encode = _encoded_prompts if recipe.kind == "prompts" else _encoded
    if chunk.row_format and recipe.kind != "prompts":
        result.unused += chunk.row_format.unused
    for position, row in chunk.rows():
        result.rows += 1
        try:
            encoded = list(encode(row, chunk, encoder, result, unused))
        except BadRow as fault:
            if not recipe.skip_bad_rows:
                raise DataError(
                    f"{place(chunk.name, position)}: {fault}.\n"
                    "To leave out all such rows, set data.skip_bad_rows=true."
                ) from None
            result.bad_rows.append((position, str(fault)))
            continue
        remarks = set() if encoded else {"transformed_away"}
        for one, prompt in encoded:
            if isinstance(one, LeftOut):
                remarks.add(one.reason)
                continue
            stored, said = _stored(one, encoder, result, keep)
            kept += [(numbers, inputs, chunk.file, position) for numbers, inputs in stored]
            prompts += [prompt] * len(stored)
            unused.update(one.unused)
            remarks |= said
        for remark in remarks:
            result.remarks.setdefault(remark, []).append(position)
    result.examples = Examples.of(kept, prompts)
    result.unused += sorted(unused)
    return result


def _encoded(
    row: dict[str, Any] | BadRow, chunk: Chunk, encoder: Encoder, result: Tokenized, unused: set[str]
) -> Iterator[tuple[EncodedRow | LeftOut, int]]:
    """Each row that this one gives, with the key of its prompt."""
    for one, row_format in chunk.transformed(row):
        read = read_row(one, row_format, encoder.recipe.kind)
        unused.update(read.unused)
        content = read.content
        if isinstance(content, LeftOut):
            yield content, 0
        else:
            _take_format(read.format, row_format.columns, chunk, encoder, result)
            content = with_images(content, chunk.image_folder, encoder.recipe.processor)
            yield encoder.encode(content, chunk.options.template), prompt_key(content)


def _encoded_prompts(
    row: dict[str, Any] | BadRow, chunk: Chunk, encoder: Encoder, result: Tokenized, unused: set[str]
) -> Iterator[tuple[EncodedRow | LeftOut, int]]:
    """A prompt is never cut: its end is what asks for the answer."""
    for asked, prompt in prompts_in(row, chunk, encoder):
        name = PROMPTS if asked.format == "text" else asked.format
        _take_format(name, (), chunk, encoder, result)
        if len(prompt.ids) + encoder.recipe.framing.is_causal > encoder.recipe.max_length:
            yield LeftOut("too_long"), 0
        else:
            yield (
                EncodedRow([Encoded(*prompt_as_row(prompt), images=prompt.images)], asked.remarks),
                asked.key,
            )


def _take_format(
    name: str, parts: Collection[str], chunk: Chunk, encoder: Encoder, result: Tokenized
) -> None:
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
    if name not in result.formats:
        result.formats.append(name)


def _stored(
    row: EncodedRow, encoder: Encoder, result: Tokenized, keep: Callable[[Image], object]
) -> tuple[list[tuple[np.ndarray, int]], set[str]]:
    """The ids and labels of each example that is kept, with the number of ids; and the remarks on the row."""
    recipe, remarks, examples = encoder.recipe, set(row.remarks), row.examples
    if unknown := "".join(encoded.unknown for encoded in examples):
        result.unknown.update("".join(unknown.split()))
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
            result.images += 1
            result.image_bytes += len(image.content or b"")
        stored.append((numbers, len(encoded.ids)))
    return stored, remarks | {"cut"} if cut else remarks


def _has_target(encoded: Encoded, recipe: Recipe) -> bool:
    if recipe.join_text or not encoded.ids:
        return bool(encoded.ids)
    labels = encoded.ids if encoded.labels is None else encoded.labels
    first = int(recipe.framing.is_causal)  # nothing predicts a sequence's first token
    return any(labels[at] != IGNORED for at in reversed(range(first, len(labels))))
