"""Supervised tuning and pretraining: the mean loss of the targets."""

from collections.abc import Mapping
from typing import ClassVar

import torch

from rayft.objectives.objective import Count, Objective, Scores


class Sft(Objective):
    counts: ClassVar[Mapping[str, Count]] = {"loss": "chosen_targets"}
    is_per_target = True

    def sums(self, scores: Scores) -> dict[str, torch.Tensor]:
        return {"loss": -scores.logps.sum()}
