"""Saving a rank's slices in the background.

They are copied to the host first, except for large ones on a CPU. Those are written from where they are
during the next step's passes, which leave them alone, for as long as that ends before the update.
"""

import contextlib
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from types import TracebackType
from typing import Any

import torch

from rayft.checkpoint.manifest import Progress, ShardWritten, StoredParameter
from rayft.checkpoint.shards import write_shard
from rayft.checkpoint.store import CheckpointStore
from rayft.engine.job import Job, Reporter
from rayft.engine.learner import Learner
from rayft.errors import NotFiniteError, RewardError
from rayft.storage.location import open_folder

_SHORTEST_INTERVAL_S = 5.0
_TRAINING_PER_SAVING = 80  # saves take about 1% of a run, and stay under 2% when their cost varies
_INTERVAL_PER_WRITE = 4
_LEAST_BYTES_IN_PLACE = 256 << 20
# PyTorch rounds pinned memory up to a power of two, so one buffer for all could take twice the size.
_BUFFER_ELEMENTS = 1 << 28


def interval_s(blocked_s: float, write_s: float) -> float:
    """Seconds between saves, given how long one keeps training from its work and how long it writes."""
    return max(_SHORTEST_INTERVAL_S, _TRAINING_PER_SAVING * blocked_s, _INTERVAL_PER_WRITE * write_s)


def trained_state(learner: Learner) -> dict[str, torch.Tensor]:
    """This rank's live slices, by their keys in a checkpoint's shard."""
    parts = learner.trained.items()
    return {f"{name}/{kind}": tensor for name, part in parts for kind, tensor in part.tensors.items()}


def layout_of(learner: Learner) -> dict[str, StoredParameter]:
    shapes = learner.skeleton.shapes
    return {name: StoredParameter(shapes[name], part.stride) for name, part in learner.trained.items()}


@dataclass(frozen=True)
class _Copy:
    progress: Progress
    tensors: dict[str, torch.Tensor]
    seconds: float


class Saver:
    """Outside `changing`, the weights and `progress` are the last finished step's. So when the reporter
    says to hurry, a thread can save them in the middle of the next step."""

    def __init__(self, job: Job, learner: Learner, reporter: Reporter) -> None:
        self.progress = learner.progress
        self._job = job
        self._learner = learner
        self._reporter = reporter
        self._store = CheckpointStore(open_folder(job.run_uri))
        self._writes = learner.placement.in_first_replica
        self._lock = threading.RLock()
        self._stand_in: _Copy | None = None
        self._saved_step = learner.progress.step
        self._saved_at = time.monotonic()
        self._interval_s = _SHORTEST_INTERVAL_S
        self._writer = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[None] | None = None
        self._closed = threading.Event()
        self._slices = trained_state(learner)
        self._host = HostCopy(self._slices)
        size = sum(tensor.nbytes for tensor in self._slices.values())
        self._writes_in_place = learner.placement.device.type == "cpu" and size >= _LEAST_BYTES_IN_PLACE
        self._held_up_since: float | None = None

    def __enter__(self) -> "Saver":
        threading.Thread(target=self._save_when_hurried, daemon=True).start()
        return self

    def __exit__(self, kind: type[BaseException] | None, _: object, __: TracebackType | None) -> None:
        self._closed.set()
        self._reporter.advance(self.progress.step + (kind is not None), "save")
        with self._lock:
            if kind is RewardError:  # all ranks raise it at once, and hold the last finished step
                self.save("failure")
            self._writer.shutdown()  # after a failure too: what is being written is a finished step
        if kind is RewardError:
            self._learner.ranks.all(True)  # the first rank to fail would have the others ended
        if kind is None:
            self._wait()

    @contextlib.contextmanager
    def changing(self, *, slowly: bool) -> Iterator[None]:
        """A hurried save waits for a quick change. During a slow one it takes a copy made beforehand."""
        if not (slowly and self._is_unsaved(self.progress)):
            with self._locked():
                self._free_the_slices()
                self._host.before_change()
                yield
                self._host.after_change()
            return
        with self._locked():
            self._free_the_slices()
            with self._reported_as_saving():
                self._stand_in = self._copy(in_place=False)
            self._host.before_change()
        yield
        with self._locked():
            self._host.after_change()
            self._stand_in = None

    def is_due(self, step: int) -> bool:
        """This rank's vote. A save needs every rank's, or a slow writer would hold up each step."""
        with self._locked():
            if self._writing and self._writing.done():
                self._wait()
        if every := self._job.config.checkpoint.every_steps:
            return step % every == 0
        rested = self._writing is None and time.monotonic() - self._saved_at >= self._interval_s
        return rested or not self._writes

    def save(self, cause: str) -> None:
        with self._lock:
            if self._is_unsaved(self._stand_in.progress if self._stand_in else self.progress):
                copy = self._stand_in or self._copy(in_place=self._writes_in_place)
                self._saved_step, self._saved_at = copy.progress.step, time.monotonic()
                self._writing = self._writer.submit(self._write, copy, cause)

    @contextlib.contextmanager
    def _reported_as_saving(self) -> Iterator[None]:
        """A step that waits for a write would otherwise be ended as a hang, and the write with it."""
        self._reporter.advance(self.progress.step + 1, "save")
        yield
        self._reporter.advance(self.progress.step + 1, "step")

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """For the loop's thread: a hurried save holds the lock while it waits for the write before."""
        if not self._lock.acquire(blocking=False):
            with self._reported_as_saving():
                self._lock.acquire()
        try:
            yield
        finally:
            self._lock.release()

    def _is_unsaved(self, progress: Progress) -> bool:
        return self._writes and progress.step != self._saved_step

    def _free_the_slices(self) -> None:
        if self._writes_in_place and self._writing and not self._writing.done():
            self._writes_in_place, self._held_up_since = False, time.monotonic()
            with self._reported_as_saving():
                self._wait()
            self._held_up_since = None

    def _copy(self, *, in_place: bool) -> _Copy:
        began = time.monotonic()
        self._wait()  # one copy in memory at a time
        tensors = self._slices if in_place else self._host.begin()
        return _Copy(self.progress, tensors, time.monotonic() - began)

    def _wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _write(self, copy: _Copy, cause: str) -> None:
        began, cpu_began = time.monotonic(), time.thread_time()
        placement, step = self._learner.placement, copy.progress.step
        self._host.wait()
        if not all(tensor.sum().isfinite() or tensor.isfinite().all() for tensor in copy.tensors.values()):
            raise NotFiniteError("update", step)
        index = placement.shard_index
        name = f"shard-{index:05d}-{self._job.group_id}.safetensors"
        file = write_shard(self._store.folder(step), name, copy.tensors)
        write_s, held_up_since = time.monotonic() - began, self._held_up_since
        blocked_s = copy.seconds + (time.monotonic() - held_up_since if held_up_since else 0.0)
        taken_from_training_s = time.thread_time() - cpu_began if placement.device.type == "cpu" else 0.0
        self._interval_s = interval_s(copy.seconds + taken_from_training_s, write_s)
        layout = {} if index else layout_of(self._learner)
        self._reporter.send(
            ShardWritten(copy.progress, index, placement.shard_count, file, layout, blocked_s, write_s, cause)
        )

    def _save_when_hurried(self) -> None:
        while not self._reporter.hurry.wait(0.5):
            if self._closed.is_set():
                return
        with self._lock:
            if not self._closed.is_set():
                self.save("stop")


class HostCopy:
    """Copies tensors into pinned host memory, beside the training stream rather than on it.

    The buffers are made at the first copy and used again. On a CPU, streams and events do nothing.
    """

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._tensors = tensors
        self._device = next(iter(tensors.values())).device
        self._streams: Any = torch.get_device_module(self._device)
        self._side = self._streams.Stream()
        self._copies: dict[str, torch.Tensor] = {}
        self._copied: Any = None
        self.after_change()

    def before_change(self) -> None:
        """Makes the device, not the host, wait for a copy that is under way."""
        if self._copied is not None:
            self._streams.current_stream().wait_event(self._copied)

    def after_change(self) -> None:
        """A copy waits for this moment only, so not for passes that were queued since."""
        self._changed = self._streams.current_stream().record_event()

    def begin(self) -> dict[str, torch.Tensor]:
        """The copies, to be read after `wait` and before the next `begin`. Any thread may call it."""
        if self._device.type != "cpu":  # a new thread's is device 0, which leaving the stream would wake
            self._streams.set_device(self._device)
        if not self._copies:
            for sizes in _in_buffers({key: tensor.numel() for key, tensor in self._tensors.items()}):
                buffer = torch.empty(
                    sum(sizes.values()), dtype=torch.float32, pin_memory=self._device.type != "cpu"
                )
                self._copies |= zip(sizes, buffer.split(list(sizes.values())), strict=True)
        self._side.wait_event(self._changed)
        with self._streams.stream(self._side):
            for key, tensor in self._tensors.items():
                self._copies[key].copy_(tensor, non_blocking=True)
        self._copied = self._side.record_event()
        return self._copies

    def wait(self) -> None:
        if self._copied is not None:
            self._copied.synchronize()


def _in_buffers(sizes: Mapping[str, int]) -> Iterator[dict[str, int]]:
    group: dict[str, int] = {}
    filled = 0
    for key, size in sizes.items():
        if group and filled + size > _BUFFER_ELEMENTS:
            yield group
            group, filled = {}, 0
        group[key], filled = size, filled + size
    yield group
