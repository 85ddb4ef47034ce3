"""Calling the user's `on_step`, whose exception must wait until the work is saved."""

from collections.abc import Callable

from rayft.tracking.console.quiet import users_code
from rayft.tracking.log.runlog import LogLine

Callback = Callable[[LogLine], object]


class OnStep:
    """Once it has raised, it is not called again."""

    def __init__(self, callback: Callback | None) -> None:
        self._callback = callback
        self.raised: BaseException | None = None

    def call(self, metrics: LogLine) -> None:
        if self._callback is None or self.raised is not None:
            return
        try:
            with users_code():
                self._callback(dict(metrics))
        except BaseException as error:  # also `sys.exit`, by which Ray Tune ends a trial
            self.raised = error
