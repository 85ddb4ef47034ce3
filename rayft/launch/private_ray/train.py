"""A TorchTrainer whose controller starts workers when and where the driver says.

Ray's own policies retry the old size on a lost node for a minute, and resize without letting workers save.
No argument takes others. The controller imports this module, so nothing here imports torch.
"""

import contextlib
import copy
import os
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import ray
from ray import cloudpickle
from ray._common.constants import HEAD_NODE_RESOURCE_NAME
from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2._internal.constants import get_env_vars_to_propagate
from ray.train.v2._internal.exceptions import WorkerGroupStartupTimeoutError
from ray.train.v2._internal.execution.callback import WorkerGroupCallback
from ray.train.v2._internal.execution.controller import TrainController
from ray.train.v2._internal.execution.failure_handling import FailureDecision, FailurePolicy
from ray.train.v2._internal.execution.scaling_policy import NoopDecision, ResizeDecision, ScalingPolicy
from ray.train.v2._internal.execution.worker_group import WorkerGroup
from ray.util.placement_group import PlacementGroup, remove_placement_group

from rayft.launch.messages import GroupFailed, Placed, Worker
from rayft.launch.private_ray.core import NICENESS, RAYS_NICENESS, available_by_node, may_die_before_its_job

_CONTROLLER_SETTINGS = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.25",
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "15",  # for resources to come free, not for imports
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # the driver watches for drains
    "RAY_WARN_BLOCKING_GET_INSIDE_ASYNC": "0",  # as Ray Train sets it
}
_CLEANERS_POLL_S = 1.0
_RELEASE_S, _RELEASE_POLL_S = 0.5, 0.02


class FollowsOrders:
    """A mixin that goes before TorchTrainer. `introduce` runs on each worker before it starts."""

    mailbox: Any
    introduce: Callable[..., None]
    scaling_config: Any
    run_config: Any
    _controller: Any = None
    _cleaner: Any = None

    def abort(self) -> None:
        """Ends `fit` with a RayActorError, as Ctrl-C does for a plain trainer."""
        if self._controller is not None:
            self._controller.abort.remote()

    def kill(self) -> None:
        for actor in (self._controller, self._cleaner):
            if actor is not None:
                ray.kill(actor)

    def _initialize_and_run_controller(self, callbacks: list[Any], **arguments: Any) -> Any:
        # Workers make their own datasets, so that callback's actor would only slow each restart.
        # Ray's cleaner asks the dashboard, which a cluster need not have.
        unwanted = (DatasetsCallback, PlacementGroupCleanerCallback)
        callbacks = [one for one in callbacks if not isinstance(one, unwanted)]
        if may_die_before_its_job():
            self._cleaner = ray.remote(
                num_cpus=0,
                lifetime="detached",
                resources={HEAD_NODE_RESOURCE_NAME: 0.001},
                scheduling_strategy="DEFAULT",
            )(_Cleaner).remote(self.mailbox)
        arguments["callbacks"] = [
            *callbacks,
            _AwaitsRelease(self.mailbox),
            _Introductions(self.mailbox, self.introduce),
        ]
        arguments["scaling_policy"] = _StartWhatIsOrdered(
            copy.copy(self.scaling_config), self.mailbox, self._cleaner
        )
        arguments["failure_policy"] = _TellTheDriver(self.run_config.failure_config, self.mailbox)
        # Not through this process's environment, where other trainers would find them.
        settings = {name: os.environ.get(name, value) for name, value in _CONTROLLER_SETTINGS.items()}
        self._controller = ray.remote(
            num_cpus=0,
            label_selector={"ray.io/node-id": ray.get_runtime_context().get_node_id()},
            runtime_env={"env_vars": get_env_vars_to_propagate() | settings | {NICENESS: "0"}},
        )(TrainController).remote(**arguments)
        ray.get(self._controller.run.remote())
        return ray.get(self._controller.get_result.remote())


class _Cleaner:
    """Frees the workers' resources once the mailbox has died with the driver. Ray waits for the job's end."""

    def __init__(self, mailbox: Any) -> None:
        self._reservation: PlacementGroup | None = None
        itself = ray.get_runtime_context().current_actor
        threading.Thread(target=self._outlive, args=(mailbox, itself), daemon=True).start()

    def hold(self, reservation: PlacementGroup) -> None:
        self._reservation = reservation

    def _outlive(self, mailbox: Any, itself: Any) -> None:
        with contextlib.suppress(ray.exceptions.ActorDiedError):
            while True:
                with contextlib.suppress(ray.exceptions.ActorUnavailableError):
                    ray.get(mailbox.__ray_ready__.remote())
                time.sleep(_CLEANERS_POLL_S)
        if self._reservation:
            remove_placement_group(self._reservation)
        ray.kill(itself)


class _GivenUpError(Exception):
    pass


class _StartWhatIsOrdered(ScalingPolicy):
    def __init__(self, scaling_config: Any, mailbox: Any, cleaner: Any) -> None:
        super().__init__(scaling_config)
        self._mailbox, self._cleaner = mailbox, cleaner
        # Workers would inherit the controller's priority, and starve Ray's own processes.
        self._workers_environment = {"env_vars": {NICENESS: os.environ.get(NICENESS, RAYS_NICENESS)}}

    def after_controller_start(self, train_run_context: Any) -> None:
        """Unlike Ray's own policies it asks the autoscaler for nothing: the driver does that."""
        self._placement, self._run_config = train_run_context.scaling_config, train_run_context.run_config
        self._mailbox.controller_started.remote(os.getpid())
        create = WorkerGroup._create_placement_group

        def create_and_tell(*arguments: Any) -> Any:
            handle = create(*arguments)  # the driver frees it if this process is killed
            self._mailbox.post_about_claimed.remote(cloudpickle.dumps(handle.placement_group))
            if self._cleaner is not None:
                self._cleaner.hold.remote(handle.placement_group)
            return handle

        WorkerGroup._create_placement_group = create_and_tell  # in the controller's own process

    def _get_num_workers_for_resource_request(self) -> int:
        return int(self.scaling_config.num_workers)

    def make_decision_for_non_running_worker_group(self) -> Any:
        order, given_up = ray.get(self._mailbox.claim.remote())
        if given_up is not None:
            raise _GivenUpError(given_up)
        if order is None:
            return NoopDecision()
        self._placement.label_selector = [{"ray.io/node-id": node_id} for node_id in order.node_ids]
        command = {"py_executable": order.python} if order.python else {}
        self._run_config.worker_runtime_env = {**self._workers_environment, **command}
        return ResizeDecision(len(order.node_ids), self.scaling_config.resources_per_worker)

    def make_decision_for_running_worker_group(self, **_: Any) -> Any:
        return self.make_decision_for_non_running_worker_group()


class _TellTheDriver(FailurePolicy):
    def __init__(self, failure_config: Any, mailbox: Any) -> None:
        super().__init__(failure_config)
        self._mailbox = mailbox

    def make_decision(self, training_failed_error: Any) -> Any:
        cause = getattr(training_failed_error, "controller_failure", None)
        if isinstance(cause, _GivenUpError):
            return FailureDecision.RAISE
        message = GroupFailed(str(training_failed_error), isinstance(cause, WorkerGroupStartupTimeoutError))
        ray.get(self._mailbox.post_about_claimed.remote(cloudpickle.dumps(message)))
        return FailureDecision.RETRY


class _AwaitsRelease(WorkerGroupCallback):
    """Lets Ray see that the old group's resources are free, which takes it a tenth of a second.

    A reservation that comes before that is refused, and Ray tries those again only once a second.
    """

    def __init__(self, mailbox: Any) -> None:
        self._mailbox = mailbox

    def before_worker_group_start(self, worker_group_context: Any) -> None:
        [resource] = worker_group_context.resources_per_worker
        wanted = Counter(ray.get(self._mailbox.claimed.remote()).node_ids)
        deadline = time.monotonic() + _RELEASE_S
        while time.monotonic() < deadline:
            free = available_by_node()
            if all(free.get(node_id, {}).get(resource, 0) >= count for node_id, count in wanted.items()):
                return
            time.sleep(_RELEASE_POLL_S)


class _Introductions(WorkerGroupCallback):
    """Tells the workers their order, and the driver its workers."""

    def __init__(self, mailbox: Any, introduce: Callable[..., None]) -> None:
        self._mailbox, self._introduce = mailbox, introduce
        self._members: list[Any] = []

    def after_worker_group_start(self, worker_group: Any) -> None:
        order = ray.get(self._mailbox.claimed.remote())
        self._members = members = worker_group.get_workers()
        workers = [Worker(rank, one.metadata.node_id, one.metadata.pid) for rank, one in enumerate(members)]
        self._mailbox.expect.remote(order.number, len(workers))
        self._mailbox.post.remote(order.number, cloudpickle.dumps(Placed(workers)))
        worker_group.execute(self._introduce, self._mailbox, order, workers, members[0].metadata.node_ip)

    def before_worker_group_shutdown(self, _: Any) -> None:
        # They have saved or failed by now. Ray would wait five seconds for the dead ones to answer.
        for member in self._members:
            ray.kill(member.actor)

    before_worker_group_abort = before_worker_group_shutdown
