"""What a micro-batch with images gives the model beside its ids: features, token types and positions."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from rayft.batch import Image, Sequence
from rayft.errors import ModelError
from rayft.execution import ExecutionPlan
from rayft.models.forward.attention import Documents
from rayft.models.forward.collate import MicroBatch, moved
from rayft.models.tower import Features, Tower, joined_sizes, taken_by


def with_images(batch: MicroBatch, tower: Tower, plan: ExecutionPlan) -> dict[str, Any]:
    """The batch's inputs. It runs the tower, once on each distinct image."""
    assert batch.images is not None
    sequences, sources, device = batch.images.sequences, batch.images.sources, batch.targets.device
    encoded = tower.features(image for one in sequences for image in one.images)
    features = {image: _for_a_pass(tower, one) for image, one in encoded.items()}
    ids = np.concatenate([*(one.input_ids for one in sequences), [0]])  # the last is for padding
    # An image is fed whole, or not at all: it may lie in a reused prefix, or after the last target.
    before = np.cumsum([0, *_counts(sequences, tower, features)])[:-1]
    starts = np.flatnonzero(ids == tower.image_token_id)[before]
    by_start = dict(zip(starts.tolist(), (image for one in sequences for image in one.images), strict=True))
    if not (fed := [features[by_start[at]] for at in sources[np.isin(sources, starts)].tolist()]):
        return batch.inputs
    inputs = batch.inputs | tower.model_inputs(fed)
    if not plan.is_packed:  # the model then makes its own masks and positions
        types = tower.processor.token_types(ids[sources])
        return inputs | {name: moved(one, device) for name, one in types.items()}
    if hasattr(tower.module.base_model, "get_rope_index"):
        axes = _positions_on_axes(sequences, tower, features)[:, sources]
        inputs["position_ids"] = torch.cat([inputs["position_ids"][None], moved(axes, device)])
    if plan.images_see_ahead != "nowhere":
        documents: Documents = inputs["documents"]
        documents.sees_ahead_in_windows_only = plan.images_see_ahead == "in windows"
        documents.reaches = [
            moved(_reach(one.input_ids[:length] == tower.image_token_id), device) if one.images else None
            for one, length in zip(sequences, documents.lengths, strict=True)
        ]
    return inputs


def _for_a_pass(tower: Tower, features: Features) -> Features:
    """The language model's backward pass ends at the features, and a trained tower's begins there."""
    if not (tower.is_trained and torch.is_grad_enabled()):
        return features
    ends = [table.detach().requires_grad_(table.requires_grad) for table in features.tables]
    tower.awaiting_backward.append((features.tables, ends))
    return dataclasses.replace(features, tables=ends)


def _counts(sequences: list[Sequence], tower: Tower, features: dict[Image, Features]) -> Iterator[int]:
    """How many tokens each image of each sequence has."""
    for sequence in sequences:
        counts = [len(features[image].tables[0]) for image in sequence.images]
        if (found := np.count_nonzero(sequence.input_ids == tower.image_token_id)) != sum(counts):
            raise ModelError(
                f"model.name: a row has {found:,} tokens for images, but the tower makes {sum(counts):,} "
                "of them. Its processor's files do not fit its config.json."
            )
        yield from counts


def _positions_on_axes(
    sequences: list[Sequence], tower: Tower, features: dict[Image, Features]
) -> np.ndarray:
    """Qwen's and GLM's: an image's tokens count rows and columns, and the text goes on from the highest."""
    count = tower.module.base_model.get_rope_index

    def of(sequence: Sequence) -> np.ndarray:
        if not sequence.images:
            return np.arange(len(sequence.input_ids))[None]
        ids = sequence.input_ids.astype(np.int64)[None]
        text = {"input_ids": ids, **tower.processor.token_types(ids)}
        given = joined_sizes([features[image] for image in sequence.images])
        given |= {name: torch.from_numpy(one) for name, one in text.items()}
        return np.asarray(count(**taken_by(count, given))[0][:, 0])

    each = list(map(of, sequences))
    return np.hstack([np.broadcast_to(one, (max(map(len, each)), one.shape[1])) for one in each])


def _reach(is_image: np.ndarray) -> np.ndarray:
    """For each token, the last one that it sees: itself, or the last of its image."""
    ends = np.flatnonzero(~(is_image & np.append(is_image[1:], False)))
    return ends[np.searchsorted(ends, np.arange(len(is_image)))]
