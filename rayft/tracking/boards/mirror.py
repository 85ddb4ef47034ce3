"""The driver's side of a board: it feeds the run's steps to a process of their own (`process`)."""

import dataclasses
import time

from rayft.tracking.boards.board import TITLES, Target
from rayft.tracking.child import Child
from rayft.tracking.console.terminal import Console
from rayft.tracking.log import history
from rayft.tracking.log.events import Event
from rayft.tracking.log.runlog import LogLine, RunLog

RESTART_INTERVAL_S = 60.0
_CLOSE_WAIT_S = 60.0
_INTERRUPTED_CLOSE_WAIT_S = 15.0
_DEFAULT_SETTINGS = {"WANDB_ERROR_REPORTING": "false"}


class BoardMirror:
    """Only `close` waits for the board, and nothing raises because of it."""

    def __init__(self, target: Target, log: RunLog, console: Console) -> None:
        self._target, self._log, self._console = target, log, console
        self._title = TITLES[target.board]
        self._child: Child | None = None
        self._problem: str | None = None
        self._end = history.ending(log.events())
        self._start()

    def step(self, metrics: LogLine) -> None:
        if self._child:
            self._child.send({"steps": [metrics]})

    def event(self, event: Event) -> None:
        self._end = history.ending([self._end, event] if self._end else [event])

    def cut_back(self, step: int) -> None:
        """A board keeps what it was given."""

    def tick(self) -> None:
        while self._child and (reply := self._child.reply(timeout_s=0)):
            self._handle(reply)
        if not self._child and time.monotonic() - self._started_at > RESTART_INTERVAL_S:
            self._start()

    def close(self) -> None:
        interrupted = self._end and self._end.state == "interrupted"
        deadline = time.monotonic() + (_INTERRUPTED_CLOSE_WAIT_S if interrupted else _CLOSE_WAIT_S)
        try:
            self.tick()
            if not self._child:
                self._start()
            if self._child:
                self._child.send({"close": self._end and self._end.as_line()})
            while self._child and time.monotonic() < deadline:
                if "closed" in (reply := self._child.reply(timeout_s=0.1) or {}):
                    return
                self._handle(reply)
            self._console.warn(
                f"{self._title} may not have the whole run. The same command delivers the rest."
            )
        finally:
            self.abandon()

    def abandon(self) -> None:
        child, self._child = self._child, None
        if child:
            child.stop()

    def _start(self) -> None:
        self._started_at = time.monotonic()
        try:
            self._child = Child("rayft.tracking.boards.process", _DEFAULT_SETTINGS, {})
        except OSError as error:
            self._handle({"problem": f"its process did not start: {error}"})
            return
        self._child.send(dataclasses.asdict(self._target))
        self._child.send({"steps": self._log.steps()})

    def _handle(self, reply: LogLine) -> None:
        if reply.get("link"):
            self._console.say(f"{self._title}: {reply['link']}")
        if problem := reply.get("problem"):
            if problem != self._problem:
                self._console.warn(
                    f"{self._title} is not taking data: {problem.rstrip('.')}. Training goes on."
                )
            self._problem = problem
            self.abandon()
