"""What the data side hands to the engine."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

IGNORED = -100
# An example of preference data holds one or two sequences. Each follows one of these, in place of an id.
CHOSEN, REJECTED = -1, -2
_SPARE_TOKENS = 16


@dataclass(frozen=True)
class Example:
    """Token ids as transformers takes them.

    For a causal model `labels` is aligned with `input_ids`, with IGNORED where there is no loss. For an
    encoder-decoder model `input_ids` is the source and `labels` the target, each with its own length.
    """

    input_ids: np.ndarray
    labels: np.ndarray

    @classmethod
    def judged(cls, chosen: "Example | None", rejected: "Example | None") -> "Example":
        """One example of a preferred and a rejected sequence, each with its prompt. One may be absent."""
        sides = [(mark, side) for mark, side in ((CHOSEN, chosen), (REJECTED, rejected)) if side is not None]
        return cls(
            np.concatenate([np.append(mark, side.input_ids) for mark, side in sides]),
            np.concatenate([np.append(IGNORED, side.labels) for _, side in sides]),
        )

    def sides(self) -> dict[int, "Example"]:
        """Its sequences, by CHOSEN and REJECTED. A supervised example is its own chosen one."""
        if self.input_ids[0] >= 0:
            return {CHOSEN: self}
        marks = np.flatnonzero(self.input_ids < 0).tolist()
        return {
            int(self.input_ids[at]): Example(self.input_ids[at + 1 : end], self.labels[at + 1 : end])
            for at, end in zip(marks, [*marks[1:], None], strict=True)
        }


@dataclass(frozen=True)
class Share:
    """One rank's part of a global batch. It is empty when the batch has fewer examples than ranks."""

    examples: list[Example]
    positions: list[int]  # each example's place in the global batch
    batch_size: int  # examples in the global batch
    set_name: str | None = None  # of the evaluation set that the whole batch is from


@dataclass(frozen=True)
class Question:
    """An example's last answer, and all that prompts it."""

    prompt: list[int]
    expected: list[int]

    @property
    def limit(self) -> int:
        """Longer than the expected answer, so that a wrong one can be read too."""
        return 2 * len(self.expected) + _SPARE_TOKENS


class Feed(Protocol):
    """One rank's view of the data. Every rank gets the same number of shares."""

    def train_shares(self, first_step: int, last_step: int) -> Iterator[Share]:
        """A share for each step in the range, both ends included. Steps count from 1."""

    def eval_shares(self) -> Iterator[Share]:
        """Shares that together, over all ranks, hold each evaluation example once."""
