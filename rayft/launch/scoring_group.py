"""One group of workers that scores a snapshot. A failure ends it: there is no work to save."""

import dataclasses
import functools
import time
from collections.abc import Callable
from typing import cast

import ray

from rayft.checkpoint.manifest import Progress
from rayft.data.store.prepared import PreparedData
from rayft.engine.job import Job
from rayft.errors import RayftError, SetupError
from rayft.inference.scoring import BeforeAndAfter
from rayft.launch.policy import orders
from rayft.launch.policy.orders import Confirmed, RunSeen
from rayft.launch.policy.sizing import Supply
from rayft.launch.policy.supervision import Supervision
from rayft.launch.train import tasks
from rayft.launch.train.ray_cluster import RayCluster, supply_for
from rayft.run.inputs.content import Inputs
from rayft.run.snapshot import Snapshot
from rayft.tracking.log.events import Notice, Waiting

_POLL_S = 0.1
_WAIT_FOR_FREE_S = 10.0  # Ray's view lags behind the tasks that have just tokenized the data


def score_on_workers(
    job: Job,
    snapshot: Snapshot,
    data: PreparedData,
    inputs: Inputs,
    notice: Callable[[str], None],
    *,
    is_one_machine: bool,
) -> BeforeAndAfter:
    task, config = functools.partial(tasks.score, data, inputs, snapshot, job), job.config
    config = dataclasses.replace(
        config,
        train=dataclasses.replace(config.train, batch_size=min(config.train.batch_size, data.eval_examples)),
        parallel=dataclasses.replace(config.parallel, max_failures=0),
    )
    supply = supply_for(config, is_one_machine=is_one_machine)
    supervision, answers = Supervision(config, supply, lambda *_: 1, last_step=0), list[object]()
    with RayCluster(f"{config.name}-eval", config, supply, task, job.has_images) as cluster:
        while not (supervision.group and supervision.group.outcome):
            time.sleep(_POLL_S)
            run, answers = RunSeen(Progress(), answers=answers), []
            for order in supervision.decide(cluster.look(), run, time.monotonic()):
                if isinstance(order, orders.StartGroup):
                    cluster.start(order)
                elif isinstance(order, orders.ClusterOrder):
                    cluster.carry_out(order)
                elif isinstance(order, Notice | Waiting):
                    notice(order.cause)
                elif isinstance(order, orders.Confirm):
                    answers.append(Confirmed(True))
                elif isinstance(order, orders.GiveUp):
                    raise order.cause if isinstance(order.cause, RayftError) else order.cause.as_error()
            _refuse_a_busy_cluster(supervision, supply)
    return cast(BeforeAndAfter, supervision.group.outcome)


def _refuse_a_busy_cluster(supervision: Supervision, supply: Supply) -> None:
    """Unlike a run, it waits only for nodes that the autoscaler may bring."""
    capacity, resource = supervision.capacity, supply.resource
    is_short = supervision.group is None and capacity.seconds_short(time.monotonic()) > _WAIT_FOR_FREE_S
    if is_short and not capacity.can_grow():
        free = int(ray.available_resources().get(resource, 0))
        raise capacity.first_fault() or SetupError(
            f"The evaluation needs {capacity.range.least} and the cluster has {free} free {resource}s. "
            "Wait for other jobs to end, add nodes, or lower parallel.workers."
        )
