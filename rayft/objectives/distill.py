"""Distillation: the divergence between a teacher's distribution and the student's, at each target."""

from collections.abc import Mapping

import torch

from rayft.config.sections import ObjectiveConfig
from rayft.objectives.objective import Divisor, Objective
from rayft.objectives.scored import Scored


class Distill(Objective):
    """On data, the forward KL. The output head computes it, since it takes the whole vocabulary."""

    divisors: Mapping[str, Divisor] = {"loss": "chosen_targets", "nll_loss": "chosen_targets"}
    settings_used = ("teacher", "on_policy")
    uses_teacher = True
    is_linear = True
    reports_token_accuracy = True

    @classmethod
    def for_settings(cls, settings: ObjectiveConfig) -> type[Objective]:
        return OnPolicyDistill if settings.on_policy else Distill

    def sums(self, scored: Scored) -> dict[str, torch.Tensor]:
        return {"loss": scored.divergence, "nll_loss": -scored.logprobs.sum()}

    def gradient(self, scored: Scored, counts: Mapping[Divisor, int]) -> torch.Tensor:
        """For the head, minus a target's divergence takes the place of its log-probability."""
        if self.own_loss:
            return super().gradient(scored, counts)
        weights = (
            torch.ones_like(scored.token_logprobs) if scored.token_weights is None else scored.token_weights
        )
        return -weights.float() / counts[self.divisors["loss"]]


class OnPolicyDistill(Distill):
    """On the student's own samples, the reverse KL."""

    divisors: Mapping[str, Divisor] = {"loss": "chosen_targets"}
    examples = "prompts"
    is_reverse_kl = True
    reports_token_accuracy = False
