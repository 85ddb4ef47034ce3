"""Programs that share a machine by turns: while one runs, all processes of the others are suspended.

A machine's speed drifts by several percent from one step to the next. Short turns spread that over all.
"""

import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import psutil

_TURN_S = 2.0


@dataclass
class Program:
    root: psutil.Process
    turns: list[tuple[float, float]] = field(default_factory=list)
    _suspended: list[psutil.Process] = field(default_factory=list)

    def family(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.NoSuchProcess):
            return [self.root, *self.root.children(recursive=True)]
        return []

    def seconds_between(self, start: float, end: float) -> float:
        """Those in which it ran."""
        return sum(max(0.0, min(end, last) - max(start, first)) for first, last in self.turns)

    def suspend(self) -> None:
        """The busiest process comes first, since telling all of them takes a while."""
        known = self._suspended
        _tell(known, "suspend")
        self._suspended = sorted(self.family(), key=_cpu_seconds, reverse=True)
        _tell([one for one in self._suspended if one not in known], "suspend")

    def resume(self) -> None:
        _tell(self._suspended, "resume")


def take_turns(programs: Sequence[Program]) -> None:
    """Until all have ended. Someone else must wait for their root processes."""
    try:
        for program in programs:
            program.suspend()
        while running := [program for program in programs if program.root.is_running()]:
            for program in running:
                began = time.time()  # waking all its threads is charged to it too
                program.resume()
                time.sleep(_TURN_S)
                program.turns.append((began, time.time()))
                program.suspend()
    finally:
        for program in programs:
            program.resume()


def _cpu_seconds(process: psutil.Process) -> float:
    with contextlib.suppress(psutil.NoSuchProcess):
        return float(process.cpu_times().user)
    return 0.0


def _tell(processes: list[psutil.Process], action: str) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            getattr(process, action)()
