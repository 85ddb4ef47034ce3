"""The start-up check's trial with an image: of the plan that suits text, what is also right for images."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import get_args

import numpy as np
import torch

from rayft.batch import Sequence
from rayft.engine.startup_check.trials import Results, Trials
from rayft.errors import ModelError
from rayft.execution import ExecutionPlan, SeeingAhead
from rayft.models.tower import Tower, trial_image

_PLAIN = ExecutionPlan().kernels()
_OF_BLOCKS = ("fused_blocks", "reuses_prefixes", "flex", "flash_3", "cudnn")


def right_for_images(
    trials: Trials, tower: Tower, own: ExecutionPlan, plan: ExecutionPlan, trains: bool
) -> tuple[ExecutionPlan, list[str]]:
    """The fastest way, from `plan` down, that passes, and a notice. The `trials` have not been used yet."""
    text, other = trials.examples
    trials.examples = [text, _around_an_image(other.input_ids, tower)]
    if fault := _fault_apart(trials, tower, own):
        raise ModelError(
            f"model.name: rayft cannot train this model on images, since {fault}. "
            "Choose another model, or remove the images from the data."
        )
    cause, typed = None, tower.processor.token_types(text.input_ids)
    if plan.is_packed and typed:
        ways = (dataclasses.replace(plan, images_see_ahead=way) for way in get_args(SeeingAhead))
        plan = min(ways, key=functools.partial(_distance, trials))
    for slower in _slower(plan):
        name, count = f"images, {slower.arrangement}", 1 + (slower.arrangement != "single")
        if trains:
            fault = trials.fault_in_training(name, slower)
        else:
            fault = trials.fault(name, slower, functools.partial(trials.forward, count), _own(trials))
        if not fault:
            how = {"packed": "go through the model's own blocks", "padded": "are padded"}
            notice = f"Examples {how.get(slower.arrangement, 'are run one at a time')}"
            return slower, [f"{notice}, since with an image {cause}."] if cause else []
        if plan.fp8_products:
            raise ModelError(f"model.precision=fp8 does not work with images here, since {fault}. Use bf16.")
        cause = fault
    return own, [f"None of rayft's kernels is used, since with an image {cause}."]


def _slower(plan: ExecutionPlan) -> Iterator[ExecutionPlan]:
    yield plan
    plain = dataclasses.replace(plan, **{name: _PLAIN[name] for name in _OF_BLOCKS})
    if plain != plan:
        yield plain
    if plan.is_packed:
        yield dataclasses.replace(plain, arrangement="padded")
    if plan.arrangement != "single":
        yield dataclasses.replace(plain, arrangement="single")


def _around_an_image(text: np.ndarray, tower: Tower) -> Sequence:
    """The image's own places have targets too: a wrong mask or position shows most there."""
    image, half = trial_image(), len(text) // 2
    ids = np.concatenate([text[:half], tower.processor.ids(image), text[half:]])
    return Sequence(ids, np.resize(text, len(ids)), images=(image,))


def _own(trials: Trials) -> Results:
    return Results(trials.own_losses)


def _fault_apart(trials: Trials, tower: Tower, own: ExecutionPlan) -> str | None:
    """Whether running the tower apart gives other losses than handing the model its pixels."""
    text, example = trials.examples

    def from_pixels() -> Results:
        batch = trials.batch([dataclasses.replace(example, images=())])
        types = tower.processor.token_types(example.input_ids[None])
        given = tower.processor.inputs(example.images) | {
            key: torch.tensor(one) for key, one in types.items()
        }
        batch.inputs.update(tower.on_device(given))
        return Results(torch.cat([trials.own_losses[: len(text.input_ids) - 1], trials.losses(batch, [1])]))

    found = trials.attempt(own, functools.partial(_own, trials))
    return found if isinstance(found, str) else trials.fault("images, apart", own, from_pixels, found)


def _distance(trials: Trials, plan: ExecutionPlan) -> float:
    """The nearest of several masks is the model's own, even if rounding would excuse the others too."""
    found = trials.attempt(plan, functools.partial(trials.forward, 2))
    return np.inf if isinstance(found, str) else trials.distance(found)
