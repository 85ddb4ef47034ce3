"""Sequence parallelism: several workers split the tokens of one packed micro-batch.

Each sequence is cut into two pieces for each worker, and a worker takes an early one and the matching late
one. So all have equally many tokens, and equally many pairs of them to attend over.

To attend, each worker gathers the keys and values of all. Unlike an exchange of heads, that works for any
number of workers, and with grouped heads it sends less.
"""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.constants import default_pg_timeout
from torch.utils.checkpoint import checkpoint

from rayft.batch import IGNORED, Sequence
from rayft.execution import ExecutionPlan
from rayft.models.forward.attention import Documents, attend
from rayft.models.forward.collate import MicroBatch, OwnTargets, fed_length, moved
from rayft.models.forward.dropout import token_keys
from rayft.models.forward.recomputing import is_in_a_recomputed_block


@dataclass(frozen=True)
class SequenceParallel:
    """Neighbouring ranks that run each pass together."""

    group: Any
    degree: int
    place: int  # this rank's, in the group

    @classmethod
    def formed(cls, degree: int) -> "SequenceParallel":
        """Every rank must call it."""
        return cls(_neighbours(dist.group.WORLD, degree), degree, dist.get_rank() % degree)


@functools.cache
def _neighbours(_world: Any, degree: int) -> Any:
    """Made once, however often the start-up check changes plans: NCCL never frees a group's buffers."""
    return dist.new_subgroups(degree, timeout=default_pg_timeout)[0]  # NCCL's own is a third of it


class Pieces:
    """Sequences are padded at their ends to whole pieces, and laid end to end: each token has a place."""

    def __init__(self, lengths: list[int], degree: int) -> None:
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
        """Its early piece of every sequence, then its late ones."""
        return np.concatenate([span for number in self.numbers(worker) for span in self._spans(number, 1)])

    def keys(self, number: int, window: int) -> list[np.ndarray]:
        """For that piece of each sequence, the gathered rows that it attends to."""
        return [self._rows[span] for span in self._spans(number, window or len(self._rows))]

    def _spans(self, number: int, reach: int) -> list[np.ndarray]:
        return [
            start + np.arange(max(0, number * size + 1 - reach), (number + 1) * size)
            for start, size in zip(self._starts, self.sizes, strict=True)
        ]


def own_part(
    sequences: list[Sequence],
    parallel: SequenceParallel,
    device: torch.device,
    seeds: list[str] | None,
    plan: ExecutionPlan,
) -> MicroBatch:
    lengths = list(map(fed_length, sequences))
    pieces = Pieces(lengths, parallel.degree)
    own, sizes = pieces.places(parallel.place), list(zip(sequences, lengths, pieces.padded, strict=True))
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
        each = (pieces.keys(number, window) for number in pieces.numbers(parallel.place))
        return [
            (
                Documents(pieces.sizes, key_lengths=list(map(len, keys)), uses_flex=plan.flex),
                moved(np.concatenate(keys), device),
            )
            for keys in each
        ]

    across = functools.partial(attend_across, parallel.group, plan.sequence_rounds, halves)
    documents = Documents(pieces.sizes * 2, across=across)
    inputs = {"input_ids": moved(ids[own][None], device), "position_ids": moved(indices[own][None], device)}
    return MicroBatch(
        {**inputs, "documents": documents, "use_cache": False},
        moved(positions, device),
        moved(labels[own][positions], device),
        moved(token_keys(seeds, pieces.padded)[own], device, torch.int32) if seeds else None,
        own_targets=OwnTargets(parallel.group, moved(counted[own][positions] - 1, device), int(counted[-1])),
    )


def with_own_loss_weights(batch: MicroBatch) -> MicroBatch:
    """An objective weighs the targets of whole sequences, of which a worker has only some."""
    part, weights = batch.own_targets, batch.loss_weights
    if part and batch.teacher:
        teacher = dataclasses.replace(batch.teacher, hidden=part.own(batch.teacher.hidden))
        batch = dataclasses.replace(batch, teacher=teacher)
    if part is None or weights is None:
        return batch
    if not callable(weights):
        return dataclasses.replace(batch, loss_weights=part.own(weights))
    return dataclasses.replace(batch, loss_weights=lambda own: part.own(weights(part.whole(own))))


def rounds_for(key_heads: int, most: int) -> int:
    """A few heads at a time, since the gradients of gathered keys are as long as the whole pass."""
    return max(count for count in range(1, most + 1) if key_heads % count == 0)


def attend_across(
    group: Any,
    most_rounds: int,
    halves: Callable[[int], list[tuple[Documents, torch.Tensor]]],
    parts: list[torch.Tensor],
    scale: float,
    window: int,
    dropout: float,
    softcap: float | None,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """For a window, `halves` gives the early pieces and the late ones, with the gathered rows they see.

    While a round attends, the next one's keys and values arrive, and the last one's gradients leave.
    """
    query, key, value = parts
    count, sizes = rounds_for(key.shape[1], most_rounds), [key.shape[-1], value.shape[-1]]
    own, reducer = torch.cat([key, value], dim=-1), _Reducer(group)
    gatherer = _Gatherer(group, [part.contiguous() for part in own.detach().chunk(count, dim=1)])
    sent = _Sent.apply(own, reducer)
    del own

    def one_round(number: int, query: torch.Tensor, sinks: Any) -> torch.Tensor:
        gathered, outputs = _Gathered.apply(sent, gatherer, reducer, number), []
        for queries, (documents, rows) in zip(query.chunk(2), halves(window), strict=True):
            keys, values = gathered.index_select(0, rows).split(sizes, dim=-1)
            outputs.append(attend(queries, keys, values, documents, scale, window, dropout, softcap, sinks))
        return torch.cat(outputs)

    each = query.chunk(count, dim=1), [None] * count if sinks is None else sinks.chunk(count)
    # What was gathered must not be kept for every block, or sharing would save little.
    keeps = is_in_a_recomputed_block() or not torch.is_grad_enabled()
    rounds = zip(range(count), *each, strict=True)
    return torch.cat(
        [one_round(*one) if keeps else checkpoint(one_round, *one, use_reentrant=False) for one in rounds],
        dim=1,
    )


class _Gatherer:
    """Keeps one round ahead. A round that is asked for again belongs to the backward pass, which descends."""

    def __init__(self, group: Any, rounds: list[torch.Tensor]) -> None:
        self._group, self._rounds = group, rounds
        self._coming: dict[int, tuple[torch.Tensor, Any]] = {}
        self._given: set[int] = set()

    def whole(self, number: int) -> torch.Tensor:
        for one in (number, number - 1 if number in self._given else number + 1):
            if 0 <= one < len(self._rounds) and one not in self._coming:
                own = self._rounds[one]
                whole = own.new_empty(len(own) * self._group.size(), *own.shape[1:])
                self._coming[one] = whole, dist.all_gather_into_tensor(whole, own, self._group, async_op=True)
        self._given.add(number)
        whole, work = self._coming.pop(number)
        work.wait()
        return whole


class _Reducer:
    """Sums the gradients of gathered keys and values in fp32. Only one round's are under way at a time."""

    def __init__(self, group: Any) -> None:
        self._group, self._sums = group, dict[int, torch.Tensor]()
        self._leaving: list[tuple[torch.Tensor, Any]] = []

    def start(self, number: int, grad: torch.Tensor) -> None:
        self._wait()
        whole = grad.float().contiguous()
        self._sums[number] = own = whole.new_empty(len(whole) // self._group.size(), *whole.shape[1:])
        self._leaving.append(
            (whole, dist.reduce_scatter_tensor(own, whole, group=self._group, async_op=True))
        )

    def finish(self) -> torch.Tensor:
        self._wait()
        return torch.cat([self._sums.pop(number) for number in sorted(self._sums)], dim=1)

    def _wait(self) -> None:
        while self._leaving:
            self._leaving.pop()[1].wait()


class _Sent(torch.autograd.Function):
    """All rounds depend on its empty result, so its backward pass comes after theirs."""

    @staticmethod
    def forward(ctx: Any, own: torch.Tensor, reducer: _Reducer) -> torch.Tensor:
        ctx.reducer = reducer
        return own.new_empty(0)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return ctx.reducer.finish().to(grad.dtype), None


class _Gathered(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, _: torch.Tensor, gatherer: _Gatherer, reducer: _Reducer, number: int
    ) -> torch.Tensor:
        ctx.reducer, ctx.number = reducer, number
        return gatherer.whole(number)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        ctx.reducer.start(ctx.number, grad)
        return grad.new_empty(0), None, None, None
