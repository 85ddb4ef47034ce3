"""The cluster's nodes and their agents: what can be seen of them, and doing what supervision orders."""

import contextlib
import dataclasses
import secrets
import time
from typing import Any

import ray

from rayft.config.sections import Config
from rayft.errors import RayftError
from rayft.launch.cluster.fork_server import new_server_name
from rayft.launch.cluster.node_agent import NodeAgent
from rayft.launch.messages import Watch
from rayft.launch.policy.orders import AgentSeen, NodeSeen
from rayft.launch.private_ray.core import at_normal_priority, available_by_node, draining_node_ids
from rayft.packages import environment
from rayft.ray_nodes import live_nodes

# With one of these a job's runtime environment decides how its workers start. A local cluster's does.
_OWN_WAYS_TO_START = ("py_executable", "container", "image_uri", "_nsight", "_rocprof_sys")
_LISTING_S = 0.5
_REPORT_S, _REPORTS_PER_S_OVER_ALL = 0.25, 100
_LAST_WORDS_S, _CLEARING_S = 2.0, 5.0

_LONGEST_LOOK_AWAY_S = 1.0


class Agents:
    def __init__(
        self, config: Config, resource: str, shared_file: tuple[str, str] | None, has_images: bool
    ) -> None:
        """`shared_file` is a folder and a file in it. A node that does not see it is unfit."""
        self.weight_cache = secrets.token_hex(8)
        self._config, self._resource = config, resource
        self._preparation = (environment(), shared_file, has_images)
        job_environment = ray.get_runtime_context().runtime_env
        forks = resource != "HPU" and not any(map(job_environment.get, _OWN_WAYS_TO_START))
        self._server_name = new_server_name() if forks else None
        self._nodes: dict[str, NodeSeen] = {}
        self._listed = 0.0
        self._agents: dict[str, _Agent] = {}
        self._watches: dict[str, Watch | None] = {}  # they outlive an agent

    def look(self) -> list[NodeSeen]:
        if time.monotonic() - self._listed > _LISTING_S:
            self._list_nodes()
        interval_s = max(_REPORT_S, len(self._agents) / _REPORTS_PER_S_OVER_ALL)
        seen = {key: agent.look(self._watches.get(key), interval_s) for key, agent in self._agents.items()}
        return [dataclasses.replace(node, agent=seen.get(key)) for key, node in self._nodes.items()]

    def prepare(self, node_id: str) -> None:
        if node_id not in self._agents:
            # The strategy takes it out of a placement group that the driver is in, as a Ray Tune trial is.
            actor = ray.remote(
                num_cpus=0,
                label_selector={"ray.io/node-id": node_id},
                scheduling_strategy="DEFAULT",
                max_concurrency=4,  # it reports while it prepares
                runtime_env=at_normal_priority(),
            )(NodeAgent)
            strategy = self._config.parallel.strategy
            self._agents[node_id] = _Agent(
                actor.remote(self._server_name, strategy, node_id, self.weight_cache)
            )
        joins = not self._watches.get(node_id) and any(one and not one.end for one in self._watches.values())
        self._agents[node_id].prepare(
            self._config, self._nodes[node_id].name, self._resource, *self._preparation, joins
        )

    def watch(self, node_id: str, watch: Watch | None) -> None:
        self._watches[node_id] = watch
        if watch and node_id in self._agents:
            self._agents[node_id].ask(watch)

    def dismiss(self, node_id: str) -> None:
        if agent := self._agents.pop(node_id, None):
            agent.dismiss()

    def end_workers(self) -> None:
        """Have the agents end their workers, and wait a moment for that."""
        watches = {key: watch for key, watch in self._watches.items() if watch and key in self._agents}
        _wait_for(
            [
                self._agents[key].actor.report.remote(dataclasses.replace(one, end=True))
                for key, one in watches.items()
            ]
        )

    def close(self) -> None:
        _wait_for([agent.actor.leave.remote() for agent in self._agents.values()], _CLEARING_S)
        while self._agents:
            with contextlib.suppress(ray.exceptions.RayError):
                ray.kill(self._agents.popitem()[1].actor)

    def _list_nodes(self) -> None:
        draining, available = draining_node_ids(), available_by_node()
        listed = {
            node.id: NodeSeen(
                node.id,
                node.name,
                node.cpus or 1,
                capacity,
                int(available.get(node.id, {}).get(self._resource, 0)),
                node.id in draining,
            )
            for node in live_nodes()
            if (capacity := int(node.resources.get(self._resource, 0)))
        }
        for gone in self._nodes.keys() - listed.keys():
            self.dismiss(gone)
            self._watches.pop(gone, None)
        self._nodes, self._listed = listed, time.monotonic()


class _Agent:
    def __init__(self, actor: Any) -> None:
        self.actor = actor
        self._seen = AgentSeen()
        self._preparing: PendingCall | None = None
        self._reporting: PendingCall | None = None
        self._asked = self._report_asked = 0.0
        self._arguments: tuple[Any, ...] = ()

    def prepare(self, *arguments: Any) -> None:
        self._seen.ready, self._arguments = None, arguments
        self._preparing = PendingCall(self.actor.prepare.remote(*arguments))

    def ask(self, watch: Watch | None) -> None:
        self._reporting = PendingCall(self.actor.report.remote(watch), self._seen.silent_s)
        self._asked = self._reporting.asked

    def look(self, watch: Watch | None, interval_s: float) -> AgentSeen:
        seen = self._seen
        try:
            self._hear_report()
            self._hear_preparation()
        except ray.exceptions.ActorUnavailableError:  # its node does not answer, and may yet
            self.ask(watch)
            if seen.ready is None and self._preparing is None:
                self.prepare(*self._arguments)
        except ray.exceptions.RayError as error:
            seen.died = seen.died or last_line(error)
        if self._reporting is None and time.monotonic() - self._asked > interval_s:
            self.ask(watch)
        return dataclasses.replace(seen, report_age_s=time.monotonic() - self._report_asked)

    def dismiss(self) -> None:
        """Let the agent go.

        One that answers removes its node's cache first, and Ray ends it once nothing refers to it.
        """
        with contextlib.suppress(ray.exceptions.RayError):
            if self._preparing or self._seen.died or self._seen.silent_s > _LAST_WORDS_S:
                ray.kill(self.actor)
            else:
                self.actor.leave.remote()

    def _hear_report(self) -> None:
        if question := self._reporting:
            answered, self._seen.silent_s = question.is_answered(), question.silent_s
            if answered:
                self._reporting = None
                self._seen.report = question.answer()
                self._seen.silent_s, self._report_asked = 0.0, question.asked

    def _hear_preparation(self) -> None:
        if (question := self._preparing) and question.is_answered():
            self._preparing = None
            try:
                self._seen.ready = question.answer()
            except ray.exceptions.RayTaskError as error:
                self._seen.ready = RayftError(
                    f"Node {self._arguments[1]} could not be made ready: {error.cause!r}"
                )


def _wait_for(calls: list[Any], seconds: float = _LAST_WORDS_S) -> None:
    if calls:
        ray.wait(calls, num_returns=len(calls), timeout=seconds)


class PendingCall:
    """A call to an actor that may never answer. Nothing waits for it longer than it is told to."""

    def __init__(self, call: Any, silent_s: float = 0.0) -> None:
        self.asked = self._looked = time.monotonic()
        self.silent_s = silent_s  # time in which the driver itself was held up does not count
        self._call = call

    def is_answered(self, wait_s: float = 0.0) -> bool:
        answered = bool(ray.wait([self._call], timeout=wait_s)[0])
        earlier, self._looked = self._looked, time.monotonic()
        self.silent_s += min(self._looked - earlier, _LONGEST_LOOK_AWAY_S)
        return answered

    def answer(self) -> Any:
        """Return the call's result, or raise Ray's error if it failed."""
        return ray.get(self._call, timeout=10)


def last_line(error: Exception) -> str:
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return next((line for line in lines if "low on memory" in line), lines[-1])[:300]
