"""Room in shared memory and on the disks that a run fills."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from rayft.environment.findings import Finding, shown_size

_LITTLE_SHARED_MEMORY = 2**30
_LITTLE_DISK = 5 * 2**30
_RAY_REFUSES_TO_SPILL_ABOVE = 0.95


def check_space() -> Iterator[Finding]:
    if (shared := Path("/dev/shm")).is_dir():
        yield shared_memory(shutil.disk_usage(shared).free)
    folder = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    total, _, free = shutil.disk_usage(nearest_existing(Path(folder)))
    yield scratch_disk(folder, free, total)


def shared_memory(free: int) -> Finding:
    message = f"/dev/shm has {shown_size(free)} free."
    if free >= _LITTLE_SHARED_MEMORY:
        return Finding("shm", "ok", message)
    remedy = "docker run --shm-size=16g; on Kubernetes, mount an emptyDir with `medium: Memory` there."
    return Finding("shm", "warning", f"{message} NCCL and Ray's object store need more.", remedy)


def scratch_disk(folder: str, free: int, total: int) -> Finding:
    message = f"{folder} has {shown_size(free)} free of {shown_size(total)}."
    if free >= max(_LITTLE_DISK, total * (1 - _RAY_REFUSES_TO_SPILL_ABOVE)):
        return Finding("disk", "ok", message)
    remedy = "Free some space, or point RAY_TMPDIR at a larger disk."
    return Finding("disk", "warning", f"{message} Ray keeps its logs and spilled data there.", remedy)


def free_bytes(path: Path) -> int:
    return shutil.disk_usage(nearest_existing(path)).free


def nearest_existing(path: Path) -> Path:
    return next(place for place in (path, *path.absolute().parents) if place.exists())
