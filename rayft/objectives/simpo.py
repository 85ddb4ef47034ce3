"""Simple preference optimisation (Meng et al., 2024): mean log-probabilities, and no reference."""

import torch

from rayft.objectives.objective import Scores
from rayft.objectives.preference import Pairwise, logistic_loss, margins


class Simpo(Pairwise):
    usual_beta = 2.0

    def losses(self, scores: Scores) -> torch.Tensor:
        logits = self.beta * margins(scores.mean_logps) - self.settings.gamma
        return logistic_loss(logits, self.settings.label_smoothing)
