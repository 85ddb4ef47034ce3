"""The fewest workers on which a run's model fits, by the estimate that `rayft plan` shows."""

import dataclasses
import functools
import itertools
import math

import torch

from rayft.config.sections import Config
from rayft.engine.device import has_fast_bf16
from rayft.engine.teacher import teacher_skeleton
from rayft.launch.policy.capacity import LeastThatFit
from rayft.launch.policy.sizing import Supply, WorkerRange, worker_range
from rayft.memory.choice import longest_example, workers_for_an_example
from rayft.memory.sizes import ModelSizes, sizes_of
from rayft.models.forward.limits import fastest_arrangement
from rayft.models.opened import OpenedModel
from rayft.models.skeleton import build_skeleton
from rayft.plan.hardware import Hardware
from rayft.plan.layouts import Layout, Scenario
from rayft.run.inputs.teacher import teacher_config


def with_sharing(supply: Supply, config: Config, opened: OpenedModel, longest_sequence: int) -> Supply:
    count = workers_for_an_example(longest_example(config, opened.framing, longest_sequence))
    if count == 1 or fastest_arrangement(build_skeleton(opened, None).model, longest_sequence)[0] != "packed":
        return supply
    return dataclasses.replace(supply, for_an_example=count)


def least_that_fit(
    config: Config, opened: OpenedModel, longest_sequence: int, supply: Supply, with_tower: bool = False
) -> LeastThatFit:
    """The function gives more than the run's most workers if even those are too few."""
    resource = supply.resource
    allowed, on_cpu = worker_range(config, supply.for_an_example), resource == "CPU"
    longest = longest_example(config, opened.framing, longest_sequence)
    bf16 = not on_cpu or has_fast_bf16(torch.device("cpu"))

    @functools.cache
    def sizes() -> ModelSizes:
        teacher = teacher_skeleton(teacher_config(config), torch.bfloat16, with_tower=with_tower)
        return sizes_of(
            build_skeleton(opened, config.lora, torch.bfloat16, with_tower=with_tower), teacher=teacher
        )

    @functools.cache
    def least(memory_bytes: int, per_node: int) -> int:
        @functools.cache
        def layout(workers: int) -> Layout:
            count = math.ceil(workers / per_node) if on_cpu else workers
            hardware = Hardware(resource, count, per_node, memory_bytes, bf16)
            return Scenario(config, sizes(), hardware, workers, longest).layout()

        counts = _counts_to_try(allowed, per_node)
        # Offloading is slow, and needs host memory that is not known here: more workers are better.
        on_offer = (count for count in counts if count <= (supply.limit or 0))
        preferred = (count for count in on_offer if not layout(count).offloaded_blocks)
        return next((one for one in itertools.chain(preferred, counts) if layout(one).fits), allowed.most + 1)

    return least


def _counts_to_try(allowed: WorkerRange, per_node: int) -> list[int]:
    """List the worker counts within a node, then whole nodes.

    Bisection would not do: 33 workers may not hold what 32 do.
    """
    counts, nodes = {allowed.least, *range(1, per_node), allowed.most}, 1
    while nodes * per_node < allowed.most:
        counts.add(nodes * per_node)
        nodes += 1 << max(0, nodes.bit_length() - 4)  # ever fewer, since each takes an estimate
    return sorted({one for one in map(allowed.rounded_down, counts) if allowed.least <= one <= allowed.most})
