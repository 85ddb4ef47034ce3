"""Putting a manifest together from what each rank reports, so that saving needs no collective."""

from dataclasses import dataclass

from rayft.checkpoint.manifest import Manifest, Parameter, Progress, ShardFile


@dataclass(frozen=True)
class ShardWritten:
    progress: Progress
    index: int
    count: int
    file: ShardFile
    parameters: dict[str, Parameter]  # sent by the first shard only
    blocked_s: float
    write_s: float
    cause: str


class PartCollector:
    """For one group of workers."""

    def __init__(self) -> None:
        self._parts: dict[tuple[int, int], dict[int, ShardWritten]] = {}

    def add(self, part: ShardWritten) -> list[ShardWritten] | None:
        """All parts of the step, in order, once this one completes it."""
        save = part.progress.step, part.count  # a survivor's whole copy is a save of its own
        parts = self._parts.setdefault(save, {})
        parts[part.index] = part
        if len(parts) < part.count:
            return None
        del self._parts[save]
        return [parts[index] for index in range(part.count)]


def manifest_of(parts: list[ShardWritten]) -> Manifest:
    return Manifest(parts[0].progress, parts[0].parameters, [part.file for part in parts])
