"""Memory as this process's control group has it. In a container that is far less than the machine's."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

# The limit, the use, and how memory.stat begins its names, in versions 1 and 2.
_FILES = (("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"), ("memory.max", "memory.current", ""))


@dataclass(frozen=True)
class ControlGroup:
    membership: Path = Path("/proc/self/cgroup")
    root: Path = Path("/sys/fs/cgroup")

    def available_bytes(self) -> int:
        """Under the tightest limit. Cached files count as available."""
        room = [int(psutil.virtual_memory().available)]
        for group in self._with_ancestors():
            for limit_file, use_file, prefix in _FILES:
                if (limit := _number(group / limit_file)) is not None:
                    labels = (f"{prefix}{age}_file " for age in ("active", "inactive"))
                    cached = sum(_number(group / "memory.stat", label) or 0 for label in labels)
                    room.append(limit - (_number(group / use_file) or 0) + cached)
        return max(0, min(room))

    def kills_for_memory(self) -> int:
        """Its processes that the kernel has killed for lack of memory; 0 if it won't say."""
        for group in self._with_ancestors():
            for name in ("memory.oom_control", "memory.events"):
                if (count := _number(group / name, "oom_kill ")) is not None:
                    return count
        return 0

    def _with_ancestors(self) -> Iterator[Path]:
        """Innermost first. A container may see its own group as the root."""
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
