"""What the driver, Ray Train's controller and the workers tell each other, besides the engine's messages."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GroupOrder:
    """The driver's order for a group of workers."""

    number: int
    node_ids: list[str]  # one for each worker
    threads: dict[str, int]  # for each worker of a node
    task: bytes  # a `Task`, serialized so that the mailbox need not import its types
    python: str | None = None  # the command that starts a worker, if not Ray's own


@dataclass(frozen=True)
class NodeReady:
    cores: int
    python: str | None  # the command that starts a worker from its fork server
    forking_failed: bool


@dataclass(frozen=True)
class Worker:
    rank: int
    node_id: str
    pid: int


@dataclass(frozen=True)
class DeadWorker:
    last_words: str  # the end of its error output
    kernel_killed_for_memory: bool = False  # something on its node, since the group started


@dataclass(frozen=True)
class Placed:
    workers: list[Worker]


@dataclass(frozen=True)
class GroupBroke:
    """Ray Train has seen a failure."""

    text: str
    unplaced: bool  # the workers' resources never became free


@dataclass(frozen=True)
class Ended:
    rank: int
    outcome: object  # what its task returned


@dataclass(frozen=True)
class Pulse:
    """A rank's last sign of life."""

    silent_s: float
    idle_s: float  # since its work last moved on
    step: int
    activity: str
