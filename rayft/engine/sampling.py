"""Sampling from the model that is being trained.

If a worker has room, it samples alone, from a second skeleton whose parameters are the whole weights. That
shares whatever the worker already holds whole, and has none of a backend's hooks or training's kernels.
Otherwise all workers step through `generate` together, and the backend gathers each block for each token.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from rayft.engine.job import Heartbeat, Job
from rayft.engine.ranks import Ranks
from rayft.memory.estimate import SAMPLES_WHILE_SHARDED
from rayft.models.forward.limits import fastest_arrangement
from rayft.models.forward.wrapper import ModelWrapper
from rayft.models.names import named_weights
from rayft.models.opened import OpenedModel
from rayft.models.skeleton import Skeleton, build_skeleton
from rayft.sampling import padded
from rayft.sampling.draws import Draft, Drawing
from rayft.sampling.request import Request, Sample, framing_ids, room_to_answer, spoken
from rayft.sampling.sampler import Sampler, as_they_end, drafts_for, with_placeholders
from rayft.sharding.backend import Backend, Placement, Slice, mesh_of


class LiveSampler:
    def __init__(
        self,
        job: Job,
        skeleton: Skeleton,
        wrapper: ModelWrapper,
        backend: Backend,
        slices: dict[str, Slice],
        placement: Placement,
        ranks: Ranks,
        heartbeat: Heartbeat,
    ) -> None:
        self._job, self._skeleton, self._wrapper, self._backend = job, skeleton, wrapper, backend
        self._slices, self._placement, self._ranks, self._heartbeat = slices, placement, ranks, heartbeat
        self._opened = OpenedModel(job.config.model)
        self._generation = self._opened.generation_config(job.end_ids)
        self._end_ids = self._generation.eos_token_id or ()
        self._samplers: dict[float, Sampler] = {}

    def sample(self, requests: Sequence[Request], temperature: float) -> Iterator[tuple[int, list[Sample]]]:
        def on_token(_: int) -> None:
            self._heartbeat()

        tower = self._skeleton.tower  # every worker holds it whole
        if not (cache_tokens := self._wrapper.plan.cache_tokens):
            groups = drafts_for(requests, self._skeleton.model.config)
            drawing = Drawing(with_placeholders(self._end_ids, tower), temperature, on_token)
            yield from as_they_end(groups, self._in_step(groups, drawing))
            return
        if temperature not in self._samplers:
            self._samplers[temperature] = Sampler(
                self._whole_model,
                self._end_ids,
                temperature=temperature,
                cache_tokens=cache_tokens,
                tower=tower,
            )
        with self._with_whole_weights():
            yield from self._samplers[temperature].sample(requests, on_token)

    def text_of(self, token_ids: list[int], after: list[int] | None) -> str:
        return spoken(self._opened.tokenizer, token_ids, self._unspoken if after else (), after or [])

    @functools.cached_property
    def _unspoken(self) -> set[int]:
        return framing_ids(self._skeleton.model.config, self._generation, self._opened.tokenizer)

    @functools.cached_property
    def _whole_model(self) -> Any:
        dtype, device = self._placement.dtype, self._placement.device
        skeleton = build_skeleton(self._opened, self._job.config.lora, dtype, with_files=True)
        if skeleton.tower:
            skeleton.tower.take_out()
        model = skeleton.model
        model.generation_config = self._generation
        for weight in model.parameters():
            kind = dtype if weight.is_floating_point() else weight.dtype
            torch.utils.swap_tensors(weight, nn.Parameter(torch.empty(0, dtype=kind, device=device), False))
        for name, buffer in self._skeleton.model.named_buffers(remove_duplicate=False):
            owner, _, own_name = name.rpartition(".")
            setattr(model.get_submodule(owner), own_name, buffer.to(device))
        return model

    @contextlib.contextmanager
    def _with_whole_weights(self) -> Iterator[None]:
        weights = named_weights(self._whole_model)
        shapes = self._skeleton.shapes
        slices = {name: one for name, one in self._slices.items() if name in weights}  # all but the tower's
        # Of a tiny weight, one rank's slice may be all. So the ranks must agree on which they hold whole.
        lacks = torch.tensor([len(part.value) < math.prod(shapes[name]) for name, part in slices.items()])
        try:
            for (name, part), lacking in zip(slices.items(), self._ranks.sum(lacks.long()), strict=True):
                own = part.value.to(self._placement.device, weights[name].dtype)
                whole = self._gathered(own, part.stride) if lacking else own
                weights[name].data = whole[: math.prod(shapes[name])].view(shapes[name])
                self._heartbeat()
            yield
        finally:
            for weight in weights.values():
                weight.data = weight.new_empty(0)

    def _gathered(self, own: torch.Tensor, stride: int) -> torch.Tensor:
        whole = own.new_empty(self._placement.shard_count * stride)
        dist.all_gather_into_tensor(whole, nn.functional.pad(own, (0, stride - len(own))), self._shards)
        return whole

    @functools.cached_property
    def _shards(self) -> Any:
        return mesh_of(self._placement).get_group("shard")

    def _in_step(self, groups: list[list[Draft]], drawing: Drawing) -> Generator[None, None, None]:
        """A rank that has no batch, or no room for as many tokens as another wants, runs a filler."""
        drafts = [draft for group in groups for draft in group]
        model, plan, ranks = self._skeleton.model, self._wrapper.plan, self._ranks
        longest = max((len(draft.prompt) + draft.limit for draft in drafts), default=0)
        arrangement = fastest_arrangement(model, longest)[0]
        can_pad = arrangement == "packed" or (model.config.is_encoder_decoder and arrangement != "single")
        rows = (
            SAMPLES_WHILE_SHARDED if can_pad else 1
        )  # untried here, a recurrent model may mix a batch's rows
        batches = padded.batches(model.config, drafts, rows, rows * longest, can_pad)
        model.generation_config, images = self._generation, padded.ImageInputs(self._skeleton.tower)
        own_passes: dict[str, Any] = {"arrangement": "single", "fused_blocks": False, "recomputed_blocks": 0}
        self._wrapper.train(False).follow(dataclasses.replace(plan, **own_passes))
        try:
            while steps := int(ranks.gather(max(one.limit for one in batches[0]) if batches else 0).max()):
                has_room = batches and steps <= room_to_answer(model.config, len(batches[0][-1].prompt))
                batch = batches.pop(0) if has_room else [Draft([0], seed=0, limit=1)]
                device = self._placement.device
                self._backend.forward(
                    functools.partial(padded.write, model, batch, drawing, images, device, steps, ranks.all)
                )
                yield
        finally:
            self._wrapper.follow(plan)
