"""Dividing the tokens of a packed pass between the workers that share it.

Each example is cut into two pieces for each worker, and a worker takes an early one and the matching late
one. So all have equally many tokens, and equally many pairs of them to attend over.
"""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.constants import default_pg_timeout

from rayft.batch import IGNORED, Example
from rayft.models.forward.attention import Documents
from rayft.models.forward.collate import MicroBatch, fed_length, moved
from rayft.models.forward.dropout import token_keys
from rayft.models.forward.long.gathering import attend_across


@dataclass(frozen=True)
class Sharing:
    """Neighbouring ranks that run each pass together."""

    group: Any
    degree: int
    place: int  # this rank's, in the group

    @classmethod
    def formed(cls, degree: int) -> "Sharing":
        """Every rank must call it."""
        group, _ = dist.new_subgroups(degree, timeout=default_pg_timeout)  # NCCL's own is a third of it
        return cls(group, degree, dist.get_rank() % degree)


class Pieces:
    """Examples are padded at their ends to whole pieces, and laid end to end: each token has a place."""

    def __init__(self, lengths: Sequence[int], degree: int) -> None:
        self.degree, self.sizes = degree, [-(-length // (2 * degree)) for length in lengths]
        self.padded = [2 * degree * size for size in self.sizes]
        self._starts = np.cumsum(self.padded) - self.padded
        # When the workers' tokens are gathered, the row at which each place arrives.
        self._rows = np.empty(sum(self.padded), dtype=np.int64)
        self._rows[np.concatenate([self.places(worker) for worker in range(degree)])] = np.arange(
            len(self._rows)
        )

    def numbers(self, worker: int) -> tuple[int, int]:
        return worker, 2 * self.degree - 1 - worker

    def places(self, worker: int) -> np.ndarray:
        """Its early piece of every example, then its late ones."""
        return np.concatenate([span for number in self.numbers(worker) for span in self._spans(number, 1)])

    def keys(self, number: int, window: int) -> list[np.ndarray]:
        """For that piece of each example, the gathered rows that it attends to."""
        return [self._rows[span] for span in self._spans(number, window or len(self._rows))]

    def _spans(self, number: int, reach: int) -> list[np.ndarray]:
        return [
            start + np.arange(max(0, number * size + 1 - reach), (number + 1) * size)
            for start, size in zip(self._starts, self.sizes, strict=True)
        ]


def own_part(
    examples: Sequence[Example], sharing: Sharing, device: torch.device, seeds: Sequence[str], uses_flex: bool
) -> MicroBatch:
    lengths = list(map(fed_length, examples))
    pieces = Pieces(lengths, sharing.degree)
    own, sizes = pieces.places(sharing.place), list(zip(examples, lengths, pieces.padded, strict=True))
    ids = np.concatenate(
        [np.pad(one.input_ids[:fed], (0, size - fed)) for one, fed, size in sizes], dtype=np.int64
    )
    indices = np.concatenate([np.arange(size).clip(max=fed - 1) for _, fed, size in sizes])
    labels = np.concatenate(
        [np.append(one.labels[1 : fed + 1], np.full(size - fed, IGNORED)) for one, fed, size in sizes]
    )
    positions, counted = np.flatnonzero(labels[own] != IGNORED), np.cumsum(labels != IGNORED)

    @functools.cache
    def halves(window: int) -> list[tuple[Documents, torch.Tensor]]:
        each = (pieces.keys(number, window) for number in pieces.numbers(sharing.place))
        return [
            (
                Documents(pieces.sizes, key_lengths=list(map(len, keys)), uses_flex=uses_flex),
                moved(np.concatenate(keys), device),
            )
            for keys in each
        ]

    documents = Documents(pieces.sizes * 2, across=functools.partial(attend_across, sharing.group, halves))
    inputs = {"input_ids": moved(ids[own][None], device), "position_ids": moved(indices[own][None], device)}
    return MicroBatch(
        {**inputs, "documents": documents, "use_cache": False},
        moved(positions, device),
        moved(labels[own][positions], device),
        moved(token_keys(seeds, pieces.padded)[own], device, torch.int32) if seeds else None,
        part=_Part(sharing.group, moved(counted[own][positions] - 1, device), int(counted[-1])),
    )


@dataclass(frozen=True)
class _Part:
    group: Any
    numbers: torch.Tensor  # of this worker's targets, among all of the pass
    count: int

    def whole(self, own: torch.Tensor) -> torch.Tensor:
        values = own.new_zeros(self.count).index_copy_(0, self.numbers, own.detach())
        dist.all_reduce(values, group=self.group)
        return values

    def own(self, whole: torch.Tensor) -> torch.Tensor:
        return whole.index_select(0, self.numbers)


def with_own_slopes(batch: MicroBatch) -> MicroBatch:
    """An objective weighs each target by the losses of whole sequences, of which a worker has only some."""
    part, slopes = batch.part, batch.slopes
    if not (part and slopes):
        return batch
    return dataclasses.replace(batch, slopes=lambda own: part.own(slopes(part.whole(own))))
