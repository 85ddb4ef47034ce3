"""Resolving the `auto` settings that trade memory for speed."""

import bisect
import dataclasses
import sys
from dataclasses import dataclass

from rayft.config.data import DataConfig
from rayft.config.sections import ParallelConfig
from rayft.framing import Framing
from rayft.memory.estimate import Execution, needed_bytes
from rayft.memory.sizes import ModelSizes
from rayft.sharding.backend import Placement

# On the CPU and off it. Beyond these a larger micro-batch costs memory and gains no speed.
_ENOUGH_TOKENS = {True: 1280, False: 16384}
_ENOUGH_FOR_LANES = 1920  # which share them
# Below these, matrix products run so far under their peak that a larger pass is worth resharding for.
_EFFICIENT_TOKENS = {True: 256, False: 2048}
# The rest is for the estimate's error, the allocator's fragments and the collectives' own buffers.
_USABLE_SHARE = 0.8
_SHARE_AFTER_BACKOFF, _MOST_BACKOFFS = 0.5, 4


@dataclass(frozen=True)
class Budget:
    micro_batch_tokens: int
    recomputed_blocks: int
    reshard: bool


def longest_example(data: DataConfig, framing: Framing, longest_sequence: int = sys.maxsize) -> int:
    """The most tokens that one example can bring to a pass. A run and its plan both ask here."""
    return framing.tokens(
        min(longest_sequence, data.max_length), min(longest_sequence, data.max_target_length)
    )


def choose_budget(
    parallel: ParallelConfig,
    sizes: ModelSizes,
    placement: Placement,
    longest: int,
    free_bytes: int,
    backoffs: int = 0,
    largest_share: int = sys.maxsize,
) -> tuple[Budget, bool]:
    """The budget, and whether a smaller one is left.

    Call it with the memory that is free on every rank, and the most tokens that a rank can get in a step.
    """
    run = Execution(
        strategy=parallel.strategy,
        shard_count=placement.shard_count,
        itemsize=placement.dtype.itemsize,
        offload=placement.offload,
        on_cpu=placement.device.type == "cpu",
        longest=longest,
    )
    budget, smallest = budget_for(parallel, sizes, run, free_bytes), budget_for(parallel, sizes, run, 0)
    for number in range(1, backoffs + 1):
        # The plan was wrong, so what is free says little: halve what this budget needs beyond the least.
        used = dataclasses.replace(budget, micro_batch_tokens=min(budget.micro_batch_tokens, largest_share))
        least, needed = (_needed(sizes, run, one) for one in (smallest, used))
        allowed = least + (needed - least) * _SHARE_AFTER_BACKOFF
        smaller = budget_for(parallel, sizes, run, int(allowed / _USABLE_SHARE))
        budget = smaller if number < _MOST_BACKOFFS and _needed(sizes, run, smaller) < needed else smallest
    return budget, budget != smallest


def budget_for(parallel: ParallelConfig, sizes: ModelSizes, run: Execution, free_bytes: int) -> Budget:
    """Gives up the cheapest things first: tokens in a pass, then whole weights, then kept activations."""
    blocks = len(sizes.kept)
    tokens, reshard = parallel.micro_batch_tokens, parallel.reshard

    def fits(tokens: int, recomputed: int, reshard: bool) -> bool:
        return _needed(sizes, run, Budget(tokens, recomputed, reshard)) <= free_bytes * _USABLE_SHARE

    recomputed = blocks if parallel.activation_checkpointing is True else 0
    if parallel.strategy != "fsdp" or parallel.offload:
        reshard = True
    elif reshard == "auto":
        # A lone worker that trains all weights would save no traffic, and hold a second copy for it.
        gains = run.shard_count > 1 or sizes.whole.frozen > sizes.whole.trained
        reshard = not (
            gains and fits(_EFFICIENT_TOKENS[run.on_cpu] if tokens == "auto" else tokens, recomputed, False)
        )
    if parallel.activation_checkpointing == "auto":
        least = 0 if tokens == "auto" else tokens
        recomputed = next((count for count in range(blocks) if fits(least, count, reshard)), blocks)
    if tokens == "auto":
        has_lanes = run.on_cpu and sizes.suits_lanes and not reshard
        enough = _ENOUGH_FOR_LANES if has_lanes else _ENOUGH_TOKENS[run.on_cpu]
        fitting = bisect.bisect(
            range(1, enough + 1), False, key=lambda size: not fits(size, recomputed, reshard)
        )
        # The longest example goes alone whatever the budget, so a smaller one would save nothing.
        tokens = max(fitting, min(enough, run.longest))
    return Budget(tokens, recomputed, reshard)


def _needed(sizes: ModelSizes, run: Execution, budget: Budget) -> int:
    tokens = max(budget.micro_batch_tokens, run.longest)
    return needed_bytes(
        sizes,
        dataclasses.replace(
            run, tokens=tokens, recomputed_blocks=budget.recomputed_blocks, reshard=budget.reshard
        ),
    )
