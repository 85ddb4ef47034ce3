"""Which examples `data.eval_fraction` holds out. Those that share a prompt go together, in every source.

Each prompt draws a number by the seed, and the lowest draws are held out until they make up the share.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from rayft.data.preparing.executors import LOCAL, Executor
from rayft.data.store.order import random_numbers
from rayft.data.store.prepared import ShardSet
from rayft.data.store.shards import read_prompts
from rayft.errors import DataError
from rayft.text import counted

_DRAWS = 2**62
_SPARE_EXAMPLES = 1000

_FEW_EXAMPLES = 2**20


@dataclass(frozen=True)
class Holdout:
    seed: int
    limit: int = 0  # prompts that draw less are held out
    spared: tuple[int, ...] = ()  # but not with these draws

    def holds(self, prompts: np.ndarray) -> np.ndarray:
        draws = self._draws(prompts)
        return (draws < self.limit) & ~np.isin(draws, self.spared)

    def held_draws(self, prompts: np.ndarray) -> np.ndarray:
        return self._draws(prompts[self.holds(prompts)])

    def _draws(self, prompts: np.ndarray) -> np.ndarray:
        return (random_numbers(prompts, self.seed, "holdout") % _DRAWS).astype(np.int64)


def choose_holdout(
    fraction: float, seed: int, sizes: list[int], surveys: Sequence[Callable[[Holdout], np.ndarray]]
) -> Holdout:
    """Each corpus has a number of examples, and a survey that gives the `held_draws` of their prompts."""
    wanted = fraction * sum(sizes)
    # The lowest draws nearly always suffice, so that the others need not be collected.
    for share in (min(2 * fraction + _SPARE_EXAMPLES / sum(sizes), 1), 1):
        found = [survey(Holdout(seed, int(share * _DRAWS))) for survey in surveys]
        draws, counts = np.unique(np.concatenate(found), return_counts=True)
        # Each corpus keeps a prompt to train on.
        last = [own.max() for own, size in zip(found, sizes, strict=True) if len(own) == size]
        chosen = _filled(counts, ~np.isin(draws, last), wanted)
        if share == 1 or counts[chosen].sum() >= int(wanted):
            break
    limit = int(draws[chosen].max(initial=-1)) + 1
    return Holdout(seed, limit, tuple(draws[~chosen & (draws < limit)].tolist()))


def _filled(counts: np.ndarray, allowed: np.ndarray, wanted: float) -> np.ndarray:
    """Chooses each group that still fits, in order, and then the smallest other if that comes closer."""
    chosen, room = np.zeros(len(counts), bool), wanted
    for group in np.flatnonzero(allowed):
        if counts[group] <= room:
            chosen[group] = True
            room -= counts[group]
    others = np.flatnonzero(allowed & ~chosen & (counts <= 2 * room))
    if len(others):
        chosen[others[counts[others].argmin()]] = True
    return chosen


def none_held_out(fraction: float, examples: int) -> DataError:
    return DataError(
        f"data.eval_fraction={fraction} holds out none of the {counted(examples, 'example')}, as all that "
        "share a prompt or a text go together. Raise it, or give data.eval in its place."
    )


def shared_prompts(
    training: Sequence[ShardSet], evaluation: Sequence[ShardSet], executor: Executor
) -> int | None:
    """How many of the evaluation examples have such a prompt. None if some shards do not list theirs."""
    executor = executor if sum(shards.examples for shards in training) > _FEW_EXAMPLES else LOCAL
    return executor.map(functools.partial(_count_in_shards, training), [evaluation])[0]


def count_shared(training: Iterable[np.ndarray], evaluation: Iterable[np.ndarray]) -> int:
    """How many evaluation prompts are also training prompts. Both come in batches."""
    distinct, counts = np.unique(np.concatenate([np.empty(0, np.uint64), *evaluation]), return_counts=True)
    shared = np.zeros(len(distinct), bool)
    for part in training if len(distinct) else ():
        nearest = np.minimum(np.searchsorted(distinct, part), len(distinct) - 1)
        shared[nearest[distinct[nearest] == part]] = True
    return int(counts[shared].sum())


def overlap_warning(shared: int, evaluated: int) -> str:
    return (
        f"{shared:,} of {counted(evaluated, 'evaluation example')} with a prompt or text that is also in the "
        "training data: the evaluation loss will look better than it is."
    )


def _count_in_shards(training: Sequence[ShardSet], evaluation: Sequence[ShardSet]) -> int | None:
    try:
        return count_shared(read_prompts(training), read_prompts(evaluation))
    except FileNotFoundError:
        return None
