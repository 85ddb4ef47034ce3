"""What the data side hands to the engine: sequences, examples, and one rank's part of a batch."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol

import numpy as np

IGNORED = -100


@dataclass(frozen=True)
class Image:
    """An image's file, still compressed: at hand, or stored. Two are equal if their bytes are."""

    digest: str  # SHA-256
    uri: str = field(default="", compare=False)  # of a file with those bytes, if there is one
    content: bytes | None = field(default=None, compare=False, repr=False)

    @classmethod
    def of(cls, content: bytes, uri: str = "") -> "Image":
        return cls(hashlib.sha256(content).hexdigest(), uri, content)

    def as_reference(self) -> "Image":
        """Without its bytes, if they can be read again."""
        return Image(self.digest, self.uri) if self.uri else self


@dataclass(frozen=True)
class Prompt:
    """A row of data as something to answer."""

    ids: list[int]  # rendered as in training, up to where the answer begins
    content: str | list[dict[str, Any]]  # messages if the row has messages, and else text
    answer: str | None = None  # the row's own
    columns: dict[str, Any] = field(default_factory=dict)  # the whole row, in JSON's types
    place: str = ""  # its file and line
    set_name: str | None = None  # of its evaluation set
    images: tuple[Image, ...] = ()  # in the order of their tokens in `ids`


@dataclass(frozen=True)
class Sequence:
    """Token ids as transformers takes them. A *target* is a label that is not IGNORED.

    For a causal model `labels` is aligned with `input_ids`. For an encoder-decoder model `input_ids` is the
    source and `labels` the answer, each with its own length.
    """

    input_ids: np.ndarray
    labels: np.ndarray
    is_chosen: bool | None = None  # in preference data, whether it is a good answer
    weights: np.ndarray | None = None  # each target's weight in the loss, if not 1
    values: Mapping[str, np.ndarray] = field(default_factory=dict)  # for each target: `reference_logprobs`
    prompt: Prompt | None = None  # in data that is prompts. The ids are then its ids, and none is a target
    images: tuple[Image, ...] = ()  # in the order of their tokens in `input_ids`

    def with_values(self, name: str, values: np.ndarray) -> "Sequence":
        return replace(self, values={**self.values, name: values})


# The unit of a step's batch: one sequence, or a chosen and a rejected one. They share a micro-batch.
Example = tuple[Sequence, ...]
# What an objective learns from: sequences, pairs, answers that are each labelled good or bad, or prompts.
ExampleKind = Literal["sequences", "pairs", "labelled", "prompts"]


@dataclass(frozen=True)
class RankBatch:
    """One rank's part of a global batch. It is empty when the batch has fewer examples than ranks."""

    examples: list[Example]
    positions: list[int]  # each example's place in the global batch
    batch_size: int  # examples in the global batch
    set_name: str | None = None  # of the evaluation set that the whole batch is from


class Feed(Protocol):
    """One rank's view of the data. Every rank gets the same number of batches."""

    def train_batches(self, first_step: int, last_step: int) -> Iterator[RankBatch]:
        """A batch for each step in the range, both ends included. Steps count from 1."""

    def eval_batches(self) -> Iterator[RankBatch]:
        """Batches that together, over all ranks, hold each evaluation example once."""


# On disk, and in a step's `batch_digest`, an example is one row of ids. There each sequence of preference
# data follows one of these marks.
CHOSEN_MARK, REJECTED_MARK = -1, -2


def as_row(example: Example) -> Sequence:
    if example[0].is_chosen is None:
        return example[0]
    marks = [CHOSEN_MARK if one.is_chosen else REJECTED_MARK for one in example]
    return Sequence(
        np.concatenate([np.append(mark, one.input_ids) for mark, one in zip(marks, example, strict=True)]),
        np.concatenate([np.append(IGNORED, one.labels) for one in example]),
    )


def from_row(ids: np.ndarray, labels: np.ndarray) -> Example:
    if ids[0] >= 0:
        return (Sequence(ids, labels),)
    marks = np.flatnonzero(ids < 0).tolist()
    return tuple(
        Sequence(ids[at + 1 : end], labels[at + 1 : end], bool(ids[at] == CHOSEN_MARK))
        for at, end in zip(marks, [*marks[1:], None], strict=True)
    )


def image_hashes(sequence: Sequence) -> bytes:
    """Its ids do not tell one image from another, so whatever identifies a sequence adds these."""
    return bytes.fromhex("".join(image.digest for image in sequence.images))
