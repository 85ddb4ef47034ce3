"""What an objective is given: sequences, with the log-probability of each of their targets."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

from rayft.batch import Sequence


@dataclass(frozen=True)
class Scored:
    """The sequences of some whole examples, in order. No property waits for the device."""

    sequences: list[Sequence]
    target_ids: list[np.ndarray]
    # For each target, end to end.
    token_logprobs: torch.Tensor
    token_weights: torch.Tensor | None
    # For each sequence.
    lengths: torch.Tensor  # how many targets it has
    is_chosen: torch.Tensor
    reference_logprobs: torch.Tensor  # as `logprobs`, under the run's policy at step 0, if that is asked for
    baseline: float  # the step's mean log-ratio on the objective's `baseline_sequences`
    to_device: Callable[[np.ndarray], torch.Tensor]  # without waiting for it
    token_divergences: torch.Tensor | None = None  # from a teacher, for each target

    @classmethod
    def of(
        cls,
        sequences: list[Sequence],
        target_ids: list[np.ndarray],
        baseline: float,
        to_device: Callable[[np.ndarray], torch.Tensor],
    ) -> "Scored":
        """They have no log-probabilities yet."""
        statistics, weights = [], []
        for sequence, ids in zip(sequences, target_ids, strict=True):
            weights.append(np.ones(len(ids)) if sequence.weights is None else sequence.weights)
            reference = (sequence.values.get("reference_logprobs", 0) * weights[-1]).sum()
            statistics.append((len(ids), sequence.is_chosen is not False, reference))
        lengths, is_chosen, references = to_device(np.array(statistics, np.float64).reshape(-1, 3)).T
        is_weighted = any(sequence.weights is not None for sequence in sequences)
        on_device = to_device(np.concatenate(weights)) if is_weighted else None
        return cls(
            sequences,
            target_ids,
            lengths[:0],
            on_device,
            lengths,
            is_chosen.bool(),
            references,
            baseline,
            to_device,
        )

    def with_logprobs(self, token_logprobs: torch.Tensor) -> "Scored":
        return dataclasses.replace(self, token_logprobs=token_logprobs)

    def token_values(self, name: str) -> torch.Tensor:
        """The sequences' values of that name, as `token_logprobs`."""
        parts = [np.empty(0), *(one.values[name] for one in self.sequences)]
        return self.to_device(np.concatenate(parts, dtype=np.float64))

    @functools.cached_property
    def logprobs(self) -> torch.Tensor:
        """Each sequence's weighted sum, in fp64."""
        values = self.token_logprobs.double()
        values = values if self.token_weights is None else values * self.token_weights
        ends = functional.pad(self.lengths.long().cumsum(0), (1, 0))
        return functional.pad(values.cumsum(0), (1, 0)).index_select(0, ends).diff()

    @property
    def divergence(self) -> torch.Tensor:
        """The targets' weighted sum."""
        if self.token_divergences is None:
            return self.logprobs.new_zeros(())
        return self.with_logprobs(self.token_divergences).logprobs.sum()

    @property
    def log_ratios(self) -> torch.Tensor:
        return self.logprobs - self.reference_logprobs

    @property
    def mean_logprobs(self) -> torch.Tensor:
        return self.logprobs / self.lengths
