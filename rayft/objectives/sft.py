"""Supervised tuning and pretraining: the mean loss of the targets."""

import torch

from rayft.config.sections import ObjectiveConfig
from rayft.objectives.objective import Objective
from rayft.objectives.own_loss import OwnLoss
from rayft.objectives.scored import Scored


class Sft(Objective):
    is_linear = True
    reports_token_accuracy = True

    def __init__(self, settings: ObjectiveConfig, own_loss: OwnLoss | None = None) -> None:
        self.divisors = dict.fromkeys(["loss", "nll_loss"] if own_loss else ["loss"], "chosen_targets")
        super().__init__(settings, own_loss)

    def sums(self, scored: Scored) -> dict[str, torch.Tensor]:
        return dict.fromkeys(("loss", "nll_loss"), -scored.logprobs.sum())
