"""What a run's two logs add up to, in a size that does not grow with its steps or its saves.

The driver stores it now and then, with the last line that it covers of each log. A reader goes on from those
lines. If one is no longer there, the log was cut back, and the reader begins at the top.
"""

import dataclasses
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from rayft.best_metric import USUAL_METRIC, cost_of, is_evaluated, is_rewarded, metric_of
from rayft.storage.folder import Folder
from rayft.tracking.log.events import (
    CheckpointDamaged,
    CheckpointRemoved,
    Event,
    LogLine,
    Saved,
    Start,
    event_from,
)
from rayft.tracking.log.history import RECENT_STEPS, last_event

DIGEST = "digest.json"
_FORMAT = 3
_MOST_POINTS = 1024


@dataclass
class Position:
    """The last line that is covered, and where it begins."""

    index: int = -1
    offset: int = 0
    line: str = ""

    def advance(self, line: bytes) -> None:
        self.index, self.offset = self.index + 1, self.offset + len(self.line.encode())
        self.line = line.decode()


@dataclass
class StepTotals:
    position: Position = field(default_factory=Position)
    recent: list[LogLine] = field(default_factory=list)
    eval_loss: float | None = None
    eval_reward: float | None = None
    best_metric: str = USUAL_METRIC
    best_cost: float | None = None
    best_step: int | None = None
    eval_data: str = ""  # that those two are of
    earlier_bests: dict[str, list[Any]] = field(default_factory=dict)  # those two, of other evaluation data
    spans: list[list[int]] = field(default_factory=list)  # first step, last step, workers
    points: list[list[float]] = field(default_factory=list)  # first step, sum of losses, their count
    steps_per_point: int = 1
    attempt_time: float | None = None  # that of the `start` event which the next two belong to
    first_step_began: float | None = None
    busy_s: float = 0.0

    def add(self, steps: Iterable[LogLine], start: Start | None) -> None:
        if start and start.time != self.attempt_time:
            self.attempt_time, self.first_step_began, self.busy_s = start.time, None, 0.0
        for step in steps:
            self.recent.append(step)
            del self.recent[:-RECENT_STEPS]
            self.eval_loss = step.get("eval_loss", self.eval_loss)
            self.eval_reward = step.get("eval_reward", self.eval_reward)
            if is_evaluated(step):
                self._add_evaluation(step)
            if not self.spans or self.spans[-1][2] != step["workers"]:
                self.spans.append([step["step"], step["step"], step["workers"]])
            self.spans[-1][1] = step["step"]
            if (value := step.get("reward" if is_rewarded(step) else "loss")) is not None:
                self._add_loss(step["step"], value)
            if start and step["step"] > start.step and step["time"] >= start.time and "step_s" in step:
                if self.first_step_began is None:
                    self.first_step_began = step["time"] - step["step_s"]
                self.busy_s += step["step_s"]

    def losses(self) -> list[tuple[int, float]]:
        """Or the rewards that train. The mean over each stretch, by its first step; the last by its last."""
        losses = [(int(first), total / count) for first, total, count in self.points]
        if self.steps_per_point > 1:
            losses[-1] = (self.recent[-1]["step"], losses[-1][1])
        return losses

    def _add_evaluation(self, step: LogLine) -> None:
        self.best_metric = metric_of(step)
        if step.get("eval_data", "") != self.eval_data:
            self.earlier_bests[self.eval_data] = [self.best_cost, self.best_step]
            self.eval_data = step.get("eval_data", "")
            self.best_cost, self.best_step = self.earlier_bests.pop(self.eval_data, (None, None))
        if (cost := cost_of(step)) is not None and (self.best_cost is None or cost < self.best_cost):
            self.best_cost, self.best_step = cost, step["step"]

    def _add_loss(self, step: int, loss: float) -> None:
        if len(self.points) == _MOST_POINTS and self.points[-1][2] == self.steps_per_point:
            pairs = zip(self.points[::2], self.points[1::2], strict=True)
            self.points = [[one[0], one[1] + two[1], one[2] + two[2]] for one, two in pairs]
            self.steps_per_point *= 2
        if not self.points or self.points[-1][2] == self.steps_per_point:
            self.points.append([step, 0.0, 0])
        self.points[-1][1] += loss
        self.points[-1][2] += 1


@dataclass
class CurrentEvents:
    """The events, without those about checkpoints that are gone. The latest event is always among them."""

    position: Position = field(default_factory=Position)
    events: list[Event] = field(default_factory=list)

    def add(self, events: Iterable[Event]) -> None:
        for event in events:
            if self.events and isinstance(removed := self.events[-1], CheckpointRemoved):
                about = (Saved, CheckpointDamaged, CheckpointRemoved)
                self.events = [
                    one for one in self.events if not (isinstance(one, about) and one.step == removed.step)
                ]
            self.events.append(event)


@dataclass
class Digest:
    steps: StepTotals = field(default_factory=StepTotals)
    current: CurrentEvents = field(default_factory=CurrentEvents)

    @property
    def start(self) -> Start | None:
        return last_event(self.current.events, Start)

    def write(self, folder: Folder) -> None:
        content = {
            "format": _FORMAT,
            "steps": dataclasses.asdict(self.steps),
            "events": [event.as_line() for event in self.current.events],
            "events_position": dataclasses.asdict(self.current.position),
        }
        folder.write(DIGEST, json.dumps(content).encode() + b"\n")


def stored_digest(folder: Folder) -> Digest:
    """An empty one if there is none that this version can read. It is only a shortcut."""
    try:
        content = json.loads(folder.read(DIGEST))
        if content["format"] == _FORMAT:
            steps = StepTotals(**{**content["steps"], "position": Position(**content["steps"]["position"])})
            events = [event_from(line) for line in content["events"]]
            return Digest(steps, CurrentEvents(Position(**content["events_position"]), events))
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        pass
    return Digest()
