"""Splitting a rank's batch into micro-batches, so that every rank runs equally many."""

import dataclasses
import hashlib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from rayft.batch import Example, RankBatch, Sequence, as_row, image_hashes
from rayft.engine.ranks import Ranks
from rayft.execution import Arrangement, ExecutionPlan
from rayft.framing import Framing
from rayft.models.forward.cpu import lane_count
from rayft.objectives.objective import Divisor

_COUNTS: tuple[Divisor, ...] = ("chosen", "rejected", "sequences", "chosen_targets")
# Of a token's memory, what it still takes if another sequence has computed it: attention copies it for each.
_SHARE_OF_A_REUSED_TOKEN = 1 / 3
# Ranks with unequal numbers of micro-batches would hang, so the short ones run this with no weight.
FILLER = Sequence(np.array([0, 0]), np.array([0, 0]))


@dataclass(frozen=True)
class Split:
    """One rank's examples, in micro-batches. The sequences of one example stay together."""

    examples: list[Example]
    lanes: list[list[list[int]]]  # the micro-batches of each, as places in `examples`. A GPU has one lane
    passes: int  # of every rank. Several lanes make one pass together

    def sequences(self, group: list[int] | None = None) -> list[Sequence]:
        """Those of one micro-batch, or of all in the order in which they run."""
        return [
            sequence for at in (self.order() if group is None else group) for sequence in self.examples[at]
        ]

    def order(self) -> list[int]:
        return [at for lane in self.lanes for group in lane for at in group]


@dataclass(frozen=True)
class StepBatch:
    """A rank's part of a step, ready to run, with the step's totals over all ranks."""

    own: RankBatch
    split: Split
    counts: dict[Divisor, int]
    tokens: int
    target_tokens: int
    digest: str
    metrics: Mapping[str, Any] = field(default_factory=dict)  # of its samples

    def with_examples(self, examples: list[Example]) -> "StepBatch":
        """The same micro-batches, of examples that have gained values."""
        return dataclasses.replace(self, split=dataclasses.replace(self.split, examples=examples))


class Splitter:
    """Under sequence parallelism, a *group* of neighbouring ranks runs the same micro-batches."""

    def __init__(self, plan: ExecutionPlan, ranks: Ranks, framing: Framing, in_lanes: bool) -> None:
        self._plan, self._ranks, self._framing, self._in_lanes = plan, ranks, framing, in_lanes
        self._degree = plan.sequence
        self._reuses_prompts = plan.reuses_prefixes and plan.sequence == 1
        self.leads_its_group = ranks.rank % self._degree == 0

    def step_batch(self, batch: RankBatch) -> StepBatch:
        """All is counted over all ranks first, so that an example weighs the same wherever it runs."""
        ranks, own = self._ranks, self.of_the_group(batch)
        split = self._own_split(own.examples)
        sequences = split.sequences() if self.leads_its_group else []
        targets = [len(self._framing.targets(one.labels)) for one in sequences]
        chosen = [count for count, one in zip(targets, sequences, strict=True) if one.is_chosen is not False]
        table = torch.zeros(2 + len(_COUNTS) + ranks.count + batch.batch_size, dtype=torch.int64)
        totals, counts, passes, hashes = table.split([2, len(_COUNTS), ranks.count, batch.batch_size])
        totals[:] = torch.tensor([sum(map(self._tokens, sequences)), sum(targets)])
        counts[:] = torch.tensor([len(chosen), len(sequences) - len(chosen), len(sequences), sum(chosen)])
        passes[ranks.rank] = split.passes
        hashes[batch.positions] = torch.tensor(list(map(self._hash, batch.examples)), dtype=torch.int64)
        ranks.sum(table)
        tokens, target_tokens = totals.tolist()
        return StepBatch(
            own=own,
            split=dataclasses.replace(split, passes=int(passes.max())),
            counts=dict(zip(_COUNTS, counts.tolist(), strict=True)) | {"computed_targets": target_tokens},
            tokens=tokens,
            target_tokens=target_tokens,
            digest=_digest(hashes.numpy()),
        )

    def dealt(self, groups: list[list[Sequence]], needs_pass: Callable[[Sequence], bool]) -> StepBatch:
        """This rank's even share of a step's samples, given all of them by prompt. Skipped ones count too."""
        samples, size = [one for group in groups for one in group], len(groups[0])
        targets = [len(self._framing.targets(one.labels)) for one in samples]
        starts = range(0, len(samples), size)
        wanted = [[at for at in range(start, start + size) if needs_pass(samples[at])] for start in starts]
        takers = self._ranks.count // self._degree
        fair = sum(self._length_together([samples[at] for at in group]) for group in wanted if group) / takers
        limit = min(self._plan.micro_batch_tokens * self._degree, fair)
        bundles = [bundle for group in wanted for bundle in self._bundled(group, samples, limit)]
        lengths = [self._length_together([samples[at] for at in bundle]) for bundle in bundles]
        taken = dealt_to_groups(lengths, takers)[self._ranks.rank // self._degree]
        positions = [at for number in taken for at in bundles[number]]
        place = {position: at for at, position in enumerate(positions)}
        examples: list[Example] = [(samples[at],) for at in positions]
        lanes, passes = self._cut([lengths[number] for number in taken])
        lanes = [
            [[place[at] for one in group for at in bundles[taken[one]]] for group in lane] for lane in lanes
        ]
        return StepBatch(
            own=RankBatch(examples, positions, len(samples)),
            # With every sample skipped there is still an update, for which the backend wants a pass.
            split=Split(examples, lanes, max(1, int(self._ranks.gather(passes).max()))),
            counts={
                **dict(zip(_COUNTS, (len(samples), 0, len(samples), sum(targets)), strict=True)),
                "computed_targets": sum(targets[at] for group in wanted for at in group),
            },
            tokens=sum(map(self._tokens, samples)),
            target_tokens=sum(targets),
            digest=_digest(np.array([self._hash((one,)) for one in samples])),
        )

    def split(self, examples: list[Example]) -> Split:
        own = self._own_split(examples)
        return dataclasses.replace(own, passes=int(self._ranks.gather(own.passes).max()))

    def of_the_group(self, batch: RankBatch) -> RankBatch:
        """A group's ranks need the same examples, so the step is dealt out again."""
        if self._degree == 1:
            return batch
        step = self._ranks.whole_batch(batch)
        lengths = [sum(len(one.input_ids) for one in example) for example in step]
        positions = dealt_to_groups(lengths, self._ranks.count // self._degree)[
            self._ranks.rank // self._degree
        ]
        return RankBatch([step[at] for at in positions], positions, batch.batch_size)

    def any_in_the_group(self, flags: list[bool]) -> list[bool]:
        if self._degree == 1:
            return flags
        first = self._ranks.rank - self._ranks.rank % self._degree
        each = self._ranks.each(torch.tensor(flags))[first : first + self._degree]
        return torch.stack(each).any(dim=0).tolist()

    def _own_split(self, examples: list[Example]) -> Split:
        return Split(examples, *self._cut(list(map(self._length, examples))))

    def _cut(self, lengths: list[int]) -> tuple[list[list[list[int]]], int]:
        """The lanes and the passes of a `Split`."""
        budget = self._plan.micro_batch_tokens * self._degree
        fitting = min(len(lengths), budget // max(lengths, default=1))
        if self._in_lanes and (lanes := lane_count(fitting)) > 1:
            return cut_for_lanes(lengths, budget, lanes), 1
        groups = cut(lengths, self._plan.arrangement, budget)
        return [groups], len(groups)

    def _length(self, example: Example) -> int:
        sizes = list(map(self._tokens, example))
        if self._degree > 1:  # each sequence is padded to whole pieces
            return sum(size + -size % (2 * self._degree) for size in sizes)
        return sum(sizes) if self._plan.is_packed else max(sizes) * len(sizes)

    def _bundled(self, group: list[int], samples: list[Sequence], limit: float) -> list[list[int]]:
        """A prompt's samples in as few bundles as fit. Each bundle shares a pass, and so its prompt."""
        bundles: list[list[int]] = []
        for at in group:
            joins = bundles and self._reuses_prompts
            if joins and self._length_together([samples[one] for one in (*bundles[-1], at)]) <= limit:
                bundles[-1].append(at)
            else:
                bundles.append([at])
        return bundles

    def _length_together(self, samples: list[Sequence]) -> int:
        """Of samples of one prompt."""
        prompt = len(samples[0].input_ids) - len(self._framing.targets(samples[0].labels))
        reused = prompt * (len(samples) - 1) * self._reuses_prompts
        return sum(self._length((one,)) for one in samples) - int(reused * (1 - _SHARE_OF_A_REUSED_TOKEN))

    def _tokens(self, sequence: Sequence) -> int:
        return self._framing.tokens(len(sequence.input_ids), len(sequence.labels))

    def _hash(self, example: Example) -> int:
        ids = self._framing.fed(as_row(example))
        content = ids.astype("<i8").tobytes() + image_hashes(example[0])
        return int.from_bytes(hashlib.sha256(content).digest()[:7], "little")


def _digest(hashes: np.ndarray) -> str:
    return hashlib.sha256(hashes.astype("<i8").tobytes()).hexdigest()[:16]


def cut(lengths: list[int], arrangement: Arrangement, budget: int) -> list[list[int]]:
    """Groups of indices whose tokens, padding included, fit the budget. A longer example goes alone."""
    longest_first = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    if arrangement == "packed":
        return _packed(longest_first, lengths, budget)
    groups: list[list[int]] = []
    for index in longest_first:
        if arrangement == "padded" and groups and lengths[groups[-1][0]] * (len(groups[-1]) + 1) <= budget:
            groups[-1].append(index)
        else:
            groups.append([index])
    return groups


def dealt_to_groups(lengths: list[int], count: int) -> list[list[int]]:
    """Indices for each of that many groups of workers, with about equally many tokens."""
    return _dealt(
        sorted(range(len(lengths)), key=lambda index: -lengths[index]), lengths, count, sum(lengths)
    )


def cut_for_lanes(lengths: list[int], budget: int, lanes: int) -> list[list[list[int]]]:
    """Packed groups for each lane. The lanes get about equally many tokens, and share the budget."""
    longest_first = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    shares = _dealt(longest_first, lengths, lanes, sum(lengths))
    return [_packed(share, lengths, budget // lanes) for share in shares]


def _packed(longest_first: list[int], lengths: list[int], budget: int) -> list[list[int]]:
    """Even groups, since ranks wait for each other at every block."""
    count = math.ceil(sum(min(lengths[index], budget) for index in longest_first) / budget)
    while len(groups := _dealt(longest_first, lengths, count, budget)) > count:
        count = len(groups)
    return groups


def _dealt(longest_first: list[int], lengths: list[int], count: int, budget: int) -> list[list[int]]:
    """Each goes to the lightest of `count` groups, or to a new one if that would exceed the budget."""
    groups: list[list[int]] = [[] for _ in range(count)]
    loads = [0] * count
    for index in longest_first:
        lightest = loads.index(min(loads))
        if groups[lightest] and loads[lightest] + lengths[index] > budget:
            lightest = len(groups)
            groups.append([])
            loads.append(0)
        groups[lightest].append(index)
        loads[lightest] += lengths[index]
    return groups
