"""transformers' `generate`, a padded batch at a time: for images, and models that cannot be paged."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from rayft.batch import Image
from rayft.models.tower import Features, Tower
from rayft.sampling.draws import Draft, Drawing
from rayft.sampling.request import room_to_answer


class ImageInputs:
    """Makes the model's inputs for one batch after another. A prompt's samples may lie in several."""

    def __init__(self, tower: Tower | None) -> None:
        self._tower = tower
        self._last: dict[Image, Features] = {}

    def __call__(self, batch: list[Draft], ids: torch.Tensor) -> dict[str, Any]:
        if not (images := [image for draft in batch for image in draft.images]):
            return {}
        tower = self._tower
        assert tower, "the model was loaded without its vision tower"
        known = {one: self._last[one] for one in images if one in self._last}
        self._last = known | tower.features(one for one in images if one not in known)
        types = {
            name: torch.from_numpy(one) for name, one in tower.processor.token_types(ids.numpy()).items()
        }
        return tower.model_inputs([self._last[one] for one in images]) | tower.on_device(types)


def batches(
    architecture: Any, drafts: Iterable[Draft], most_rows: int, most_tokens: int, can_pad: bool
) -> list[list[Draft]]:
    """Prompts of like length go together, unless the longest would leave another's answer too little room."""
    found: list[list[Draft]] = []
    for draft in sorted(drafts, key=lambda one: len(one.prompt)):
        batch = [*found[-1], draft] if found else []
        width, limit = len(draft.prompt), max((one.limit for one in batch), default=0)
        fits = 0 < len(batch) <= min(most_rows, most_tokens // (width + limit))
        if (
            fits
            and limit <= room_to_answer(architecture, width)
            and (can_pad or len(batch[0].prompt) == width)
        ):
            found[-1] = batch
        else:
            found.append([draft])
    return found


def write(
    model: Any,
    batch: list[Draft],
    drawing: Drawing,
    image_inputs: ImageInputs,
    device: torch.device,
    steps: int,
    all_done: Callable[[bool], bool] = bool,
) -> None:
    """Complete the drafts. Ranks that share a model go on until `all_done` says that all of them are."""
    from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

    def choose(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        if rows := [row for row, draft in enumerate(batch) if not draft.finish_reason]:
            logits[rows, drawing.extend([batch[row] for row in rows], logits[rows])[:, 0]] = torch.inf
        return logits

    def is_done(*_: Any, **__: Any) -> torch.Tensor:
        return torch.full((len(batch),), all_done(all(one.finish_reason for one in batch)), device=device)

    width = max(len(draft.prompt) for draft in batch)
    ids = torch.zeros(len(batch), width, dtype=torch.int64)
    mask = torch.zeros_like(ids)
    for row, draft in enumerate(batch):
        span = (
            slice(len(draft.prompt)) if model.config.is_encoder_decoder else slice(-len(draft.prompt), None)
        )
        ids[row, span], mask[row, span] = torch.tensor(draft.prompt), 1
    # `generate` takes what a call leaves open from the model's own settings, such as a repetition penalty.
    own = model.generation_config
    starts = (f"{name}_token_id" for name in ("bos", "decoder_start", "forced_bos"))
    model.generation_config = GenerationConfig(**{name: getattr(own, name, None) for name in starts})
    try:
        model.generate(
            input_ids=ids.to(device),
            attention_mask=mask.to(device),
            **image_inputs(batch, ids),
            do_sample=False,
            use_cache=True,
            max_new_tokens=steps,
            logits_processor=LogitsProcessorList([choose]),
            stopping_criteria=StoppingCriteriaList([is_done]),
            synced_gpus=False,
        )
    finally:
        model.generation_config = own
