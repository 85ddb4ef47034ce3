"""From sequences to the tensors of one forward pass."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from rayft.batch import IGNORED, Sequence
from rayft.execution import Arrangement
from rayft.models.forward.attention import Documents
from rayft.models.forward.dropout import token_keys
from rayft.models.forward.head import LossWeights, TeacherLogits

_SHARE_WORTH_REUSING = 0.03  # of the tokens: below it, the copies around attention cost as much


@dataclass(frozen=True)
class OwnTargets:
    """One worker's targets, in a micro-batch that several split."""

    group: Any
    numbers: torch.Tensor  # of this worker's targets, among all of the pass
    count: int

    def whole(self, own: torch.Tensor) -> torch.Tensor:
        """From a value for each of them, the values of all the pass's targets. Every worker must call it."""
        values = own.new_zeros(self.count, *own.shape[1:]).index_copy_(0, self.numbers, own.detach())
        dist.all_reduce(values, group=self.group)
        return values

    def own(self, whole: torch.Tensor) -> torch.Tensor:
        return whole.index_select(0, self.numbers)


@dataclass(frozen=True)
class WithImages:
    """The sequences of a micro-batch in which some have images."""

    sequences: list[Sequence]
    sources: np.ndarray  # in the shape of the ids: each one's place in the sequences, laid end to end, or -1


@dataclass(frozen=True)
class MicroBatch:
    inputs: dict[str, Any]
    positions: torch.Tensor  # where, in the flattened output, each target is predicted
    targets: torch.Tensor
    dropout_keys: torch.Tensor | None = None  # a row for each token of the flattened input
    loss_weights: LossWeights | None = None  # by default each weighs 1
    own_targets: OwnTargets | None = None
    # With one, the divergences are what is weighed and differentiated, and a second column of the losses.
    teacher: TeacherLogits | None = None
    images: WithImages | None = None


def collate(
    sequences: list[Sequence],
    arrangement: Arrangement,
    model: Any,
    device: torch.device,
    reuse_prefixes: bool,
    dropout_seeds: list[str] | None,
) -> MicroBatch:
    """With a seed for each sequence, the batch has keys for dropout. Prefixes must then not be reused."""
    if arrangement == "packed":
        return _packed(sequences, model, device, reuse_prefixes, dropout_seeds)
    if model.config.is_encoder_decoder:
        inputs, labels = _encoder_decoder(sequences, model)
    else:
        inputs = _padded_inputs(sequences)
        labels = _padded([np.append(sequence.labels[1:], IGNORED) for sequence in sequences], IGNORED)
    labels = labels.flatten()
    positions = (labels != IGNORED).nonzero()[:, 0]
    on_device = {name: moved(value, device) for name, value in inputs.items()}
    keys = _keys(dropout_seeds, [inputs["input_ids"].shape[1]] * len(sequences), device)
    return MicroBatch(
        {**on_device, "use_cache": False},
        moved(positions, device),
        moved(labels[positions], device),
        keys,
        images=WithImages(sequences, _padded(sources, -1).numpy())
        if (sources := _sources(sequences))
        else None,
    )


def _sources(sequences: list[Sequence]) -> list[np.ndarray]:
    """Each token's place in the sequences, laid end to end. Without an image none is needed."""
    if not any(one.images for one in sequences):
        return []
    ends = np.cumsum([len(one.input_ids) for one in sequences])
    return np.split(np.arange(ends[-1]), ends[:-1])


def fed_length(sequence: Sequence) -> int:
    """No loss depends on the last target or on what follows it, so those tokens are not fed."""
    return int(np.flatnonzero(sequence.labels != IGNORED)[-1])


def _packed(
    sequences: list[Sequence],
    model: Any,
    device: torch.device,
    reuse_prefixes: bool,
    dropout_seeds: list[str] | None,
) -> MicroBatch:
    lengths = list(map(fed_length, sequences))
    pairs = list(zip(sequences, lengths, strict=True))
    rows = [sequence.input_ids[:length] for sequence, length in pairs]
    ids = np.concatenate(rows, dtype=np.int64)
    indices = np.concatenate([np.arange(length) for length in lengths])
    labels = np.concatenate([sequence.labels[1 : length + 1] for sequence, length in pairs])
    positions = np.flatnonzero(labels != IGNORED)
    targets, documents = labels[positions], Documents(lengths)
    fed: np.ndarray | slice = slice(None)
    if reuse_prefixes:
        places, at_each_place = distinct_tokens(_told_apart(rows, sequences, model))
        if len(places) <= len(ids) * (1 - _SHARE_WORTH_REUSING):
            ids, indices, positions, fed = ids[places], indices[places], at_each_place[positions], places
            documents = Documents(lengths, moved(places, device), moved(at_each_place, device))
    sources = [one[:length] for one, length in zip(_sources(sequences), lengths, strict=False)]
    inputs = {"input_ids": moved(ids[None], device), "position_ids": moved(indices[None], device)}
    return MicroBatch(
        {**inputs, "documents": documents, "use_cache": False},
        moved(positions, device),
        moved(targets, device),
        _keys(dropout_seeds, lengths, device),
        images=WithImages(sequences, np.concatenate(sources)[fed][None]) if sources else None,
    )


def _told_apart(rows: list[np.ndarray], sequences: list[Sequence], model: Any) -> list[np.ndarray]:
    """All images have the same placeholder. Here it is a number of its own for each list of images."""
    numbers = {one.images: -1 - at for at, one in enumerate(sequences)}
    return [
        np.where(row == model.config.image_token_id, numbers[one.images], row.astype(np.int64))
        if one.images
        else row
        for row, one in zip(rows, sequences, strict=True)
    ]


def _keys(seeds: list[str] | None, lengths: list[int], device: torch.device) -> torch.Tensor | None:
    return moved(token_keys(seeds, lengths), device, torch.int32) if seeds else None


def moved(
    values: np.ndarray | torch.Tensor, device: torch.device, dtype: torch.dtype | None = torch.int64
) -> torch.Tensor:
    """Without waiting for the device to finish the pass before, which takes pinned memory."""
    tensor = torch.as_tensor(values, dtype=dtype)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def _encoder_decoder(sequences: list[Sequence], model: Any) -> tuple[dict[str, Any], torch.Tensor]:
    labels = _padded([sequence.labels for sequence in sequences], IGNORED)
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        decoder_ids = model.prepare_decoder_input_ids_from_labels(labels.clone())  # FSMT writes into them
    else:
        start = torch.full_like(labels[:, :1], model.config.decoder_start_token_id)
        decoder_ids = torch.cat([start, labels[:, :-1].clamp(min=0)], dim=1)
    return {**_padded_inputs(sequences), "decoder_input_ids": decoder_ids}, labels


def _padded_inputs(sequences: list[Sequence]) -> dict[str, Any]:
    return {
        "input_ids": _padded([sequence.input_ids for sequence in sequences], 0),
        "attention_mask": _padded([np.ones_like(sequence.input_ids) for sequence in sequences], 0),
    }


def _padded(rows: list[np.ndarray], filler: int) -> torch.Tensor:
    table = np.full((len(rows), max(map(len, rows))), filler, dtype=np.int64)
    for line, row in zip(table, rows, strict=True):
        line[: len(row)] = row
    return torch.from_numpy(table)


def distinct_tokens(rows: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Two tokens are the same if all that leads up to them is.

    With the rows laid end to end: where each distinct token stands, and which one stands at each place.
    """
    rows = [row.astype(np.int64) for row in rows]
    numbers = [np.empty(0, dtype=np.int64)] * len(rows)
    count, before, numbers_before = 0, rows[0][:0], numbers[0]
    # In this order no row has more in common with any earlier row than with the one just before it.
    for index in sorted(range(len(rows)), key=lambda index: rows[index].tobytes()):
        row = rows[index]
        overlap = min(len(row), len(before))
        shared = int(np.argmax(np.append(row[:overlap] != before[:overlap], True)))
        numbers[index] = np.concatenate([numbers_before[:shared], count + np.arange(len(row) - shared)])
        count, before, numbers_before = count + len(row) - shared, row, numbers[index]
    at_each_place = np.concatenate(numbers)
    return np.unique(at_each_place, return_index=True)[1], at_each_place
