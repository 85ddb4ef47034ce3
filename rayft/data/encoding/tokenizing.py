"""Tokenizing one chunk: the unit of work, here or in a Ray Data task."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from rayft.data.encoding.cells import cells_of
from rayft.data.encoding.encoder import Encoded, EncodedRow, Encoder
from rayft.data.encoding.encoders import encoder_for
from rayft.data.encoding.recipe import Recipe
from rayft.data.reading.chunks import Chunk
from rayft.data.reading.rows import BadRow
from rayft.data.store.examples import TOKEN, Examples


@dataclass(frozen=True)
class Tokenized:
    file: int
    progress: float
    examples: Examples
    rows: int
    remarks: dict[str, list[int]]  # positions of the rows that are "cut", "too_long", "no_target", ...
    bad_rows: list[tuple[int, str]]
    unused: list[str]


def tokenize_here(chunks: Iterable[Chunk], recipe: Recipe) -> Iterator[Tokenized]:
    return (tokenize(chunk, recipe) for chunk in chunks)


def tokenize(chunk: Chunk, recipe: Recipe) -> Tokenized:
    encoder = encoder_for(recipe)
    kept, bad_rows, rows = [], [], 0
    remarks: dict[str, list[int]] = {}
    unused: set[str] = set()
    for position, row in chunk.rows():
        rows += 1
        try:
            if isinstance(row, BadRow):
                raise row
            encoded = encoder.encode(cells_of(row, chunk.row_format, unused))
        except BadRow as fault:
            bad_rows.append((position, str(fault)))
            if recipe.skip_bad_rows:
                continue
            break
        stored, said = _stored(encoded, encoder)
        kept += [(numbers, inputs, chunk.file, position) for numbers, inputs in stored]
        unused.update(encoded.unused)
        for remark in said:
            remarks.setdefault(remark, []).append(position)
    return Tokenized(chunk.file, chunk.progress, Examples.of(kept), rows, remarks, bad_rows, sorted(unused))


def _stored(row: EncodedRow, encoder: Encoder) -> tuple[list[tuple[np.ndarray, int]], set[str]]:
    """The ids and labels of each example that is kept, with the number of ids; and the remarks on the row."""
    recipe, stored, remarks = encoder.recipe, [], set[str]()
    for encoded in row.examples:
        if not _has_target(encoded, recipe):
            remarks.add("too_long" if encoded.cut else "no_target")
            continue
        own_labels = encoded.labels is None or (encoded.labels == encoded.ids and recipe.framing.is_causal)
        numbers = np.array(encoded.ids if own_labels else encoded.ids + (encoded.labels or []), TOKEN)
        if encoded.cut:
            remarks.add("cut")
        if encoder.unknown_id is not None and encoder.unknown_id in numbers:
            remarks.add("unknown")
        stored.append((numbers, len(encoded.ids)))
    if not stored:
        return [], remarks or {"marked_bad" if "marked_bad" in row.remarks else "no_target"}
    return stored, remarks.union(row.remarks)


def _has_target(encoded: Encoded, recipe: Recipe) -> bool:
    if recipe.join_text or not encoded.ids:
        return bool(encoded.ids)
    labels = encoded.ids if encoded.labels is None else encoded.labels
    return bool(len(recipe.framing.targets(np.array(labels))))
