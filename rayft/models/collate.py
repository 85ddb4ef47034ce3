"""From examples to the tensors of one forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch

from rayft.batch import IGNORED, Example
from rayft.models.attention import Documents

Layout = Literal["packed", "padded", "single"]


@dataclass(frozen=True)
class MicroBatch:
    inputs: dict[str, Any]
    positions: torch.Tensor  # where, in the flattened output, each target is predicted
    targets: torch.Tensor


def target_count(example: Example, encoder_decoder: bool) -> int:
    return int(np.count_nonzero(example.labels[0 if encoder_decoder else 1 :] != IGNORED))


def collate(examples: Sequence[Example], layout: Layout, model: Any, device: torch.device) -> MicroBatch:
    inputs: dict[str, Any]
    if model.config.is_encoder_decoder:
        inputs, labels = _encoder_decoder(examples, model)
    elif layout == "packed":
        inputs, labels = _packed(examples)
    else:
        inputs = _padded_inputs(examples)
        labels = _padded([np.append(example.labels[1:], IGNORED) for example in examples], IGNORED)
    labels = labels.flatten()
    positions = (labels != IGNORED).nonzero()[:, 0]
    moved = {name: value.to(device) if torch.is_tensor(value) else value for name, value in inputs.items()}
    return MicroBatch({**moved, "use_cache": False}, positions.to(device), labels[positions].to(device))


def _packed(examples: Sequence[Example]) -> tuple[dict[str, Any], torch.Tensor]:
    # No loss depends on the last target or on what follows it, so those tokens are not fed.
    lengths = [int(np.flatnonzero(example.labels != IGNORED)[-1]) for example in examples]
    pairs = list(zip(examples, lengths, strict=True))
    inputs = {
        "input_ids": _joined([example.input_ids[:length] for example, length in pairs]),
        "position_ids": _joined([np.arange(length) for length in lengths]),
        "documents": Documents(lengths),
    }
    return inputs, _joined([example.labels[1 : length + 1] for example, length in pairs])


def _encoder_decoder(examples: Sequence[Example], model: Any) -> tuple[dict[str, Any], torch.Tensor]:
    labels = _padded([example.labels for example in examples], IGNORED)
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        decoder_ids = model.prepare_decoder_input_ids_from_labels(labels)
    else:
        start = torch.full_like(labels[:, :1], model.config.decoder_start_token_id)
        decoder_ids = torch.cat([start, labels[:, :-1].clamp(min=0)], dim=1)
    return {**_padded_inputs(examples), "decoder_input_ids": decoder_ids}, labels


def _padded_inputs(examples: Sequence[Example]) -> dict[str, Any]:
    return {
        "input_ids": _padded([example.input_ids for example in examples], 0),
        "attention_mask": _padded([np.ones_like(example.input_ids) for example in examples], 0),
    }


def _joined(rows: list[np.ndarray]) -> torch.Tensor:
    return torch.from_numpy(np.concatenate(rows, dtype=np.int64))[None]


def _padded(rows: list[np.ndarray], filler: int) -> torch.Tensor:
    table = np.full((len(rows), max(map(len, rows))), filler, dtype=np.int64)
    for line, row in zip(table, rows, strict=True):
        line[: len(row)] = row
    return torch.from_numpy(table)
