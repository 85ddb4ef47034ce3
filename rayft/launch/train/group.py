"""One group of workers, from the driver's order until it ends or fails."""

import time
from dataclasses import dataclass, field

from rayft.checkpoint.parts import PartCollector
from rayft.engine.job import Planned
from rayft.launch.policy.failures import Failure, failure_of_dead_worker
from rayft.launch.policy.hangs import HangWatch
from rayft.launch.messages import DeadWorker, GroupBroke, Worker

_POLLS_PER_STEP, LONGEST_PAUSE_S = 5, 2.0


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
    ended: dict[int, str] = field(default_factory=dict)  # outcomes by rank
    stop_cause: str | None = None
    failures: list[Failure] = field(default_factory=list)
    broke: GroupBroke | None = None
    parts: PartCollector = field(default_factory=PartCollector)

    @property
    def size(self) -> int:
        return sum(self.chosen.values())

    @property
    def outcome(self) -> str | None:
        return self.ended[0] if len(self.ended) == self.size else None

    @property
    def pause_s(self) -> float:
        """Between two polls, while all is well. On a CPU each of them takes time from training."""
        is_calm = not (self.stop_cause or self.failures or self.broke or self.ended)
        return min((self.step_s or 0) / _POLLS_PER_STEP, LONGEST_PAUSE_S) if is_calm else 0.0

    def node_of_rank(self) -> dict[int, str]:
        return {worker.rank: self.names[worker.node_id] for worker in self.workers}

    def note_step(self, step: int, seconds: float) -> None:
        self.step = step
        self.step_s = seconds if self.step_s is None else 0.8 * self.step_s + 0.2 * seconds
        self.hangs.observe(seconds)

    def diagnosed(self, dead: dict[str, dict[int, DeadWorker]]) -> list[Failure]:
        """What the workers reported, and what the nodes say of those that could not. Never empty."""
        step, found = self.step + 1, list(self.failures)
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
