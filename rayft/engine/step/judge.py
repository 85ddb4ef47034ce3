"""From the losses of single targets to what the objective makes of them, without waiting for the device."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch.nn import functional

from rayft.batch import CHOSEN, Example
from rayft.engine.step.reference import Reference
from rayft.framing import Framing
from rayft.models.forward.collate import moved
from rayft.objectives.objective import Count, Objective, Scores

Sides = Sequence[tuple[int, Example]]  # sequences, each after CHOSEN or REJECTED
COUNTS: tuple[Count, ...] = ("chosen", "rejected", "sequences", "chosen_targets")


class Judge:
    def __init__(self, objective: Objective, reference: Reference, framing: Framing, device: torch.device):
        self.objective = objective
        self._reference, self._framing, self._device = reference, framing, device

    def counts(self, sides: Sides) -> list[int]:
        """As in COUNTS."""
        chosen = [len(self._framing.targets(one.labels)) for mark, one in sides if mark == CHOSEN]
        return [len(chosen), len(sides) - len(chosen), len(sides), sum(chosen)]

    def facts(self, sides: Sides, with_reference: bool = True) -> torch.Tensor:
        """What `scores` needs to know of them, on the device."""
        looks_up = with_reference and self.objective.uses_reference
        rows = [
            (len(self._framing.targets(one.labels)), mark == CHOSEN, self._reference[one] if looks_up else 0)
            for mark, one in sides
        ]
        return moved(np.array(rows, np.float64).reshape(-1, 3), self._device, torch.float64).T

    def scores(self, losses: torch.Tensor, facts: torch.Tensor, baseline: float = 0.0) -> Scores:
        lengths, is_chosen, reference = facts
        ends = functional.pad(lengths.long().cumsum(0), (1, 0))
        logps = -functional.pad(losses.double().cumsum(0), (1, 0)).index_select(0, ends).diff()
        return Scores(logps, reference, lengths, is_chosen.bool(), baseline)

    def sums(self, scores: Scores) -> torch.Tensor:
        sums = self.objective.sums(scores)
        return torch.stack([sums[name] for name in self.objective.counts])

    def slopes(
        self, facts: torch.Tensor, baseline: float, counts: Mapping[Count, int], losses: torch.Tensor
    ) -> torch.Tensor:
        """How fast the step's loss grows with each target's own."""
        with torch.enable_grad():
            losses = losses.detach().requires_grad_()
            sums = self.objective.sums(self.scores(losses, facts, baseline))
            parts = [
                sums[name] * weight / count
                for name, weight in self.objective.weights.items()
                if weight and (count := counts[self.objective.counts[name]])
            ]
            return torch.autograd.grad(torch.stack(parts).sum(), losses)[0]

    def metrics(self, sums: Sequence[float], counts: Mapping[Count, int]) -> dict[str, float]:
        """From `sums` and `counts`, each added up over all ranks."""
        terms = zip(self.objective.counts.items(), sums, strict=True)
        return self.objective.metrics({name: total / counts[by] for (name, by), total in terms if counts[by]})
