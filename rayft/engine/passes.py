"""Forward and backward passes over a share, with the same number of them on every rank."""

import functools
import hashlib
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from rayft.batch import Example, Share
from rayft.engine.assembly import Assembly
from rayft.engine.micro_batches import cut, cut_for_lanes
from rayft.engine.ranks import Ranks
from rayft.framing import framing_of
from rayft.models.forward.collate import MicroBatch
from rayft.models.forward.lanes import Lanes, lane_count

# Ranks with unequal numbers of passes would hang, so the short ones run this with no weight.
_FILLER = Example(np.array([0, 0]), np.array([0, 0]))


@dataclass(frozen=True)
class Work:
    """A global batch as one rank runs it."""

    lanes: list[list[list[Example]]]  # the groups of each; several lanes make one pass together
    fillers: int
    examples: int
    tokens: int
    target_tokens: int
    digest: str


class Passes:
    def __init__(self, assembly: Assembly, ranks: Ranks) -> None:
        self._assembly = assembly
        self._ranks = ranks
        self._framing = framing_of(assembly.model.model.config)

    def divide(self, share: Share) -> Work:
        """Targets are counted over all ranks first, so that each one weighs the same wherever it runs."""
        examples, ranks = share.examples, self._ranks
        lengths = [self._framing.tokens(len(one.input_ids), len(one.labels)) for one in examples]
        targets = [len(self._framing.targets(one.labels)) for one in examples]
        cuts = self._cut(lengths)
        passes = len(cuts[0]) if len(cuts) == 1 else 1
        table = torch.zeros(2 + ranks.count + share.batch_size, dtype=torch.int64)
        totals, pass_counts, hashes = table.split([2, ranks.count, share.batch_size])
        totals[0], totals[1] = sum(lengths), sum(targets)
        pass_counts[ranks.rank] = passes
        hashes[share.positions] = torch.tensor([self._hash(one) for one in examples], dtype=torch.int64)
        ranks.sum(table)
        lanes = [[[examples[index] for index in group] for group in lane] for lane in cuts]
        digest = hashlib.sha256(hashes.numpy().astype("<i8").tobytes()).hexdigest()[:16]
        return Work(
            lanes, int(pass_counts.max()) - passes, share.batch_size, int(totals[0]), int(totals[1]), digest
        )

    def accumulate(self, work: Work, loss_scale: float, advance: Callable[[], None]) -> tuple[float, float]:
        """Accumulate the scaled gradient of the mean loss. Returns that loss and the true gradient norm."""
        backend, placement = self._assembly.backend, self._assembly.placement
        self._set_training(True)
        weight = loss_scale * self._ranks.count / work.target_tokens  # the backends average over ranks
        loss_sum = torch.zeros((), dtype=torch.float64, device=placement.device)
        batches = self._batches(work, advance)
        for number, (batch, real) in enumerate(batches, start=1):
            loss, token_losses = backend.forward(batch, weight if real else 0.0)
            backend.backward(loss, last=number == len(batches))
            if real:
                loss_sum += token_losses.sum(dtype=torch.float64)
            del loss, token_losses  # the spent graph would split the heap that the next pass needs
            advance()
        norm = (
            torch.nn.utils.get_total_norm(backend.gradients()).item() if placement.in_first_replica else 0.0
        )
        losses, squares = self._ranks.gather(loss_sum.item(), norm * norm).sum(dim=1).tolist()
        return losses / work.target_tokens, math.sqrt(squares) / loss_scale

    @torch.no_grad()
    def evaluate(self, shares: Iterable[Share], advance: Callable[[], None]) -> float:
        self._set_training(False)
        loss_sum, targets = torch.zeros((), dtype=torch.float64, device=self._assembly.placement.device), 0
        for work in map(self.divide, shares):
            targets += work.target_tokens
            for batch, real in self._batches(work, advance):
                token_losses = self._assembly.backend.forward(batch)[1]
                if real:
                    loss_sum += token_losses.sum(dtype=torch.float64)
                advance()
        return self._ranks.gather(loss_sum.item()).sum().item() / targets

    def _set_training(self, training: bool) -> None:
        if self._assembly.model.training != training:  # it walks every module
            self._assembly.model.train(training)

    def _cut(self, lengths: list[int]) -> list[list[list[int]]]:
        assembly, budget = self._assembly, self._assembly.budget.micro_batch_tokens
        fitting = min(len(lengths), budget // max(lengths, default=1))
        if assembly.allows_lanes and (lanes := lane_count(fitting)) > 1:
            return cut_for_lanes(lengths, budget, lanes)
        return [cut(lengths, assembly.model.path.arrangement, budget)]

    def _batches(self, work: Work, advance: Callable[[], None]) -> list[tuple[MicroBatch | Lanes, bool]]:
        """What each pass is fed, and whether it counts."""
        batch = functools.partial(self._assembly.model.batch, device=self._assembly.placement.device)
        lanes = [[batch(group) for group in lane] for lane in work.lanes]
        real: Sequence[MicroBatch | Lanes] = lanes[0] if len(lanes) == 1 else [Lanes(lanes, advance)]
        return [(one, True) for one in real] + [(batch([_FILLER]), False) for _ in range(work.fillers)]

    def _hash(self, example: Example) -> int:
        ids = self._framing.fed(example)
        return int.from_bytes(hashlib.sha256(ids.astype("<i8").tobytes()).digest()[:7], "little")
