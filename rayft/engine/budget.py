"""Resolving `micro_batch_tokens: auto` and `activation_checkpointing: auto`. Neither changes a result."""

import bisect
import dataclasses
from dataclasses import dataclass

from rayft.config.sections import ParallelConfig
from rayft.models.memory import Execution, needed_bytes
from rayft.models.sizes import ModelSizes, sizes_of
from rayft.models.skeleton import Skeleton
from rayft.sharding.backend import Placement

# Beyond these a larger micro-batch costs memory and gains no speed.
_ENOUGH_CPU_TOKENS = 768
_ENOUGH_ACCELERATOR_TOKENS = 16384
# The rest is for the estimate's error, the allocator's fragments and the collectives' own buffers.
_USABLE_SHARE = 0.8


@dataclass(frozen=True)
class Budget:
    micro_batch_tokens: int
    activation_checkpointing: bool


def choose_budget(
    parallel: ParallelConfig, skeleton: Skeleton, placement: Placement, longest: int, free_bytes: int
) -> Budget:
    """Call it before the skeleton is sharded, with the memory that is free on every rank."""
    run = Execution(
        strategy=parallel.strategy,
        shard_count=placement.shard_count,
        itemsize=placement.dtype.itemsize,
        offload=placement.offload,
        on_cpu=placement.device.type == "cpu",
        longest=longest,
    )
    return budget_for(parallel, sizes_of(skeleton), run, free_bytes)


def budget_for(parallel: ParallelConfig, sizes: ModelSizes, run: Execution, free_bytes: int) -> Budget:
    """Recompute only if the longest example would not fit otherwise; then take the largest pass that fits."""

    def overflows(tokens: int, checkpointing: bool) -> bool:
        trial = dataclasses.replace(run, tokens=max(tokens, run.longest), checkpointing=checkpointing)
        return needed_bytes(sizes, trial) > free_bytes * _USABLE_SHARE

    tokens, setting = parallel.micro_batch_tokens, parallel.activation_checkpointing
    checkpointing = overflows(0 if tokens == "auto" else tokens, False) if setting == "auto" else setting
    if tokens == "auto":
        enough = _ENOUGH_CPU_TOKENS if run.on_cpu else _ENOUGH_ACCELERATOR_TOKENS
        fitting = bisect.bisect(range(1, enough + 1), False, key=lambda size: overflows(size, checkpointing))
        # The longest example goes alone whatever the budget, so a smaller one would save nothing.
        tokens = max(fitting, min(enough, run.longest))
    return Budget(tokens, checkpointing)
