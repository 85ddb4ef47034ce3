"""A run's folder and logs in memory. They can be slow, fail or be half copied, and they check each change."""

import contextlib
import errno
import io
import json

from rayft.storage.folder import Folder
from rayft.tracking.log.events import Saved
from tests.launch.simulation.timeline import Killed


class Storage:
    def __init__(self, timeline, require):
        self.timeline, self.require = timeline, require
        self.files, self.not_copied_yet = {}, {}
        self.steps, self.events = [], []  # what the logs hold durably
        self.slow_until = self.failing_until = 0.0
        self.is_full = False
        self._writers = []

    def begins_to_write(self, driver):
        if driver not in self._writers:
            self._writers.append(driver)
        self.require(self._writers[-1] is driver, "one writer")

    def has_logged_a_save(self):
        return any(isinstance(event, Saved) for event in self.events)

    def whole_steps(self, files=None):
        files, steps = self.not_copied_yet | self.files if files is None else files, []
        for name in files:
            if name.endswith("manifest.json"):
                manifest, folder = json.loads(files[name]), name.removesuffix("manifest.json")
                if all(len(files.get(folder + one["name"], b"")) == one["size"] for one in manifest["files"]):
                    steps.append(manifest["step"])
        return steps

    def remove(self, names):
        if not any(name.startswith("checkpoints/") for name in names):
            for name in names:
                del self.files[name]
            return
        before = max(self.whole_steps(), default=0)
        for name in names:
            del self.files[name]
        self.require(max(self.whole_steps(), default=0) >= before, "a whole checkpoint is never lost")


class MemoryFolder(Folder):
    """As one driver sees it."""

    def __init__(self, storage, driver, prefix=""):
        self._storage, self._driver, self._prefix = storage, driver, prefix
        self.uri = f"/run/{prefix}".rstrip("/")

    def __truediv__(self, name):
        return MemoryFolder(self._storage, self._driver, f"{self._prefix}{name}/")

    def open_read(self, name):
        self._reach()
        if self._prefix + name not in self._storage.files:
            raise FileNotFoundError(name)
        return io.BytesIO(self._storage.files[self._prefix + name])

    @contextlib.contextmanager
    def open_write(self, name):
        yield (file := io.BytesIO())
        name, storage, clock = self._prefix + name, self._storage, self._driver.clock
        if storage.is_full and file.tell() > 1000:
            raise OSError(errno.ENOSPC, "No space left on device")
        if name.startswith(".drivers") and clock.now() < self._driver.lease_stalls_until:
            clock.wait(self._driver.lease_stalls_until - clock.now())
        with self.changing(name):
            if name.endswith("manifest.json"):
                step = json.loads(file.getvalue())["step"]
                storage.require(len(storage.steps) >= step, "a checkpoint is never ahead of the log")
                storage.not_copied_yet.pop(name, None)
            storage.files[name] = file.getvalue()

    def files(self):
        self._reach()
        cut, files = len(self._prefix), self._storage.files
        return {name[cut:]: len(files[name]) for name in files if name.startswith(self._prefix)}

    def children(self):
        return sorted({name.partition("/")[0] for name in self.files()})

    def exists(self, name):
        self._reach()
        return self._prefix + name in self._storage.files

    def delete(self, name):
        with self.changing(self._prefix + name):
            self._storage.remove({self._prefix + name} & self._storage.files.keys())

    def delete_all(self):
        with self.changing(self._prefix):
            self._storage.remove([name for name in self._storage.files if name.startswith(self._prefix)])

    @contextlib.contextmanager
    def changing(self, name):
        self._reach()
        if not name.startswith(".drivers"):
            self._storage.begins_to_write(self._driver)
        yield
        if self._driver.clock.now() < self._storage.slow_until:
            self._driver.clock.wait(self._driver.clock.some_seconds(0.1, 3))

    def _reach(self):
        if self._driver.clock.is_killed:
            raise Killed
        if self._driver.clock.now() < self._storage.failing_until:
            raise OSError(errno.EIO, "Input/output error")


class MemoryTracker:
    """Stands in for Tracker and its RunLog. What was not flushed is lost with its driver."""

    def __init__(self, storage, folder, driver, heard):
        self.log, self._storage, self._folder, self._driver, self._heard = (
            self,
            storage,
            folder,
            driver,
            heard,
        )
        self._steps, self._events = list(storage.steps), list(storage.events)

    def steps(self):
        return self._steps

    def events(self):
        return self._events

    def step(self, metrics):
        self._storage.begins_to_write(self._driver)
        self._storage.require(metrics["step"] == len(self._steps) + 1, "each step stands once")
        self._steps.append(metrics)

    def event(self, event):
        self._storage.begins_to_write(self._driver)
        self._events.append(event)
        self._heard.append(event)

    def cut_back(self, step):
        self._storage.begins_to_write(self._driver)
        self._storage.require(step or not self._storage.has_logged_a_save(), "a saved run never starts anew")
        del self._steps[step:]

    def tick(self):
        pass

    def flush(self):
        with self._folder.changing("metrics.jsonl"):
            self._storage.steps, self._storage.events = list(self._steps), list(self._events)
