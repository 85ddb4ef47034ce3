"""All that supervision can have done. Orders are carried out in turn, before the next observation."""

from dataclasses import dataclass
from typing import Any

from rayft.checkpoint.parts import ShardWritten
from rayft.errors import RayftError
from rayft.launch.messages import Requests, Watch
from rayft.launch.policy.faults.failures import Cause, Failure
from rayft.tracking.log.events import Event, Failed

# For the cluster


@dataclass(frozen=True)
class Prepare:
    """Have the node's agent check it and fetch the model. One is started if there is none."""

    node_id: str


@dataclass(frozen=True)
class Dismiss:
    node_id: str


@dataclass(frozen=True)
class SetWatch:
    node_id: str
    watch: Watch | None


@dataclass(frozen=True)
class Demand:
    """For the autoscaler, which counts all that the cluster has, whoever can use it."""

    wanted: int  # with the nodes that this run leaves out
    held_by_others: int


@dataclass(frozen=True)
class StartGroup:
    """In place of any earlier one."""

    number: int
    workers: dict[str, int]  # by node
    threads: dict[str, int]
    python: str | None
    memory_backoffs: int


@dataclass(frozen=True)
class ReplaceControl:
    """A new mailbox and a new Ray Train controller."""


# For the run


@dataclass(frozen=True)
class LogStep:
    metrics: dict[str, Any]


@dataclass(frozen=True)
class Commit:
    parts: list[ShardWritten]


@dataclass(frozen=True)
class KeepPrecision:
    precision: str


@dataclass(frozen=True)
class Confirm:
    failure: Failure


@dataclass(frozen=True)
class Rewind:
    """The group has ended: go back to the last good checkpoint."""


@dataclass(frozen=True)
class ReportFailure:
    event: Failed
    tracebacks: str


@dataclass(frozen=True)
class GiveUp:
    cause: Cause | RayftError
    reason: str = ""


ClusterOrder = Prepare | Dismiss | SetWatch | Demand | Requests | ReplaceControl
RunOrder = Event | LogStep | Commit | KeepPrecision | Confirm | Rewind | ReportFailure | GiveUp
Order = StartGroup | ClusterOrder | RunOrder
