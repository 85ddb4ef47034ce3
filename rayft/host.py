"""This machine's memory, cores and NVIDIA GPUs, as far as this process may use them. It needs no torch."""

import contextlib
import os
import re
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

# The limit, the use, and how memory.stat begins its names, in versions 1 and 2.
_FILES = (("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"), ("memory.max", "memory.current", ""))

ProcessState = Literal["idle", "running", "starved", "stopped"]
_STATE_WINDOW_S = 2.0


@dataclass(frozen=True)
class ControlGroup:
    """Memory as this process's control group has it. In a container that is far less than the machine's."""

    membership: Path = Path("/proc/self/cgroup")
    root: Path = Path("/sys/fs/cgroup")

    def available_bytes(self) -> int:
        """Return the memory that is left under the tightest limit. Cached files count as available."""
        import psutil  # only here, so that doctor can tell when it is missing

        room = [int(psutil.virtual_memory().available)]
        for group in self._with_ancestors():
            for limit_file, use_file, prefix in _FILES:
                if (limit := _number(group / limit_file)) is not None:
                    labels = (f"{prefix}{age}_file " for age in ("active", "inactive"))
                    cached = sum(_number(group / "memory.stat", label) or 0 for label in labels)
                    room.append(limit - (_number(group / use_file) or 0) + cached)
        return max(0, min(room))

    def kills_for_memory(self) -> int:
        """Count the group's processes that the kernel has killed for lack of memory, if it says."""
        for group in self._with_ancestors():
            for name in ("memory.oom_control", "memory.events"):
                if (count := _number(group / name, "oom_kill ")) is not None:
                    return count
        return 0

    def _with_ancestors(self) -> Iterator[Path]:
        """Yield the groups' folders, innermost first. A container may see its own group as the root."""
        with contextlib.suppress(OSError):
            for line in self.membership.read_text().splitlines():
                _, controllers, name = line.split(":", 2)
                group = Path(name.lstrip("/"))
                yield from (self.root / controllers / one for one in (group, *group.parents))


def _number(file: Path, label: str = "") -> int | None:
    with contextlib.suppress(OSError):
        if found := re.search(rf"(?m)^{label}(\d+)", file.read_text()):
            return int(found[1])
    return None


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class SchedulerMeter:
    """What a process did lately, by the times that Linux has run its threads and made them wait for a core.

    It is idle if it wanted a core for less than half of the time, as a deadlocked one does, and starved if
    it waited for longer than it ran. It is stopped while a signal holds it, but not while a debugger or a
    profiler does. On other systems every process is idle.
    """

    def __init__(self, pid: int) -> None:
        self._threads, self._status = Path(f"/proc/{pid}/task"), Path(f"/proc/{pid}/status")
        self._state: ProcessState = "idle"
        self._read_at, self._times = time.monotonic(), self._read()

    def state(self) -> ProcessState:
        if (elapsed_s := time.monotonic() - self._read_at) >= _STATE_WINDOW_S:
            earlier, self._read_at, self._times = self._times, time.monotonic(), self._read()
            ran_s, waited_s = (
                sum(now[at] - earlier.get(thread, (0, 0))[at] for thread, now in self._times.items()) / 1e9
                for at in (0, 1)
            )
            wanted_a_core = ran_s + waited_s > elapsed_s / 2
            self._state = "idle" if not wanted_a_core else "starved" if waited_s > ran_s else "running"
        return "stopped" if self._is_stopped() else self._state

    def _is_stopped(self) -> bool:
        try:
            return b"\nState:\tT" in self._status.read_bytes()
        except OSError:
            return False

    def _read(self) -> dict[str, tuple[int, int]]:
        times = {}
        with contextlib.suppress(OSError):
            for thread in self._threads.iterdir():
                with contextlib.suppress(OSError, ValueError):  # it has just ended
                    ran, waited, _ = map(int, (thread / "schedstat").read_bytes().split())
                    times[thread.name] = ran, waited
        return times


@dataclass(frozen=True)
class Gpu:
    name: str
    driver: str
    memory_bytes: int | None  # None where the GPU shares the host's memory


def nvidia_gpus() -> list[Gpu]:
    """Return the GPUs that CUDA_VISIBLE_DEVICES lets this process use, as their driver sees them."""
    rows = _query("name", "driver_version", "memory.total")
    return [Gpu(name, driver, int(mib) << 20 if mib.isdigit() else None) for _, _, name, driver, mib in rows]


def gpu_usage() -> dict[str, float]:
    """Of the same GPUs, under MLflow's names. A figure that a GPU does not give is left out."""
    usage = {}
    for index, _, busy, used, total in _query("utilization.gpu", "memory.used", "memory.total"):
        if busy.isdigit():
            usage[f"gpu_{index}_utilization_percentage"] = float(busy)
        if used.isdigit() and total.isdigit():
            usage[f"gpu_{index}_memory_usage_megabytes"] = (int(used) << 20) / 1e6
            usage[f"gpu_{index}_memory_usage_percentage"] = 100 * int(used) / int(total)
    return usage


def _query(*fields: str) -> list[list[str]]:
    """For each visible GPU its index, its id and those fields."""
    try:
        output = subprocess.run(
            ["nvidia-smi", f"--query-gpu=index,uuid,{','.join(fields)}", "--format=csv,noheader,nounits"],
            capture_output=True,
            text=True,
            timeout=30,
            check=True,
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    rows = [row for line in output.splitlines() if len(row := line.split(", ")) == 2 + len(fields)]
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        names = [name.strip() for name in visible.split(",") if name.strip()]
        rows = [row for row in rows if row[0] in names or row[1].startswith(tuple(names))]
    return rows
