"""From examples to the tensors of one forward pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np
import torch

from rayft.batch import IGNORED, Example
from rayft.models.forward.attention import Documents
from rayft.models.forward.dropout import token_keys
from rayft.models.forward.prefixes import distinct_tokens

Arrangement = Literal["packed", "padded", "single"]
_SHARE_WORTH_SHARING = 0.03  # of the tokens: below it, the copies around attention cost as much


class Part(Protocol):
    """One worker's targets, in a pass that several share."""

    def whole(self, own: torch.Tensor) -> torch.Tensor:
        """From a value for each of them, the values of all the pass's targets. Every worker must call it."""

    def own(self, whole: torch.Tensor) -> torch.Tensor: ...


@dataclass(frozen=True)
class MicroBatch:
    inputs: dict[str, Any]
    positions: torch.Tensor  # where, in the flattened output, each target is predicted
    targets: torch.Tensor
    dropout_keys: torch.Tensor | None = None  # a row for each token of the flattened input
    # From each target's loss to its weight, where that depends on the others. By default each weighs 1.
    slopes: Callable[[torch.Tensor], torch.Tensor] | None = None
    part: Part | None = None
    # Is given, on the device, how many of the targets are the model's likeliest token.
    on_hits: Callable[[torch.Tensor], None] | None = None
    on_likeliest: Callable[[torch.Tensor], None] | None = None  # is given that token, for each target


def collate(
    examples: Sequence[Example],
    arrangement: Arrangement,
    model: Any,
    device: torch.device,
    share_prefixes: bool = False,
    dropout_seeds: Sequence[str] = (),
) -> MicroBatch:
    """With a seed for each example, the batch has keys for dropout. Beginnings must then not be shared."""
    if arrangement == "packed":
        return _packed(examples, device, share_prefixes, dropout_seeds)
    if model.config.is_encoder_decoder:
        inputs, labels = _encoder_decoder(examples, model)
    else:
        inputs = _padded_inputs(examples)
        labels = _padded([np.append(example.labels[1:], IGNORED) for example in examples], IGNORED)
    labels = labels.flatten()
    positions = (labels != IGNORED).nonzero()[:, 0]
    on_device = {name: moved(value, device) for name, value in inputs.items()}
    keys = _keys(dropout_seeds, [inputs["input_ids"].shape[1]] * len(examples), device)
    return MicroBatch(
        {**on_device, "use_cache": False}, moved(positions, device), moved(labels[positions], device), keys
    )


def fed_length(example: Example) -> int:
    """No loss depends on the last target or on what follows it, so those tokens are not fed."""
    return int(np.flatnonzero(example.labels != IGNORED)[-1])


def _packed(
    examples: Sequence[Example], device: torch.device, share_prefixes: bool, dropout_seeds: Sequence[str]
) -> MicroBatch:
    lengths = list(map(fed_length, examples))
    pairs = list(zip(examples, lengths, strict=True))
    rows = [example.input_ids[:length] for example, length in pairs]
    ids = np.concatenate(rows, dtype=np.int64)
    indices = np.concatenate([np.arange(length) for length in lengths])
    labels = np.concatenate([example.labels[1 : length + 1] for example, length in pairs])
    positions = np.flatnonzero(labels != IGNORED)
    targets, documents = labels[positions], Documents(lengths)
    if share_prefixes:
        places, at_each_place = distinct_tokens(rows)
        if len(places) <= len(ids) * (1 - _SHARE_WORTH_SHARING):
            ids, indices, positions = ids[places], indices[places], at_each_place[positions]
            documents = Documents(lengths, moved(places, device), moved(at_each_place, device))
    inputs = {"input_ids": moved(ids[None], device), "position_ids": moved(indices[None], device)}
    return MicroBatch(
        {**inputs, "documents": documents, "use_cache": False},
        moved(positions, device),
        moved(targets, device),
        _keys(dropout_seeds, lengths, device),
    )


def _keys(seeds: Sequence[str], lengths: list[int], device: torch.device) -> torch.Tensor | None:
    return moved(token_keys(seeds, lengths), device, torch.int32) if seeds else None


def moved(
    values: np.ndarray | torch.Tensor, device: torch.device, dtype: torch.dtype = torch.int64
) -> torch.Tensor:
    """Without waiting for the device to finish the pass before, which takes pinned memory."""
    tensor = torch.as_tensor(values, dtype=dtype)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def _encoder_decoder(examples: Sequence[Example], model: Any) -> tuple[dict[str, Any], torch.Tensor]:
    labels = _padded([example.labels for example in examples], IGNORED)
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        decoder_ids = model.prepare_decoder_input_ids_from_labels(labels.clone())  # FSMT writes into them
    else:
        start = torch.full_like(labels[:, :1], model.config.decoder_start_token_id)
        decoder_ids = torch.cat([start, labels[:, :-1].clamp(min=0)], dim=1)
    return {**_padded_inputs(examples), "decoder_input_ids": decoder_ids}, labels


def _padded_inputs(examples: Sequence[Example]) -> dict[str, Any]:
    return {
        "input_ids": _padded([example.input_ids for example in examples], 0),
        "attention_mask": _padded([np.ones_like(example.input_ids) for example in examples], 0),
    }


def _padded(rows: list[np.ndarray], filler: int) -> torch.Tensor:
    table = np.full((len(rows), max(map(len, rows))), filler, dtype=np.int64)
    for line, row in zip(table, rows, strict=True):
        line[: len(row)] = row
    return torch.from_numpy(table)
