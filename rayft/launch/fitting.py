"""The fewest workers on which a run's model fits, by the estimate that `rayft plan` shows."""

import bisect
import dataclasses
import functools
import math

import torch

from rayft.config.sections import Config
from rayft.engine.device import has_fast_bf16
from rayft.launch.policy.nodes.capacity import LeastThatFit
from rayft.launch.policy.sizing import Supply, worker_range
from rayft.memory.budget import longest_example
from rayft.memory.sharing import workers_for_an_example
from rayft.memory.sizes import sizes_of
from rayft.models.forward.limits import fastest_arrangement
from rayft.models.opened import OpenedModel
from rayft.models.skeleton import build_skeleton
from rayft.plan.hardware import Hardware
from rayft.plan.layouts import Scenario


def with_sharing(supply: Supply, config: Config, opened: OpenedModel, longest_sequence: int) -> Supply:
    count = workers_for_an_example(longest_example(config, opened.framing, longest_sequence))
    if count == 1 or fastest_arrangement(build_skeleton(opened, None).model, longest_sequence)[0] != "packed":
        return supply
    return dataclasses.replace(supply, for_an_example=count)


def least_that_fit(
    config: Config, opened: OpenedModel, longest_sequence: int, supply: Supply
) -> LeastThatFit:
    """The function gives more than the run's most workers if even those are too few."""
    resource = supply.resource
    allowed, on_cpu = worker_range(config, supply.for_an_example), resource == "CPU"
    sizes = functools.cache(lambda: sizes_of(build_skeleton(opened, config.lora, torch.bfloat16)))
    longest = longest_example(config, opened.framing, longest_sequence)
    bf16 = not on_cpu or has_fast_bf16(torch.device("cpu"))

    @functools.cache
    def least(memory_bytes: int, per_node: int) -> int:
        def fits(workers: int) -> bool:
            count = math.ceil(workers / per_node) if on_cpu else workers
            hardware = Hardware(resource, count, per_node, memory_bytes, bf16)
            return Scenario(config, sizes(), hardware, workers, longest).layout().fits

        counts = range(allowed.least, allowed.most + 1)
        return (
            allowed.least if fits(allowed.least) else allowed.least + bisect.bisect(counts, False, key=fits)
        )

    return least
