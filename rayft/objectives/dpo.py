"""Direct preference optimisation (Rafailov et al., 2023)."""

import torch

from rayft.objectives.objective import Scores
from rayft.objectives.preference import Pairwise, logistic_loss, margins


class Dpo(Pairwise):
    uses_reference = True

    def losses(self, scores: Scores) -> torch.Tensor:
        return logistic_loss(self.beta * margins(scores.gains), self.settings.label_smoothing)
