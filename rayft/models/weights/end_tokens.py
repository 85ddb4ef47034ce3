"""Finding an end token that the base never learned to write, and that this run could not teach it."""

from collections.abc import Iterable

import torch

from rayft.models.classes import language_paths
from rayft.models.opened import OpenedModel
from rayft.models.skeleton import Skeleton

_ROWS_AT_ONCE = 4096
# Pretraining moves the head's rows of all tokens that never occur alike, so they end up in one huddle.
_HUDDLE_RADIUS = 0.1  # of the median distance to another row
_HUDDLE_SIZE = 3


def untrained_end_notices(opened: OpenedModel, skeleton: Skeleton, end_ids: Iterable[int]) -> list[str]:
    adapter, stored = skeleton.adapter, skeleton.stored
    if adapter is None or stored is None or skeleton.model.get_output_embeddings() is None:
        return []
    head = language_paths(skeleton.model)[1].removesuffix(".base_layer")
    aliases = next((names for names in skeleton.names.values() if f"{head}.weight" in names), [])
    name = next((alias for alias in aliases if alias in stored), None)
    if name is None or head in adapter.targets or aliases[0] in skeleton.trainable:
        return []
    count, width = stored.shapes[name]
    ids = [one for one in end_ids if one < count and one not in adapter.token_ids]
    if not ids:
        return []
    own = torch.stack([stored.read(name, one * width, (one + 1) * width) for one in ids]).float()
    spans = ((at * width, min(at + _ROWS_AT_ONCE, count) * width) for at in range(0, count, _ROWS_AT_ONCE))
    distances = torch.cat(
        [torch.cdist(own, stored.read(name, *span).view(-1, width).float()) for span in spans], dim=1
    )
    near = (distances <= _HUDDLE_RADIUS * distances.median(dim=1, keepdim=True).values).sum(dim=1) - 1
    tokens = [
        opened.tokenizer.convert_ids_to_tokens(one)
        for one, others in zip(ids, near.tolist(), strict=True)
        if others >= _HUDDLE_SIZE
    ]
    return [
        f"Answers end with {token}, which {opened.settings.name} never learned to write: its output head "
        "cannot tell it from other unused tokens, and adapters cannot change that. The tuned model would "
        f"often not stop. Start a run with 'lora.train_tokens=[\"{token}\"]'."
        for token in tokens
    ]
