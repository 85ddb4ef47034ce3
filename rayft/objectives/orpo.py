"""Odds-ratio preference optimisation (Hong et al., 2024): supervised tuning, plus a term for the odds."""

import torch

from rayft.objectives.objective import Scores
from rayft.objectives.preference import Pairwise, logistic_loss, margins


class Orpo(Pairwise):
    @property
    def weights(self) -> dict[str, float]:
        return {"loss": 1.0, "nll_loss": 1.0 + self.settings.sft_weight}

    def losses(self, scores: Scores) -> torch.Tensor:
        logps = scores.mean_logps.clamp(max=-1e-30)  # a certain answer's odds would be infinite
        return self.beta * logistic_loss(margins(logps - (-logps.expm1()).log()))
