"""How many workers to run, on which nodes, and when a larger group is worth a restart."""

from collections.abc import Mapping
from dataclasses import dataclass

from rayft.config.sections import Config

_LEAST_PROBATION_S = 10.0
_MOST_PROBATION_S = 1800.0
_ACCELERATORS = ("GPU", "HPU")
_SAFETY = 1.5  # more workers are never quite proportionally faster


@dataclass(frozen=True)
class WorkerRange:
    least: int
    most: int


def worker_range(config: Config) -> WorkerRange:
    """Left to choose, rayft takes no more workers than a step has examples."""
    workers, batch_size = config.parallel.workers, config.train.batch_size
    if workers == "auto":
        return WorkerRange(1, batch_size)
    if isinstance(workers, int):
        return WorkerRange(workers, workers)
    return WorkerRange(workers[0], max(workers[0], min(workers[1], batch_size)))


def worker_resource(cluster: Mapping[str, float]) -> str:
    """What each worker takes one of."""
    return next((name for name in _ACCELERATORS if cluster.get(name)), "CPU")


def takes_one_worker_a_node(config: Config, resource: str) -> bool:
    """Threads beat processes on one machine: nothing is gathered, and the model is loaded once."""
    return resource == "CPU" and config.parallel.workers == "auto"


def choose_nodes(slots: Mapping[str, int], wanted: WorkerRange) -> dict[str, int]:
    """Workers by node: as many as fit in whole nodes, earlier ones first. Empty if there are too few.

    A node is used in part only when whole ones cannot reach the minimum.
    """
    by_total: dict[int, dict[str, int]] = {0: {}}
    for node, count in slots.items():
        for total, chosen in list(by_total.items()):
            if 0 < count <= wanted.most - total:
                by_total.setdefault(total + count, {**chosen, node: count})
    if max(by_total) >= wanted.least:
        return by_total[max(by_total)]
    chosen, missing = {}, wanted.most
    for node, count in sorted(slots.items(), key=lambda item: -item[1]):
        if taken := min(count, missing):
            chosen[node], missing = taken, missing - taken
    return chosen if sum(chosen.values()) >= wanted.least else {}


def growth_repays(current: int, larger: int, seconds_left: float, restart_s: float) -> bool:
    return larger > current and seconds_left * (1 - current / larger) > _SAFETY * restart_s


def probation_s(restart_s: float, recent_flaps: int) -> float:
    """How long a new node must stay before the run grows onto it. Each node that soon left doubles it."""
    return float(min(max(_LEAST_PROBATION_S, restart_s) * 2**recent_flaps, _MOST_PROBATION_S))
