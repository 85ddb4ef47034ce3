"""Agreeing on the memory settings: before loading by the model's config, and again for its real kernels."""

import dataclasses
import math
from collections.abc import Callable

import torch

from rayft.engine.device import device_name, free_memory_bytes
from rayft.engine.job import Job, Planned
from rayft.engine.ranks import Ranks
from rayft.errors import ModelError
from rayft.execution import ExecutionPlan
from rayft.memory.choice import (
    choose_plan,
    lacks_its_sampler,
    sequence_degrees,
    tokens_to_hide_gathers,
    with_sampler,
)
from rayft.memory.estimate import Workload
from rayft.memory.sizes import ModelSizes
from rayft.models.forward.gpu import flex
from rayft.objectives.choice import keeps_start, samples_per_prompt
from rayft.text import shown_size


class MemoryPlanner:
    """Each rank gets the same settings: those that suit the least of their devices."""

    def __init__(
        self,
        job: Job,
        start: ExecutionPlan,
        sizes: ModelSizes,
        longest: int,
        device: torch.device,
        ranks: Ranks,
        tell: Callable[[Planned], None],
    ) -> None:
        self._config, self._parallel = job.config, job.config.parallel
        self._backoffs, self._sizes, self._tell = job.memory_backoffs, sizes, tell
        batch_size, node, on_cpu = job.config.train.batch_size, max(job.node_sizes), device.type == "cpu"
        free, flash, to_hide, host = ranks.gather(
            free_memory_bytes(device, node),
            flex.is_available(device),
            tokens_to_hide_gathers(device_name(device), start.shard_count, node, start.offload),
            free_memory_bytes(torch.device("cpu"), node),
        )
        self._free_bytes = int(free.min())
        self._load = Workload(
            on_cpu=on_cpu,
            longest=longest,
            largest_batch=math.ceil(batch_size * samples_per_prompt(job.config) / ranks.count) * longest,
            tokens_to_hide_gathers=int(to_hide.max()),
            keeps_start=keeps_start(job.config),
            has_flash=bool(flash.all()),
            degrees=sequence_degrees(
                self._parallel, ranks.count, math.gcd(*job.node_sizes), batch_size, longest, on_cpu
            ),
            host_bytes=int(host.min()),
        )
        self.expected, self._can_back_off = self._chosen(sizes.with_expected_kernels(start))
        if lacks_its_sampler(job.config, self.expected):
            raise ModelError(
                f"objective.name={job.config.objective.name} samples with the whole model on each worker, "
                f"and by the estimate it does not fit in {shown_size(self._free_bytes)}. `rayft plan` shows "
                "what would fit. To try all the same, set sampling.cache_tokens."
            )
        self._told(self.expected, self._can_back_off)

    @property
    def most_tokens(self) -> int:
        """In a micro-batch."""
        return min(self._load.tokens(self.expected), self._load.largest_batch)

    def for_kernels(self, kernels: ExecutionPlan, can_split: bool = True) -> ExecutionPlan:
        """The weights are loaded and stay where they are, so only the micro-batches can change."""
        if not can_split:
            self._load = dataclasses.replace(self._load, degrees=(1,))
        plan, can_back_off = self._chosen(kernels)
        if (plan.memory_settings(), can_back_off) == (self.expected.memory_settings(), self._can_back_off):
            return plan
        plan, can_back_off = self._chosen(kernels, reshard=self.expected.reshard)
        return self._told(plan, can_back_off or (self._parallel.reshard == "auto" and not plan.reshard))

    def _chosen(self, start: ExecutionPlan, reshard: bool | None = None) -> tuple[ExecutionPlan, bool]:
        parallel = self._parallel if reshard is None else dataclasses.replace(self._parallel, reshard=reshard)
        room = self._load, self._free_bytes, self._backoffs
        plan, can_back_off = choose_plan(parallel, self._sizes, start, *room)
        return with_sampler(self._config, self._sizes, plan, *room), can_back_off

    def _told(self, plan: ExecutionPlan, can_back_off: bool) -> ExecutionPlan:
        self._tell(Planned(plan.micro_batch_tokens, plan.recomputed_blocks, can_back_off))
        return plan
