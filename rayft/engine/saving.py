"""Saving a rank's slices: copy them, then write in the background."""

import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from types import TracebackType

import torch

from rayft.checkpoint.manifest import Parameter, Progress
from rayft.checkpoint.parts import ShardWritten
from rayft.checkpoint.shards import write_shard
from rayft.checkpoint.store import CheckpointStore
from rayft.engine.assembly import Assembly
from rayft.engine.job import Job, Reporter
from rayft.errors import NotFiniteError
from rayft.storage.location import open_folder

_SHORTEST_INTERVAL_S = 5.0
_TRAINING_PER_SAVING = 80  # saves take about 1% of a run, and stay under 2% when their cost varies
_INTERVAL_PER_WRITE = 4


def interval_s(blocked_s: float, write_s: float) -> float:
    """Seconds between saves, given how long one keeps training from its work and how long it writes."""
    return max(_SHORTEST_INTERVAL_S, _TRAINING_PER_SAVING * blocked_s, _INTERVAL_PER_WRITE * write_s)


class Saver:
    """The loop holds `lock` while weights and `progress` change. Between those times they are the last
    finished step's, so a hurried save can take them in the middle of the next step."""

    def __init__(self, job: Job, assembly: Assembly, progress: Progress, reporter: Reporter) -> None:
        self.lock = threading.RLock()
        self.progress = progress
        self._job = job
        self._assembly = assembly
        self._reporter = reporter
        self._store = CheckpointStore(open_folder(job.run_uri))
        self._saved_step = progress.step
        self._saved_at = time.monotonic()
        self._interval_s = _SHORTEST_INTERVAL_S
        self._writer = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[None] | None = None
        self._closed = threading.Event()

    def __enter__(self) -> "Saver":
        threading.Thread(target=self._save_when_hurried, daemon=True).start()
        return self

    def __exit__(self, kind: type[BaseException] | None, _: object, __: TracebackType | None) -> None:
        self._closed.set()
        with self.lock:
            self._writer.shutdown()  # after a failure too: what is being written is a finished step
        if kind is None:
            self._wait()

    def is_due(self, step: int) -> bool:
        if self._writing and self._writing.done():
            self._wait()
        if every := self._job.config.checkpoint.every_steps:
            return step % every == 0
        return self._writing is None and time.monotonic() - self._saved_at >= self._interval_s

    def save(self, cause: str) -> None:
        with self.lock:
            if self.progress.step == self._saved_step:
                return
            self._saved_step, self._saved_at = self.progress.step, time.monotonic()
            if not self._assembly.placement.in_first_replica:
                self._interval_s = float("inf")  # the ranks that write know the cost, and decide
                return
            self._wait()  # one copy at a time
            tensors = {
                f"{name}/{kind}": tensor.to("cpu", copy=True)
                for name, part in self._assembly.trained.items()
                for kind, tensor in part.tensors.items()
            }
            blocked_s = time.monotonic() - self._saved_at
            self._writing = self._writer.submit(self._write, tensors, self.progress, blocked_s, cause)

    def _wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _write(
        self, tensors: dict[str, torch.Tensor], progress: Progress, blocked_s: float, cause: str
    ) -> None:
        began, cpu_began = time.monotonic(), time.thread_time()
        placement, trained = self._assembly.placement, self._assembly.trained
        if not all(tensor.sum().isfinite() or tensor.isfinite().all() for tensor in tensors.values()):
            raise NotFiniteError("update", progress.step)
        index = placement.shard_index
        file = write_shard(
            self._store.folder(progress.step), f"shard-{index:05d}-{self._job.attempt}.safetensors", tensors
        )
        write_s = time.monotonic() - began
        taken_from_training_s = time.thread_time() - cpu_began if placement.device.type == "cpu" else 0.0
        self._interval_s = interval_s(blocked_s + taken_from_training_s, write_s)
        layout = {name: Parameter(self._assembly.shapes[name], part.stride) for name, part in trained.items()}
        self._reporter.send(
            ShardWritten(
                progress,
                index,
                placement.shard_count,
                file,
                {} if index else layout,
                blocked_s,
                write_s,
                cause,
            )
        )

    def _save_when_hurried(self) -> None:
        while not self._reporter.hurry.wait(0.5):
            if self._closed.is_set():
                return
        with self.lock:
            if not self._closed.is_set():
                self.save("stop")
