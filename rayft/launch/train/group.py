"""One group of workers, from the driver's order until it ends or fails."""

import time
from dataclasses import dataclass, field

from rayft.checkpoint.parts import PartCollector
from rayft.engine.job import Planned
from rayft.launch.cluster.capacity import STEADY_AFTER_S
from rayft.launch.messages import DeadWorker, GroupBroke, Worker
from rayft.launch.policy.failures import Failure, failure_of_dead_worker
from rayft.launch.policy.hangs import HangWatch


@dataclass
class Group:
    chosen: dict[str, int]  # workers by node id
    names: dict[str, str]  # of those nodes
    step: int  # the last one finished
    hangs: HangWatch
    ordered: float = field(default_factory=time.monotonic)
    planned: Planned | None = None
    stepping_since: float | None = None
    step_s: float | None = None  # a running mean
    workers: list[Worker] = field(default_factory=list)
    ended: dict[int, object] = field(default_factory=dict)  # outcomes by rank
    stop_cause: str | None = None
    failures: list[Failure] = field(default_factory=list)
    hung: list[Failure] = field(default_factory=list)
    broke: GroupBroke | None = None
    parts: PartCollector = field(default_factory=PartCollector)

    @property
    def size(self) -> int:
        return sum(self.chosen.values())

    @property
    def outcome(self) -> object:
        return self.ended[0] if len(self.ended) == self.size else None

    @property
    def is_steady(self) -> bool:
        return self.stepping_since is not None and time.monotonic() - self.stepping_since > STEADY_AFTER_S

    @property
    def is_unplaced(self) -> bool:
        return self.broke is not None and self.broke.unplaced

    def node_of_rank(self) -> dict[int, str]:
        return {worker.rank: self.names[worker.node_id] for worker in self.workers}

    def note_step(self, step: int, seconds: float) -> None:
        self.step = step
        self.step_s = seconds if self.step_s is None else 0.8 * self.step_s + 0.2 * seconds
        self.hangs.observe(seconds)

    def diagnosed(self, dead: dict[str, dict[int, DeadWorker]]) -> list[Failure]:
        """What the workers reported, and what the nodes say of those that could not. Never empty."""
        step, found = self.step + 1, [*self.failures, *self.hung]
        report = self.broke.text if self.broke else ""
        for worker in self.workers:
            if worker.node_id not in dead:
                found.append(Failure(worker.rank, "node lost", "A node was lost.", step))
            elif worker.pid in dead[worker.node_id]:
                found.append(
                    failure_of_dead_worker(worker.rank, step, dead[worker.node_id][worker.pid], report)
                )
        if not self.workers and self.chosen.keys() - dead.keys():
            found.append(Failure(None, "node lost", "A node was lost as the workers started.", step, report))
        last_line = (report.strip().splitlines() or ["no cause was given"])[-1]
        return found or [
            Failure(None, "collective", f"Ray Train lost the workers: {last_line}", step, report)
        ]
