"""Kahneman-Tversky optimisation (Ethayarajh et al., 2024): each answer is good or bad by itself."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np
import torch

from rayft.batch import IGNORED, Example
from rayft.objectives.objective import Count, Scores
from rayft.objectives.preference import Preference


class Kto(Preference):
    counts: ClassVar[Mapping[str, Count]] = {"loss": "sequences", "kl": "sequences", **Preference.counts}
    uses_reference = True
    uses_baseline = True

    def sums(self, scores: Scores) -> dict[str, torch.Tensor]:
        settings, drift = self.settings, max(scores.baseline, 0.0)
        ahead = self.beta * (scores.gains - drift)
        losses = torch.where(
            scores.is_chosen,
            settings.desirable_weight * (-ahead).sigmoid(),
            settings.undesirable_weight * ahead.sigmoid(),
        )
        return {"loss": losses.sum(), "kl": losses.new_full((), drift * len(losses))} | super().sums(scores)

    def baseline_sequences(self, step: Sequence[Example], position: int, limit: int) -> list[Example]:
        """Its prompt before each answer of the next example, which shows how far the model has drifted."""
        own = next(iter(step[position].sides().values()))
        prompt = own.input_ids[: _answer_start(own)]
        return [
            Example(
                np.concatenate([prompt, other.input_ids[_answer_start(other) :]])[:limit],
                np.concatenate([np.full_like(prompt, IGNORED), other.labels[_answer_start(other) :]])[:limit],
            )
            for other in step[(position + 1) % len(step)].sides().values()
        ]


def _answer_start(sequence: Example) -> int:
    return 1 + int(np.argmax(sequence.labels[1:] != IGNORED))  # nothing predicts the first token
