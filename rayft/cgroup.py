"""Memory as this process's control group has it. In a container that is far less than the machine's."""

import contextlib
import re
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class ControlGroup:
    membership: Path = Path("/proc/self/cgroup")
    root: Path = Path("/sys/fs/cgroup")

    def available_bytes(self) -> int:
        on_the_machine = int(psutil.virtual_memory().available)
        limit = self._number("memory.limit_in_bytes", "memory.max")
        used = self._number("memory.usage_in_bytes", "memory.current")
        if limit is None or used is None:
            return on_the_machine
        cached = sum(
            self._number("memory.stat", "memory.stat", f"{age}_file ") or 0 for age in ("active", "inactive")
        )
        return max(0, min(on_the_machine, limit - used + cached))

    def kills_for_memory(self) -> int:
        """Its processes that the kernel has killed for lack of memory; 0 if it won't say."""
        return self._number("memory.oom_control", "memory.events", "oom_kill ") or 0

    def _number(self, in_version_1: str, in_version_2: str, label: str = "") -> int | None:
        with contextlib.suppress(OSError):
            for line in self.membership.read_text().splitlines():
                _, controllers, group = line.split(":", 2)
                name, root = in_version_1 if controllers else in_version_2, self.root / controllers
                # A container may see its own group as the root.
                for file in (root / group.lstrip("/") / name, root / name):
                    if file.exists() and (found := re.search(rf"(?m)^{label}(\d+)", file.read_text())):
                        return int(found[1])
        return None
