"""A real Ray cluster, as supervision sees it and gives it orders. Leaving it frees all that it holds."""

import contextlib
import functools
import sys
from collections.abc import Callable
from types import TracebackType

import ray
from ray import cloudpickle

from rayft.config.sections import Config
from rayft.errors import Interrupted, SetupError
from rayft.launch.cluster.agents import Agents
from rayft.launch.messages import Ended, GroupOrder, Requests
from rayft.launch.policy import orders
from rayft.launch.policy.observations import ClusterSeen
from rayft.launch.policy.sizing import Supply, check_supply, worker_range, worker_resource
from rayft.launch.private_ray.autoscaling import (
    NodeRequest,
    autoscaler_brings,
    autoscaler_node_size,
    has_autoscaler,
)
from rayft.launch.private_ray.core import autoscaler_limits, keep_ray_datas_statistics_here
from rayft.launch.train.trainer import TrainRun
from rayft.words import counted


def supply_for(config: Config, *, is_one_machine: bool, used_before: str = "") -> Supply:
    present, limits = ray.cluster_resources(), autoscaler_limits()
    offered = {name: max(present.get(name, 0), limits.get(name, 0)) for name in {*present, *limits}}
    resource = worker_resource(config.parallel.device, offered, used_before)
    limit = int(offered[resource]) if limits.get(resource) else None
    if not (limits or is_one_machine) and has_autoscaler():  # Ray's own publishes no limits, so it is asked
        if config.parallel.device == "auto" and resource == "CPU" and autoscaler_brings("GPU", 1):
            resource = "GPU"
        least, has = worker_range(config).least, int(present.get(resource, 0))
        is_fixed, limit = isinstance(config.parallel.workers, int), sys.maxsize
        if is_fixed and least > has and autoscaler_brings(resource, least) is False:
            raise SetupError(
                f"parallel.workers is {least}, but the autoscaler will not bring {counted(least, resource)}. "
                "Lower it, or raise the cluster's maximum."
            )
    supply = Supply(resource, limit, autoscaler_node_size(resource), is_one_machine)
    check_supply(config, supply, int(present.get(resource, 0)))
    return supply


class RayCluster:
    """Each worker runs `task(*arguments, reporter, node_sizes)`, with the arguments that `start` gets."""

    def __init__(
        self,
        name: str,
        config: Config,
        supply: Supply,
        task: Callable[..., object],
        shared_file: tuple[str, str] | None = None,
        is_impatient: Callable[[], bool] = lambda: False,
    ) -> None:
        self._task, self._is_impatient = task, is_impatient
        keep_ray_datas_statistics_here()
        self._agents = Agents(config, supply.resource, shared_file)
        self.weight_cache = self._agents.weight_cache
        self._request = NodeRequest(
            supply.resource, worker_range(config).least, listens=supply.limit is not None
        )
        self._demand: orders.Demand | None = None
        self._new_run = functools.partial(
            TrainRun, name, supply.resource, worker_range(config, supply.for_an_example).most
        )
        self._train = self._new_run()
        self._unfinished: set[int] | None = None  # ranks of the latest group

    def __enter__(self) -> "RayCluster":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(self._agents.close)
            stack.callback(self._train.close, at_once=self._is_impatient())
            stack.callback(self._request.cancel)
            if self._unfinished != set():
                failed = isinstance(error, Exception) and not isinstance(error, Interrupted)
                self._train.ask_to_end(str(error) if failed else None)
                self._agents.end_workers()

    def look(self) -> ClusterSeen:
        if self._demand:
            self._request.renew(self._demand.wanted, self._demand.held_by_others)
        messages, pulses = self._train.hear()
        for message in messages:
            if isinstance(message, Ended) and message.outcome != "stopped" and self._unfinished:
                self._unfinished.discard(message.rank)
        return ClusterSeen(self._agents.look(), messages, pulses, self._train.fault, self._request.limit)

    def start(self, order: orders.StartGroup, *arguments: object) -> None:
        node_ids = [node_id for node_id, count in order.workers.items() for _ in range(count)]
        task = cloudpickle.dumps(functools.partial(self._task, *arguments))
        self._unfinished = set(range(len(node_ids)))
        self._train.start(GroupOrder(order.number, node_ids, order.threads, task, order.python))

    def carry_out(self, order: orders.ClusterOrder) -> None:
        match order:
            case orders.Prepare(node_id):
                self._agents.prepare(node_id)
            case orders.Dismiss(node_id):
                self._agents.dismiss(node_id)
            case orders.SetWatch(node_id, watch):
                self._agents.watch(node_id, watch)
            case orders.Demand():
                self._demand = order
            case Requests():
                self._train.request(order)
            case orders.ReplaceControl():
                self._train.ask_to_end(None)
                self._train.close(at_once=True)
                self._train, self._unfinished = self._new_run(), None
