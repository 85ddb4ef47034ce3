"""The mirror's process. It reads the run from the driver as JSON lines, and answers in kind.

Each backend has a thread and a backlog of its own, so one that is slow or fails holds up no other.
"""

import functools
import json
import os
import pkgutil
import queue
import signal
import sys
import threading
import time

from rayft.text import in_one_line
from rayft.tracking.backends.protocol import BACKENDS, BackendEntry, Backlog, Reply, RunInfo, TrackingBackend
from rayft.tracking.log import history
from rayft.tracking.log.events import LogLine

_DELIVERY_INTERVAL_S = 2.0
_importing = threading.Lock()  # two threads that import one library may each see half of it

Inbox = queue.SimpleQueue[LogLine]


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # sent to all of a job; the driver has more to report
        signal.signal(number, signal.SIG_IGN)
    replies, replying = os.fdopen(os.dup(1), "w", buffering=1), threading.Lock()
    os.dup2(2, 1)  # the libraries print

    def reply_as(name: str, reply: LogLine) -> None:
        with replying:
            print(json.dumps({"backend": name, **reply}), file=replies)

    try:
        opening = json.loads(sys.stdin.readline())
        inboxes = {name: Inbox() for name in opening["backends"]}
        for name, inbox in inboxes.items():
            arguments = (BACKENDS[name], RunInfo(**opening["info"]), inbox, functools.partial(reply_as, name))
            threading.Thread(target=follow, args=arguments, name=name).start()
        for message in map(json.loads, sys.stdin):
            for inbox in inboxes.values():
                inbox.put(message)
    finally:
        os._exit(0)  # The driver is gone, and another may already be delivering the same run.


def follow(entry: BackendEntry, info: RunInfo, inbox: Inbox, reply: Reply) -> None:
    """Keep one backend up to date until the driver closes. The first message is the run so far."""
    backlog, backend, wait_s = Backlog(), None, 0.0
    backlog.add(inbox.get())
    while not backlog.closing:
        _receive(inbox, backlog, wait_s)
        try:
            if backend is None:
                backend, backlog.steps_taken = _open(entry, info, reply), 0
                _receive(inbox, backlog, wait_s=0)  # opening takes seconds
            backend.deliver(backlog)
            problem, wait_s = None, _DELIVERY_INTERVAL_S
        except (Exception, SystemExit) as error:  # wandb exits if its own process has failed
            backend, problem, wait_s = None, _cause(error), entry.retry_interval_s
        reply({"problem": problem, "closed": backlog.closing})


def _open(entry: BackendEntry, info: RunInfo, reply: Reply) -> TrackingBackend:
    with _importing:
        backend_class: type[TrackingBackend] = pkgutil.resolve_name(entry.class_path)
    return backend_class(info, reply)


def _receive(inbox: Inbox, backlog: Backlog, wait_s: float) -> None:
    deadline = time.monotonic() + wait_s
    while not backlog.closing:
        try:
            message = inbox.get(timeout=max(deadline - time.monotonic(), 0))
        except queue.Empty:
            return
        backlog.add(message)
        if "events" in message and history.stopping(backlog.current.events):
            deadline = 0  # SIGKILL may follow within seconds


def _cause(error: BaseException) -> str:
    """The error in a line. A network error is wrapped five times, and only the innermost is readable."""
    inner: BaseException | None = error
    while inner is not None:
        if isinstance(inner, OSError) and not str(inner).startswith(("HTTP", "(")):
            error = inner
        inner = inner.__cause__ or inner.__context__
    return in_one_line(error).rstrip(".")
