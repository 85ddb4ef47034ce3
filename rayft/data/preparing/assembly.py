"""The second pass: from parts to shards, a task for each shard.

Where an example goes depends on how many come before it, which the parts' counts give without reading them.
"""

import bisect
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rayft.data.preparing.parts import Part, read_part, write_part
from rayft.data.preparing.pipeline import Arrangement, held_before
from rayft.data.preparing.workers import Here
from rayft.data.store.examples import Examples
from rayft.data.store.shards import SHARD_ROWS, Shard, write_shard
from rayft.framing import Framing
from rayft.storage.folder import Folder

KEPT, HELD_OUT = "examples", "held-out"


@dataclass(frozen=True)
class _Start:
    """Of a part."""

    unit: int  # the number of its first example, row or block, as the holdout counts
    skipped: int  # its tokens that fill up a block of earlier parts
    kept: int  # examples before it that are not held out


@dataclass(frozen=True)
class _Stretch:
    """The parts that a shard draws on."""

    shard: int
    parts: list[str]
    start: _Start
    is_last: bool


def assemble(
    cache: Folder,
    folder: Folder,
    parts: list[Part],
    arrangement: Arrangement,
    framing: Framing,
    workers: Here,
) -> dict[str, list[Shard]]:
    """`folder` holds the parts. What is held out becomes parts first, as it is spread over all the others."""
    starts = _starts(folder, parts, arrangement, workers)
    task = functools.partial(_shard_of, cache / KEPT, folder, arrangement, framing)
    kept = workers.map(task, _stretches([part.name for part in parts], starts))
    held = {_held_name(number): count for number, (_, count) in enumerate(kept) if count}
    starts = [_Start(count, 0, count) for count in itertools.accumulate(held.values(), initial=0)]
    task = functools.partial(_shard_of, cache / HELD_OUT, folder, Arrangement(), framing)
    held_out = workers.map(task, _stretches(list(held), starts))
    return {KEPT: [shard for shard, _ in kept], HELD_OUT: [shard for shard, _ in held_out]}


def _starts(folder: Folder, parts: list[Part], arrangement: Arrangement, workers: Here) -> list[_Start]:
    """Of each part, and at the end the totals."""
    if length := arrangement.block_length:
        tokens = list(itertools.accumulate((part.numbers for part in parts), initial=0))
        units = [min(-(-before // length), tokens[-1] // length) for before in tokens]
        skipped = [-before % length for before in tokens]
    else:
        sizes = (part.rows if arrangement.by_rows else part.examples for part in parts)
        units = list(itertools.accumulate(sizes, initial=0))
        skipped = [0] * len(units)
    if arrangement.by_rows:
        named = [(part.name, unit) for part, unit in zip(parts, units, strict=False)]
        counts = workers.map(functools.partial(_count_kept, folder, arrangement), named)
        kept = list(itertools.accumulate(counts, initial=0))
    else:
        kept = [unit - held_before(unit, arrangement.holdout) for unit in units]
    return list(map(_Start, units, skipped, kept))


def _count_kept(folder: Folder, arrangement: Arrangement, part: tuple[str, int]) -> int:
    (entries,) = read_part(folder, part[0], "entries")
    return int((~arrangement.held(entries, part[1])[0]).sum())


def _stretches(names: list[str], starts: list[_Start]) -> Iterator[_Stretch]:
    kept, units = [start.kept for start in starts], [start.unit for start in starts]
    shards = -(-kept[-1] // SHARD_ROWS)
    for shard in range(shards):
        first = max(bisect.bisect_left(kept, shard * SHARD_ROWS) - 1, 0)
        beyond = min(bisect.bisect_right(kept, (shard + 1) * SHARD_ROWS), len(names))
        end = bisect.bisect_right(units, units[beyond])  # a block may reach into the parts after it
        yield _Stretch(shard, names[first:end], starts[first], shard == shards - 1)


def _shard_of(
    target: Folder, folder: Folder, arrangement: Arrangement, framing: Framing, stretch: _Stretch
) -> tuple[Shard, int]:
    """The shard, and how many examples among its own are held out."""
    low, high = stretch.shard * SHARD_ROWS, np.inf if stretch.is_last else (stretch.shard + 1) * SHARD_ROWS
    held_out = []

    def kept() -> Iterator[Examples]:
        parts = (Examples(*read_part(folder, name, "entries", "tokens")) for name in stretch.parts)
        before = stretch.start.kept
        for examples, held in arrangement.arranged(parts, stretch.start.unit, stretch.start.skipped):
            places = before + np.cumsum(~held) - ~held  # how many are kept before each
            own = (low <= places) & (places < high)
            held_out.append(examples.where(own & held))
            yield examples.where(own & ~held)
            if (before := before + int((~held).sum())) >= high:
                return

    shard = write_shard(target, stretch.shard, kept(), framing)
    if count := sum(map(len, held_out)):
        write_part(folder, _held_name(stretch.shard), Examples.joined(held_out))
    return shard, count


def _held_name(shard: int) -> str:
    return f"held-out-{shard:06d}.npz"
