"""Forward and backward passes over a share, with the same number of them on every rank."""

import dataclasses
import functools
import hashlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from rayft.batch import CHOSEN, Example, Share
from rayft.engine.assembly import Assembly
from rayft.engine.ranks import Ranks
from rayft.engine.step.judge import COUNTS, Judge, Sides
from rayft.engine.step.micro_batches import cut, cut_for_lanes, dealt_to_groups
from rayft.engine.step.reference import Reference
from rayft.framing import framing_of
from rayft.models.forward.collate import MicroBatch
from rayft.models.forward.lanes import Lanes, lane_count
from rayft.objectives.objective import Count, Scores

# Ranks with unequal numbers of passes would hang, so the short ones run this with no weight.
_FILLER = Example(np.array([0, 0]), np.array([0, 0]))
_SUMMED_AT_ONCE = 1 << 18

Advance = Callable[[], None]


@dataclass(frozen=True)
class _Cut:
    """One rank's sequences, cut into passes. Those of one example stay together."""

    examples: list[Sides]
    lanes: list[list[list[int]]]  # the groups of each, as places in `examples`; lanes make one pass together
    passes: int  # of every rank

    def sides(self, group: list[int] | None = None) -> Sides:
        """Of a group, or of all in the order in which they run."""
        places = [at for lane in self.lanes for each in lane for at in each] if group is None else group
        return [side for at in places for side in self.examples[at]]


@dataclass(frozen=True)
class Work:
    """A global batch as one rank runs it."""

    share: Share
    cut: _Cut
    counts: dict[Count, int]
    tokens: int
    target_tokens: int
    digest: str


class Passes:
    def __init__(self, assembly: Assembly, ranks: Ranks, reference: Reference | None = None) -> None:
        self._assembly, self._ranks, self._reference = assembly, ranks, reference or Reference()
        self._framing, self._device = framing_of(assembly.model.model.config), assembly.placement.device
        self._degree = assembly.budget.sequence
        self._speaks_for_its_group = ranks.rank % self._degree == 0
        self.judge = Judge(assembly.objective, self._reference, self._framing, self._device)

    def divide(self, share: Share) -> Work:
        """All is counted over all ranks first, so that an example weighs the same wherever it runs."""
        ranks, ours = self._ranks, self._of_the_group(share)
        own = self._cut([list(one.sides().items()) for one in ours.examples])
        sides = own.sides() if self._speaks_for_its_group else []
        table = torch.zeros(2 + len(COUNTS) + ranks.count + share.batch_size, dtype=torch.int64)
        totals, counts, pass_counts, hashes = table.split([2, len(COUNTS), ranks.count, share.batch_size])
        totals[0] = sum(self._tokens(one) for _, one in sides)
        totals[1] = sum(len(self._framing.targets(one.labels)) for _, one in sides)
        counts[:], pass_counts[ranks.rank] = torch.tensor(self.judge.counts(sides)), own.passes
        hashes[share.positions] = torch.tensor([self._hash(one) for one in share.examples], dtype=torch.int64)
        ranks.sum(table)
        digest = hashlib.sha256(hashes.numpy().astype("<i8").tobytes()).hexdigest()[:16]
        agreed, (tokens, targets) = dataclasses.replace(own, passes=int(pass_counts.max())), totals.tolist()
        return Work(ours, agreed, dict(zip(COUNTS, counts.tolist(), strict=True)), tokens, targets, digest)

    def accumulate(self, work: Work, loss_scale: float, advance: Advance, seed: str) -> torch.Tensor:
        """Accumulate the scaled gradient of the step's loss, without waiting for the device.

        Returns this rank's parts of the true gradient's squared norm, and of the sums that `metrics` takes.
        """
        backend, judge, baseline = self._assembly.backend, self.judge, self._baseline(work.share, advance)
        weight = loss_scale * self._ranks.count  # the backends average over ranks
        weight /= work.target_tokens if judge.objective.is_per_target else 1
        hits: list[torch.Tensor] = []

        def batch(group: list[int]) -> MicroBatch:
            seeds = [f"{seed}/{work.share.positions[at]}" for at in group for _ in work.cut.examples[at]]
            plain = self._batch(sides := work.cut.sides(group), seeds)
            if judge.objective.is_per_target:
                return dataclasses.replace(plain, on_hits=hits.append)
            slopes = functools.partial(judge.slopes, judge.facts(sides), baseline, work.counts)
            return dataclasses.replace(plain, slopes=slopes)

        self._set_training(True)
        losses = [torch.zeros(0, device=self._device)]
        for number, (fed, real) in enumerate(self._batches(work.cut, batch, advance, [seed]), start=1):
            loss, own = backend.forward(fed, weight if real else 0.0)
            backend.backward(loss, last=number == work.cut.passes)
            losses += [own] * real
            del loss, own  # the spent graph would split the heap that the next pass needs
            advance()
        sums = self._sums(judge.scores(torch.cat(losses), judge.facts(work.cut.sides()), baseline), hits)
        counted = self._assembly.placement.in_first_replica
        squares = squared_norm(backend.gradients()) if counted else sums.new_zeros(())
        return torch.cat([squares.to(self._device, non_blocking=True)[None] / loss_scale**2, sums])

    def metrics(self, sums: Sequence[float], counts: Mapping[Count, int]) -> dict[str, float]:
        """From sums and counts that are added up over all ranks."""
        metrics = self.judge.metrics(sums[:-1], counts)
        if self.judge.objective.is_per_target and counts["chosen_targets"]:
            metrics["token_accuracy"] = sums[-1] / counts["chosen_targets"]
        return metrics

    def evaluate(self, shares: Iterable[Share], advance: Advance) -> dict[str, float]:
        """The metrics of all the shares, and those of each named set as `METRIC/NAME`."""
        zeros = torch.zeros(len(self.judge.objective.counts) + 1, dtype=torch.float64, device=self._device)
        sums: dict[str | None, torch.Tensor] = defaultdict(zeros.clone)
        counts: dict[str | None, Counter[Count]] = defaultdict(Counter)
        for share in shares:
            work, hits = self.divide(share), list[torch.Tensor]()
            scores = self._scored(work.cut, advance, self._baseline(work.share, advance), on_hits=hits.append)
            for name in dict.fromkeys([None, share.set_name]):
                sums[name] += self._sums(scores, hits)
                counts[name].update(work.counts)
        metrics: dict[str, float] = {}
        for name, own in sums.items():
            found = self.metrics(self._ranks.gather(*own.tolist()).sum(dim=1).tolist(), counts[name])
            metrics |= {f"{key}/{name}" if name else key: value for key, value in found.items()}
        return metrics

    @torch.no_grad()
    def likeliest(self, examples: list[Example], advance: Advance) -> list[list[int]]:
        """The model's choice for each of their targets. Workers that share passes give the same examples."""
        agreed, found = self._agreed([[(CHOSEN, one)] for one in examples]), dict[int, list[int]]()

        def batch(group: list[int]) -> MicroBatch:
            plain = self._batch(agreed.sides(group), [])
            counts = [len(self._framing.targets(examples[at].labels)) for at in group]

            def take(ids: torch.Tensor) -> None:
                parts = (plain.part.whole(ids) if plain.part else ids).split(counts)
                found.update(zip(group, (part.tolist() for part in parts), strict=True))

            return dataclasses.replace(plain, on_likeliest=take)

        self._set_training(False)
        for fed, _ in self._batches(agreed, batch, advance, []):
            self._assembly.backend.forward(fed)
            advance()
        return [found[at] for at in range(len(examples))]

    def add_to_reference(self, share: Share, advance: Advance) -> None:
        """Scores, with the weights as they are, all that the share will ask the reference for."""
        share = self._of_the_group(share)
        wanted = [*(list(one.sides().items()) for one in share.examples), *self._for_baseline(share)]
        lacks = torch.tensor([not all(one in self._reference for _, one in sides) for sides in wanted])
        if self._degree > 1:  # a group runs one pass, even if a member could not read what another could
            first = self._ranks.rank - self._ranks.rank % self._degree
            lacks = torch.stack(self._ranks.each(lacks)[first : first + self._degree]).any(dim=0)
        agreed = self._agreed(list(itertools.compress(wanted, lacks.tolist())))
        logps = self._scored(agreed, advance, with_reference=False).logps.tolist()
        for (_, sequence), logp in zip(agreed.sides(), logps, strict=True):
            self._reference.add(sequence, logp)

    def _sums(self, scores: Scores, hits: list[torch.Tensor]) -> torch.Tensor:
        """Workers that share a pass all have its scores, but each only its own hits."""
        sums = self.judge.sums(scores) * self._speaks_for_its_group
        return torch.cat([sums, torch.stack(hits).sum(dtype=sums.dtype)[None] if hits else sums.new_zeros(1)])

    def _of_the_group(self, share: Share) -> Share:
        """Workers that share their passes need the same examples, so the step is dealt out again."""
        if self._degree == 1:
            return share
        step = self._ranks.whole_step(share)
        dealt = dealt_to_groups([len(one.input_ids) for one in step], self._ranks.count // self._degree)
        positions = dealt[self._ranks.rank // self._degree]
        return Share([step[at] for at in positions], positions, share.batch_size)

    def _baseline(self, share: Share, advance: Advance) -> float:
        if not self.judge.objective.uses_baseline:
            return 0.0
        gains = self._scored(self._agreed(self._for_baseline(share)), advance).gains
        total, count = self._ranks.gather(gains.sum().item(), len(gains)).sum(dim=1).tolist()
        return float(total / count)

    def _for_baseline(self, share: Share) -> list[Sides]:
        if not self.judge.objective.uses_baseline:
            return []
        once = share if self._speaks_for_its_group else Share([], [], share.batch_size)
        step, sequences = self._ranks.whole_step(once), self.judge.objective.baseline_sequences
        limit = self._assembly.sequence_limit
        return [[(CHOSEN, one) for one in sequences(step, position, limit)] for position in share.positions]

    @torch.no_grad()
    def _scored(
        self,
        agreed: _Cut,
        advance: Advance,
        baseline: float = 0.0,
        with_reference: bool = True,
        on_hits: Callable[[torch.Tensor], None] | None = None,
    ) -> Scores:
        def batch(group: list[int]) -> MicroBatch:
            return dataclasses.replace(self._batch(agreed.sides(group), []), on_hits=on_hits)

        self._set_training(False)
        losses = [torch.zeros(0, device=self._device)]
        for fed, real in self._batches(agreed, batch, advance, []):
            losses += [self._assembly.backend.forward(fed)[1]] * real
            advance()
        return self.judge.scores(
            torch.cat(losses), self.judge.facts(agreed.sides(), with_reference), baseline
        )

    def _set_training(self, training: bool) -> None:
        if self._assembly.model.training != training:  # it walks every module
            self._assembly.model.train(training)

    def _agreed(self, examples: list[Sides]) -> _Cut:
        own = self._cut(examples)
        return dataclasses.replace(own, passes=int(self._ranks.gather(own.passes).max()))

    def _cut(self, examples: list[Sides]) -> _Cut:
        assembly, arrangement = self._assembly, self._assembly.model.path.arrangement
        sizes = [[self._tokens(one) for _, one in sides] for sides in examples]
        lengths = [sum(each) if arrangement == "packed" else max(each) * len(each) for each in sizes]
        budget, step = assembly.budget.micro_batch_tokens * self._degree, 2 * self._degree
        if self._degree > 1:  # each sequence is padded to whole pieces
            lengths = [sum(size + -size % step for size in each) for each in sizes]
        fitting = min(len(lengths), budget // max(lengths, default=1))
        if assembly.allows_lanes and (lanes := lane_count(fitting)) > 1:
            return _Cut(examples, cut_for_lanes(lengths, budget, lanes), 1)
        groups = cut(lengths, arrangement, budget)
        return _Cut(examples, [groups], len(groups))

    def _batches(
        self,
        agreed: _Cut,
        batch: Callable[[list[int]], MicroBatch],
        advance: Advance,
        filler_seeds: list[str],
    ) -> Iterator[tuple[MicroBatch | Lanes, bool]]:
        """What each pass is fed, and whether it counts. Each is made while the device runs the one before."""
        if len(agreed.lanes) > 1:
            yield Lanes([list(map(batch, lane)) for lane in agreed.lanes], advance), True
        else:
            yield from ((batch(group), True) for group in agreed.lanes[0])
        for _ in range(agreed.passes - (1 if len(agreed.lanes) > 1 else len(agreed.lanes[0]))):
            yield self._batch([(CHOSEN, _FILLER)], filler_seeds), False

    def _batch(self, sides: Sides, seeds: list[str]) -> MicroBatch:
        return self._assembly.model.batch([one for _, one in sides], self._device, seeds)

    def _tokens(self, sequence: Example) -> int:
        return self._framing.tokens(len(sequence.input_ids), len(sequence.labels))

    def _hash(self, example: Example) -> int:
        ids = self._framing.fed(example)
        return int.from_bytes(hashlib.sha256(ids.astype("<i8").tobytes()).digest()[:7], "little")


def squared_norm(tensors: list[torch.Tensor]) -> torch.Tensor:
    """In fp64. A CPU adds in a row, where fp32 would lose a large tensor's terms; a GPU adds in a tree."""
    if tensors[0].is_cpu:
        pieces = (piece for tensor in tensors for piece in tensor.split(_SUMMED_AT_ONCE))
        norms = [torch.linalg.vector_norm(piece, dtype=torch.float64) for piece in pieces]
    else:
        norms = list(torch._foreach_norm(tensors))
    return torch.stack(norms).double().square().sum()
