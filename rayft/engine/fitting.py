"""Agreeing on a memory budget: before loading by the model's config, and again once its path is known."""

import dataclasses
import math
from collections.abc import Callable

import torch

from rayft.config.sections import ParallelConfig
from rayft.edition import FIRST_EDITION
from rayft.engine.device import device_name, free_memory_bytes
from rayft.engine.job import Job, Planned
from rayft.engine.ranks import Ranks
from rayft.memory.budget import Budget, choose_budget, under
from rayft.memory.estimate import Execution
from rayft.memory.sharing import sequence_degrees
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
        free, flash, to_hide_by_rank, host = ranks.gather(
            free_memory_bytes(device, node),
            flex.is_available(device),
            to_hide,
            free_memory_bytes(torch.device("cpu"), node),
        )
        self._free_bytes = int(free.min())
        # A run of the first edition keeps its idle workers: its dropout follows the layout.
        examples = job.config.train.batch_size if job.edition > FIRST_EDITION else ranks.count
        degrees = sequence_degrees(
            job.config.parallel,
            ranks.count,
            math.gcd(*job.node_sizes),
            examples,
            longest,
            device.type == "cpu",
        )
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
            degrees=degrees,
            host_bytes=int(host.min()),
        )

    @property
    def pass_tokens(self) -> int:
        """The most that a pass will have."""
        return min(under(self._run, self._budget).tokens, self._run.largest_share)

    def before_loading(self, sizes: ModelSizes) -> Budget:
        self._first = self._chosen(self._job.config.parallel, sizes)
        return self._taken(*self._first)

    def on_path(self, sizes: ModelSizes, can_share: bool = True) -> Budget:
        """The weights stay where they are, so only the passes can change."""
        parallel, reshard = self._job.config.parallel, self._first[0].reshard
        if not can_share:
            self._run = dataclasses.replace(self._run, degrees=(1,))
        if self._chosen(parallel, sizes) == self._first:
            return self._first[0]
        budget, can_back_off = self._chosen(dataclasses.replace(parallel, reshard=reshard), sizes)
        return self._taken(budget, can_back_off or (parallel.reshard == "auto" and not reshard))

    def _taken(self, budget: Budget, can_back_off: bool) -> Budget:
        self._budget = budget
        self._tell(Planned(budget.micro_batch_tokens, budget.recomputed_blocks, can_back_off))
        return budget

    def _chosen(self, parallel: ParallelConfig, sizes: ModelSizes) -> tuple[Budget, bool]:
        run = self._run if sizes.route.packed else dataclasses.replace(self._run, degrees=(1,))
        return choose_budget(parallel, sizes, run, self._free_bytes, self._job.memory_backoffs)
