"""Pins, by which a reader asks a live run not to remove a checkpoint yet."""

import contextlib
import json
import secrets
import threading
import time
from collections.abc import Iterator

from rayft.errors import RayftError
from rayft.storage.folder import Folder

_FOLDER = ".pins"
_RENEWAL_S = 60.0
_EXPIRY_S = 600.0  # a killed reader's pin lasts this long, which is far more than clocks differ


@contextlib.contextmanager
def pinned(run: Folder, step: int) -> Iterator[None]:
    """A reader that may not write to the folder goes without."""
    folder, name, done = run / _FOLDER, f"{secrets.token_hex(8)}.json", threading.Event()

    def write() -> None:
        with contextlib.suppress(OSError, RayftError):
            folder.write(name, json.dumps({"step": step, "renewed": time.time()}).encode())

    def renew() -> None:
        while not done.wait(_RENEWAL_S):
            write()

    write()
    threading.Thread(target=renew, daemon=True).start()
    try:
        yield
    finally:
        done.set()
        with contextlib.suppress(OSError, RayftError):
            folder.delete(name)


def pinned_steps(run: Folder) -> set[int]:
    folder, steps = run / _FOLDER, set()
    for name in folder.children():
        with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            pin = json.loads(folder.read(name))
            if time.time() - pin["renewed"] < _EXPIRY_S:
                steps.add(pin["step"])
            else:
                folder.delete(name)
    return steps
