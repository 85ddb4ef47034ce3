"""`rayft.train`: check, connect, tokenize, train, and write the result."""

import contextlib
from collections.abc import Callable
from typing import Any

from rayft.config.sections import Config
from rayft.config.validation import validated
from rayft.launch.cluster.connection import local_fork_server
from rayft.launch.signals import Signals
from rayft.environment.checks import check_this_machine
from rayft.run.live.result import Result
from rayft.tracking.console.terminal import Console
from rayft.tracking.mlflow.address import tracking_uri
from rayft.tracking.console.quiet import quiet_libraries


def train(config: Config, *, on_step: Callable[[dict[str, Any]], None] | None = None) -> Result:
    """Train, or continue the run of that name. `on_step` gets each line of metrics as it is written.

    Raises InputError for a fault in config, data or environment, TrainingError when training cannot go
    on, and Interrupted, after saving, on Ctrl-C or SIGTERM.
    """
    config = validated(config)
    tracking_uri(config)  # refuses an unusable address
    check_this_machine(config.parallel.strategy)
    signals = Signals()
    with (
        signals.handled(),
        local_fork_server(config) as server,
        quiet_libraries(),
        contextlib.closing(Console()) as console,
    ):
        # Only now, since it imports torch and transformers, which the check above may have found broken.
        from rayft.launch.ending import take_turn

        return take_turn(config, console, signals, server, on_step)
