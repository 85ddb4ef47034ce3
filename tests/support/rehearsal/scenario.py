"""What to rehearse, and what comes of it. It imports no torch."""

import math
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Scenario:
    architecture: dict[str, Any]  # as config.json has it
    settings: tuple[str, ...] = ()  # key=value
    gpu: str = "H100"  # as `rayft plan --cluster` names it
    workers: int = 1
    batch_size: int = 4
    length: int = 2048
    shortest: int | None = None  # if given, lengths are spread evenly from here to `length`; not with sharing
    compiles: bool = True  # false: the machine has no C compiler
    probes: bool = True  # false saves time: the check believes in each path without running it


@dataclass(frozen=True)
class Kernel:
    name: str
    line: str  # of the source that launched it
    flops: int
    bytes: int  # read and written


@dataclass
class Step:
    kernels: list[Kernel] = field(default_factory=list)
    waits: list[str] = field(default_factory=list)  # the lines at which the host waited for the device
    idle_exchanges: list[str] = field(default_factory=list)  # between hosts, while the device had no work
    peak_bytes: int = 0
    peak_line: str = ""


@dataclass(frozen=True)
class Outcome:
    ready: dict[str, Any]  # the choices that the run made
    loading_peak_bytes: int
    step: Step  # the last one, which follows another
    tokens: int  # this worker's, in that step
    planned_bytes: int  # by `rayft plan`
    available_bytes: int

    @property
    def plan_error(self) -> float:
        return self.planned_bytes / self.step.peak_bytes - 1

    def launched(self, name: str) -> list[Kernel]:
        return [kernel for kernel in self.step.kernels if name in kernel.name]


def node_sizes(workers: int) -> tuple[int, ...]:
    return tuple(min(8, workers - 8 * node) for node in range(math.ceil(workers / 8)))
