"""What runs inside Ray Train's controller: policies that follow the driver's orders.

Ray's own retry the old size on a lost node for a minute, and resize without letting workers save.
Replacing them takes parts of Ray Train that are not public. Nothing here imports torch, so that the
controller starts quickly.
"""

import asyncio
import time
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import ray
from ray import cloudpickle
from ray.train.backend import Backend, BackendConfig
from ray.train.v2._internal.exceptions import WorkerGroupStartupTimeoutError
from ray.train.v2._internal.execution.callback import WorkerGroupCallback
from ray.train.v2._internal.execution.controller import controller
from ray.train.v2._internal.execution.failure_handling import FailureDecision, FailurePolicy
from ray.train.v2._internal.execution.scaling_policy import NoopDecision, ResizeDecision, ScalingPolicy

from rayft.launch.train import worker
from rayft.launch.messages import GroupBroke, Placed, Worker

_PAUSE_WORTH_A_CALL_S = 0.5


class _SharedDevices(Backend):
    share_cuda_visible_devices = True  # NCCL needs to see a node's other GPUs


@dataclass
class WorkersJoinThemselves(BackendConfig):
    """Ray's own backend forms the process group while the controller waits, deaf, for up to half an hour."""

    backend: str = "chosen by the workers"

    @property
    def backend_cls(self) -> type:
        return _SharedDevices


class TrainController:
    """Ray Train's, run on its actor's main thread, which Ray would otherwise wake 100 times a second.

    It then answers no calls, and rayft's workers make none.
    """

    def __init__(self, **arguments: Any) -> None:
        self._controller = controller.TrainController(**arguments)

    def run(self) -> None:
        asyncio.run(self._controller.run())

    def get_result(self) -> Any:
        return self._controller.get_result()


class _RunIsOverError(Exception):
    pass


class StartWhatIsOrdered(ScalingPolicy):
    def __init__(self, scaling_config: Any, mailbox: Any, is_local: bool) -> None:
        super().__init__(scaling_config)
        self._is_local = is_local
        self._mailbox = mailbox

    def after_controller_start(self, train_run_context: Any) -> None:
        self._placement, self._run_config = train_run_context.scaling_config, train_run_context.run_config
        _start_no_synchronization_actor()
        if not self._is_local:  # asking the autoscaler starts an actor
            super().after_controller_start(train_run_context)

    def _get_num_workers_for_resource_request(self) -> int:
        return int(self.scaling_config.num_workers)

    def make_decision_for_non_running_worker_group(self) -> Any:
        return self._decide([])

    def make_decision_for_running_worker_group(
        self, worker_group_state: Any, worker_group_status: Any
    ) -> Any:
        return self._decide(worker_group_state.workers)

    def _decide(self, workers: list[Any]) -> Any:
        if not self._is_local:
            self._maybe_send_resource_request()
        attempt, closed, pause_s = ray.get(self._mailbox.claim.remote())
        if closed:
            raise _RunIsOverError
        if attempt is None:
            for member in workers if self._is_local and pause_s >= _PAUSE_WORTH_A_CALL_S else ():
                member.actor.execute.remote(time.sleep, pause_s)  # it dozes, as the mailbox does
            time.sleep(pause_s)
            return NoopDecision()
        self._placement.label_selector = [{"ray.io/node-id": node_id} for node_id in attempt.node_ids]
        self._run_config.worker_runtime_env = {"py_executable": attempt.python} if attempt.python else {}
        return ResizeDecision(len(attempt.node_ids), self.scaling_config.resources_per_worker)


def _start_no_synchronization_actor() -> None:
    """Ray Train starts one with every group, for seconds of imports. It serves only `ray.train.report`
    and Ray Train's own collectives, which rayft's workers never call."""
    from ray.train.v2._internal.execution.worker_group import state, worker_group

    unstarted = SimpleNamespace(remote=lambda **_: "none")
    vars(worker_group)["SynchronizationActor"] = SimpleNamespace(options=lambda **_: unstarted)
    vars(state)["_shutdown_sync_actor"] = lambda _: None


class TellTheDriver(FailurePolicy):
    def __init__(self, failure_config: Any, mailbox: Any) -> None:
        super().__init__(failure_config)
        self._mailbox = mailbox

    def make_decision(self, training_failed_error: Any) -> Any:
        cause = getattr(training_failed_error, "controller_failure", None)
        if isinstance(cause, _RunIsOverError):
            return FailureDecision.RAISE
        message = GroupBroke(str(training_failed_error), isinstance(cause, WorkerGroupStartupTimeoutError))
        ray.get(self._mailbox.post_about_claimed.remote(cloudpickle.dumps(message)))
        return FailureDecision.RETRY


class Introductions(WorkerGroupCallback):
    """Tells the workers their attempt, and the driver its workers."""

    def __init__(self, mailbox: Any) -> None:
        self._mailbox = mailbox

    def after_worker_group_start(self, worker_group: Any) -> None:
        attempt = ray.get(self._mailbox.claimed.remote())
        members = worker_group.get_workers()
        workers = [Worker(rank, one.metadata.node_id, one.metadata.pid) for rank, one in enumerate(members)]
        self._mailbox.expect.remote(attempt.number, len(workers))
        self._mailbox.post.remote(attempt.number, cloudpickle.dumps(Placed(workers)))
        worker_group.execute(worker.introduce, self._mailbox, attempt, workers, members[0].metadata.node_ip)

    def before_worker_group_shutdown(self, worker_group: Any) -> None:
        # They have saved or failed by now. Ray would wait five seconds for the dead ones to answer.
        for member in worker_group.get_workers():
            ray.kill(member.actor)
