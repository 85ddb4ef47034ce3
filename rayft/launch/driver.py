"""`rayft.train`, from the first check to the result."""

import contextlib
from collections.abc import Callable
from typing import Any

from rayft.config.sections import Config
from rayft.config.validation import validated
from rayft.environment.checks import check_this_machine, environment
from rayft.launch.cluster.connection import Connection
from rayft.launch.signals import Signals
from rayft.run.directory import outside_rays_working_copy
from rayft.run.lease import Lease
from rayft.run.live.result import Result
from rayft.tracking.console.quiet import quiet_libraries
from rayft.tracking.console.terminal import Console
from rayft.tracking.mlflow.address import tracking_uri


def train(config: Config, *, on_step: Callable[[dict[str, Any]], None] | None = None) -> Result:
    """Train, or continue the run of that name. `on_step` gets each line of metrics as it is written.

    Raises InputError for a fault in config, data or environment, TrainingError when training cannot go
    on, and Interrupted, after saving, on Ctrl-C or SIGTERM.
    """
    config = validated(config)
    tracking_uri(config)  # refuses an unusable address
    check_this_machine(config.parallel.strategy)
    signals, console = Signals(), Console()
    with contextlib.ExitStack() as stack:
        stack.enter_context(signals.handled())
        stack.enter_context(quiet_libraries())
        stack.callback(console.close)
        cluster = stack.enter_context(Connection(config, signals))

        # Only now: they import torch and transformers, which the check above may have found broken.
        from rayft.launch.ending import already_finished, conclusion, failure_recorded
        from rayft.run.live.attempt import Attempt
        from rayft.run.live.opening import Opening

        opening = Opening(config)
        lease = stack.enter_context(Lease(opening.folder))
        stack.enter_context(outside_rays_working_copy())
        if opening.needs_cluster():
            cluster.open()
        data = opening.prepare_data(console)
        record, notices = opening.record(data, environment())

        attempt = Attempt(opening.folder, lease, record, data, console, on_step)
        stack.callback(lambda: attempt.close(at_once=signals.impatient))
        if result := already_finished(attempt):
            return result
        with failure_recorded(attempt):
            attempt.begin(notices)
            while (result := conclusion(attempt, opening.model, signals)) is None:
                cluster.open()
                from rayft.launch.supervisor import Supervisor  # Ray Train takes a second to import

                Supervisor(attempt, signals).run()
        return result
