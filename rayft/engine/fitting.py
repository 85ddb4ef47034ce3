"""Agreeing on a memory budget: before loading by the model's config, and again once its path is known."""

import dataclasses
import math
from collections.abc import Callable

from rayft.config.sections import ParallelConfig
from rayft.engine.device import device_name, free_memory_bytes
from rayft.engine.job import Job, Planned
from rayft.engine.ranks import Ranks
from rayft.memory.budget import Budget, choose_budget
from rayft.memory.estimate import Execution
from rayft.memory.sizes import ModelSizes
from rayft.memory.speed import tokens_to_hide_gathers
from rayft.models.forward import flex
from rayft.sharding.backend import Placement


class Fitting:
    """Each rank gets the same budgets: those that suit the least of their devices."""

    def __init__(
        self, job: Job, placement: Placement, ranks: Ranks, longest: int, tell: Callable[[Planned], None]
    ) -> None:
        self._job, self._tell = job, tell
        device, node = placement.device, max(job.node_sizes)
        to_hide = tokens_to_hide_gathers(device_name(device), placement.shard_count, node, placement.offload)
        free, flash, to_hide_by_rank = ranks.gather(
            free_memory_bytes(device, node), flex.is_available(device), to_hide
        )
        self._free_bytes = int(free.min())
        self._run = Execution(
            strategy=job.config.parallel.strategy,
            shard_count=placement.shard_count,
            itemsize=placement.dtype.itemsize,
            offload=placement.offload,
            on_cpu=device.type == "cpu",
            longest=longest,
            largest_share=math.ceil(job.config.train.batch_size / ranks.count) * longest,
            tokens_to_hide_gathers=int(to_hide_by_rank.max()),
            has_flash=bool(flash.all()),
        )

    @property
    def pass_tokens(self) -> int:
        """The most that a pass will have."""
        return min(max(self._budget.micro_batch_tokens, self._run.longest), self._run.largest_share)

    def before_loading(self, sizes: ModelSizes) -> Budget:
        self._first_sizes = sizes
        self._budget, can_back_off = self._chosen(self._job.config.parallel, sizes)
        self._tell(Planned(self._budget.micro_batch_tokens, self._budget.recomputed_blocks, can_back_off))
        return self._budget

    def on_path(self, sizes: ModelSizes) -> Budget:
        """The weights stay where they are, so only the passes can change."""
        parallel = self._job.config.parallel
        if self._chosen(parallel, sizes) != self._chosen(parallel, self._first_sizes):
            reshard = self._budget.reshard
            self._budget, can_back_off = self._chosen(dataclasses.replace(parallel, reshard=reshard), sizes)
            can_back_off |= parallel.reshard == "auto" and not reshard
            self._tell(Planned(self._budget.micro_batch_tokens, self._budget.recomputed_blocks, can_back_off))
        return self._budget

    def _chosen(self, parallel: ParallelConfig, sizes: ModelSizes) -> tuple[Budget, bool]:
        return choose_budget(parallel, sizes, self._run, self._free_bytes, self._job.memory_backoffs)
