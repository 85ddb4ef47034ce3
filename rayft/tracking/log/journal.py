"""A file of JSON lines that grows at its end and can be cut back, on a disk or in an object store.

An object store cannot append, so there each change is a segment, `segments-v1/<file>/<number>-<first>`,
which replaces the lines from index `first` on. The journal is the file with its segments applied in order.
Folding writes the whole file and then deletes the segments, oldest first. Applying the ones that are left
to the new file changes nothing, so a reader is right wherever a writer stops. A long file is folded only
once it has doubled. Until then the newest segments are merged: one more replaces them, and they are deleted.
"""

import contextlib
import json
import os
import re
from abc import ABC, abstractmethod
from pathlib import Path

from rayft.storage.folder import Folder
from rayft.tracking.log.events import LogLine

MOST_SEGMENTS = 32
FEW_LINES = 2000  # about a megabyte
_TAIL_BYTES = 1 << 18
_SEGMENTS = "segments-v1"
_SEGMENT_NAME = re.compile(r"(\d{9})-(\d+)")
_READ_ATTEMPTS = 8


def read_lines(folder: Folder, name: str, index: int = 0, offset: int = 0, line: bytes = b"") -> list[bytes]:
    """The lines from `index` on, which was `line` and began at byte `offset`. Safe beside a live writer.

    Each has its newline. They are not checked, so one may be torn.
    """
    lines: list[bytes] = []
    segments = _segment_names(folder, name)
    contents: dict[str, list[bytes]] = {}  # kept between attempts, so that a slow reader catches up
    for _ in range(_READ_ATTEMPTS):
        covering = (at for at, segment in enumerate(segments) if _first_line(segment) <= index)
        needed = segments[max(covering, default=0) :]
        for segment in needed:
            with contextlib.suppress(FileNotFoundError):  # replaced meanwhile, which the next listing shows
                if segment not in contents:
                    contents[segment] = _segment_lines(_segment_folder(folder, name), segment, index, line)
        try:
            lines = _read_from(folder, name, offset).splitlines(keepends=True)
        except FileNotFoundError:
            lines = []
        for segment in filter(contents.__contains__, needed):
            lines[max(_first_line(segment) - index, 0) :] = contents[segment]
        listed_before, segments = segments, _segment_names(folder, name)
        if segments == listed_before:
            break
    return lines


def parsed(line: bytes) -> LogLine | None:
    """None for a line that a kill has torn."""
    try:
        values = json.loads(line)
    except ValueError:
        return None
    return values if isinstance(values, dict) and line.endswith(b"\n") else None


def open_journal(folder: Folder, name: str) -> "Journal":
    path = folder.local_path
    return SegmentJournal(folder, name) if path is None else DiskJournal(folder, name, path / name)


class Journal(ABC):
    """Holds the lines in memory, so that a write that fails can be made good by a later one."""

    def __init__(self, folder: Folder, name: str) -> None:
        self._folder, self._name = folder, name
        stored = read_lines(folder, name)
        self.lines = [line for line in stored if parsed(line) is not None]
        self._first_unwritten: int | None = None if self.lines == stored else 0
        self._segments = _segment_names(folder, name)

    def append(self, line: bytes) -> None:
        self._changed_from(len(self.lines))
        self.lines.append(line)

    def truncate(self, count: int) -> None:
        if count < len(self.lines):
            self._changed_from(count)
            del self.lines[count:]

    @abstractmethod
    def write(self) -> None:
        """Let readers see every change."""

    def sync(self) -> None:
        """Make every change durable."""
        self.write()

    def close(self) -> None:
        """Leave one whole file."""
        self.sync()
        if self._segments:
            self._fold()

    def _changed_from(self, index: int) -> None:
        self._first_unwritten = index if self._first_unwritten is None else min(index, self._first_unwritten)

    def _fold(self) -> None:
        self._folder.write(self._name, b"".join(self.lines))
        while self._segments:
            _segment_folder(self._folder, self._name).delete(self._segments[0])
            del self._segments[0]


class DiskJournal(Journal):
    def __init__(self, folder: Folder, name: str, path: Path) -> None:
        super().__init__(folder, name)
        self._path = path
        self._lines_on_disk = len(self.lines)

    def write(self) -> None:
        if self._segments:  # the run was copied here from an object store
            self._fold()
        elif self._first_unwritten is None:
            return
        elif 0 < self._first_unwritten == self._lines_on_disk:
            first, self._first_unwritten = self._first_unwritten, 0  # a failed append may leave half a line
            with self._path.open("ab") as file:
                file.write(b"".join(self.lines[first:]))
        else:
            self._folder.write(self._name, b"".join(self.lines))
        self._first_unwritten, self._lines_on_disk = None, len(self.lines)

    def sync(self) -> None:
        self.write()
        if self.lines:
            with self._path.open("ab") as file:
                os.fsync(file.fileno())


class SegmentJournal(Journal):
    def write(self) -> None:
        if self._first_unwritten is None:
            return
        self._add_segment(self._first_unwritten)
        if len(self._segments) < MOST_SEGMENTS:
            return
        folded = min(map(_first_line, self._segments))
        if FEW_LINES < len(self.lines) <= 2 * folded:
            self._merge()
        else:
            self._fold()

    def _merge(self) -> None:
        """An older segment joins once as much has followed it, so a line is rewritten only a few times."""
        firsts, kept = list(map(_first_line, self._segments)), MOST_SEGMENTS // 2
        while kept and firsts[kept] - firsts[kept - 1] <= len(self.lines) - firsts[kept]:
            kept -= 1
        self._add_segment(min(firsts[kept:]))
        while len(self._segments) > kept + 1:
            _segment_folder(self._folder, self._name).delete(self._segments[kept])
            del self._segments[kept]

    def _add_segment(self, first: int) -> None:
        self._first_unwritten = first
        number = int(self._segments[-1].partition("-")[0]) + 1 if self._segments else 0
        # Noted first, because a write that reports a failure may have been stored all the same.
        self._segments.append(f"{number:09d}-{first}")
        _segment_folder(self._folder, self._name).write(self._segments[-1], b"".join(self.lines[first:]))
        self._first_unwritten = None


def _first_line(segment: str) -> int:
    return int(segment.partition("-")[2])


def _segment_folder(folder: Folder, name: str) -> Folder:
    return folder / _SEGMENTS / name


def _segment_names(folder: Folder, name: str) -> list[str]:
    return [child for child in _segment_folder(folder, name).children() if _SEGMENT_NAME.fullmatch(child)]


def _segment_lines(folder: Folder, segment: str, index: int, line: bytes) -> list[bytes]:
    """Those from `index` on. A merged segment may be long, so `line` is looked for from its end."""
    skipped = max(index - _first_line(segment), 0)
    if skipped and line:
        with folder.open_read(segment) as file:
            size, count = file.seek(0, os.SEEK_END), _TAIL_BYTES
            while count < size:
                file.seek(size - count)
                _, found, rest = file.read().partition(b"\n" + line)
                if found:
                    return [line, *rest.splitlines(keepends=True)]
                count *= 4
    return folder.read(segment).splitlines(keepends=True)[skipped:]


def _read_from(folder: Folder, name: str, offset: int) -> bytes:
    if not offset:
        return folder.read(name)
    with folder.open_read(name) as file:
        file.seek(offset)
        return file.read()
