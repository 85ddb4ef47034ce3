"""How many workers to run, on which nodes, and when a larger group is worth a restart."""

from collections.abc import Mapping
from dataclasses import dataclass

from rayft.config.sections import Config
from rayft.errors import SetupError
from rayft.words import counted

_LEAST_PROBATION_S = 10.0
_MOST_PROBATION_S = 1800.0
_ACCELERATORS = ("GPU", "HPU")
_SAFETY = 1.5  # more workers are never quite proportionally faster


@dataclass(frozen=True)
class WorkerRange:
    least: int
    most: int


def worker_range(config: Config, for_an_example: int = 1) -> WorkerRange:
    """Left to choose, rayft takes no more workers than a step's examples keep busy."""
    workers, busy = config.parallel.workers, _kept_busy(config, for_an_example)
    if workers == "auto":
        return WorkerRange(1, busy)
    if isinstance(workers, int):
        return WorkerRange(workers, workers)
    return WorkerRange(workers[0], max(workers[0], min(workers[1], busy)))


def _kept_busy(config: Config, for_an_example: int) -> int:
    degree = config.parallel.sequence
    return config.train.batch_size * (for_an_example if degree == "auto" else degree)


@dataclass(frozen=True)
class Supply:
    """What the cluster can give a run."""

    resource: str  # each worker takes one
    limit: int | None = None  # the most that its autoscaler will bring, if it has one
    node_size: int = 1  # of that autoscaler's nodes
    is_one_machine: bool = False  # rayft started it, and no node can join
    has_trained_on: int | None = None  # so many workers are enough, whatever the estimate says
    for_an_example: int = 1  # how many of its workers could share the run's longest example to advantage


def worker_resource(device: str, offered: Mapping[str, float], used_before: str = "") -> str:
    """`offered` is what the cluster has or its autoscaler may bring."""
    if device != "auto":
        return device.upper()
    earlier = used_before.upper() if used_before.upper() in _ACCELERATORS else "CPU"
    return next((name for name in _ACCELERATORS if offered.get(name)), earlier)


def check_supply(config: Config, supply: Supply, present: int) -> None:
    """Refuses a run that could only wait in vain."""
    workers, device, resource = config.parallel.workers, config.parallel.device, supply.resource
    most = max(present, supply.limit or 0)
    if not most and supply.is_one_machine:
        why = f"parallel.device is {device}" if device != "auto" else f"The run has trained on {resource}s"
        raise SetupError(
            f"{why}, and this machine has no {resource}. Set RAY_ADDRESS to a cluster that has one, "
            "or parallel.device=cpu."
        )
    awaits_nodes = supply.limit is None and not supply.is_one_machine and resource != "CPU"
    if isinstance(workers, int) and workers > most and not (awaits_nodes and (device != "auto" or not most)):
        raise SetupError(
            f"parallel.workers is {workers}, but the cluster has {counted(most, resource)} at most. "
            f"Lower it, add nodes, or write [{workers},{workers}] to wait for them."
        )


def sizing_notices(config: Config, supply: Supply) -> list[str]:
    notices, least, batch_size = [], worker_range(config).least, config.train.batch_size
    if config.parallel.device == "auto" and supply.resource == "CPU":
        notices.append(
            "This machine has no GPU, so the run takes CPUs."
            if supply.is_one_machine
            else "The cluster has no GPU and no autoscaler offers one, so the run takes CPUs. "
            "To wait for GPUs, set parallel.device=gpu."
        )
    if (idle := least - _kept_busy(config, supply.for_an_example)) > 0:
        notices.append(f"train.batch_size is {batch_size}, so {idle} of {least} workers will be idle.")
    return notices


def in_whole_nodes(wanted: WorkerRange, node_size: int) -> int:
    """The most workers that `choose_nodes` would take of such nodes. A further node would stand idle."""
    whole = wanted.most // node_size * node_size
    return whole if whole >= wanted.least else wanted.most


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
