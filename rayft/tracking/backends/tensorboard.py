"""TensorBoard's event files, in the run's folder. Each is named after its first step."""

import io
import re
import tempfile
import time

from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from rayft.storage.location import open_folder
from rayft.tracking.backends.protocol import Backlog, Reply, RunInfo, scalars
from rayft.tracking.log.events import LogLine

_FILE = re.compile(r"events\.out\.tfevents\.\d+\.rayft")
_STEPS_PER_FILE = 2000  # an object store takes the whole file again with each change
_UPLOAD_INTERVAL_S = 30.0


class TensorBoardBackend:
    def __init__(self, info: RunInfo, reply: Reply) -> None:
        self._folder = open_folder(info.folder) / "tensorboard"
        newest_first = filter(_FILE.fullmatch, reversed(self._folder.children()))
        self._last_step = next(filter(None, map(self._last_step_in, newest_first)), 0)
        self._name, self._content, self._steps = "", io.BytesIO(), 0
        self._stored_bytes, self._uploaded_at = 0, 0.0

    def deliver(self, backlog: Backlog) -> None:
        for line in backlog.take_steps():
            if line["step"] > self._last_step:  # a redone step keeps its first values
                self._add(line)
        is_due = time.monotonic() - self._uploaded_at > _UPLOAD_INTERVAL_S
        if self._folder.local_path or backlog.closing or is_due:
            self._store()

    def _add(self, line: LogLine) -> None:
        step, wall_time, events = line["step"], line["time"], []
        if self._steps % _STEPS_PER_FILE == 0:
            self._store()
            self._name, self._content = f"events.out.tfevents.{step:012d}.rayft", io.BytesIO()
            self._stored_bytes = 0
            events.append(Event(wall_time=wall_time, file_version="brain.Event:2"))
        values = [Summary.Value(tag=key, simple_value=value) for key, value in scalars(line).items()]
        for event in (*events, Event(wall_time=wall_time, step=step, summary=Summary(value=values))):
            RecordWriter(self._content).write(event.SerializeToString())
        self._steps, self._last_step = self._steps + 1, step

    def _store(self) -> None:
        content = self._content.getvalue()
        if len(content) == self._stored_bytes:
            return
        if self._folder.local_path and self._stored_bytes:  # TensorBoard keeps the file open
            with (self._folder.local_path / self._name).open("ab") as file:
                file.write(content[self._stored_bytes :])
        else:
            self._folder.write(self._name, content)
        self._stored_bytes, self._uploaded_at = len(content), time.monotonic()

    def _last_step_in(self, name: str) -> int:
        with tempfile.NamedTemporaryFile() as copy:
            copy.write(self._folder.read(name))
            copy.flush()
            return max((event.step for event in LegacyEventFileLoader(copy.name).Load()), default=0)
