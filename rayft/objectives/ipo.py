"""Identity preference optimisation (Azar et al., 2023): a margin for each token, aimed at a fixed value."""

import torch

from rayft.objectives.objective import Scores
from rayft.objectives.preference import Pairwise, margins


class Ipo(Pairwise):
    uses_reference = True

    def losses(self, scores: Scores) -> torch.Tensor:
        return (margins(scores.gains / scores.lengths) - 1 / (2 * self.beta)).square()
