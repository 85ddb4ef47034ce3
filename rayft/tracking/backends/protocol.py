"""What a tracking backend must do, and what it is told about the run."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from rayft.tracking.log.digest import CurrentEvents
from rayft.tracking.log.events import Event, LogLine, event_from

Reply = Callable[[LogLine], None]
"""Tells the driver a `notice`, a `warning`, MLflow's `link`, what is `registered`, or `upload_s` to wait."""
_STEPS_OF_TRAINING_SAMPLES = 200


class BackendEntry(NamedTuple):
    title: str
    class_path: str
    retry_interval_s: float


BACKENDS = {  # by the name of the package that each needs
    "mlflow": BackendEntry("MLflow", f"{__package__}.mlflow.run:MlflowBackend", 5.0),
    "wandb": BackendEntry("Weights & Biases", f"{__package__}.wandb:WandbBackend", 60.0),
    "tensorboard": BackendEntry("TensorBoard", f"{__package__}.tensorboard:TensorBoardBackend", 60.0),
}


class TrackingBackend(Protocol):
    """It may block, and it may raise. After an error a new one is opened, and is given the whole run."""

    def __init__(self, info: "RunInfo", reply: Reply) -> None:
        """Find or create the run, and see what it holds."""

    def deliver(self, backlog: "Backlog") -> None:
        """Write what the run lacks. It is called every few seconds, the last time with `backlog.closing`."""


class DatasetUsed(NamedTuple):
    """In MLflow's own terms. `source` and `profile` are JSON."""

    name: str
    digest: str
    source_type: str
    source: str
    profile: str
    context: str


class ResultFiles(NamedTuple):
    step: int
    uri: str
    files: dict[str, int]  # their sizes
    digest: str | None = None  # of the checkpoint that it was made from, if that is known
    base: str | None = None  # where an adapter's base is, if that is a folder
    hashes: dict[str, str] | None = None  # of the config and weights of that base, or of a whole model

    @property
    def is_adapter(self) -> bool:
        return "adapter_config.json" in self.files


@dataclass(frozen=True)
class RunInfo:
    """Which run goes where."""

    name: str
    run_id: str
    folder: str
    storage: str
    parameters: dict[str, str] = field(default_factory=dict)
    wandb_project: str | None = None
    wandb_entity: str | None = None
    mlflow_uri: str = ""
    experiment: str = ""
    register_as: str | None = None
    tags: dict[str, str] = field(default_factory=dict)
    script: str = ""
    datasets: list[DatasetUsed] = field(default_factory=list)
    upload_limit_gb: float = 0.0
    # What a result's files do not say about how to use it.
    overrides: dict[str, Any] = field(default_factory=dict)
    template_arguments: dict[str, Any] = field(default_factory=dict)
    prefix: str = ""


@dataclass
class Backlog:
    """One backend's copy of the run, which knows what that backend has not been given yet."""

    steps: list[tuple[int, str]] = field(default_factory=list)
    """Each with its line as text, which takes a fraction of a dict's memory."""
    steps_taken: int = 0
    events: list[Event] = field(default_factory=list)
    current: CurrentEvents = field(default_factory=CurrentEvents)
    samples: list[LogLine] = field(default_factory=list)
    usage: dict[str, dict[str, float]] = field(default_factory=dict)
    """By node, its latest figures, until they are delivered."""
    results: list[ResultFiles] = field(default_factory=list)
    """They come with the last message, so that no upload holds up a metric."""
    training: bool = False
    """Whether this driver has begun an attempt, and is not only delivering what is missing."""
    closing: bool = False

    def add(self, message: LogLine) -> None:
        if "cut_back" in message:
            self._cut_back(message["cut_back"])
        for step in message.get("steps", []):
            self.steps.append((step["step"], json.dumps(step)))
            self.samples += [{"step": step["step"], **row} for row in step.get("samples", [])]
        if message.get("steps") and self.samples:  # the table is uploaded whole, and every step may add to it
            since = self.steps[-1][0] - _STEPS_OF_TRAINING_SAMPLES
            self.samples = [
                row
                for row in self.samples
                if row["step"] > since or not str(row.get("set")).startswith("train/")
            ]
        events = [event_from(line) for line in message.get("events", [])]
        self.events += events
        self.current.add(events)
        self.usage |= message.get("usage", {})
        self.results = [ResultFiles(*one) for one in message.get("results", [])]
        self.training = message.get("training", self.training)
        self.closing = "close" in message

    def take_steps(self) -> list[LogLine]:
        """The steps that are new since the last call. A step that was redone comes again."""
        new, self.steps_taken = self.steps[self.steps_taken :], len(self.steps)
        return [json.loads(line) for _, line in new]

    def _cut_back(self, step: int) -> None:
        while self.steps and self.steps[-1][0] > step:
            self.steps.pop()
        self.steps_taken = min(self.steps_taken, len(self.steps))
        self.samples = [row for row in self.samples if row["step"] <= step]


def scalars(step: LogLine) -> dict[str, float]:
    """The numbers of a step's line that are worth a chart."""
    numbers = {key: value for key, value in step.items() if isinstance(value, int | float)}
    return {key: value for key, value in numbers.items() if key not in ("step", "time")}
