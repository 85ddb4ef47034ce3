"""Ctrl-C, SIGTERM and SIGHUP: the first asks the run to save and stop, a second Ctrl-C ends it."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType

from rayft.errors import Interrupted


class Signals:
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
