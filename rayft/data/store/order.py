"""Which examples make up a step, and which rank takes each. Pure functions of seed, sizes and step.

The order is a stored format: a change to any number that this module gives needs a new ORDER_VERSION. That
is why it uses its own arithmetic and none of numpy's generators, whose streams may change between releases.
"""

import hashlib
import heapq
from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction

import numpy as np

ORDER_VERSION = 1
BLOCK_ROWS = 256
WINDOW_BLOCKS = 256
_ATTENTION_PARITY = 16_384  # about the length at which attention costs as much as the rest of a model


def random_numbers(counters: np.ndarray, *key: int | str) -> np.ndarray:
    """The SplitMix64 sequence of that key, at the given places."""
    start = int.from_bytes(hashlib.sha256(" ".join(map(str, key)).encode()).digest()[:8], "little")
    z = counters.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(start)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


class _Shuffle:
    """One pass over a corpus: blocks in random order, then rows in random order within windows of blocks."""

    def __init__(self, size: int, key: tuple[int, ...]) -> None:
        self._size, self.key = size, key
        blocks = -(-size // BLOCK_ROWS)
        windows = -(-blocks // WINDOW_BLOCKS)
        self._blocks = np.argsort(random_numbers(np.arange(blocks), *key, "blocks"))
        self._first_blocks = np.arange(windows + 1) * blocks // windows  # even, so that no window is tiny
        after_short_block = self._first_blocks > np.argmax(self._blocks)
        self._first_places = self._first_blocks * BLOCK_ROWS - after_short_block * (-size % BLOCK_ROWS)
        self._places, self._rows = range(0), np.empty(0, np.int64)

    def row(self, place: int) -> int:
        if place not in self._places:
            window = int(np.searchsorted(self._first_places, place, side="right")) - 1
            blocks = self._blocks[self._first_blocks[window] : self._first_blocks[window + 1]]
            rows = (blocks[:, None] * BLOCK_ROWS + np.arange(BLOCK_ROWS)).ravel()
            rows = rows[rows < self._size]
            self._rows = rows[np.argsort(random_numbers(rows, *self.key, "rows"))]
            self._places = range(self._first_places[window], self._first_places[window + 1])
        return int(self._rows[place - self._places.start])


@dataclass(frozen=True)
class Order:
    sizes: tuple[int, ...]  # examples in each corpus
    quotas: tuple[int, ...]  # how many of an epoch's places each corpus fills
    batch_size: int
    seed: int | None  # None keeps the file order
    _shuffles: dict[int, _Shuffle] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def steps_per_epoch(self) -> int:
        return -(-sum(self.quotas) // self.batch_size)

    def rows(self, step: int) -> list[tuple[int, int]]:
        """The corpus and row of each example in a step. Steps count from 1."""
        epoch, index = divmod(step - 1, self.steps_per_epoch)
        places = range(index * self.batch_size, min((index + 1) * self.batch_size, sum(self.quotas)))
        rows = []
        for corpus, turn in map(self._interleaved, places):
            # A corpus goes on where the last epoch left it, so no row repeats before all have been seen.
            lap, place = divmod(epoch * self.quotas[corpus] + turn, self.sizes[corpus])
            if self.seed is not None:
                place = self._shuffle(self.seed, corpus, lap).row(place)
            rows.append((corpus, place))
        return rows

    def _shuffle(self, seed: int, corpus: int, lap: int) -> _Shuffle:
        if corpus not in self._shuffles or self._shuffles[corpus].key != (seed, corpus, lap):
            self._shuffles[corpus] = _Shuffle(self.sizes[corpus], (seed, corpus, lap))
        return self._shuffles[corpus]

    def _interleaved(self, place: int) -> tuple[int, int]:
        """Each corpus takes evenly spaced places among those that earlier ones left."""
        total = sum(self.quotas)
        for corpus, quota in enumerate(self.quotas[:-1]):
            taken = place * quota // total
            if (place + 1) * quota // total > taken:
                return corpus, taken
            place, total = place - taken, total - quota
        return len(self.quotas) - 1, place


def quotas_for(sizes: Sequence[int], weights: Sequence[float]) -> tuple[int, ...]:
    """An epoch has as many places as there are examples. They go by weight, at least one to each corpus."""
    shares = [Fraction(str(weight)) for weight in weights]
    exact = [sum(sizes) * share / sum(shares) for share in shares]
    quotas = [max(1, int(number)) for number in exact]
    corpora = range(len(quotas))
    while sum(quotas) < sum(sizes):
        quotas[max(corpora, key=lambda i: exact[i] - quotas[i])] += 1
    while sum(quotas) > sum(sizes):
        quotas[max(corpora, key=lambda i: quotas[i])] -= 1
    return tuple(quotas)


def spread(lengths: Sequence[int], world_size: int) -> list[list[int]]:
    """Each rank's places in a batch: the longest example first, always to the rank with the least work."""
    shares: list[list[int]] = [[] for _ in range(world_size)]
    loads = [(0, rank) for rank in range(world_size)]
    for place in sorted(range(len(lengths)), key=lambda place: -lengths[place]):
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + lengths[place] * (_ATTENTION_PARITY + lengths[place]), rank))
        shares[rank].append(place)
    return [sorted(share) for share in shares]
