"""A checkpoint's manifest: what it holds and where. A checkpoint exists once this file does."""

import dataclasses
import hashlib
import json
import math
from dataclasses import dataclass
from typing import Any

from rayft.errors import DamagedCheckpointError, refuse_a_later_format

FORMAT_VERSION = 3
_ROUNDING = 1e-5  # of an evaluation loss: layouts differ by less in fp32


@dataclass(frozen=True)
class Progress:
    """All that a run remembers besides tensors. The step is also Adam's count, and the place in the data."""

    step: int = 0
    eval_loss: float | None = None  # of this very step
    best_cost: float | None = None
    loss_scale: float = 2.0**16  # used in fp16 only
    steps_at_this_scale: int = 0
    # From version 2 on.
    evals_since_best: int = 0
    eval_data: str = ""  # a digest of what the costs were measured on; empty for what the run began with
    # From version 3 on. Until then it was the evaluation loss.
    cost: float | None = None  # of this very step, by `train.best_metric`: a loss, or minus a reward
    steps_without_images: int = 0  # a trained vision tower sat those out, so its Adam counts fewer

    def on(self, eval_data: str) -> "Progress":
        """Return the progress for that evaluation data.

        On other data, the best cost and patience start anew.
        """
        if eval_data == self.eval_data:
            return self
        return dataclasses.replace(
            self, eval_loss=None, cost=None, best_cost=None, evals_since_best=0, eval_data=eval_data
        )

    def evaluated(self, loss: float | None, cost: float | None) -> "Progress":
        """Return the progress after an evaluation.

        A gain that rounding could make does not renew the patience, or a resize might.
        """
        loss, cost = (one if one is not None and math.isfinite(one) else None for one in (loss, cost))
        best, count = self.best_cost, self.evals_since_best + 1
        if cost is not None:
            count = 0 if best is None or cost < best - abs(best) * _ROUNDING else count
            best = cost if best is None else min(cost, best)
        return dataclasses.replace(self, eval_loss=loss, cost=cost, best_cost=best, evals_since_best=count)


@dataclass(frozen=True)
class StoredParameter:
    shape: tuple[int, ...]
    stride: int  # file `i` holds up to this many elements of the flattened parameter, from `i * stride` on

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def length(self, file: int) -> int:
        return max(0, min(self.stride, self.numel - file * self.stride))


@dataclass(frozen=True)
class ShardFile:
    name: str
    size: int
    header_sha256: str  # the header in turn holds the checksums of the data


@dataclass(frozen=True)
class CheckpointManifest:
    progress: Progress
    parameters: dict[str, StoredParameter]
    files: list[ShardFile]

    @property
    def step(self) -> int:
        return self.progress.step

    def encode(self) -> bytes:
        body = {
            "format_version": FORMAT_VERSION,
            **dataclasses.asdict(self.progress),
            "files": [dataclasses.asdict(file) for file in self.files],
            "parameters": {
                name: {"shape": item.shape, "stride": item.stride} for name, item in self.parameters.items()
            },
        }
        return json.dumps({**body, "sha256": _checksum(body)}).encode()

    @staticmethod
    def decode(content: bytes, place: str) -> "CheckpointManifest":
        try:
            body = json.loads(content)
            if not _has_a_flipped_version(body):
                refuse_a_later_format(place, "checkpoint", body["format_version"], FORMAT_VERSION)
            whole = body.pop("sha256") == _checksum(body)
        except (ValueError, KeyError, TypeError):
            whole = False
        if not whole:
            raise DamagedCheckpointError(f"{place} is truncated or altered")
        body = {"cost": body.get("eval_loss"), "best_cost": body.get("best_eval_loss"), **body}
        return CheckpointManifest(
            Progress(
                **{item.name: body[item.name] for item in dataclasses.fields(Progress) if item.name in body}
            ),
            {
                name: StoredParameter(tuple(item["shape"]), item["stride"])
                for name, item in body["parameters"].items()
            },
            [ShardFile(**file) for file in body["files"]],
        )


def _has_a_flipped_version(body: dict[str, Any]) -> bool:
    """Say whether one wrong bit has made this version look like another."""
    mended = {**body, "format_version": FORMAT_VERSION}
    is_near = (body["format_version"] ^ FORMAT_VERSION).bit_count() == 1
    return bool(is_near and mended.pop("sha256", None) == _checksum(mended))


def _checksum(body: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True)
class ShardWritten:
    progress: Progress
    index: int
    count: int
    file: ShardFile
    parameters: dict[str, StoredParameter]  # sent by the first shard only
    blocked_s: float
    write_s: float
    cause: str


class ShardCollector:
    """Gathers what one group's ranks report of a save, so that saving needs no collective."""

    def __init__(self) -> None:
        self._parts: dict[tuple[int, int], dict[int, ShardWritten]] = {}

    def add(self, part: ShardWritten) -> list[ShardWritten] | None:
        """Return all parts of the step, in order, once this one completes it."""
        save = part.progress.step, part.count  # a survivor's whole copy is a save of its own
        parts = self._parts.setdefault(save, {})
        parts[part.index] = part
        if len(parts) < part.count:
            return None
        del self._parts[save]
        return [parts[index] for index in range(part.count)]


def manifest_of(parts: list[ShardWritten]) -> CheckpointManifest:
    return CheckpointManifest(parts[0].progress, parts[0].parameters, [part.file for part in parts])
