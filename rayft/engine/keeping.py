"""Keeping a small trained state whole on two ranks, so that either can save it after the others have failed.

After each step the first and the last rank, which are on different nodes if any are, collect every slice in
host memory. They hold two steps, since a fault may come between one's copy and the driver's hearing of it.
"""

import contextlib
import math
import threading
import time
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from rayft.checkpoint.manifest import Progress, ShardWritten, StoredParameter
from rayft.checkpoint.shards import write_shard
from rayft.checkpoint.store import CheckpointStore
from rayft.engine.job import Job, Keeping, NotKept, Reporter
from rayft.engine.learner import Learner
from rayft.engine.saving import layout_of, trained_state
from rayft.errors import RayftError
from rayft.models.skeleton import Skeleton
from rayft.storage.location import open_folder
from rayft.text import shown_size

_ALWAYS_SMALL_BYTES, _NEVER_SMALL_BYTES = 64 << 20, 4 << 30
_SMALL_SHARE = 0.1  # of the model's parameters
_TIMED_STEPS = range(8, 13)  # of a group: by then caches and connections are warm
_AFFORDABLE_SHARE = 0.01
_NEGLIGIBLE_S = {"cpu": 0.05, "cuda": 0.002}
_DEVICE_PATIENCE_S = 5.0


def why_not_kept(skeleton: Skeleton, workers: int) -> str | None:
    """Why no worker holds the whole trained state, so that a fault goes back to the last checkpoint."""
    trained = sum(math.prod(skeleton.shapes[name]) for name in skeleton.trainable)
    size = 12 * trained  # a value and two moments
    if workers == 1:
        return "a lone worker leaves no survivor"
    if size > _NEVER_SMALL_BYTES:
        return f"the trained state, of {shown_size(size)}, is too large to copy at each step"
    if size > _ALWAYS_SMALL_BYTES and trained > _SMALL_SHARE * sum(map(math.prod, skeleton.shapes.values())):
        return "too much of the model is trained to copy it at each step"
    return None


@dataclass
class _StateCopy:
    buffer: torch.Tensor  # each shard's slices, end to end
    progress: Progress | None = None
    copied: Any = None  # the device's event


class Keeper:
    """Every rank makes one, and calls `keep` after every step."""

    def __init__(self, job: Job, learner: Learner, reporter: Reporter) -> None:
        ranks = learner.ranks
        self._job, self._ranks, self._reporter = job, ranks, reporter
        self._placement = placement = learner.placement
        self._parameters, self._slices = layout_of(learner), trained_state(learner)
        can_keep = not why_not_kept(learner.skeleton, ranks.count)
        self._is_on = can_keep and placement.device.type in _NEGLIGIBLE_S
        self._kept: list[_StateCopy] = []
        self._costs_s: list[float] = []
        self._steps = 0
        self._lock = threading.Lock()
        if self._is_on:
            self._prepare()

    def keep(self, progress: Progress, step_s: float) -> None:
        if not self._is_on:
            return
        self._steps += 1
        if self._steps not in _TIMED_STEPS:
            self._collect(progress)
            return
        self._streams.synchronize()
        began = time.monotonic()
        self._collect(progress)
        if self._on_device:
            self._streams.current_stream().synchronize()
        self._costs_s.append(time.monotonic() - began)
        if self._steps == _TIMED_STEPS[-1]:
            self._stop_if_costly(step_s)

    def _prepare(self) -> None:
        placement = self._placement
        self._on_device = placement.device.type != "cpu"
        self._streams: Any = torch.get_device_module(placement.device)
        self._side = self._streams.Stream()
        self._lengths = [
            [self._parameters[key.rpartition("/")[0]].length(shard) for key in self._slices]
            for shard in range(placement.shard_count)
        ]
        self._sizes = list(map(sum, self._lengths))
        first = placement.rank - placement.shard_index
        self._replica = range(first, first + placement.shard_count)
        self._keepers = [rank for rank in (0, placement.world_size - 1) if rank in self._replica]
        dist.all_reduce(torch.zeros(1, device=placement.device))  # a group's first call needs all its ranks
        if placement.rank in self._keepers:
            self._kept = [
                _StateCopy(torch.empty(sum(self._sizes), dtype=torch.float32, pin_memory=self._on_device))
                for _ in range(2)
            ]
            threading.Thread(target=self._answer_the_driver, daemon=True).start()
            self._reporter.send(Keeping(placement.rank, keeps=True))

    def _collect(self, progress: Progress) -> None:
        device, own = self._placement.device, self._placement.shard_index
        if not self._kept:
            if self._keepers:
                self._exchange(self._packed(torch.empty(self._sizes[own], device=device)), [])
            return
        kept = self._kept[progress.step % 2]
        with self._lock:
            kept.progress = None
        whole = torch.empty(len(kept.buffer), device=device) if self._on_device else kept.buffer
        rows = whole.split(self._sizes)
        self._exchange(self._packed(rows[own]), list(rows))
        if self._on_device:  # a later collective that hangs holds the training stream, but not this one
            self._side.wait_stream(self._streams.current_stream())
            with self._streams.stream(self._side):
                kept.buffer.copy_(whole, non_blocking=True)
            whole.record_stream(self._side)
            kept.copied = self._side.record_event()
        kept.progress = progress

    def _packed(self, row: torch.Tensor) -> torch.Tensor:
        slices = list(self._slices.values())
        return torch.cat(slices, out=row) if slices[0].device == row.device else row.copy_(torch.cat(slices))

    def _exchange(self, own: torch.Tensor, rows: list[torch.Tensor]) -> None:
        moves: list[tuple[Any, torch.Tensor, int]] = [(dist.isend, own, rank) for rank in self._keepers]
        moves += [(dist.irecv, row, rank) for rank, row in zip(self._replica, rows, strict=False)]
        if needed := [dist.P2POp(*move) for move in moves if move[2] != self._ranks.rank and len(move[1])]:
            for work in dist.batch_isend_irecv(needed):
                work.wait()

    def _stop_if_costly(self, step_s: float) -> None:
        """A rank's quickest time is the one that holds least waiting for the others."""
        cost_s, step_s = self._ranks.gather(min(self._costs_s), step_s).amax(dim=1).tolist()
        if cost_s > max(_AFFORDABLE_SHARE * step_s, _NEGLIGIBLE_S[self._placement.device.type]):
            with self._lock:
                self._is_on, kept, self._kept = False, self._kept, []
            if kept:
                self._reporter.send(Keeping(self._ranks.rank, keeps=False))

    def _answer_the_driver(self) -> None:
        """It outlives the training loop. Once asked, it holds the lock for good, which ends the steps."""
        step = self._reporter.rescues.get()
        with self._lock:
            while True:
                saved, kept = False, self._kept[step % 2] if self._kept else None
                if kept and kept.progress and kept.progress.step == step:
                    # These are the storage's or the device's.
                    with contextlib.suppress(OSError, RuntimeError, RayftError):
                        saved = self._save(kept, kept.progress)
                if not saved:
                    self._reporter.send(NotKept(self._ranks.rank, step))
                step = self._reporter.rescues.get()

    def _save(self, kept: _StateCopy, progress: Progress) -> bool:
        began = time.monotonic()
        while kept.copied is not None and not kept.copied.query():  # its sender may have died half way
            if time.monotonic() - began > _DEVICE_PATIENCE_S:
                return False
            time.sleep(0.01)
        if not kept.buffer.isfinite().all():
            return False
        rows = kept.buffer.split(self._sizes)
        pieces = zip(
            *(row.split(lengths) for row, lengths in zip(rows, self._lengths, strict=True)), strict=True
        )
        tensors = dict(zip(self._slices, map(torch.cat, pieces), strict=True))
        folder = CheckpointStore(open_folder(self._job.run_uri)).folder(progress.step)
        file = write_shard(
            folder, f"shard-{self._ranks.rank:05d}-whole-{self._job.group_id}.safetensors", tensors
        )
        layout = {
            name: StoredParameter(one.shape, max(1, one.numel)) for name, one in self._parameters.items()
        }
        self._reporter.send(
            ShardWritten(progress, 0, 1, file, layout, 0.0, time.monotonic() - began, "failure")
        )
        return True
