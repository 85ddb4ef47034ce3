"""What can happen in a run. Each is a line of `events.jsonl`, so a kind or a field is never renamed."""

import dataclasses
import time
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

LogLine = dict[str, Any]
EndState = Literal["finished", "paused", "interrupted", "failed"]


@dataclass(frozen=True, kw_only=True)
class Event:
    kind: ClassVar[str] = "unknown"
    time: float = field(default_factory=time.time)
    cause: str = ""

    def as_line(self) -> LogLine:
        return {"event": self.kind, **dataclasses.asdict(self)}


class Notice(Event):
    kind = "notice"


class Waiting(Event):
    kind = "waiting"


@dataclass(frozen=True, kw_only=True)
class Start(Event):
    """An attempt begins after this step."""

    kind = "start"
    step: int
    total_steps: int
    host: str = ""
    steps_redone: int = 0

    @property
    def is_new_run(self) -> bool:
        return self.cause == "new run"


@dataclass(frozen=True, kw_only=True)
class Workers(Event):
    """A group is ready, with the choices that `auto` and the start-up check made."""

    kind = "workers"
    step: int
    workers: int
    nodes: list[str] = field(default_factory=list)
    device: str = ""
    placing_s: float | None = None  # from the driver's order until Ray had started the processes
    loading_s: float | None = None  # from then until now
    precision: str = ""
    path: str = ""
    micro_batch_tokens: int = 0
    activation_checkpointing: bool = False
    recomputed_blocks: int = 0
    reshard: bool = True
    fused_blocks: bool = False
    sequence: int = 1  # workers that share each pass
    mlp_in_tiles: bool = False
    offloaded_blocks: int = 0


@dataclass(frozen=True, kw_only=True)
class Saved(Event):
    kind = "save"
    step: int
    uri: str
    bytes: int | None = None
    seconds: float | None = None
    blocked_s: float | None = None


@dataclass(frozen=True, kw_only=True)
class CheckpointRemoved(Event):
    kind = "checkpoint_removed"
    step: int


@dataclass(frozen=True, kw_only=True)
class CheckpointDamaged(Event):
    kind = "checkpoint_damaged"
    step: int


@dataclass(frozen=True, kw_only=True)
class Failed(Event):
    kind = "failure"
    step: int
    ranks: list[int] = field(default_factory=list)
    nodes: list[str] = field(default_factory=list)
    steps_redone: int = 0
    details: str | None = None  # where the tracebacks are


@dataclass(frozen=True, kw_only=True)
class Recovered(Event):
    kind = "recovered"
    step: int
    seconds: float
    steps_redone: int = 0
    phases: dict[str, float] = field(default_factory=dict)  # where those seconds went, in order


@dataclass(frozen=True, kw_only=True)
class Resized(Event):
    kind = "resize"
    step: int
    from_workers: int
    to_workers: int
    seconds: float
    steps_redone: int = 0
    phases: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class MemoryBackoff(Event):
    kind = "retreat"
    step: int
    retreats: int  # how many there have been
    parallel: dict[str, Any]  # the settings under which that count holds


@dataclass(frozen=True, kw_only=True)
class Stopping(Event):
    kind = "stopping"
    step: int


@dataclass(frozen=True, kw_only=True)
class Finishing(Event):
    """`rayft.Stop` or `rayft finish` has made this step the last, unless the run grows."""

    kind = "finishing"
    step: int
    total_steps: int


@dataclass(frozen=True, kw_only=True)
class End(Event):
    kind = "end"
    state: EndState
    step: int
    goodput: float | None = None
    final: str | None = None
    result: str | None = None  # the folder that `final` is a copy of, which never changes
    result_step: int | None = None  # earlier than `step` if the patience ran out
    time_to_target_s: float | None = None
    declared: bool = False  # finished by `rayft.Stop` or `rayft finish`, and not by the config

    def as_line(self) -> LogLine:
        line = super().as_line()
        if self.time_to_target_s is None:
            del line["time_to_target_s"]
        if self.result is None:
            del line["result"], line["result_step"]
        if not self.declared:
            del line["declared"]
        return line


_KINDS = {kind.kind: kind for kind in Event.__subclasses__()}


def event_from(line: LogLine) -> Event:
    """A later release may add kinds and fields. Its kinds come back as a bare Event."""
    kind = _KINDS.get(line["event"], Event)
    return kind(**{item.name: line[item.name] for item in dataclasses.fields(kind) if item.name in line})
