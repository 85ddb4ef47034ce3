"""`rayft.train`, from the first check to the result."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rayft.config.sections import Config
from rayft.config.validation import validated
from rayft.launch.cluster.connection import Connection, connection
from rayft.packages import check_this_machine, environment
from rayft.process import Signals, fill_closed_streams
from rayft.run.directory import outside_rays_working_copy
from rayft.run.lease import Lease
from rayft.run.results import Result
from rayft.tracking.backends.mlflow.address import tracking_uri
from rayft.tracking.console.quiet import quiet_libraries
from rayft.tracking.console.terminal import Console
from rayft.tracking.log.events import Workers
from rayft.tracking.log.history import last_event
from rayft.tracking.mirror import optional_backends

if TYPE_CHECKING:
    from rayft.models.opened import OpenedModel
    from rayft.run.live.attempt import Attempt


def train(config: Config, *, on_step: Callable[[dict[str, Any]], object] | None = None) -> Result:
    """Train, or continue the run of that name. `on_step` gets each line of metrics as it is written.

    If `on_step` returns a dictionary of numbers, they are added to the line. If it raises Stop, the run
    finishes at that step. Any other exception comes out after a save.

    Raises InputError for a fault in config, data or environment, TrainingError when training cannot go
    on, and Interrupted, after saving, on Ctrl-C, SIGTERM or SIGHUP.
    """
    fill_closed_streams()
    config = validated(config)
    tracking_uri(config)  # refuses an unusable address
    optional_backends(config)  # and a board that is not installed
    check_this_machine(config.parallel.strategy)
    signals, console = Signals(), Console()
    with contextlib.ExitStack() as stack:
        stack.enter_context(signals.handled())
        stack.enter_context(quiet_libraries())
        stack.callback(console.close)
        cluster = stack.enter_context(connection(config, signals))

        # Only now: they import torch and transformers, which the check above may have found broken.
        from rayft.launch.ending import already_finished, conclusion, failure_recorded, refuse_a_broken_folder
        from rayft.launch.in_process import train_in_process
        from rayft.run.live.attempt import Attempt
        from rayft.run.live.copies import claim
        from rayft.run.live.opening import Opening

        until_copied = stack.enter_context(contextlib.ExitStack())
        opening = Opening(config, until_copied)
        lease = stack.enter_context(Lease(opening.folder))
        refuse_a_broken_folder(opening.folder)
        stack.enter_context(outside_rays_working_copy())
        if cluster and opening.needs_cluster():
            cluster.open()
        data = opening.prepare_data(console)
        prompts = opening.prompts(data, cluster.open if cluster else None)
        claim(opening.folder, lease)  # only now: the record may have led to shards in its old storage
        record, notices = opening.record(data, environment())

        attempt = Attempt(
            opening.folder,
            lease,
            record,
            data,
            console,
            on_step,
            prompts,
            opening.loss,
            opening.rewards,
            opening.teacher,
        )
        stack.callback(lambda: attempt.close(at_once=signals.impatient))
        if result := already_finished(attempt):
            return result
        model = opening.keep_inputs(record)
        with failure_recorded(attempt):
            attempt.begin([*opening.examples.notices, *notices], opening.parent)
            until_copied.close()
            attempt.adopt_declared_finish()
            spread = functools.partial(_spread, attempt, cluster) if cluster else None
            while (result := conclusion(attempt, model, signals, spread)) is None:
                if cluster:
                    cluster.open()
                    _supervise(attempt, model, signals, cluster.is_one_machine)
                else:
                    train_in_process(attempt, signals)
        return result


def _supervise(attempt: "Attempt", model: "OpenedModel", signals: Signals, is_one_machine: bool) -> None:
    """Nodes are asked for only here, after every check, and only for as long as there are steps."""
    from rayft.launch.fitting import least_that_fit, with_sharing
    from rayft.launch.supervisor import Supervisor
    from rayft.launch.train import tasks
    from rayft.launch.train.ray_cluster import RayCluster, supply_for  # Ray Train takes a second to import

    config, earlier = attempt.config, last_event(attempt.tracker.log.events(), Workers)
    supply = supply_for(config, is_one_machine=is_one_machine, used_before=earlier.device if earlier else "")
    has_tower = attempt.data.has_images or config.model.train_vision
    supply = supply if has_tower else with_sharing(supply, config, model, attempt.longest)
    if earlier and earlier.device == supply.resource.lower() and attempt.ledger.step > earlier.step:
        supply = dataclasses.replace(supply, has_trained_on=earlier.workers)
    fitting = least_that_fit(config, model, attempt.longest, supply, has_tower)
    task = functools.partial(tasks.train, attempt.data, attempt.inputs)
    shared_file = attempt.folder.uri, attempt.lease.file
    with (
        signals.deferred(),
        RayCluster(
            config.name, config, supply, task, attempt.data.has_images, shared_file, lambda: signals.impatient
        ) as cluster,
    ):
        Supervisor(attempt, signals, cluster, supply, fitting).run()


def _spread(attempt: "Attempt", cluster: Connection, write: Callable[[int, int], Any]) -> list[Any]:
    """The nodes that have just trained are still there: an autoscaler removes only those that stay idle."""
    cluster.open()
    from rayft.launch.cluster.spreading import spread_over

    latest = last_event(attempt.tracker.log.events(), Workers)
    return spread_over(latest.nodes if latest else [], write)
