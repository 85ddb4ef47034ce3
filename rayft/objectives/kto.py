"""Kahneman-Tversky optimisation (Ethayarajh et al., 2024): each answer is good or bad by itself."""

from collections.abc import Mapping

import numpy as np
import torch

from rayft.batch import IGNORED, Example, Sequence
from rayft.objectives.objective import Divisor
from rayft.objectives.preference import PreferenceObjective
from rayft.objectives.scored import Scored


class Kto(PreferenceObjective):
    divisors: Mapping[str, Divisor] = {"loss": "sequences", "kl": "sequences", **PreferenceObjective.divisors}
    examples = "labelled"
    settings_used = (*PreferenceObjective.settings_used, "desirable_weight", "undesirable_weight")
    uses_reference = True
    uses_baseline = True

    def sums(self, scored: Scored) -> dict[str, torch.Tensor]:
        settings, drift = self.settings, max(scored.baseline, 0.0)
        ahead = self.beta * (scored.log_ratios - drift)
        losses = torch.where(
            scored.is_chosen,
            settings.desirable_weight * (-ahead).sigmoid(),
            settings.undesirable_weight * ahead.sigmoid(),
        )
        return {"loss": losses.sum(), "kl": losses.new_full((), drift * len(losses))} | super().sums(scored)

    def baseline_sequences(self, step: list[Example], position: int, limit: int) -> list[Sequence]:
        """Its prompt before each answer of the next example, which shows how far the model has drifted."""
        own = step[position][0]
        prompt = own.input_ids[: _answer_start(own)]
        return [
            Sequence(
                np.concatenate([prompt, other.input_ids[_answer_start(other) :]])[:limit],
                np.concatenate([np.full_like(prompt, IGNORED), other.labels[_answer_start(other) :]])[:limit],
                images=own.images,
            )
            for other in step[(position + 1) % len(step)]
        ]


def _answer_start(sequence: Sequence) -> int:
    return 1 + int(np.argmax(sequence.labels[1:] != IGNORED))  # nothing predicts the first token
