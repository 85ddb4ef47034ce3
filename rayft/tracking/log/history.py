"""What follows from a run's steps and events. Pure functions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from rayft.tracking.log.runlog import LogLine

RECENT_STEPS = 50


@dataclass(frozen=True)
class SavedCheckpoint:
    step: int
    uri: str
    bytes: int | None
    state: Literal["kept", "deleted", "damaged"]


def checkpoint_records(events: Sequence[LogLine]) -> dict[int, SavedCheckpoint]:
    """Every checkpoint that was saved, by step, with what became of it."""
    records: dict[int, SavedCheckpoint] = {}
    for event in events:
        kind, step = event["event"], event.get("step", 0)
        if kind == "save":
            records[step] = SavedCheckpoint(step, event["uri"], event.get("bytes"), "kept")
        elif kind in ("checkpoint_removed", "checkpoint_damaged") and (old := records.get(step)):
            state: Literal["deleted", "damaged"] = "deleted" if kind == "checkpoint_removed" else "damaged"
            records[step] = SavedCheckpoint(step, old.uri, old.bytes, state)
    return dict(sorted(records.items()))


def kept_checkpoints(events: Sequence[LogLine]) -> list[SavedCheckpoint]:
    """Oldest first."""
    return [record for record in checkpoint_records(events).values() if record.state == "kept"]


def last_event(events: Sequence[LogLine], *kinds: str) -> LogLine | None:
    return next((event for event in reversed(events) if event["event"] in kinds), None)


def ending(events: Sequence[LogLine]) -> LogLine | None:
    """The `end` event of the latest attempt, if it has one."""
    event = last_event(events, "start", "end")
    return event if event and event["event"] == "end" else None


def stopping(events: Sequence[LogLine]) -> LogLine | None:
    """The signal that the latest attempt is obeying, or was until it was killed."""
    event = last_event(events, "start", "stopping", "end")
    return event if event and event["event"] == "stopping" else None


def recent_steps(steps: Sequence[LogLine]) -> list[LogLine]:
    """The latest steps that ran on as many workers as the last one."""
    recent = list(steps[-RECENT_STEPS:])
    return [step for step in recent if step.get("workers") == recent[-1].get("workers")]


def seconds_left(steps: Sequence[LogLine], total_steps: int) -> float | None:
    times = [step["step_s"] for step in recent_steps(steps) if step.get("step_s")]
    return sum(times) / len(times) * max(total_steps - steps[-1]["step"], 0) if times else None


def tokens_per_s(steps: Sequence[LogLine]) -> float | None:
    timed = [step for step in recent_steps(steps) if step.get("tokens") and step.get("tokens_per_s")]
    seconds = sum(step["tokens"] / step["tokens_per_s"] for step in timed)
    return sum(step["tokens"] for step in timed) / seconds if timed else None
