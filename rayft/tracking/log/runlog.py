"""A run's `metrics.jsonl` and `events.jsonl`: the authority that MLflow and `rayft status` follow."""

import contextlib
import json
import math
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from rayft.errors import InputError, RayftError, SetupError, StorageOutageError
from rayft.storage.folder import Folder
from rayft.text import without_secrets
from rayft.tracking.log.digest import CurrentEvents, Digest, Position, StepTotals, stored_digest
from rayft.tracking.log.events import Event, LogLine, Saved, event_from
from rayft.tracking.log.journal import Journal, open_journal, parsed, read_lines

METRICS = "metrics.jsonl"
EVENTS = "events.jsonl"
SEGMENT_INTERVAL_S = 5.0
LINES_PER_DIGEST = 1000


class RunLog:
    """Any number of readers, and one writer with one thread. Nothing is written until something is added.

    A write that fails is tried again later; only `flush` and `close` raise it.
    """

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._journals: dict[str, Journal] = {}
        self._next_write = 0.0
        self._digest: Digest | None = None
        self._undigested = 0  # lines that the stored digest does not cover

    def add_step(self, metrics: LogLine) -> LogLine:
        """Add a step in place of any earlier line for it or for a later step. Returns it as stored."""
        self._drop_steps_after(metrics["step"] - 1)
        return self._add(METRICS, metrics)

    def add_event(self, event: Event) -> Event:
        """Returns the event as stored."""
        return event_from(self._add(EVENTS, event.as_line()))

    def cut_back(self, step: int) -> None:
        """Drop the metrics of the steps after this one."""
        self._drop_steps_after(step)
        self._write_if_on_disk(METRICS)

    def tick(self) -> None:
        """Write what has waited for some seconds. Call it often."""
        if time.monotonic() >= self._next_write:
            with contextlib.suppress(SetupError, StorageOutageError):
                self._for_each_journal(lambda journal: journal.write())
            self._next_write = time.monotonic() + SEGMENT_INTERVAL_S

    def flush(self) -> None:
        """Make all that was added durable."""
        self._for_each_journal(lambda journal: journal.sync())
        self._store_digest()

    def close(self) -> None:
        """Flush, and leave each log that was written to as one whole file."""
        self._for_each_journal(lambda journal: journal.close())
        self._store_digest()
        self._journals.clear()

    def take_over(self) -> None:
        """Become the writer now, so that `close` also mends what a killed writer left."""
        self._journal(METRICS)
        self._journal(EVENTS)

    def steps(self) -> list[LogLine]:
        return self._lines(METRICS)

    def events(self) -> list[Event]:
        return [event_from(line) for line in self._lines(EVENTS)]

    def digest(self) -> Digest:
        """Of all that is stored. It reads only what the stored digest does not cover."""
        digest = stored_digest(self._folder)
        if (lines := self._stored_after(EVENTS, digest.current.position)) is None:
            digest.current, lines = CurrentEvents(), read_lines(self._folder, EVENTS)
        digest.current.add(map(event_from, _parsed(lines)))
        if (lines := self._stored_after(METRICS, digest.steps.position)) is None:
            digest.steps, lines = StepTotals(), read_lines(self._folder, METRICS)
        digest.steps.add(_parsed(lines), digest.start)
        return digest

    def _stored_after(self, name: str, position: Position) -> list[bytes] | None:
        line = position.line.encode()
        lines = read_lines(self._folder, name, position.index, position.offset, line) if line else []
        return lines[1:] if lines[:1] == [line] else None

    def _store_digest(self) -> None:
        """It covers steps only as far as the latest checkpoint, since later ones may be cut back."""
        if self._journals.keys() != {METRICS, EVENTS}:
            return
        steps, events = self._journals[METRICS].lines, self._journals[EVENTS].lines
        if len(steps) + len(events) < LINES_PER_DIGEST:
            return
        with contextlib.suppress(OSError, RayftError):  # readers do without
            digest = self._digest = self._digest or stored_digest(self._folder)
            if not _holds(events, digest.current.position):
                digest.current = CurrentEvents()
            if not _holds(steps, digest.steps.position):
                digest.steps = StepTotals()
            digest.current.add(map(event_from, self._covering(events, digest.current.position, math.inf)))
            saved = max((one.step for one in digest.current.events if isinstance(one, Saved)), default=0)
            digest.steps.add(self._covering(steps, digest.steps.position, saved), digest.start)
            if self._undigested >= LINES_PER_DIGEST:
                digest.write(self._folder)
                self._undigested = 0

    def _covering(self, lines: list[bytes], position: Position, last_step: float) -> Iterator[LogLine]:
        for line in lines[position.index + 1 :]:
            if ((values := json.loads(line)).get("step") or 0) > last_step:
                return
            position.advance(line)
            self._undigested += 1
            yield values

    def _lines(self, name: str) -> list[LogLine]:
        lines = self._journals[name].lines if name in self._journals else read_lines(self._folder, name)
        return list(_parsed(lines))

    def _journal(self, name: str) -> Journal:
        if name not in self._journals:
            self._journals[name] = open_journal(self._folder, name)
        return self._journals[name]

    def _add(self, name: str, line: LogLine) -> LogLine:
        stored = _storable(line)
        self._journal(name).append(json.dumps(stored, allow_nan=False).encode() + b"\n")
        self._write_if_on_disk(name)
        return stored

    def _drop_steps_after(self, step: int) -> None:
        journal = self._journal(METRICS)
        count = len(journal.lines)
        while count and json.loads(journal.lines[count - 1])["step"] > step:
            count -= 1
        journal.truncate(count)

    def _write_if_on_disk(self, name: str) -> None:
        if self._folder.local_path is not None:
            with contextlib.suppress(OSError):
                self._journals[name].write()

    def _for_each_journal(self, action: Callable[[Journal], None]) -> None:
        for name, journal in self._journals.items():
            try:
                action(journal)
            except (OSError, InputError) as error:  # an outage or a signal keeps its own exit code
                raise SetupError(
                    f"Cannot write {self._folder}/{name}: {error}. Check that the storage is reachable and "
                    "has room, then run the same command again."
                ) from error


def _holds(lines: list[bytes], position: Position) -> bool:
    return lines[position.index : position.index + 1] == [position.line.encode()]


def _parsed(lines: list[bytes]) -> Iterator[LogLine]:
    return filter(None, map(parsed, lines))


def _storable(value: Any) -> Any:
    """The value as strict JSON, which has no NaN or infinity, and without secrets."""
    if isinstance(value, Mapping):
        return {str(key): _storable(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_storable(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, int):
        return value
    return without_secrets(str(value))
