"""Group relative policy optimisation (Shao et al., 2024), with one update for each step's samples.

The weights that are updated are those that sampled, so PPO's clipping would never act, and is left out.
"""

from collections.abc import Mapping

import numpy as np
import torch

from rayft.batch import Sequence
from rayft.config.sections import ObjectiveConfig
from rayft.objectives.objective import Divisor, Objective
from rayft.objectives.scored import Scored

_HIGHEST_RATIO = 2.0  # of a token's probability in training to that in the sampler
_LEAST_SPREAD = 1e-4  # TRL's


class Grpo(Objective):
    divisors: Mapping[str, Divisor] = {
        "loss": "chosen_targets",
        "sampling/sampling_logp_difference/mean": "computed_targets",
        "sampling/importance_sampling_ratio/mean": "computed_targets",
    }
    examples = "prompts"
    settings_used = ("beta", "scale_rewards")
    uses_rewards = True
    lora_lr, full_lr = 1e-5, 1e-6

    @classmethod
    def for_settings(cls, settings: ObjectiveConfig) -> type[Objective]:
        return GrpoWithKl if settings.beta else Grpo

    def advantages(self, rewards: np.ndarray) -> np.ndarray:
        known = np.ma.masked_invalid(rewards)
        differs = known.max(axis=1, keepdims=True) > known.min(axis=1, keepdims=True)
        # Exactly zero in a group of equal rewards, whose mean may be off by rounding.
        ahead = (known - known.mean(axis=1, keepdims=True)) * differs
        if self.settings.scale_rewards != "none":
            axis = 1 if self.settings.scale_rewards == "group" else None
            ahead = ahead / (known.std(axis=axis, ddof=1, keepdims=True) + _LEAST_SPREAD)
        return np.asarray(np.ma.filled(ahead, 0.0))

    def has_gradient(self, sequence: Sequence) -> bool:
        return bool(self.own_loss or self.uses_reference or sequence.values["advantage"].any())

    def sums(self, scored: Scored) -> dict[str, torch.Tensor]:
        mismatch = scored.token_logprobs.detach() - scored.token_values("sampler_logprobs")
        ratios = mismatch.exp().clamp(max=_HIGHEST_RATIO)
        return {
            "loss": -(scored.token_values("advantage") * ratios * _likelihood_ratios(scored)).sum(),
            "sampling/sampling_logp_difference/mean": mismatch.abs().sum(),
            "sampling/importance_sampling_ratio/mean": ratios.sum(),
        }


class GrpoWithKl(Grpo):
    """Adds `beta` times the divergence from the model as the run began."""

    divisors: Mapping[str, Divisor] = {**Grpo.divisors, "kl": "chosen_targets"}
    uses_reference = True

    @property
    def coefficients(self) -> dict[str, float]:
        return {"loss": 1.0, "kl": self.settings.beta or 0.0}

    def sums(self, scored: Scored) -> dict[str, torch.Tensor]:
        behind = scored.token_values("reference_logprobs") - scored.token_logprobs
        return super().sums(scored) | {"kl": ((behind.expm1() - behind) * _likelihood_ratios(scored)).sum()}


def _likelihood_ratios(scored: Scored) -> torch.Tensor:
    """All are 1. Their gradient says that the weights also decide which tokens are drawn."""
    return (scored.token_logprobs - scored.token_logprobs.detach()).exp()
