"""Forward and backward passes over a share, with the same number of them on every rank."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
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
_SUMMED_AT_ONCE = 1 << 18


@dataclass(frozen=True)
class Work:
    """A global batch as one rank runs it."""

    share: Share
    lanes: list[list[list[int]]]  # the groups of each, as places in the share; lanes make one pass together
    passes: int  # of every rank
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
        table = torch.zeros(2 + ranks.count + share.batch_size, dtype=torch.int64)
        totals, pass_counts, hashes = table.split([2, ranks.count, share.batch_size])
        totals[0], totals[1] = sum(lengths), sum(targets)
        pass_counts[ranks.rank] = _pass_count(cuts)
        hashes[share.positions] = torch.tensor([self._hash(one) for one in examples], dtype=torch.int64)
        ranks.sum(table)
        digest = hashlib.sha256(hashes.numpy().astype("<i8").tobytes()).hexdigest()[:16]
        tokens, target_tokens = totals.tolist()
        return Work(share, cuts, int(pass_counts.max()), share.batch_size, tokens, target_tokens, digest)

    def accumulate(
        self, work: Work, loss_scale: float, advance: Callable[[], None], seed: str
    ) -> torch.Tensor:
        """Accumulate the scaled gradient of the mean loss, without waiting for the device.

        Returns this rank's parts of that loss and of the true gradient's squared norm.
        """
        backend, placement = self._assembly.backend, self._assembly.placement
        self._set_training(True)
        weight = loss_scale * self._ranks.count / work.target_tokens  # the backends average over ranks
        loss_sum = torch.zeros((), dtype=torch.float64, device=placement.device)
        for number, (batch, real) in enumerate(self._batches(work, advance, seed), start=1):
            loss, token_losses = backend.forward(batch, weight if real else 0.0)
            backend.backward(loss, last=number == work.passes)
            if real:
                loss_sum += token_losses.sum(dtype=torch.float64)
            del loss, token_losses  # the spent graph would split the heap that the next pass needs
            advance()
        squares = (
            squared_norm(backend.gradients()) if placement.in_first_replica else torch.zeros_like(loss_sum)
        )
        squares = squares.to(placement.device, non_blocking=True)
        return torch.stack([loss_sum / work.target_tokens, squares / loss_scale**2])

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

    def _batches(
        self, work: Work, advance: Callable[[], None], seed: str | None = None
    ) -> Iterator[tuple[MicroBatch | Lanes, bool]]:
        """What each pass is fed, and whether it counts. Each is made while the device runs the one before."""
        model, device, share = self._assembly.model, self._assembly.placement.device, work.share

        def batch(group: list[int]) -> MicroBatch:
            seeds = [f"{seed}/{share.positions[at]}" for at in group] if seed else []
            return model.batch([share.examples[at] for at in group], device, seeds)

        if len(work.lanes) > 1:
            yield Lanes([list(map(batch, lane)) for lane in work.lanes], advance), True
        else:
            yield from ((batch(group), True) for group in work.lanes[0])
        for _ in range(work.passes - _pass_count(work.lanes)):
            yield model.batch([_FILLER], device, [seed] if seed else []), False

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


def _pass_count(lanes: list[list[list[int]]]) -> int:
    return len(lanes[0]) if len(lanes) == 1 else 1
