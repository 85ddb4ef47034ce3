"""The driver's one way to report: to the run's logs, to MLflow and its like, and to the console."""

import contextlib
import re
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rayft.config.sections import Config
from rayft.errors import SetupError, StorageOutageError
from rayft.storage.folder import Folder
from rayft.tracking.backends.protocol import DatasetUsed, ResultFiles
from rayft.tracking.console.display import TrainingDisplay
from rayft.tracking.console.quiet import users_code
from rayft.tracking.console.terminal import Console
from rayft.tracking.log.events import End, Event, LogLine
from rayft.tracking.log.runlog import RunLog
from rayft.tracking.mirror import Mirror, optional_backends, run_info

Callback = Callable[[LogLine], object]

_NAME = re.compile(r"\w[\w -]*([./]\w[\w -]*)*")  # as MLflow takes them
_LONGEST_NAME = 200
# rayft acts on these.
_ONLY_ON_SOME_LINES = ("eval_loss", "evals_since_best", "eval_data", "best_metric", "samples")


class Tracker:
    """For one thread of the driver that holds the run's lease."""

    def __init__(
        self,
        config: Config,
        folder: Folder,
        *,
        run_id: str,
        parameters: dict[str, str],
        total_steps: int,
        console: Console,
        on_step: Callback | None = None,
        datasets: Sequence[DatasetUsed] = (),
        results: Callable[[], list[ResultFiles]] = list,
        has_images: bool = False,
    ) -> None:
        """`results` is asked when the tracker closes."""
        self.log = RunLog(folder)
        self.log.take_over()
        self._console, self.on_step = console, OnStep(on_step, console.warn)
        self._display = TrainingDisplay(console, folder, total_steps, has_images)
        info = run_info(config, folder, run_id, parameters, datasets)
        self._mirror = Mirror(info, optional_backends(config), folder, self.log, console, results)
        self._first_step_began: float | None = None
        self._kept_steps: list[tuple[int, float]] = []  # with the seconds that each took

    def step(self, metrics: LogLine) -> BaseException | None:
        """Returns what `on_step` raised at this step."""
        step, seconds = metrics["step"], metrics.get("step_s", 0.0)
        if self._first_step_began is None:
            self._first_step_began = time.monotonic() - seconds
        self._forget_steps_after(step - 1)
        self._kept_steps.append((step, seconds))
        # `on_step` finds its line in the log, unless it adds to lines: replacing one rewrites the file.
        stored = None if self.on_step.own else self.log.add_step(metrics)
        had_raised = self.on_step.raised is not None
        if (own := self.on_step.call(metrics)) or stored is None:
            stored = self.log.add_step(metrics | own)
        self._mirror.step(stored)
        self._display.step(stored)
        return None if had_raised else self.on_step.raised

    def event(self, event: Event) -> None:
        event = self.log.add_event(event)
        self._mirror.event(event)
        if isinstance(event, End):
            self._display.end(event, self.log.steps(), self.log.events())
            if event.state != "finished":  # else `close` is yet to register the result
                self._display.summarise(self._mirror.places())
        else:
            self._display.event(event)

    def node_usage(self, node: str, usage: dict[str, float]) -> None:
        """Only MLflow gets these, so they are not in the logs."""
        self._mirror.node_usage(node, usage)

    def cut_back(self, step: int) -> None:
        """Drop the steps after this one, which will be done again."""
        self._forget_steps_after(step)
        self.log.cut_back(step)
        self._mirror.cut_back(step)

    def flush(self) -> None:
        """Make the logs durable, or raise. Never waits for the mirror."""
        self.log.flush()

    def tick(self) -> None:
        self.log.tick()
        self._mirror.tick()
        self._display.tick()

    def goodput(self) -> float | None:
        """The share of the time since this driver's first step began that went into steps that were kept."""
        if self._first_step_began is None or (elapsed := time.monotonic() - self._first_step_began) <= 0:
            return None
        return min(sum(seconds for _, seconds in self._kept_steps) / elapsed, 1.0)

    def close(self) -> None:
        """Leave the logs whole, and wait a bounded time for the mirror. Warns of what it could not store."""
        self._console.close()
        try:
            self.log.close()
        except (SetupError, StorageOutageError) as error:
            self._console.warn(str(error))
        finally:
            try:
                self._mirror.close()
            finally:
                self._display.summarise(self._mirror.places())

    def abandon(self) -> None:
        """Stop without writing or waiting, in place of `close`: for a driver that has lost its lease."""
        self._console.close()
        self._mirror.abandon()
        self._display.summarise([])

    def _forget_steps_after(self, step: int) -> None:
        while self._kept_steps and self._kept_steps[-1][0] > step:
            self._kept_steps.pop()


class OnStep:
    """Calls the user's `on_step`. What it raises is held until the work is saved, and ends the calls."""

    def __init__(self, callback: Callback | None, warn: Callable[[str], None]) -> None:
        self._callback, self._warn = callback, warn
        self.raised: BaseException | None = None
        self.own: dict[int, dict[str, float]] = {}  # by step, for those that are redone after a Stop
        self._refused: set[str] = set()

    def call(self, metrics: LogLine) -> dict[str, float]:
        """The metrics that it adds to the line."""
        if self._callback is not None and self.raised is None:
            self.own.pop(metrics["step"], None)
            try:
                with users_code():
                    returned = self._callback(dict(metrics))
            except BaseException as error:  # also `sys.exit`, by which Ray Tune ends a trial
                self.raised, returned = error, None
            if isinstance(returned, Mapping) and (own := self._usable(returned, metrics)):
                self.own[metrics["step"]] = own
        return self.own.get(metrics["step"], {})

    def _usable(self, returned: Mapping[Any, Any], metrics: LogLine) -> dict[str, float]:
        own = {}
        for key, value in returned.items():
            if key in metrics and value is metrics[key]:
                continue
            if key in metrics or key in _ONLY_ON_SOME_LINES:
                self._leave_out(key, "rayft has a metric of that name. Choose another.")
            elif not (isinstance(key, str) and len(key) <= _LONGEST_NAME and _NAME.fullmatch(key)):
                self._leave_out(key, "a metric's name takes letters, digits, spaces and _ - . / only.")
            elif (number := _as_number(value)) is None:
                self._leave_out(key, f"its value is a {type(value).__name__}. Return a number.")
            else:
                own[key] = number
        return own

    def _leave_out(self, key: object, why: str) -> None:
        if repr(key) not in self._refused:
            self._refused.add(repr(key))
            self._warn(f"{key!r} from on_step is not logged: {why}")


def _as_number(value: Any) -> float | None:
    """Also from numpy's scalars and tensors of one element."""
    with contextlib.suppress(TypeError, ValueError, RuntimeError, OverflowError):
        return None if isinstance(value, str | bytes) else float(value)
    return None
