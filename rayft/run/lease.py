"""One driver at a time, using only what an object store offers.

A driver writes a file of its own, keeps renewing it, and only then looks for others. Of two that start
together at least one sees the other. A file that is no longer renewed belongs to a dead driver.
"""

import contextlib
import dataclasses
import json
import os
import random
import secrets
import socket
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from rayft.errors import RayftError, SetupError
from rayft.storage.folder import Folder

_FOLDER = ".drivers"
RENEWAL_S = 2.0
EXPIRY_S = 15.0
_ATTEMPTS = 4


class LeaseLostError(SetupError):
    pass


@dataclass(frozen=True)
class Driver:
    host: str
    pid: int
    process_table: str  # tells apart machines and containers that share a host name
    started: float
    renewed: float


class Lease:
    def __init__(self, run: Folder) -> None:
        self._run = run
        self._folder = run / _FOLDER
        self._name = f"{secrets.token_hex(8)}.json"
        self.file = f"{_FOLDER}/{self._name}"
        self._me = Driver(
            socket.gethostname(), os.getpid(), _process_table(), psutil.Process().create_time(), 0
        )
        self._renewed = 0.0
        self._lost = False
        self._lock = threading.Lock()
        self._released = threading.Event()

    def __enter__(self) -> "Lease":
        try:
            self._acquire()
        except OSError as error:
            raise SetupError(
                f"storage: cannot write to {self._run}: {error.strerror or error}. Choose another place."
            ) from None
        threading.Thread(target=self._keep_renewing, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        with self._lock, contextlib.suppress(OSError, RayftError):
            self._folder.delete(self._name)

    def check(self) -> None:
        """Call before writing. A driver that was frozen finds out here that another has taken over."""
        if time.time() - self._renewed > EXPIRY_S / 2:
            self._renew()
        if self._lost:
            raise LeaseLostError(
                f"Another driver has taken over {self._run}, so this one stops. Let it go on."
            )

    def _acquire(self) -> None:
        for _ in range(_ATTEMPTS):
            self._write()
            try:
                rival = self._live_rival()
            except BaseException:
                self._folder.delete(self._name)
                raise
            if rival is None:
                return
            self._folder.delete(self._name)
            time.sleep(random.uniform(0.05, 0.5))  # the rival may be starting too, and backing off as well
        raise SetupError(
            f"{self._run} is being trained by process {rival and rival.pid} on {rival and rival.host}. "
            "Stop that one first, or give this run another name."
        )

    def _live_rival(self) -> Driver | None:
        """Watches for renewals rather than comparing clocks, which differ between machines."""
        rivals = {name: driver for name, driver in _drivers(self._folder).items() if name != self._name}
        for driver in rivals.values():
            if _runs_here(driver):
                return driver
        elsewhere = {name: driver for name, driver in rivals.items() if _runs_here(driver) is None}
        deadline = time.monotonic() + EXPIRY_S
        while elsewhere and time.monotonic() < deadline:
            time.sleep(RENEWAL_S / 2)
            self._write()
            now = _drivers(self._folder)
            elsewhere = {name: driver for name, driver in elsewhere.items() if name in now}
            if renewed := [driver for name, driver in elsewhere.items() if now[name] != driver]:
                return renewed[0]
        for name in rivals:
            self._folder.delete(name)
        return None

    def _keep_renewing(self) -> None:
        while not self._released.wait(RENEWAL_S):
            with contextlib.suppress(OSError, RayftError):  # `check` raises it if it lasts
                self._renew()

    def _renew(self) -> None:
        with self._lock:
            self._lost = self._lost or not self._folder.exists(self._name)
            if not self._lost and not self._released.is_set():
                self._write()

    def _write(self) -> None:
        now = time.time()
        self._folder.write(self._name, json.dumps(dataclasses.asdict(self._me) | {"renewed": now}).encode())
        self._renewed = now


def live_driver(run: Folder) -> Driver | None:
    """Who trains this run now, as far as one look can tell."""
    for driver in _drivers(run / _FOLDER).values():
        here = _runs_here(driver)
        if here or (here is None and time.time() - driver.renewed < EXPIRY_S):
            return driver
    return None


def _drivers(folder: Folder) -> dict[str, Driver]:
    found = {}
    for name in folder.children():
        with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            content = json.loads(folder.read(name))
            found[name] = Driver(**{field.name: content[field.name] for field in dataclasses.fields(Driver)})
    return found


def _runs_here(driver: Driver) -> bool | None:
    """None where this machine cannot tell: the driver is elsewhere, or is suspended."""
    if (driver.host, driver.process_table) != (socket.gethostname(), _process_table()):
        return None
    try:
        process = psutil.Process(driver.pid)
        if abs(process.create_time() - driver.started) > 2 or process.status() == psutil.STATUS_STOPPED:
            return None
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False
    except psutil.Error:
        return None


def _process_table() -> str:
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {Path('/proc/self/ns/pid').readlink()}"
    except OSError:
        return ""
