"""Choosing the memory settings of an execution plan: the fastest that fit."""

import bisect
import dataclasses
import functools
import math
import re
from collections.abc import Callable

from rayft.config.sections import Config, ParallelConfig
from rayft.execution import ExecutionPlan
from rayft.framing import Framing
from rayft.memory.estimate import Workload, needed_bytes, peak_memory, sampling_bytes
from rayft.memory.sizes import ModelSizes
from rayft.objectives.choice import objective_of, trains_on_samples
from rayft.sampling.sampler import usual_cache_tokens

# On the CPU and off it. Beyond these a larger micro-batch costs memory and gains no speed.
_ENOUGH_TOKENS = {True: 1280, False: 16384}
_ENOUGH_FOR_LANES = 1920  # which share them
# Tiles and host memory are for passes of at least this many tokens. Shorter ones would save little by them.
_LONG_TOKENS = {True: 2048, False: 8192}
FITTING_SHARE = 0.95  # an allocator cannot use the last of a device's memory
_SHARE_OF_A_HOST = 0.8  # other processes come and go there
# Weights and optimizer state are known exactly. This is for the error in the rest and for its fragments,
_MARGIN = 0.12
# and these are for what CUDA's libraries and NCCL take outside the allocator.
_WORKSPACE_BYTES = 2**29
_SHARE_AFTER_BACKOFF, _MOST_BACKOFFS = 0.5, 4
# On the CPU and off it. `auto` leaves a worker at least this much of the longest example.
_FEWEST_TOKENS = {True: 512, False: 2048}
_TOKENS_FOR_A_WORKER = 8192

# Gathering and computing both grow with the model, so they take equally long at some number of tokens in a
# pass, whatever its size: about the device's FLOP/s over the link's bytes/s. These are estimates.
_OVER_NVLINK, _BETWEEN_NODES, _OVER_PCIE, _BETWEEN_CPUS = 1500, 4000, 12000, 128
_HAS_NVLINK = re.compile(
    r"\b(V100|[AH][128]00|H20|G?[BH][23]00|MI\d{3}|GiB GPU)(?!.*(PCIe|NVL\b))", re.IGNORECASE
)
_RECOMPUTING = 0.45  # all blocks, as a share of a pass
# On the CPU and off it. Below these, products run under their peak: by an eighth at half as many tokens.
_EFFICIENT_TOKENS = {True: 256, False: 2048}
_TILING, _OFFLOADING, _HOOKS = 0.25, 0.1, 0.03


def longest_example(config: Config, framing: Framing, longest_sequence: int) -> int:
    """The most tokens that one example can bring to a pass. A run and its plan both ask here."""
    limits = config.data.max_length, config.data.max_target_length
    inputs, labels = (min(longest_sequence, limit or longest_sequence) for limit in limits)
    return objective_of(config).most_sequences * framing.tokens(inputs, labels)


def choose_plan(
    parallel: ParallelConfig,
    sizes: ModelSizes,
    start: ExecutionPlan,
    load: Workload,
    free_bytes: int,
    backoffs: int = 0,
) -> tuple[ExecutionPlan, bool]:
    """`start` with its memory settings, and whether smaller ones are left. `free_bytes` is on every rank."""
    within = functools.partial(fastest_that_fits, parallel, sizes, start, load)
    plan, smallest = within(free_bytes), within(0)
    for number in range(1, backoffs + 1):
        # The estimate was wrong, so what is free says little: halve what this plan needs beyond the least.
        least, needed = (_with_reserve(sizes, one, load) for one in (smallest, _as_used(plan, load)))
        smaller = within(int(least + (needed - least) * _SHARE_AFTER_BACKOFF))
        helps = number < _MOST_BACKOFFS and _with_reserve(sizes, smaller, load) < needed
        plan = smaller if helps else smallest
    return plan, plan != smallest


def fastest_that_fits(
    parallel: ParallelConfig, sizes: ModelSizes, start: ExecutionPlan, load: Workload, free_bytes: int
) -> ExecutionPlan:
    """It first recomputes, then splits micro-batches between workers, and keeps activations on the host last.

    Of the plans that fit in that way it takes the one that should be fastest. If none does, the smallest.
    """
    degrees = load.degrees if start.is_packed and not sizes.tower else (1,)
    asked = parallel.micro_batch_tokens
    start = dataclasses.replace(start, mlp_in_tiles=False, offloaded_blocks=0)

    def fits(plan: ExecutionPlan) -> bool:
        return _with_reserve(sizes, plan, load) <= free_bytes

    for degree, may_offload in [*((degree, False) for degree in degrees), (max(degrees), True)]:
        token_counts = _micro_batch_sizes(load, degree) if asked == "auto" else [asked]
        plain = (
            dataclasses.replace(start, micro_batch_tokens=tokens, reshard=reshard, sequence=degree)
            for reshard in _reshard_options(parallel, sizes, start)
            for tokens in token_counts
        )
        ladders = [_savings(parallel, sizes, plan, load, may_offload) for plan in plain]
        if fitting := [steps[bisect.bisect(steps, False, key=fits)] for steps in ladders if fits(steps[-1])]:
            break
    else:
        return ladders[-len(token_counts)][-1]
    best = min(fitting, key=lambda plan: _relative_time(_as_used(plan, load), load, sizes))
    if asked == "auto" and not best.offloaded_blocks:
        best = _with_largest_micro_batch(best, token_counts[0], sizes, load, fits)
    # Larger rounds keep the device busier. With only one, no traffic would overlap with computing.
    fewer = (
        dataclasses.replace(best, sequence_rounds=count)
        for count in range(2, best.sequence_rounds)
        if degree > 1 and sizes.key_heads % count == 0
    )
    return next(filter(fits, fewer), best)


def _with_largest_micro_batch(
    best: ExecutionPlan, least: int, sizes: ModelSizes, load: Workload, fits: Callable[[ExecutionPlan], bool]
) -> ExecutionPlan:
    has_lanes = load.on_cpu and sizes.suits_lanes and not best.reshard and best.sequence == 1
    larger = range(least, (_ENOUGH_FOR_LANES if has_lanes else _ENOUGH_TOKENS[load.on_cpu]) + 1)
    count = bisect.bisect(
        larger, False, key=lambda size: not fits(dataclasses.replace(best, micro_batch_tokens=size))
    )
    return dataclasses.replace(best, micro_batch_tokens=larger[max(0, count - 1)])


def longest_sample(config: Config, longest: int) -> int:
    """Tokens in a prompt and its answer, given those in the longest example that is trained on."""
    return longest if trains_on_samples(config) else longest + config.sampling.max_tokens


def lacks_its_sampler(config: Config, plan: ExecutionPlan) -> bool:
    """Sampling from a sharded model gathers it for each token. Only a run that asks for that trains so."""
    return trains_on_samples(config) and not plan.cache_tokens and config.sampling.cache_tokens != 0


def with_sampler(
    config: Config, sizes: ModelSizes, plan: ExecutionPlan, load: Workload, free_bytes: int, backoffs: int = 0
) -> ExecutionPlan:
    """The plan with the sampler's cache: the usual one, or the largest that fits beside the whole model."""
    asked, longest = config.sampling.cache_tokens, longest_sample(config, load.longest)
    room = free_bytes * _SHARE_OF_A_HOST if load.on_cpu else free_bytes * FITTING_SHARE - _WORKSPACE_BYTES
    if asked is not None:
        return dataclasses.replace(plan, cache_tokens=asked and max(asked, longest))
    usual = usual_cache_tokens(load.on_cpu) >> backoffs
    for halvings in range(usual.bit_length()):
        whole = dataclasses.replace(plan, cache_tokens=max(longest, usual >> halvings))
        if sampling_bytes(sizes, _as_used(whole, load), load, longest) <= room:
            return whole
    # One that holds the model anyway would save nothing by going through the backend.
    return whole if plan.shard_count == 1 and not plan.offload else dataclasses.replace(plan, cache_tokens=0)


def _as_used(plan: ExecutionPlan, load: Workload) -> ExecutionPlan:
    return dataclasses.replace(plan, micro_batch_tokens=min(plan.micro_batch_tokens, load.largest_batch))


def _savings(
    parallel: ParallelConfig, sizes: ModelSizes, plain: ExecutionPlan, load: Workload, may_offload: bool
) -> list[ExecutionPlan]:
    """Each needs less of the device than the one before."""
    blocks, recomputes = sizes.block_count, parallel.activation_checkpointing
    counts = range(blocks + 1) if recomputes == "auto" else [blocks if recomputes else 0]
    steps = [dataclasses.replace(plain, recomputed_blocks=count) for count in counts]
    if not recomputes or load.longest_part(plain.sequence) < _LONG_TOKENS[load.on_cpu]:
        return steps
    if plain.fused_blocks:
        steps.append(dataclasses.replace(steps[-1], mlp_in_tiles=True))
    if may_offload and not load.on_cpu:
        more = [dataclasses.replace(steps[-1], offloaded_blocks=count + 1) for count in range(blocks)]
        room = load.host_bytes * _SHARE_OF_A_HOST
        steps += more[: bisect.bisect(more, room, key=lambda one: peak_memory(sizes, one, load).host)]
    return steps


def _reshard_options(parallel: ParallelConfig, sizes: ModelSizes, plan: ExecutionPlan) -> list[bool]:
    """The one that needs least memory comes last."""
    if parallel.strategy != "fsdp" or parallel.offload:
        return [True]
    if parallel.reshard != "auto":
        return [parallel.reshard]
    # A lone worker that trains all weights would save no traffic, and hold a second copy for it.
    return [False, True] if plan.shard_count > 1 or sizes.whole.frozen > sizes.whole.trained else [True]


def _micro_batch_sizes(load: Workload, degree: int) -> list[int]:
    """One, two, four or more of the longest example."""
    enough, longest = _ENOUGH_TOKENS[load.on_cpu], load.longest_part(degree)
    return [min(enough, longest << doublings) for doublings in range((enough // longest).bit_length() + 1)]


def _with_reserve(sizes: ModelSizes, plan: ExecutionPlan, load: Workload) -> float:
    if load.on_cpu:
        return needed_bytes(sizes, plan, load) / _SHARE_OF_A_HOST
    memory = peak_memory(sizes, plan, load)
    reserve = _MARGIN * (memory.activations + memory.buffers) + _WORKSPACE_BYTES * min(2, plan.shard_count)
    return max(memory.total + reserve, memory.total / FITTING_SHARE)


def sequence_degrees(
    parallel: ParallelConfig, workers: int, on_a_node: int, batch_size: int, longest: int, on_cpu: bool
) -> tuple[int, ...]:
    """Each divides the workers. The one to prefer comes first: a small one, and one within a node."""
    divisors = [degree for degree in range(1, workers + 1) if workers % degree == 0]
    if parallel.sequence != "auto":  # a run takes only counts that it divides, but a plan may try others
        return (next((degree for degree in divisors if degree >= parallel.sequence), workers),)
    allowed = [degree for degree in divisors if degree == 1 or longest // degree >= _FEWEST_TOKENS[on_cpu]]
    with_none_idle = [degree for degree in allowed if degree * batch_size >= workers] or allowed[-1:]
    return tuple(sorted(with_none_idle, key=lambda degree: on_a_node % degree > 0))


def workers_for_an_example(longest: int) -> int:
    """How many are worth taking for each example of a step, if they can share it."""
    return max(1, longest // _TOKENS_FOR_A_WORKER)


def tokens_to_hide_gathers(device: str, shard_count: int, workers_on_a_node: int, offload: bool) -> int:
    """`device` is its name, as the driver or `rayft plan` has it."""
    if device == "CPU":
        return _BETWEEN_CPUS * (shard_count > 1)
    if offload or (shard_count > 1 and not _HAS_NVLINK.search(device)):
        return _OVER_PCIE
    return _BETWEEN_NODES if shard_count > workers_on_a_node else _OVER_NVLINK * (shard_count > 1)


def _relative_time(plan: ExecutionPlan, load: Workload, sizes: ModelSizes) -> float:
    """For each token, where 1 is a large pass that recomputes and gathers nothing."""
    tokens, blocks = load.tokens(plan), sizes.block_count
    too_small = max(0, _EFFICIENT_TOKENS[load.on_cpu] / tokens - 1) / 8
    computing = 1 + _RECOMPUTING * plan.recomputed_blocks / blocks + too_small
    computing += _TILING * plan.mlp_in_tiles + _OFFLOADING * plan.offloaded_blocks / blocks
    if not plan.reshard:
        return computing
    # A mixture gathers all its experts and uses a few. Attention takes as long as this many weights would.
    weights, attention = sizes.block.total, 2 * load.longest * sizes.hidden
    sparsity = (weights + attention) / (weights * sizes.share_used + attention)
    # Gathers run beside the computing, and are hidden the less the nearer the two are in length.
    return math.hypot(computing, sparsity * load.tokens_to_hide_gathers / tokens) + _HOOKS
