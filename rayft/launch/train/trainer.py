"""One Ray Train run, in which the driver has groups of workers started, hears from them, and ends them."""

import contextlib
import tempfile
import threading
import time
from collections.abc import Callable
from types import TracebackType
from typing import Any

import ray
from ray import cloudpickle
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer

from rayft.errors import Interrupted, TrainingError
from rayft.launch.cluster.nodes import NodePool
from rayft.launch.messages import Ended, GroupBroke, GroupOrder, Placed
from rayft.launch.policy.failures import Failure
from rayft.launch.policy.hangs import HangWatch
from rayft.launch.private_ray.train import FollowsOrders
from rayft.launch.train import worker
from rayft.launch.train.backend import WorkersJoinThemselves
from rayft.launch.train.group import Group
from rayft.launch.train.mailbox import HURRY, STOP, Mailbox
from rayft.redaction import without_secrets

POLL_S = 0.1
_WAIT_FOR_ECHOES_S = 0.3
_WAIT_FOR_REPORT_S = 2.0
_WAIT_FOR_RAY_TRAIN_S = 20.0


class _Trainer(FollowsOrders, TorchTrainer):
    introduce = staticmethod(worker.introduce)


class TrainRun:
    """`on_message` gets what the workers' task sends. Leaving it frees all that it holds."""

    def __init__(
        self, name: str, pool: NodePool, wanted_workers: int, on_message: Callable[[Group, Any], None]
    ) -> None:
        self._pool, self._on_message = pool, on_message
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        self._mailbox: Any = ray.remote(num_cpus=0, label_selector=here)(Mailbox).remote()
        self._unused_storage = tempfile.TemporaryDirectory(prefix="rayft-")
        self._trainer = _Trainer(
            worker.main,
            torch_config=WorkersJoinThemselves(),
            scaling_config=ScalingConfig(
                num_workers=wanted_workers,
                use_gpu=pool.resource == "GPU",
                resources_per_worker={pool.resource: 1},
            ),
            run_config=RunConfig(name=name, storage_path=self._unused_storage.name),
        )
        self._trainer.mailbox = self._mailbox
        self._thread = threading.Thread(target=self._fit, daemon=True)
        self._error: Exception | None = None
        self._latest: Group | None = None
        self._groups = 0

    def __enter__(self) -> "TrainRun":
        self._thread.start()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        """Ray's dashboard then shows the run as finished, errored or aborted."""
        with self._unused_storage, contextlib.suppress(ray.exceptions.RayError):
            if not (self._latest and self._latest.outcome not in (None, "stopped")):
                if isinstance(error, Exception) and not isinstance(error, Interrupted):
                    self._mailbox.give_up.remote(without_secrets(str(error)))
                else:
                    self._trainer.abort()
                if self._latest:
                    self._pool.end_workers(self._latest.chosen)
            self._thread.join(_WAIT_FOR_RAY_TRAIN_S)
            self._trainer.kill()
            ray.kill(self._mailbox)

    def controller_error(self) -> TrainingError | None:
        """Once the controller has ended, which is no error if the workers had finished."""
        if self._thread.is_alive():
            return None
        return TrainingError(f"Ray Train's controller ended: {self._error}\nRun the same command again.")

    def start(self, chosen: dict[str, int], task: worker.Task, step: int, hangs: HangWatch) -> Group:
        """In place of any earlier group."""
        self._groups += 1
        node_ids = [node_id for node_id, count in chosen.items() for _ in range(count)]
        threads, python = self._pool.threads(chosen), self._pool.python(chosen)
        self._mailbox.order.remote(
            GroupOrder(self._groups, node_ids, threads, cloudpickle.dumps(task), python)
        )
        names = {node_id: self._pool.nodes[node_id].name for node_id in chosen}
        self._latest = Group(chosen, names, step, hangs)
        return self._latest

    def stop(self, group: Group, cause: str, *, hurry: bool) -> None:
        """Hurry when the workers may be killed before their step is done."""
        group.stop_cause = cause
        self._mailbox.request.remote(*((STOP, HURRY) if hurry else (STOP,)))

    def hear(self, group: Group) -> None:
        messages, pulses = ray.get(self._mailbox.collect.remote())
        for message in map(cloudpickle.loads, messages):
            match message:
                case Placed(workers):
                    group.workers = workers
                    self._pool.watch(workers)
                case Ended(rank, outcome):
                    group.ended[rank] = outcome
                case Failure():
                    group.failures.append(message)
                case GroupBroke():
                    group.broke = group.broke or message
                case _:
                    self._on_message(group, message)
        group.hung = group.hung or group.hangs.failures(pulses)

    def has_failed(self, group: Group) -> bool:
        node_is_gone = group.chosen.keys() - self._pool.nodes.keys()
        return bool(group.failures or group.broke or group.hung or node_is_gone)

    def diagnose(self, group: Group) -> list[Failure]:
        """What each rank of a failed group went through."""
        time.sleep(_WAIT_FOR_ECHOES_S)
        dead = self._pool.dead_workers(group.chosen)
        self.hear(group)
        deadline = time.monotonic() + _WAIT_FOR_REPORT_S
        while any(dead.values()) and not group.broke and time.monotonic() < deadline:
            time.sleep(POLL_S)  # only Ray Train's report tells whether Ray killed it for its memory
            self.hear(group)
        return group.diagnosed(dead)

    def _fit(self) -> None:
        try:
            self._trainer.fit()
        except Exception as error:
            self._error = error
