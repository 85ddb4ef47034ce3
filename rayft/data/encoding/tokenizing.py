"""Tokenizing one chunk: the unit of work, here or in a Ray Data task."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from rayft.data.encoding.encoder import Encoded
from rayft.data.encoding.encoders import encoder_for
from rayft.data.encoding.recipe import Recipe
from rayft.data.reading.chunks import Chunk
from rayft.data.reading.row_format import RowFormat
from rayft.data.reading.rows import BadRow, shown
from rayft.data.store.examples import TOKEN, Examples

_NEEDED = ("input_ids", "messages", "prompt", "completion", "text")


@dataclass(frozen=True)
class Tokenized:
    file: int
    progress: float
    examples: Examples
    rows: int
    remarks: dict[str, list[int]]  # positions of the rows that are "cut", "too_long", "no_target", ...
    bad_rows: list[tuple[int, str]]


def tokenize_here(chunks: Iterable[Chunk], recipe: Recipe) -> Iterator[Tokenized]:
    return (tokenize(chunk, recipe) for chunk in chunks)


def tokenize(chunk: Chunk, recipe: Recipe) -> Tokenized:
    encoder = encoder_for(recipe)
    kept, bad_rows, rows = [], [], 0
    remarks: dict[str, list[int]] = {}
    for position, row in chunk.rows():
        rows += 1
        try:
            encoded = encoder.encode(_cells(row, chunk.row_format))
        except BadRow as fault:
            bad_rows.append((position, str(fault)))
            if recipe.skip_bad_rows:
                continue
            break
        if not _has_target(encoded, recipe):
            remarks.setdefault("too_long" if encoded.cut else "no_target", []).append(position)
            continue
        if encoded.cut:
            remarks.setdefault("cut", []).append(position)
        if encoded.empty_answer:
            remarks.setdefault("empty_answer", []).append(position)
        own_labels = encoded.labels is None or (encoded.labels == encoded.ids and recipe.framing.is_causal)
        stored = np.array(encoded.ids if own_labels else encoded.ids + (encoded.labels or []), TOKEN)
        if encoder.unknown_id is not None and encoder.unknown_id in stored:
            remarks.setdefault("unknown", []).append(position)
        kept.append((stored, len(encoded.ids), chunk.file, position))
    return Tokenized(chunk.file, chunk.progress, Examples.of(kept), rows, remarks, bad_rows)


def _cells(row: dict[str, Any] | BadRow, row_format: RowFormat) -> dict[str, Any]:
    if isinstance(row, BadRow):
        raise row
    cells = {part: row.get(name) for part, name in row_format.columns.items()}
    for part in _NEEDED:
        if part in cells and cells[part] is None:
            name = row_format.columns[part]
            lack = "no value for" if name in row else "no column"
            raise BadRow(f"it has {lack} {shown(name)}, which {row_format.name} rows need. Add it")
    for part, names in row_format.optional.items():
        for name in names:
            if name in row:
                cells.setdefault(part, row[name])
    return cells


def _has_target(encoded: Encoded, recipe: Recipe) -> bool:
    if recipe.join_text or not encoded.ids:
        return bool(encoded.ids)
    labels = encoded.ids if encoded.labels is None else encoded.labels
    return bool(len(recipe.framing.targets(np.array(labels))))
