"""One driver at a time, using only what an object store offers.

A driver writes a file of its own, keeps renewing it, and only then looks for others. Of two that start
together at least one sees the other. A file that is no longer renewed belongs to a dead driver.

Or to one whose write is held up, and may land at any time. So a successor leaves a mark beside the file and
then reads the file again, and a driver looks for that mark after each write: one of them sees the other.
"""

import contextlib
import dataclasses
import json
import os
import secrets
import socket
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import psutil

from rayft.errors import RayftError, SetupError
from rayft.process import CLOCK, Clock
from rayft.storage.folder import Folder

_FOLDER = ".drivers"
RENEWAL_S = 2.0
EXPIRY_S = 15.0
_ATTEMPTS = 4
_SLOW_STORAGE_S = 180.0
_REPLACED = ".replaced"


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
    def __init__(self, run: Folder, clock: Clock = CLOCK, me: Driver | None = None) -> None:
        self._run, self._clock = run, clock
        self._folder = run / _FOLDER
        self._name = f"{secrets.token_hex(8)}.json"
        self.file = f"{_FOLDER}/{self._name}"
        self._me = me or Driver(
            socket.gethostname(), os.getpid(), _process_table(), psutil.Process().create_time(), 0
        )
        self._renewed = 0.0  # when the last write began that no successor had marked
        self._lost = self._released = False

    def __enter__(self) -> "Lease":
        try:
            self._acquire()
        except OSError as error:
            raise SetupError(
                f"storage: cannot write to {self._run}: {error.strerror or error}. Choose another place."
            ) from None
        self._clock.in_background(self._keep_renewing)
        return self

    def __exit__(self, *_: object) -> None:
        self._released = True
        with contextlib.suppress(OSError, RayftError):
            self._folder.delete(self._name)

    def check(self) -> None:
        """Call before writing. A driver that was held up finds out here that another has taken over."""
        began = self._clock.now()
        while not self._lost and abs(self._clock.date() - self._renewed) > EXPIRY_S / 2:
            if self._clock.now() - began > _SLOW_STORAGE_S:
                raise SetupError(
                    f"storage: a small write to {self._run} keeps taking over {EXPIRY_S / 2:g} s, so another "
                    "driver could not be kept out. Check the storage, then run the same command again."
                )
            self._renew()
        if self._lost:
            raise LeaseLostError(
                f"Another driver has taken over {self._run}, or the folder has gone, so this one stops. "
                "`rayft status` shows which."
            )

    def _acquire(self) -> None:
        for _ in range(_ATTEMPTS):
            try:
                rival = self._live_rival()
            except BaseException:
                self._folder.delete(self._name)
                raise
            if rival is None:
                return
            self._folder.delete(self._name)
            self._clock.sleep(self._clock.some_seconds(0.05, 0.5))  # the rival may be backing off as well
        raise SetupError(
            f"{self._run} is being trained by process {rival and rival.pid} on {rival and rival.host}. "
            "Stop that one first, or give this run another name."
        )

    def _live_rival(self) -> Driver | None:
        """Watches for renewals rather than comparing clocks, which differ between machines."""
        self._write()
        rivals = {name: driver for name, driver in _drivers(self._folder).items() if name != self._name}
        for driver in rivals.values():
            if _runs_here(driver):
                return driver
        elsewhere = {name: driver for name, driver in rivals.items() if _runs_here(driver) is None}
        deadline = self._clock.now() + EXPIRY_S
        while elsewhere:
            if is_overdue := self._clock.now() >= deadline:
                for name in elsewhere:
                    self._folder.write(name + _REPLACED, b"")
            now = {name: _driver(self._folder, name) for name in elsewhere}
            elsewhere = {name: driver for name, driver in elsewhere.items() if now[name]}
            if renewed := [driver for name, driver in elsewhere.items() if now[name] != driver]:
                return renewed[0]
            if is_overdue:
                break
            self._clock.sleep(RENEWAL_S / 2)
            self._write()
        for name in rivals:
            self._folder.delete(name)
        return None

    def _keep_renewing(self) -> None:
        self._clock.sleep(RENEWAL_S)
        while not (self._released or self._lost):
            with contextlib.suppress(OSError, RayftError):  # `check` raises it if it lasts
                self._renew()
            self._clock.sleep(RENEWAL_S)

    def _renew(self) -> None:
        self._lost = self._lost or not self._folder.exists(self._name)
        if not (self._lost or self._released):
            self._write()

    def _write(self) -> None:
        began = self._clock.date()
        self._folder.write(self._name, json.dumps(vars(self._me) | {"renewed": began}).encode())
        if self._released or self._folder.exists(self._name + _REPLACED):
            self._lost = True
            self._folder.delete(self._name)
        else:
            self._renewed = began


def live_driver(run: Folder) -> Driver | None:
    """Who trains this run now, as far as one look can tell."""
    for driver in _drivers(run / _FOLDER).values():
        here = _runs_here(driver)
        if here or (here is None and time.time() - driver.renewed < EXPIRY_S):
            return driver
    return None


def _drivers(folder: Folder) -> dict[str, Driver]:
    found = {name: _driver(folder, name) for name in folder.children() if name.endswith(".json")}
    return {name: driver for name, driver in found.items() if driver}


def _driver(folder: Folder, name: str) -> Driver | None:
    with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        content = json.loads(folder.read(name))
        return Driver(**{field.name: content[field.name] for field in dataclasses.fields(Driver)})
    return None


def _runs_here(driver: Driver) -> bool | None:
    """Whether the driver runs on this machine, or None if it is elsewhere or is suspended."""
    if driver.host != socket.gethostname() or driver.process_table != _process_table():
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


class FencedFolder(Folder):
    """A folder that checks the lease before each change, so a driver that was held up changes nothing."""

    def __init__(self, folder: Folder, check: Callable[[], None]) -> None:
        self._folder, self._check, self.uri = folder, check, folder.uri

    def __truediv__(self, name: str) -> "FencedFolder":
        return FencedFolder(self._folder / name, self._check)

    def open_read(self, name: str) -> AbstractContextManager[BinaryIO]:
        return self._folder.open_read(name)

    def files(self) -> dict[str, int]:
        return self._folder.files()

    def children(self) -> list[str]:
        return self._folder.children()

    def exists(self, name: str) -> bool:
        return self._folder.exists(name)

    @property
    def is_link(self) -> bool:
        return self._folder.is_link

    def open_write(self, name: str) -> AbstractContextManager[BinaryIO]:
        self._check()
        return self._folder.open_write(name)

    def delete(self, name: str) -> None:
        self._check()
        self._folder.delete(name)

    def delete_all(self) -> None:
        self._check()
        self._folder.delete_all()

    def delete_partial_files(self) -> None:
        self._check()
        self._folder.delete_partial_files()

    def copy_from(self, source: Folder, name: str) -> None:
        self._check()
        self._folder.copy_from(source, name)
