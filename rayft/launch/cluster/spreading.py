"""Writing a whole model in parts on the nodes, so that its weights do not pass through the driver."""

from collections.abc import Callable, Collection
from typing import TypeVar

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rayft.environment.ray_cluster import live_nodes
from rayft.errors import DamagedCheckpointError, RayftError

T = TypeVar("T")

_PARTS_PER_NODE, _CPUS_PER_PART = 4, 8


def spread_over(node_names: Collection[str], write: Callable[[int, int], T]) -> list[T]:
    """`write(part, parts)` for each part: on those nodes while they last, else on any.

    The tasks ask for no CPU, so they neither wait for one nor make the autoscaler bring a node.
    """
    listed = live_nodes()
    nodes = (
        [node for node in listed if node.name in node_names]
        or [node for node in listed if node.cpus]
        or listed
    )
    places = [
        node.id
        for node in nodes
        for _ in range(min(max(1, int(node.cpus) // _CPUS_PER_PART), _PARTS_PER_NODE))
    ]
    task = ray.remote(num_cpus=0, max_retries=3)(_guarded)
    calls = [
        task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=True)).remote(
            write, part, len(places)
        )
        for part, node_id in enumerate(places)
    ]
    try:
        results = ray.get(calls)
    except BaseException:
        for call in calls:
            ray.cancel(call, force=True)
        raise
    faults = [result for result in results if isinstance(result, Exception)]
    if faults:
        raise min(faults, key=lambda fault: isinstance(fault, DamagedCheckpointError))
    return list(results)


def _guarded(write: Callable[[int, int], T], part: int, parts: int) -> T | Exception:
    """Ray would wrap an error in a traceback, and lose its exit code."""
    try:
        return write(part, parts)
    except (RayftError, OSError) as error:
        return error
