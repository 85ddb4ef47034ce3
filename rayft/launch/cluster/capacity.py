"""Deciding, from the nodes that are there, when to start a group and when to replace it."""

import time
from collections.abc import Callable

from rayft.config.sections import Config
from rayft.errors import SetupError, TrainingError
from rayft.launch.cluster.nodes import Node, NodePool
from rayft.launch.policy.sizing import choose_nodes, growth_repays, probation_s, worker_range
from rayft.tracking.log.events import Event, Notice, Waiting
from rayft.words import counted

_REFRESH_S = 0.5
_WAIT_FOR_STRAGGLERS_S = 60.0  # at the first start, for nodes that are still fetching the model
STEADY_AFTER_S = 5.0


class Capacity:
    def __init__(self, config: Config, pool: NodePool, tell: Callable[[Event], None]) -> None:
        self.pool = pool
        self.range = worker_range(config)
        # `auto` takes what is there, and asks the autoscaler for nothing more.
        self.wanted = 1 if config.parallel.workers == "auto" else self.range.most
        self._config = config
        self._tell = tell
        self._refreshed = 0.0
        self._short_since: float | None = None
        self._enough_since: float | None = None
        self._waiting_for: str | None = None
        self._started = False
        self._told: set[str] = set()
        # Ray Train holds a group's resources until it starts the next, even after the workers have died.
        self._reserved: dict[str, int] = {}

    def check_at_start(self) -> None:
        self.pool.refresh()
        self.pool.note_other_jobs({})
        workers = self._config.parallel.workers
        if isinstance(workers, int) and workers > self.pool.most:
            raise SetupError(
                f"parallel.workers is {workers}, but the cluster has "
                f"{counted(int(self.pool.most), self.pool.resource)} at most. "
                f"Lower it, add nodes, or write [{workers},{workers}] to wait for them."
            )
        if (idle := self.range.least - self._config.train.batch_size) > 0:
            batch = f"train.batch_size is {self._config.train.batch_size}"
            self._tell(Notice(cause=f"{batch}, so {idle} of {self.range.least} workers will be idle."))

    def refresh(self, chosen: dict[str, int], *, replacing: bool = False, is_steady: bool = False) -> None:
        """`chosen` are the workers of the group that is running, by node."""
        if chosen and time.monotonic() - self._refreshed < _REFRESH_S:
            return
        self._refreshed = time.monotonic()
        full = sum(chosen.values()) >= self.range.most and not replacing
        for node in self.pool.refresh(recruit=not full):
            assert node.fault is not None
            if not self._started:
                raise node.fault
            self._tell_once(f"A new node is not used. {node.fault}")
        spare = [node for node in self.pool.nodes.values() if node.id not in chosen]
        self.pool.dismiss(node for node in spare if full or not node.wanted)
        if is_steady:  # Ray's view lags behind a restart
            self.pool.note_other_jobs(chosen)

    def seconds_short(self) -> float:
        """For how long there have been too few workers to start."""
        return time.monotonic() - self._short_since if self._short_since else 0.0

    def nodes_to_start(self) -> dict[str, int]:
        """Empty while it is better, or necessary, to wait."""
        now, nodes = time.monotonic(), self.pool.nodes.values()
        chosen = self._choose([node for node in nodes if node.usable])
        coming = self._choose([node for node in nodes if node.wanted and not node.suspect])
        if not coming:
            self._wait(sum(self.pool.slots(node for node in nodes if node.usable).values()))
        if not chosen:
            return {}
        self._enough_since = self._enough_since or now
        more_is_coming = sum(coming.values()) > sum(chosen.values())
        if more_is_coming and not self._started and now - self._enough_since < _WAIT_FOR_STRAGGLERS_S:
            return {}
        self._started, self._short_since, self._waiting_for = True, None, None
        self._reserved = chosen
        if slow := [node.name for node in nodes if node.id in chosen and node.forking_failed]:
            self._tell_once(
                f"Workers cannot be forked on node {slow[0]}, so each restart imports the libraries anew. "
                "A library that uses the GPU as it is imported, such as torchao, has that effect."
            )
        return chosen

    def could_not_place(self, chosen: dict[str, int]) -> None:
        """Either a node has gone, or another job has taken its resources."""
        self._reserved = {}
        self.pool.dead_workers(chosen)
        self.pool.note_other_jobs({})

    def draining_node(self, chosen: dict[str, int]) -> str | None:
        nodes = self.pool.nodes.values()
        return next((node.name for node in nodes if node.id in chosen and node.draining), None)

    def reason_to_grow(self, chosen: dict[str, int], seconds_left: float, restart_s: float) -> str | None:
        nodes = self.pool.nodes.values()
        proven_before = time.monotonic() - probation_s(restart_s, self.pool.recent_flaps())
        proven = [node for node in nodes if node.usable and (node.id in chosen or node.seen < proven_before)]
        larger = sum(self._choose(proven).values())
        grow = growth_repays(sum(chosen.values()), larger, seconds_left, restart_s)
        return f"there is room for {larger} workers" if grow else None

    def spare_nodes(self) -> dict[str, Node]:
        """By name, the nodes that the run could each do without."""
        usable = [node for node in self.pool.nodes.values() if node.usable]
        slots = self.pool.slots(usable)
        return {
            node.name: node for node in usable if sum(slots.values()) - slots[node.id] >= self.range.least
        }

    def _tell_once(self, notice: str) -> None:
        if notice not in self._told:
            self._told.add(notice)
            self._tell(Notice(cause=notice))

    def _choose(self, nodes: list[Node]) -> dict[str, int]:
        return choose_nodes(self.pool.slots(nodes), self.range)

    def _wait(self, free: int) -> None:
        now, limit = time.monotonic(), self._config.parallel.max_wait_s
        self._short_since = self._short_since or now
        for node in self.pool.nodes.values():
            node.banned_until = 0.0  # a doubtful node is better than none
        if now - self._short_since > STEADY_AFTER_S:
            self.pool.note_other_jobs(self._reserved)
        lack = f"the run needs {counted(self.range.least, self.pool.resource)} and has {free}"
        if now - self._short_since > limit:
            raise TrainingError(
                f"Gave up after waiting {limit:g} s (parallel.max_wait_s): {lack}. "
                "Add nodes or lower parallel.workers; the same command continues the run."
            )
        if lack != self._waiting_for:
            self._waiting_for = lack
            self._tell(Waiting(cause=f"Waiting up to {limit:g} s for nodes: {lack}."))
