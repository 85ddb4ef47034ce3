"""One group of workers that scores a snapshot. A failure ends it: there is no work to save."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable
from typing import cast

import ray

from rayft.config.sections import Config
from rayft.data.store.prepared import PreparedData
from rayft.errors import SetupError
from rayft.inference.scoring import Losses
from rayft.launch.cluster.capacity import Capacity
from rayft.launch.cluster.nodes import NodePool
from rayft.launch.policy.failures import first_cause
from rayft.launch.policy.hangs import HangWatch
from rayft.launch.train import tasks
from rayft.launch.train.trainer import POLL_S, TrainRun
from rayft.run.stored.snapshot import Snapshot

_WAIT_FOR_FREE_S = 10.0  # Ray's view lags behind the tasks that have just tokenized the data


def score_on_workers(
    config: Config, snapshot: Snapshot, data: PreparedData, edition: int, notice: Callable[[str], None]
) -> Losses:
    task, group = functools.partial(tasks.score, config, snapshot, data, edition), None
    useful = dataclasses.replace(config.train, batch_size=min(config.train.batch_size, data.eval_examples))
    with contextlib.closing(NodePool(config)) as pool:
        capacity = Capacity(
            dataclasses.replace(config, train=useful), pool, lambda event: notice(event.cause)
        )
        capacity.check_at_start()
        with TrainRun(f"{config.name}-eval", pool, capacity.wanted, lambda *_: None) as train:
            while not (group and group.outcome):
                time.sleep(POLL_S)
                capacity.refresh(group.chosen if group else {})
                controller_error = train.controller_error()
                if group is None:
                    _refuse_a_busy_cluster(capacity)
                    if chosen := capacity.nodes_to_start():
                        group = train.start(chosen, task, 0, HangWatch())
                else:
                    train.hear(group)
                    if group.is_unplaced:
                        capacity.could_not_place(group.chosen)
                        group = None
                    elif not group.outcome and train.has_failed(group):
                        raise first_cause(train.diagnose(group), group.node_of_rank()).as_error()
                if controller_error and not (group and group.outcome):
                    raise controller_error
    return cast(Losses, group.outcome)


def _refuse_a_busy_cluster(capacity: Capacity) -> None:
    """Unlike a run, it waits only for nodes that the autoscaler may bring."""
    resource = capacity.pool.resource
    can_grow = capacity.pool.most > ray.cluster_resources().get(resource, 0)
    if capacity.seconds_short() > _WAIT_FOR_FREE_S and not can_grow:
        free = int(ray.available_resources().get(resource, 0))
        raise SetupError(
            f"The evaluation needs {capacity.range.least} and the cluster has {free} free {resource}s. "
            "Wait for other jobs to end, add nodes, or lower parallel.workers."
        )
