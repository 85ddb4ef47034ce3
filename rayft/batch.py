"""What the data side hands to the engine."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

IGNORED = -100


@dataclass(frozen=True)
class Example:
    """Token ids as transformers takes them.

    For a causal model `labels` is aligned with `input_ids`, with IGNORED where there is no loss. For an
    encoder-decoder model `input_ids` is the source and `labels` the target, each with its own length.
    """

    input_ids: np.ndarray
    labels: np.ndarray


@dataclass(frozen=True)
class Share:
    """One rank's part of a global batch. It is empty when the batch has fewer examples than ranks."""

    examples: list[Example]
    positions: list[int]  # each example's place in the global batch
    batch_size: int  # examples in the global batch


class Feed(Protocol):
    """One rank's view of the data. Every rank gets the same number of shares."""

    def train_shares(self, first_step: int, last_step: int) -> Iterator[Share]:
        """A share for each step in the range, both ends included. Steps count from 1."""

    def eval_shares(self) -> Iterator[Share]:
        """Shares that together, over all ranks, hold each evaluation example once."""
