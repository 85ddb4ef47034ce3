"""A process that delivers a run to a tracking service, and talks with the driver in JSON lines."""

import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from typing import IO, NoReturn

from rayft.children import python_running
from rayft.tracking.log.runlog import LogLine


class Child:
    """The child, behind two queues so that neither pipe can block the driver."""

    def __init__(self, module: str, defaults: dict[str, str], settings: dict[str, str]) -> None:
        """It runs the module's `main`. The environment overrides `defaults`, and `settings` override it."""
        self.ended = False
        self._began = time.monotonic()
        self._messages: queue.SimpleQueue[LogLine | None] = queue.SimpleQueue()
        self._replies: queue.SimpleQueue[LogLine | None] = queue.SimpleQueue()
        self._child = subprocess.Popen(
            python_running(module),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**defaults, **os.environ, **settings},
            start_new_session=True,  # Ctrl-C is for the driver; the child leaves when its input closes
        )
        for work, pipe in ((self._write, self._child.stdin), (self._read, self._child.stdout)):
            threading.Thread(target=work, args=(pipe,), name="rayft-tracking", daemon=True).start()

    def age_s(self) -> float:
        return time.monotonic() - self._began

    def send(self, message: LogLine) -> None:
        if not self.ended:
            self._messages.put(message)

    def reply(self, timeout_s: float) -> LogLine | None:
        try:
            reply = self._replies.get(timeout=timeout_s)
        except queue.Empty:
            return None
        self.ended = reply is None
        return reply or {"problem": "the process that delivers to it ended"}

    def stop(self) -> None:
        self._messages.put(None)
        self._child.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(timeout=5)

    def _write(self, pipe: IO[bytes]) -> None:
        with contextlib.suppress(OSError), pipe:
            while (message := self._messages.get()) is not None:
                pipe.write(json.dumps(message).encode() + b"\n")
                pipe.flush()

    def _read(self, pipe: IO[bytes]) -> None:
        with pipe:
            for line in pipe:
                with contextlib.suppress(ValueError):  # what a start-up hook of Python's may print
                    if isinstance(reply := json.loads(line), dict) and reply:
                        self._replies.put(reply)
        self._replies.put(None)


class Parent:
    """The driver, as the child sees it."""

    def __init__(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):  # sent to all of a job; the driver has more to report
            signal.signal(number, signal.SIG_IGN)
        self._replies = os.fdopen(os.dup(1), "w", buffering=1)
        os.dup2(2, 1)  # the libraries print
        self.messages: queue.SimpleQueue[LogLine] = queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    def reply(self, reply: LogLine) -> None:
        print(json.dumps(reply), file=self._replies)

    def _listen(self) -> NoReturn:
        try:
            for line in sys.stdin:
                self.messages.put(json.loads(line))
        finally:
            os._exit(0)  # The driver is gone, and another may already be delivering the same run.
