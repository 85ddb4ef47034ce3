"""This process's signals, clock and standard streams, and starting a child that runs a rayft module."""

import contextlib
import json
import os
import random
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType

from rayft.errors import Interrupted


class Signals:
    """The first Ctrl-C, SIGTERM or SIGHUP asks the run to save and stop, and a second Ctrl-C ends it."""

    def __init__(self) -> None:
        self.received: int | None = None
        self.impatient = False
        self._can_wait = False

    @property
    def cause(self) -> str:
        return f"Stopped by {signal.Signals(self.received).name}." if self.received else ""

    @contextlib.contextmanager
    def handled(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        hangups = (
            [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
        )  # as under nohup
        earlier = {one: signal.signal(one, self._handle) for one in (signal.SIGINT, signal.SIGTERM, *hangups)}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """While there is work to save, a signal is only noted."""
        self._can_wait = True
        try:
            yield
        finally:
            self._can_wait = False

    def _handle(self, number: int, _: FrameType | None) -> None:
        repeated, self.received = self.received is not None, self.received or number
        insists = repeated and number == signal.SIGINT
        is_stuck = insists and self.impatient  # the supervisor has not left, so it is blocked on something
        self.impatient = self.impatient or insists
        # While it can wait the supervisor acts on it: an exception could land in the middle of a write.
        if is_stuck or (not self._can_wait and (insists or not repeated)):
            raise Interrupted(f"Stopped by {signal.Signals(number).name}.", number)


def fill_closed_streams() -> None:
    """Point closed streams at /dev/null.

    The next file to be opened would otherwise take a stream's place, and get what libraries print.
    """
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        try:
            os.fstat(descriptor)
        except OSError:
            _discard(descriptor)
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "r+"))  # noqa: PTH123, SIM115 (for as long as the process)


def drop_unread_output() -> None:
    """Drop output that nobody reads, for which Python would change the exit code to 120."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            with contextlib.suppress(OSError):
                _discard(stream.fileno())


def _discard(descriptor: int) -> None:
    if (nowhere := os.open(os.devnull, os.O_RDWR)) != descriptor:
        os.dup2(nowhere, descriptor)
        os.close(nowhere)
    os.set_inheritable(descriptor, True)


def python_running(module: str, *arguments: str | int) -> list[str]:
    """Return the command that calls the module's `main` in a new process.

    That gets this process's module path, so that it finds the same rayft, and nothing in the working
    directory.
    """
    path = [*filter(None, map(str, sys.path)), str(Path(__file__).parents[1])]
    code = f"import json, sys; sys.path[:], given = json.loads(sys.argv[1]); import {module} as m"
    return [sys.executable, "-P", "-c", f"{code}; m.main(*given)", json.dumps([path, arguments])]


class Clock:
    """Time and background work, in one place so that a simulation can stand in for them."""

    def now(self) -> float:
        """Seconds that never go back."""
        return time.monotonic()

    def date(self) -> float:
        """Seconds since 1970. Unlike `now`, they go on while a laptop sleeps."""
        return time.time()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def some_seconds(self, least: float, most: float) -> float:
        return random.SystemRandom().uniform(least, most)

    def in_background(self, work: Callable[[], None]) -> None:
        threading.Thread(target=work, daemon=True).start()


CLOCK = Clock()
