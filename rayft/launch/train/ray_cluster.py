"""A real Ray cluster, as supervision sees it and gives it orders. Leaving it frees all that it holds."""

import contextlib
import functools
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from types import TracebackType
from typing import Any

import ray
from ray import cloudpickle
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer
from ray.util.placement_group import PlacementGroup, remove_placement_group

from rayft.config.sections import Config
from rayft.errors import Interrupted, SetupError
from rayft.host import ProcessState, SchedulerMeter
from rayft.launch.cluster.agents import Agents, PendingCall, last_line
from rayft.launch.cluster.connection import temporary_folder
from rayft.launch.messages import DRIVER_BEAT_S, Ended, GroupOrder, LastHeartbeat, Mail, Mailbox, Requests
from rayft.launch.policy import orders
from rayft.launch.policy.orders import ClusterSeen
from rayft.launch.policy.silence import Patience, Silence
from rayft.launch.policy.sizing import Supply, check_supply, worker_range, worker_resource
from rayft.launch.private_ray.autoscaling import (
    NodeRequest,
    autoscaler_brings,
    autoscaler_node_size,
    has_autoscaler,
)
from rayft.launch.private_ray.core import (
    at_normal_priority,
    autoscaler_limits,
    keep_ray_datas_statistics_here,
)
from rayft.launch.private_ray.train import FollowsOrders
from rayft.launch.train import worker
from rayft.text import counted, without_secrets

_COLLECTING_S = 0.05
_SILENCE_S = 15.0
_STARTING_S = 120.0  # for a new mailbox or controller, on a busy machine
_CLAIMING_S = 30.0  # the controller may be starting an earlier group on a node that has gone
_ORDERLY_END_S, _HASTY_END_S = 20.0, 2.0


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
        has_images: bool,
        shared_file: tuple[str, str] | None = None,
        is_impatient: Callable[[], bool] = lambda: False,
    ) -> None:
        self._task, self._is_impatient = task, is_impatient
        keep_ray_datas_statistics_here()
        self._agents = Agents(config, supply.resource, shared_file, has_images)
        self.weight_cache = self._agents.weight_cache
        self._request = NodeRequest(
            supply.resource, worker_range(config).least, listens=supply.limit is not None
        )
        self._demand: orders.Demand | None = None
        most_workers = worker_range(config, supply.for_an_example).most
        self._new_run = functools.partial(
            TrainRun, name, supply.resource, most_workers, Patience(), Patience()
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
        messages, heartbeats = self._train.hear()
        for message in messages:
            if isinstance(message, Ended) and message.outcome != "stopped" and self._unfinished:
                self._unfinished.discard(message.rank)
        return ClusterSeen(self._agents.look(), messages, heartbeats, self._train.fault, self._request.limit)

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


class _Trainer(FollowsOrders, TorchTrainer):
    introduce = staticmethod(worker.introduce)


class _LocalActor:
    """The silences of an actor on the driver's node, where the driver can see if it waits for a core."""

    def __init__(self, name: str, patience: Patience) -> None:
        self._name, self._silence = name, Silence(patience)
        self.meter: SchedulerMeter | None = None

    def fault(self, silent_s: float, usual_s: float, *, has_started: bool) -> str | None:
        limit = _STARTING_S if silent_s > _STARTING_S else None
        if has_started:
            state: ProcessState = self.meter.state() if self.meter else "idle"
            self._silence.hear(silent_s, state)
            limit = self._silence.passed_limit(usual_s)
        return f"{self._name} did not respond for {limit:.0f} s." if limit else None


class TrainRun:
    """One Ray Train run with its mailbox, in which groups of workers are started and heard from."""

    def __init__(
        self, name: str, resource: str, most_workers: int, with_mailbox: Patience, with_controller: Patience
    ) -> None:
        self.fault: str | None = None  # once the mailbox or the controller is of no more use
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        actor = ray.remote(
            num_cpus=0, label_selector=here, scheduling_strategy="DEFAULT", runtime_env=at_normal_priority()
        )(Mailbox)
        self._relay = _LocalActor("rayft's message relay", with_mailbox)
        self._controller = _LocalActor("Ray Train's controller", with_controller)
        self._mailbox: Any = actor.remote()
        self._unused_storage = tempfile.TemporaryDirectory(prefix="rayft-", dir=temporary_folder())
        self._trainer = _Trainer(
            worker.main,
            torch_config=worker.WorkersJoinThemselves(),
            scaling_config=ScalingConfig(
                num_workers=most_workers, use_gpu=resource == "GPU", resources_per_worker={resource: 1}
            ),
            run_config=RunConfig(name=name, storage_path=self._unused_storage.name),
        )
        self._trainer.mailbox = self._mailbox
        self._error: Exception | None = None
        self._number = 0
        self._collecting: PendingCall | None = None
        self._reservation: PlacementGroup | None = None
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._fit, daemon=True)
        self._thread.start()
        # A thread of its own, since the user's `on_step` or the storage may hold up the driver's loop.
        threading.Thread(target=self._show_life, daemon=True).start()

    def start(self, order: GroupOrder) -> None:
        self._number = order.number
        self._mailbox.order.remote(order)

    def request(self, requests: Requests) -> None:
        self._mailbox.request.remote(requests)

    def hear(self) -> tuple[list[object], Mapping[int, LastHeartbeat]]:
        """Return the messages and heartbeats that have come from the latest group."""
        has_ended = not self._thread.is_alive()  # first, or a normal end could pass for a fault
        mail = self._collect()
        if mail and has_ended:
            why = f": {last_line(self._error)}" if self._error else "."
            self.fault = self.fault or f"Ray Train's controller ended{why}"
        if mail:
            if mail.controller_pid and not self._controller.meter:
                self._controller.meter = SchedulerMeter(mail.controller_pid)
            fault = self._controller.fault(mail.unclaimed_s, _CLAIMING_S, has_started=bool(self._reservation))
            self.fault = self.fault or fault
        if mail is None or mail.number != self._number:
            return [], {}
        messages = list(map(cloudpickle.loads, mail.messages))
        for message in messages:
            if isinstance(message, PlacementGroup):
                self._reservation = message
        return messages, mail.heartbeats

    def ask_to_end(self, error: str | None) -> None:
        """End a run whose workers have not finished.

        Ray's dashboard then shows it as errored, or as aborted.
        """
        with contextlib.suppress(ray.exceptions.RayError):
            if error is None or self.fault:
                self._trainer.abort()
            else:
                self._mailbox.give_up.remote(without_secrets(error))

    def close(self, *, at_once: bool) -> None:
        """Free the controller, the mailbox and the workers' resources."""
        with self._unused_storage, contextlib.suppress(ray.exceptions.RayError):
            self._thread.join(_HASTY_END_S if at_once or self.fault else _ORDERLY_END_S)
            self._closed.set()
            self._trainer.kill()
            ray.kill(self._mailbox)
            if self._reservation:  # Ray would keep it until the job ends
                remove_placement_group(self._reservation)

    def _collect(self) -> Mail | None:
        question = self._collecting = self._collecting or PendingCall(self._mailbox.collect.remote())
        is_answered = question.is_answered(_COLLECTING_S)
        silent_s = 0.0 if is_answered else question.silent_s
        fault = self._relay.fault(silent_s, _SILENCE_S, has_started=bool(self._relay.meter))
        self.fault = self.fault or fault
        if not is_answered:
            return None
        self._collecting = None
        try:
            mail: Mail = question.answer()
        except ray.exceptions.RayError as error:
            self.fault = self.fault or f"rayft's message relay ended: {last_line(error)}"
            return None
        self._relay.meter = self._relay.meter or SchedulerMeter(mail.pid)
        return mail

    def _show_life(self) -> None:
        while not self._closed.wait(DRIVER_BEAT_S):
            self._mailbox.driver_lives.remote()

    def _fit(self) -> None:
        try:
            self._trainer.fit()
        except Exception as error:
            self._error = error
