"""The cluster's nodes as the driver sees them. It asks each node itself: Ray takes long to call one dead."""

import contextlib
import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

import ray

from rayft.config.sections import Config
from rayft.environment.checks import environment
from rayft.environment.ray_cluster import live_nodes
from rayft.errors import RayftError, SetupError
from rayft.launch.cluster.node_agent import NodeAgent
from rayft.launch.fork.starting import new_server_name
from rayft.launch.messages import DeadWorker, NodeReady, Worker
from rayft.launch.policy.sizing import takes_one_worker_a_node, worker_resource
from rayft.launch.private_ray.core import autoscaler_limits, available_by_node, draining_node_ids

# With one of these a job's runtime environment decides how its workers start. A local cluster's does.
_OWN_WAYS_TO_START = ("py_executable", "container", "image_uri", "_nsight", "_rocprof_sys")
_ANSWER_S = 2.0
_FLAP_S = 300.0  # a node that leaves this soon after it came has flapped
_FLAPS_REMEMBERED_S = 1800.0
_SECOND_CHANCE_S = 60.0
_FIRST_BAN_S = 600.0
_MOST_AGENT_DEATHS = 3


@dataclass
class Node:
    id: str
    name: str
    cpus: float
    capacity: int
    late: bool  # it joined after the run began
    seen: float = field(default_factory=time.monotonic)
    taken_by_others: int = 0
    draining: bool = False
    agent: Any = None
    question: Any = None  # the agent's unanswered call
    cores: int = 0  # known once it is prepared
    python: str | None = None  # the command that starts a worker from its fork server
    forking_failed: bool = False
    agent_deaths: int = 0  # since one was last ready
    suspect: bool = False  # it failed to answer, and has not answered since
    fault: RayftError | None = None
    fault_found: float = 0.0
    bans: int = 0
    banned_until: float = 0.0

    @property
    def wanted(self) -> bool:
        return not (self.draining or self.fault or time.monotonic() < self.banned_until)

    @property
    def usable(self) -> bool:
        return self.wanted and bool(self.cores) and not self.suspect


class NodePool:
    def __init__(self, config: Config, shared_file: tuple[str, str] | None = None) -> None:
        """`shared_file` is a folder and a file in it. A node that does not see it is unfit."""
        resources = {**ray.cluster_resources(), **autoscaler_limits()}
        self.resource = worker_resource(resources)
        self.most = resources.get(self.resource, 0)
        self.nodes: dict[str, Node] = {}
        self._config = config
        self._preparation = (environment(), shared_file)
        self._flaps: list[float] = []
        self._begun = False
        job_environment = ray.get_runtime_context().runtime_env
        forks = self.resource != "HPU" and not any(map(job_environment.get, _OWN_WAYS_TO_START))
        self._server_name = new_server_name() if forks else None
        self._one_per_node = takes_one_worker_a_node(config, self.resource)

    def refresh(self, *, recruit: bool = True) -> list[Node]:
        """Returns the nodes that have just been found unfit."""
        listed = {node.id: node for node in live_nodes()}
        for gone in self.nodes.keys() - listed.keys():
            node = self.nodes.pop(gone)
            if node.late and time.monotonic() - node.seen < _FLAP_S:
                self._flaps.append(time.monotonic())
        for new in listed.values():
            if new.id not in self.nodes and (capacity := int(new.resources.get(self.resource, 0))):
                self.nodes[new.id] = Node(new.id, new.name, new.cpus or 1, capacity, self._begun)
        self._begun = True
        draining = draining_node_ids()
        for node in self.nodes.values():
            node.draining = node.id in draining
            if time.monotonic() - node.fault_found > _SECOND_CHANCE_S:  # a download may work next time
                node.fault = None
            if recruit and node.wanted and node.agent is None:
                self._recruit(node)
        return [node for node in self.nodes.values() if self._listen(node)]

    def slots(self, nodes: Iterable[Node]) -> dict[str, int]:
        free = {node.id: node.capacity - node.taken_by_others for node in nodes}
        return {node_id: min(count, 1) if self._one_per_node else count for node_id, count in free.items()}

    def note_other_jobs(self, ours: dict[str, int]) -> None:
        available = available_by_node()
        for node in self.nodes.values():
            free = int(available.get(node.id, {}).get(self.resource, 0)) + ours.get(node.id, 0)
            node.taken_by_others = max(0, node.capacity - free)

    def threads(self, chosen: dict[str, int]) -> dict[str, int]:
        cores = {node_id: min(int(self.nodes[node_id].cpus), self.nodes[node_id].cores) for node_id in chosen}
        return {node_id: max(1, cores[node_id] // count) for node_id, count in chosen.items()}

    def python(self, chosen: dict[str, int]) -> str | None:
        """Ray Train starts a whole group by one command, so the nodes must agree on it."""
        commands = {self.nodes[node_id].python for node_id in chosen}
        return commands.pop() if len(commands) == 1 else None

    def recent_flaps(self) -> int:
        return sum(time.monotonic() - when < _FLAPS_REMEMBERED_S for when in self._flaps)

    def ban(self, node: Node) -> float:
        seconds = float(_FIRST_BAN_S * 2**node.bans)
        node.bans, node.banned_until = node.bans + 1, time.monotonic() + seconds
        return seconds

    def watch(self, workers: list[Worker]) -> None:
        for node in self._with_agents({worker.node_id for worker in workers}):
            node.agent.watch.remote([worker.pid for worker in workers if worker.node_id == node.id])

    def dead_workers(self, node_ids: Collection[str]) -> dict[str, dict[int, DeadWorker]]:
        """By node, for those that answer. The others are not used until they do."""
        asked = {node.id: node.agent.dead_workers.remote() for node in self._with_agents(node_ids)}
        _wait_for_answers(list(asked.values()))
        answers = {}
        for node_id, question in asked.items():
            try:
                answers[node_id] = ray.get(question, timeout=0)
            except ray.exceptions.RayError:
                self.nodes[node_id].suspect, self.nodes[node_id].question = True, question
        return answers

    def end_workers(self, node_ids: Collection[str]) -> None:
        asked = {node.id: node.agent.end_workers.remote() for node in self._with_agents(node_ids)}
        _wait_for_answers([call for node_id, call in asked.items() if not self.nodes[node_id].suspect])

    def dismiss(self, nodes: Iterable[Node]) -> None:
        """An agent would keep a node from draining, or from being scaled down."""
        for node in nodes:
            if node.agent is not None:
                with contextlib.suppress(ray.exceptions.RayError):
                    ray.kill(node.agent)
            node.agent, node.question, node.cores = None, None, 0

    def close(self) -> None:
        self.dismiss(self.nodes.values())

    def _with_agents(self, node_ids: Collection[str]) -> list[Node]:
        return [node for node in self.nodes.values() if node.id in node_ids and node.agent is not None]

    def _recruit(self, node: Node) -> None:
        # The strategy takes it out of a placement group that the driver is in, as a Ray Tune trial is.
        options = {
            "num_cpus": 0,
            "label_selector": {"ray.io/node-id": node.id},
            "scheduling_strategy": "DEFAULT",
        }
        node.agent = ray.remote(**options)(NodeAgent).remote()
        if self._server_name:
            node.agent.start_importing.remote(self._server_name, self._config.parallel.strategy, node.id)
        node.question = node.agent.prepare.remote(self._config, node.name, *self._preparation)

    def _listen(self, node: Node) -> bool:
        if node.question is None or not ray.wait([node.question], timeout=0)[0]:
            return False
        question, node.question = node.question, None
        try:
            answer = ray.get(question)
        except ray.exceptions.RayTaskError as error:
            answer = RayftError(f"Node {node.name} could not be made ready: {error.cause!r}")
        except ray.exceptions.RayError as error:
            self.dismiss([node])  # the agent died; a new one is tried while Ray lists the node
            node.agent_deaths += 1
            if node.agent_deaths < _MOST_AGENT_DEATHS:
                return False
            answer = SetupError(
                f"Node {node.name}: rayft cannot start there. Check its packages and its free memory with "
                f"`rayft doctor`. Ray says: {str(error).strip().splitlines()[-1]}"
            )
        node.suspect = False
        if isinstance(answer, RayftError):
            node.fault, node.fault_found = answer, time.monotonic()
        elif isinstance(answer, NodeReady):
            node.cores, node.python = answer.cores, answer.python
            node.forking_failed, node.agent_deaths = answer.forking_failed, 0
        return node.fault is not None


def _wait_for_answers(calls: list[Any]) -> None:
    if calls:
        ray.wait(calls, num_returns=len(calls), timeout=_ANSWER_S)
