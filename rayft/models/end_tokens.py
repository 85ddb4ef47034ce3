"""Finding an end token that the base never learned to write, and having a LoRA run train it."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import nn

from rayft.config.sections import LoraConfig
from rayft.models.classes import language_paths
from rayft.models.opened import OpenedModel
from rayft.models.skeleton import build_skeleton
from rayft.models.stored import StoredWeights

_COMPARED_ROWS = 256
# Pretraining moves the head's rows of all tokens that never occur alike, so they end up in one huddle.
_HUDDLE_RADIUS = 0.1  # of the median distance to a common token's row
_HUDDLE_SIZE = 3


def never_written(opened: OpenedModel, ids: Sequence[int]) -> list[int]:
    """Those of the tokens that the output head cannot tell from unused ones. It reads only a few rows."""
    skeleton, weights = build_skeleton(opened, None), opened.without_download().weights
    if weights is None or skeleton.model.get_output_embeddings() is None:
        return []
    stored, head = StoredWeights(skeleton.model, weights), f"{language_paths(skeleton.model)[1]}.weight"
    aliases = next((names for names in skeleton.names.values() if head in names), [])
    if (name := next((alias for alias in (head, *aliases) if alias in stored), None)) is None:
        return []
    count, width = stored.shapes[name]

    def rows_around(middle: int) -> dict[int, torch.Tensor]:
        start, stop = max(middle - _COMPARED_ROWS, 0), min(middle + _COMPARED_ROWS, count)
        return dict(enumerate(stored.read(name, start * width, stop * width).view(-1, width).float(), start))

    def is_in_a_huddle(token: int) -> bool:
        others = rows_around(token) | rows_around(count)  # unused tokens lie beside special ones, or last
        own = others.pop(token)
        near, far = (
            (torch.stack(list(rows.values())) - own).norm(dim=1) for rows in (others, rows_around(count // 8))
        )
        return bool((near <= _HUDDLE_RADIUS * far.median()).sum() >= _HUDDLE_SIZE)

    return [token for token in ids if token < count and is_in_a_huddle(token)]


def with_tokens_trained(opened: OpenedModel, lora: LoraConfig, tokens: Sequence[str]) -> LoraConfig:
    """Settings under which the head learns to write those tokens: by their rows alone, where it can."""
    model = build_skeleton(opened, lora).model
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    if type(head) is not nn.Linear or head.weight.requires_grad:  # it has an adapter, or is trained in full
        return lora
    if not isinstance(embeddings, nn.Embedding) or embeddings.weight.requires_grad:
        return dataclasses.replace(lora, train_modules=(*lora.train_modules, language_paths(model)[1]))
    return dataclasses.replace(lora, train_tokens=tuple(dict.fromkeys([*lora.train_tokens, *tokens])))
