"""What follows from a run's steps and events. Pure functions."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

from rayft.tracking.log.events import (
    CheckpointDamaged,
    CheckpointRemoved,
    End,
    Event,
    Finishing,
    LogLine,
    Saved,
    Start,
    Stopping,
)

RECENT_STEPS = 50
_Kind = TypeVar("_Kind", bound=Event)


@dataclass(frozen=True)
class SavedCheckpoint:
    step: int
    uri: str
    bytes: int | None
    state: Literal["kept", "deleted", "damaged"]


def saved_checkpoints(events: Sequence[Event]) -> dict[int, SavedCheckpoint]:
    """Every checkpoint that was saved, by step, with what became of it."""
    saved: dict[int, SavedCheckpoint] = {}
    for event in events:
        if changed := checkpoint_after(event, saved):
            saved[changed.step] = changed
    return dict(sorted(saved.items()))


def checkpoint_after(event: Event, saved: Mapping[int, SavedCheckpoint]) -> SavedCheckpoint | None:
    """The checkpoint that the event is about, if any."""
    match event:
        case Saved():
            return SavedCheckpoint(event.step, event.uri, event.bytes, "kept")
        case CheckpointRemoved() if event.step in saved:
            return dataclasses.replace(saved[event.step], state="deleted")
        case CheckpointDamaged() if event.step in saved:
            return dataclasses.replace(saved[event.step], state="damaged")
    return None


def kept_checkpoints(events: Sequence[Event]) -> list[SavedCheckpoint]:
    """Oldest first."""
    return [saved for saved in saved_checkpoints(events).values() if saved.state == "kept"]


def last_event(events: Sequence[Event], *kinds: type[_Kind]) -> _Kind | None:
    return next((event for event in reversed(events) if isinstance(event, kinds)), None)


def ending(events: Sequence[Event]) -> End | None:
    """The end of the latest attempt, if it has one."""
    event = last_event(events, Start, End)
    return event if isinstance(event, End) else None


def finished_steps(events: Sequence[Event]) -> set[int]:
    """Those at which the run has ever finished, and those that were its result then."""
    ends = [event for event in events if isinstance(event, End) and event.state == "finished"]
    return {end.step for end in ends} | {end.result_step for end in ends if end.result_step is not None}


def stopping(events: Sequence[Event]) -> Stopping | None:
    """The signal that the latest attempt is obeying, or was until it was killed."""
    event = last_event(events, Start, Stopping, End)
    return event if isinstance(event, Stopping) else None


def declared_finish(events: Sequence[Event], total_steps: int) -> Finishing | None:
    """It stands until the run grows, or finishes for a reason in its config, which may be lifted."""
    for event in reversed(events):
        if isinstance(event, End) and event.state == "finished" and not event.declared:
            return None
        if isinstance(event, Finishing):
            return event if event.total_steps == total_steps else None
    return None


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
