"""What the objectives on preferred and rejected answers share. Their metrics have TRL's names."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import ClassVar

import torch
from torch.nn import functional

from rayft.batch import ExampleKind
from rayft.objectives.objective import Divisor, Objective
from rayft.objectives.scored import Scored

_TIE = 1e-5  # of the log-probabilities: at the first step every margin is zero, but for rounding


class PreferenceObjective(Objective):
    divisors: Mapping[str, Divisor] = {
        "nll_loss": "chosen_targets",
        "rewards/chosen": "chosen",
        "rewards/rejected": "rejected",
        "logps/chosen": "chosen",
        "logps/rejected": "rejected",
    }
    examples: ClassVar[ExampleKind] = "pairs"
    most_sequences = 2
    settings_used: ClassVar[tuple[str, ...]] = ("beta", "sft_weight")
    lora_lr, full_lr = 1e-5, 1e-6
    usual_beta: ClassVar[float] = 0.1

    @property
    def beta(self) -> float:
        return self.settings.beta or self.usual_beta

    @property
    def coefficients(self) -> dict[str, float]:
        return {"loss": 1.0, "nll_loss": self.settings.sft_weight}

    def logprobs(self, scored: Scored) -> torch.Tensor:
        return scored.logprobs if self.uses_reference else scored.mean_logprobs

    def rewards(self, scored: Scored) -> torch.Tensor:
        return self.beta * (scored.log_ratios if self.uses_reference else scored.mean_logprobs)

    def sums(self, scored: Scored) -> dict[str, torch.Tensor]:
        sums = {"nll_loss": -(scored.logprobs * scored.is_chosen).sum()}
        for name, values in (("rewards", self.rewards(scored)), ("logps", self.logprobs(scored))):
            sums[f"{name}/chosen"] = (values * scored.is_chosen).sum()
            sums[f"{name}/rejected"] = (values * ~scored.is_chosen).sum()
        return sums

    def metrics(self, means: dict[str, float]) -> dict[str, float]:
        metrics = super().metrics(means)
        if {"rewards/chosen", "rewards/rejected"} <= means.keys():
            metrics["rewards/margins"] = means["rewards/chosen"] - means["rewards/rejected"]
        return metrics


class Pairwise(PreferenceObjective):
    """Each example is a chosen sequence and then a rejected one."""

    divisors: Mapping[str, Divisor] = {
        "loss": "chosen",
        "rewards/accuracies": "chosen",
        **PreferenceObjective.divisors,
    }

    @abstractmethod
    def losses(self, scored: Scored) -> torch.Tensor:
        """Of each pair."""

    def sums(self, scored: Scored) -> dict[str, torch.Tensor]:
        wins = margins(self.rewards(scored)) > _TIE * self.beta * self.logprobs(scored)[::2].abs()
        own = {"loss": self.losses(scored).sum(), "rewards/accuracies": wins.sum().to(scored.logprobs.dtype)}
        return own | super().sums(scored)


def margins(values: torch.Tensor) -> torch.Tensor:
    return values[::2] - values[1::2]


def logistic_loss(logits: torch.Tensor, smoothing: float = 0.0) -> torch.Tensor:
    return -(1 - smoothing) * functional.logsigmoid(logits) - smoothing * functional.logsigmoid(-logits)
