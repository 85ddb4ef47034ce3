"""`rayft.train`: check, connect, tokenize, train, and write the result."""

import contextlib
from collections.abc import Callable
from typing import Any

from rayft.config.sections import Config
from rayft.config.validation import validated
from rayft.launch.cluster import local_fork_server
from rayft.launch.signals import Signals
from rayft.preflight.quick import check_this_machine
from rayft.run.result import Result
from rayft.tracking.console import Console
from rayft.tracking.mlflow_address import tracking_uri
from rayft.tracking.quiet import quiet_libraries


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
        from rayft.launch.turn import take_turn

        return take_turn(config, console, signals, server, on_step)
