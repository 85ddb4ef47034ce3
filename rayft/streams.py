"""Standard streams that are closed, or that nobody reads any more."""

import contextlib
import os
import sys


def fill_closed_streams() -> None:
    """Otherwise the next file to be opened would take a stream's place, and get what libraries print."""
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        try:
            os.fstat(descriptor)
        except OSError:
            _discard(descriptor)
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "r+"))  # noqa: PTH123, SIM115 (for as long as the process)


def drop_unread_output() -> None:
    """Python would change the exit code to 120 for output that it cannot write as it ends."""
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
