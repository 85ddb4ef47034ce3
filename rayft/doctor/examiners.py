"""The machines under examination, behind one way to call them: this one, or an actor on each node."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from rayft.doctor.machine import Machine, Subject
from rayft.environment.findings import Finding
from rayft.environment.nvidia import nvidia_gpus
from rayft.environment.ray_cluster import ListedNode

_START_TIMEOUT_S = 45


class ThisMachine:
    def __init__(self, subject: Subject) -> None:
        self._machine = Machine(subject)
        self.nodes = [ListedNode("", "", "127.0.0.1", cpus=1, gpus=len(nvidia_gpus()))]
        self.busy: set[ListedNode] = set()

    def call(self, method: str, arguments: Mapping[ListedNode, tuple[Any, ...]]) -> dict[ListedNode, Any]:
        return {node: getattr(self._machine, method)(*values) for node, values in arguments.items()}


class EveryNode:
    def __init__(self) -> None:
        self.nodes: list[ListedNode] = []  # those that still answer
        self.busy: set[ListedNode] = set()  # those whose GPUs another job holds
        self.findings: list[Finding] = []
        self._actors: dict[ListedNode, Any] = {}

    @contextlib.contextmanager
    def started(self, nodes: list[ListedNode], subject: Subject) -> Iterator[None]:
        import ray

        self.nodes = list(nodes)
        try:
            silent = self._start({node: 0 if subject.packages_only else node.gpus for node in nodes}, subject)
            # An actor waits for GPUs that a running job holds. Leave them to it, and check the rest.
            self.busy = {node for node in silent if node.gpus}
            silent = [node for node in silent if not node.gpus] + self._start(
                dict.fromkeys(self.busy, 0), subject
            )
            for node in silent:
                self._lose(node, f"no worker started within {_START_TIMEOUT_S} s")
            yield
        finally:
            for actor in self._actors.values():
                ray.kill(actor)

    def _start(self, gpus: Mapping[ListedNode, int], subject: Subject) -> list[ListedNode]:
        """Returns the nodes on which no actor came up in time."""
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        for node, count in gpus.items():
            there = NodeAffinitySchedulingStrategy(node.id, soft=False)
            actor = ray.remote(Machine).options(num_cpus=0, num_gpus=count, scheduling_strategy=there)
            self._actors[node] = actor.remote(subject)
        greetings = {self._actors[node].environment.remote(): node for node in gpus}
        _, late = ray.wait(list(greetings), num_returns=len(greetings), timeout=_START_TIMEOUT_S)
        for greeting in late:
            ray.kill(self._actors.pop(greetings[greeting]))
        return [greetings[greeting] for greeting in late]

    def call(self, method: str, arguments: Mapping[ListedNode, tuple[Any, ...]]) -> dict[ListedNode, Any]:
        """Call a method of Machine on these nodes at once. A node that fails is left out of the answer."""
        import ray

        calls = {
            node: getattr(self._actors[node], method).remote(*values)
            for node, values in arguments.items()
            if node in self.nodes
        }
        answers = {}
        for node, call in calls.items():
            try:
                answers[node] = ray.get(call)
            except ray.exceptions.RayError as error:
                self._lose(node, (str(error).strip().splitlines() or [type(error).__name__])[-1])
        return answers

    def _lose(self, node: ListedNode, cause: str) -> None:
        self.nodes.remove(node)
        remedy = "Install this version of rayft on the node, and check with `ray status` that it is healthy."
        self.findings.append(
            Finding("cluster", "error", f"Cannot run the checks: {cause}", remedy, (node.name,))
        )


Examiners = ThisMachine | EveryNode
