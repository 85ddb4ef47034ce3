"""One group of workers, from the driver's order until it ends, fails or hangs."""

from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass, field

from rayft.checkpoint.manifest import ShardCollector
from rayft.engine.job import Planned
from rayft.host import ProcessState
from rayft.launch.messages import GroupFailed, LastHeartbeat, Requests, Worker
from rayft.launch.policy.failures import Failure, Kind, RootCause, failure_of_dead_worker, failure_of_group
from rayft.launch.policy.roster import Node, Roster
from rayft.launch.policy.silence import LONGEST_SILENCE_S, Patience, Silence

_LEAST_SILENCE_S = 8.0
_LEAST_SILENCE_WHILE_LOADING_S = 30.0  # an import can hold the interpreter, and with it the heartbeat
_LEAST_STALL_S = 60.0
_STEPS_TO_KNOW_THE_PACE = 3
_FIRST_STEPS_S = 1800.0  # they may compile, and the first read may be slow
# How long work of each kind may show no progress. Where the pace is known, it is also ten steps at least.
_STALL_S = {"loading": 7200.0, "save": 3600.0, "evaluation": 600.0, "data": 300.0, "done": 60.0}
_STALL_S["long step"] = _FIRST_STEPS_S  # its example is far longer than those that set the pace
_STALL_S["sampling"] = _STALL_S["evaluation"]
_BLAME: dict[str, Kind] = dict.fromkeys(("step", "long step", "evaluation", "sampling"), "stalled")
_BLAME["done"] = "ray"
_WORK = {
    "loading": "loading the model",
    "save": "saving",
    "evaluation": "evaluating",
    "sampling": "sampling",
    "data": "waiting for data",
    "done": "ending",
    "step": "in a step",
    "long step": "in a step with a long example",
}

_WAIT_FOR_ECHOES_S = 0.3
_WAIT_FOR_REPORT_S = 2.0
_WAIT_FOR_AGENTS_S = 5.0


class HangDetector:
    """Tells a hung group from a slow one. Heartbeats come from a thread, so slow work does not stop them.

    A group that beats but has stopped moving is judged by what it is doing: in a step, by the steps' pace.
    """

    def __init__(self, last_start_s: float | None = None, patience: Patience | None = None) -> None:
        self._silence_while_loading_s = max(_LEAST_SILENCE_WHILE_LOADING_S, last_start_s or LONGEST_SILENCE_S)
        # Loading has a longer limit, so a pause in it says nothing of what a step should be allowed.
        self._patience, self._patience_to_step = Patience(), patience or Patience()
        self._silences: dict[int, Silence] = defaultdict(lambda: Silence(self._patience))
        self._step_seconds: deque[float] = deque(maxlen=100)

    def observe(self, step_s: float) -> None:
        if not self._step_seconds:
            self._patience = self._patience_to_step
            self._silences.clear()
        self._step_seconds.append(step_s)

    def hear(self, heartbeats: Mapping[int, LastHeartbeat], states: Mapping[int, ProcessState]) -> None:
        """Call it after a failure too: a worker that then beats again shows a false alarm."""
        for rank, heartbeat in heartbeats.items():
            self._silences[rank].hear(heartbeat.silent_s, states.get(rank, "idle"))

    def failures(self, heartbeats: Mapping[int, LastHeartbeat]) -> list[Failure]:
        """Judge the heartbeats that were last heard."""
        slowest = max(self._step_seconds, default=None)
        limit = self._silence_while_loading_s
        if slowest is not None:
            limit = min(max(_LEAST_SILENCE_S, 3 * slowest), LONGEST_SILENCE_S)
        frozen = [
            Failure(rank, "frozen", _frozen_text(passed, self._silences[rank].state), heartbeat.step)
            for rank, heartbeat in heartbeats.items()
            if heartbeat.activity != "done" and (passed := self._silences[rank].passed_limit(limit))
        ]
        if frozen or not heartbeats:
            return frozen
        knows_pace = len(self._step_seconds) >= _STEPS_TO_KNOW_THE_PACE
        limits = _STALL_S | (
            {"step": _LEAST_STALL_S} if knows_pace else dict.fromkeys(("step", "evaluation"), _FIRST_STEPS_S)
        )
        if slowest is None:
            limits["data"] = _FIRST_STEPS_S
        activity = max((heartbeat.activity for heartbeat in heartbeats.values()), key=limits.__getitem__)
        limit = max(limits[activity], 10 * (slowest or 0))
        # A rank that froze as it was ending no longer counts its idle time.
        idle_s = min(one.idle_s + one.silent_s * (one.activity == "done") for one in heartbeats.values())
        if idle_s <= limit:
            return []
        text = f"No worker has made progress for {limit:.0f} s while {_WORK[activity]}."
        return [
            Failure(
                None,
                _BLAME.get(activity, "storage"),
                text,
                min(heartbeat.step for heartbeat in heartbeats.values()),
            )
        ]


@dataclass
class WorkerGroup:
    number: int
    chosen: dict[str, int]  # workers by node id
    names: dict[str, str]  # of those nodes
    step: int  # the last one logged
    hangs: HangDetector
    ordered: float
    workers: list[Worker] = field(default_factory=list)
    placed: float | None = None
    planned: Planned | None = None
    stepping_since: float | None = None
    step_s: float | None = None  # a running mean
    parts: ShardCollector = field(default_factory=ShardCollector)
    keepers: set[int] = field(default_factory=set)  # ranks that hold the whole trained state
    declined: set[tuple[int, int]] = field(default_factory=set)  # ranks, each with a step that it cannot save
    requests: Requests = Requests()
    stop_cause: str | None = None
    ended: dict[int, object] = field(default_factory=dict)  # outcomes by rank
    failures: list[Failure] = field(default_factory=list)
    broke: GroupFailed | None = None
    failed: float | None = None  # when the first sign came
    cause: RootCause | None = None
    is_ended: bool = False  # its workers have been told to go
    is_confirmed: bool | None = None

    @property
    def size(self) -> int:
        return sum(self.chosen.values())

    @property
    def outcome(self) -> object:
        return self.ended[0] if len(self.ended) == self.size else None

    @property
    def is_unplaced(self) -> bool:
        return self.broke is not None and self.broke.unplaced

    def node_of_rank(self) -> dict[int, str]:
        return {worker.rank: self.names[worker.node_id] for worker in self.workers}

    def note_step(self, step: int, seconds: float) -> None:
        self.step = step
        self.step_s = seconds if self.step_s is None else 0.8 * self.step_s + 0.2 * seconds
        self.hangs.observe(seconds)

    def states(self, roster: Roster) -> dict[int, ProcessState]:
        """Return what each rank's process is doing, where its node has said so and is still there."""
        agents = {node.seen.id: node.seen.agent for node in roster.among(self.chosen) if not node.is_away}
        return {
            one.rank: agent.report.states[one.pid]
            for one in self.workers
            if (agent := agents.get(one.node_id)) and agent.report and one.pid in agent.report.states
        }

    def shows_failure(self, roster: Roster) -> bool:
        nodes = roster.among(self.chosen)
        return bool(self.failures or self.broke or len(nodes) < len(self.chosen) or self._dead(nodes))

    def diagnosis(self, roster: Roster, now: float) -> list[Failure] | None:
        """Return the failures that workers and nodes reported, or None while more may come."""
        assert self.failed is not None
        waited_s, nodes = now - self.failed, roster.among(self.chosen)
        answering = [node for node in nodes if not node.is_silent]
        have_answered = all(_report_age_s(node) <= waited_s - _WAIT_FOR_ECHOES_S for node in answering)
        dead = self._dead(answering)
        # Only Ray Train's report tells whether Ray killed a worker for its memory.
        awaits_report = dead and not self.broke and waited_s < _WAIT_FOR_REPORT_S
        if awaits_report or (not have_answered and waited_s < _WAIT_FOR_AGENTS_S):
            return None
        step, report = self.step + 1, self.broke.text if self.broke else ""
        lost = self.chosen.keys() - {node.seen.id for node in answering}
        found = [*self.failures, *dead]
        found += [
            Failure(one.rank, "node lost", "A node was lost.", step)
            for one in self.workers
            if one.node_id in lost
        ]
        if lost and not self.workers:
            found.append(Failure(None, "node lost", "A node was lost as the workers started.", step, report))
        if not found or (self.broke and not dead and all(one.kind == "collective" for one in found)):
            found.append(failure_of_group(step, report, is_unplaced=self.is_unplaced))
        return found

    def _dead(self, nodes: list[Node]) -> list[Failure]:
        found, report = [], self.broke.text if self.broke else ""
        for node in nodes:
            seen = node.seen.agent and node.seen.agent.report
            if seen and seen.dead and seen.watch and seen.watch.number == self.number:
                found += [
                    failure_of_dead_worker(one.rank, self.step + 1, seen.dead[one.pid], report)
                    for one in self.workers
                    if one.node_id == node.seen.id and one.pid in seen.dead and one.rank not in self.ended
                ]
        return found


def _frozen_text(limit_s: float, state: ProcessState) -> str:
    why = ": a signal had stopped its process" if state == "stopped" else ""
    return f"A worker did not respond for {limit_s:.0f} s{why}."


def _report_age_s(node: Node) -> float:
    agent = node.seen.agent
    return agent.report_age_s if agent and agent.report else float("inf")
