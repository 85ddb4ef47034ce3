"""All that supervision is told about the world, at one moment."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from rayft.checkpoint.manifest import Progress
from rayft.errors import RayftError
from rayft.launch.messages import NodeReady, NodeReport, Pulse


@dataclass(slots=True)
class AgentSeen:
    silent_s: float = 0.0  # for how long a question has gone unanswered
    ready: NodeReady | RayftError | None = None  # None while it prepares its node
    report: NodeReport | None = None
    report_age_s: float = 0.0  # since that report was asked for
    died: str | None = None  # what Ray says of its end


@dataclass(slots=True)
class NodeSeen:
    id: str
    name: str
    cpus: float
    capacity: int  # of what a worker takes one of
    free: int
    draining: bool = False
    agent: AgentSeen | None = None


@dataclass(slots=True)
class ClusterSeen:
    nodes: Sequence[NodeSeen]
    messages: Sequence[object] = ()  # about the latest group
    pulses: Mapping[int, Pulse] = field(default_factory=dict)  # by rank
    control_fault: str | None = None  # the mailbox or Ray Train's controller has died or frozen
    limit: float = math.inf  # the autoscaler has refused to bring more


@dataclass(slots=True)
class RunSeen:
    saved: Progress  # of the last checkpoint
    has_arrived: bool = False  # that is where training should end
    signal: str | None = None  # in words
    must_hurry: bool = False  # a kill may follow the signal
    is_impatient: bool = False
    answers: Sequence[object] = ()  # to orders


@dataclass(frozen=True)
class Confirmed:
    """Whether the driver, trying for itself, met the fault that a worker reported."""

    is_true: bool


@dataclass(frozen=True)
class ShardsUnseen:
    """A commit failed, because these shards are not where the driver looks."""

    indexes: list[int]
    text: str
