"""What an objective declares and computes.

Every term is a sum over the step divided by a count over the step, so none depends on how the step is cut.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar, Literal

import numpy as np
import torch

from rayft.batch import Example, ExampleKind, Sequence
from rayft.config.sections import ObjectiveConfig
from rayft.objectives.own_loss import OwnLoss
from rayft.objectives.scored import Scored

# A count over a step. A supervised example is one chosen sequence, and so is a sample.
# Targets are computed unless their sample is skipped.
Divisor = Literal["chosen", "rejected", "sequences", "chosen_targets", "computed_targets"]


class Objective(ABC):
    examples: ClassVar[ExampleKind] = "sequences"  # given `prompts`, it trains on the model's own samples
    most_sequences: ClassVar[int] = 1  # in an example
    divisors: Mapping[str, Divisor]  # of each of `sums`
    settings_used: ClassVar[tuple[str, ...]] = ()
    uses_reference: ClassVar[bool] = False
    uses_rewards: ClassVar[bool] = False
    uses_baseline: ClassVar[bool] = False
    uses_teacher: ClassVar[bool] = False
    is_reverse_kl: ClassVar[bool] = False  # KL(student || teacher)
    reports_token_accuracy: ClassVar[bool] = False
    # The default learning rates, with LoRA and for all weights.
    lora_lr: ClassVar[float] = 2e-4
    full_lr: ClassVar[float] = 2e-5
    # A loss that is linear in the log-probabilities has a gradient that is known before they are.
    is_linear: bool = False

    def __init__(self, settings: ObjectiveConfig, own_loss: OwnLoss | None = None) -> None:
        """The user's own loss takes the place of the term `loss`, and its divisor."""
        self.settings, self.own_loss = settings, own_loss
        if own_loss:
            self.divisors = {**self.divisors, **dict.fromkeys(own_loss.names, self.divisors["loss"])}
            self.is_linear = False

    @classmethod
    def for_settings(cls, settings: ObjectiveConfig) -> type["Objective"]:
        """A variant, where a setting changes what the objective needs."""
        return cls

    @abstractmethod
    def sums(self, scored: Scored) -> dict[str, torch.Tensor]:
        """The objective's formula."""

    @property
    def coefficients(self) -> dict[str, float]:
        """The means that add up to the loss, and how much each counts."""
        return {"loss": 1.0}

    def metrics(self, means: dict[str, float]) -> dict[str, float]:
        """`loss` and the rest, from the means whose count is not zero."""
        loss = sum(factor * means.get(name, 0.0) for name, factor in self.coefficients.items())
        return {**means, "loss": loss}

    def baseline_sequences(self, step: list[Example], position: int, limit: int) -> list[Sequence]:
        """What the example at that position adds to the baseline, in up to `limit` tokens each."""
        return []

    def advantages(self, rewards: np.ndarray) -> np.ndarray:
        """Of a step's samples, with a row for each prompt. A sample without a reward has NaN."""
        return rewards

    def has_gradient(self, sequence: Sequence) -> bool:
        """False for a sample that adds nothing to the loss, which then needs no pass."""
        return True

    def terms(self, scored: Scored) -> dict[str, torch.Tensor]:
        """Each sum that has a divisor, in their order."""
        sums = self.sums(scored) | (self.own_loss.sums(scored) if self.own_loss else {})
        return {name: sums[name] for name in self.divisors}

    @torch.enable_grad()
    def gradient(self, scored: Scored, counts: Mapping[Divisor, int]) -> torch.Tensor:
        """The gradient of the step's loss by the log-probability of each of these targets."""
        logprobs = scored.token_logprobs.detach().requires_grad_()
        terms = self.terms(scored.with_logprobs(logprobs))
        parts = [
            terms[name] * factor / count
            for name, factor in self.coefficients.items()
            if factor and (count := counts[self.divisors[name]])
        ]
        loss = torch.stack(parts).sum()
        # The user's loss may be a constant for some examples.
        return torch.autograd.grad(loss, logprobs)[0] if loss.requires_grad else torch.zeros_like(logprobs)
