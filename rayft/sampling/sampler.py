"""The sampler. A server could stand behind the same method: requests in, each prompt's samples out."""

import contextlib
import functools
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from typing import Any, Literal

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from rayft.errors import DataError, TrainingError
from rayft.models.forward.limits import fastest_arrangement
from rayft.models.tower import Tower, trial_image
from rayft.sampling import continuous, padded
from rayft.sampling.draws import Draft, Drawing
from rayft.sampling.request import Request, Sample, room_to_answer

# "unpadded" batches only prompts of one length, and "single" nothing.
Way = Literal["continuous", "padded", "unpadded", "single"]
_TRIAL_TOLERANCE = {4: 1e-3, 2: 0.15}  # of a log-probability, on average, by the bytes in a number


def usual_cache_tokens(on_cpu: bool) -> int:
    return 2**14 if on_cpu else 2**16


def with_placeholders(end_ids: Collection[int], tower: Tower | None) -> Collection[int]:
    """A token that stands for part of an image ends a sample, since the model cannot be given it as text."""
    return (*end_ids, *tower.processor.token_ids) if tower else end_ids


class Sampler:
    """For a transformers model, with or without PEFT's adapters, that is whole on one device."""

    def __init__(
        self,
        model: Any,
        end_ids: Collection[int],
        *,
        temperature: float = 0.0,
        cache_tokens: int | None = None,
        tower: Tower | None = None,
    ) -> None:
        """Prompts with images need the `tower`, which need not be this model's own."""
        self._model = model.get_base_model() if hasattr(model, "get_base_model") else model
        self._end_ids, self._tower = with_placeholders(end_ids, tower), tower
        self._temperature, self._cache_tokens = temperature, cache_tokens
        self._is_right = functools.cache(self._passes_trial)

    def sample(
        self, requests: Sequence[Request], on_token: Callable[[int], None] | None = None
    ) -> Iterator[tuple[int, list[Sample]]]:
        """Yield each request's number with its samples, as soon as they have all ended.

        Nothing is kept from one call to the next, so the weights may change between them.
        """
        drawing = Drawing(self._end_ids, self._temperature, on_token or _nothing)
        everyones = drafts_for(requests, self._model.config)
        for has_images in (False, True):
            numbers = [at for at, request in enumerate(requests) if bool(request.images) == has_images]
            if groups := [everyones[at] for at in numbers]:
                way = self.way(max(len(group[0].prompt) + group[0].limit for group in groups), has_images)
                for at, samples in as_they_end(groups, self._write(way, groups, drawing)):
                    yield numbers[at], samples

    def way(self, longest: int, has_images: bool = False) -> Way:
        """The fastest that is right for this model, up to so many tokens. What its config allows is tried."""
        model = self._model
        arrangement, _ = fastest_arrangement(model, longest)
        if arrangement == "single":
            return "single"
        if model.config.is_encoder_decoder:
            return "padded"
        can_page = arrangement == "packed" and continuous.has_own_window(model.config.get_text_config())
        # That engine takes only ids, and shares the cache of prompts whose ids are equal.
        if can_page and not has_images and self._is_right("continuous", False):
            return "continuous"
        if self._is_right("padded", has_images):
            return "padded"
        return "unpadded" if self._is_right("unpadded", has_images) else "single"

    def _write(self, way: Way, groups: list[list[Draft]], drawing: Drawing) -> Generator[None, None, None]:
        model, device = self._model, self._model.device
        cache_tokens = self._cache_tokens or usual_cache_tokens(device.type == "cpu")
        model.eval()
        if way == "continuous":
            yield from continuous.write(model, groups, drawing, cache_tokens)
            return
        rows = 1 if way == "single" else continuous.samples_at_once(device.type == "cpu")
        drafts, images = (draft for group in groups for draft in group), padded.ImageInputs(self._tower)
        for batch in padded.batches(model.config, drafts, rows, cache_tokens, can_pad=way == "padded"):
            padded.write(model, batch, drawing, images, device, max(draft.limit for draft in batch))
            yield

    def _passes_trial(self, way: Way, has_images: bool) -> bool:
        """Whether a few samples have the log-probabilities that the model's own forward pass gives them."""
        tower, images = self._tower, (trial_image(),) if has_images else ()
        shown = [11, *tower.processor.ids(images[0])] if tower and images else []
        requests = [Request([*shown, *range(11, 11 + length)], (0, 1), 3, images) for length in (2, 12)]
        groups, drawing = (
            drafts_for(requests, self._model.config),
            Drawing(with_placeholders((), tower), 1.0, _nothing),
        )
        try:
            list(as_they_end(groups, self._write(way, groups, drawing)))
        except torch.OutOfMemoryError:
            raise
        except Exception:  # a model that does not suit that way may fail in any manner
            return False
        image_inputs = padded.ImageInputs(tower)
        errors = (torch.cat([self._errors(one, image_inputs) for one in group]).mean() for group in groups)
        return all(error <= _TRIAL_TOLERANCE.get(self._model.dtype.itemsize, 0) for error in errors)

    def _errors(self, draft: Draft, image_inputs: padded.ImageInputs) -> torch.Tensor:
        """How far its log-probabilities are from those of a plain forward pass."""
        model, ids = self._model, torch.tensor([draft.prompt + draft.token_ids[:-1]])
        with _generating():
            logits = model(
                input_ids=ids.to(model.device), use_cache=False, **image_inputs([draft], ids)
            ).logits
        own = logits[0, len(draft.prompt) - 1 :].float().log_softmax(dim=1).cpu()
        return (own[range(len(own)), draft.token_ids] - torch.tensor(draft.logprobs)).abs()


def drafts_for(requests: Sequence[Request], architecture: Any) -> list[list[Draft]]:
    groups = []
    for request in requests:
        if not request.prompt:
            raise DataError("The prompt is empty. Give the text that the model should continue.")
        limit = min(request.max_tokens, room_to_answer(architecture, len(request.prompt)))
        groups.append([Draft(request.prompt, seed, limit, request.images) for seed in request.seeds])
    return groups


def as_they_end(
    groups: list[list[Draft]], passes: Generator[None, None, None]
) -> Iterator[tuple[int, list[Sample]]]:
    """Run the passes, and after each hand over the groups that are complete."""
    waiting = dict(enumerate(groups))
    with contextlib.closing(passes):
        while True:
            with _generating():  # not around a yield, where it would hold for the caller's own work
                if next(passes, False) is False:
                    break
            for number in [at for at, group in waiting.items() if all(one.finish_reason for one in group)]:
                yield number, list(map(_as_sample, waiting.pop(number)))
    if waiting:
        raise TrainingError(f"Sampling ended with {len(waiting)} of {len(groups)} prompts unanswered.")


def _as_sample(draft: Draft) -> Sample:
    assert draft.finish_reason
    return Sample(draft.token_ids, draft.logprobs, draft.finish_reason)


@contextlib.contextmanager
def _generating() -> Iterator[None]:
    """cuDNN's attention prepares anew for each length, and every token brings a new one."""
    kernels = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    with torch.no_grad(), sdpa_kernel(kernels):
        yield


def _nothing(_: int) -> None:
    pass
