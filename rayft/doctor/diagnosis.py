"""Doctor's checks in their order: each machine alone, then all of them together."""

import contextlib
import dataclasses
import secrets
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from rayft.doctor.checks import folders_to_create
from rayft.doctor.machine import (
    CheckSettings,
    check_versions,
    examine,
    free_port,
    join_all_reduce,
    use_storage,
)
from rayft.errors import SetupError
from rayft.host import nvidia_gpus
from rayft.packages import SAME_IMAGE, Finding, differences, environment
from rayft.ray_nodes import ListedNode, cluster_address, connected
from rayft.text import counted

_START_TIMEOUT_S = 45

DRIVER = "driver"


class Runner:
    """Runs the checks on this machine, when there is no cluster."""

    def __init__(self, nodes: list[ListedNode]) -> None:
        self.nodes = list(nodes)  # those that still answer
        self.busy: set[ListedNode] = set()  # those whose GPUs another job holds

    def call(self, functions: Mapping[ListedNode, Callable[[], Any]]) -> dict[ListedNode, Any]:
        """Call each node's function there, all at once. A node that fails gives no answer."""
        return {node: function() for node, function in functions.items()}


class _Actor:
    def call(self, function: Callable[[], Any]) -> Any:
        return function()


class ClusterRunner(Runner):
    """Runs the checks on every node, through an actor that holds its GPUs."""

    def __init__(self, nodes: list[ListedNode]) -> None:
        super().__init__(nodes)
        self.findings: list[Finding] = []
        self._actors: dict[ListedNode, Any] = {}

    @contextlib.contextmanager
    def started(self, with_gpus: bool) -> Iterator["ClusterRunner"]:
        import ray

        try:
            silent = self._start({node: node.gpus if with_gpus else 0 for node in self.nodes})
            # An actor waits for GPUs that a running job holds. Leave them to it, and check the rest.
            self.busy = {node for node in silent if node.gpus}
            silent = [node for node in silent if not node.gpus] + self._start(dict.fromkeys(self.busy, 0))
            for node in silent:
                self._lose(node, f"no worker started within {_START_TIMEOUT_S} s")
            yield self
        finally:
            for actor in self._actors.values():
                ray.kill(actor)

    def _start(self, gpus: Mapping[ListedNode, int]) -> list[ListedNode]:
        """Start an actor on each node, and return the nodes on which none came up in time."""
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        for node, count in gpus.items():
            there = NodeAffinitySchedulingStrategy(node.id, soft=False)
            actor = ray.remote(_Actor).options(num_cpus=0, num_gpus=count, scheduling_strategy=there)
            self._actors[node] = actor.remote()
        greetings = {self._actors[node].call.remote(environment): node for node in gpus}
        _, late = ray.wait(list(greetings), num_returns=len(greetings), timeout=_START_TIMEOUT_S)
        for greeting in late:
            ray.kill(self._actors.pop(greetings[greeting]))
        return [greetings[greeting] for greeting in late]

    def call(self, functions: Mapping[ListedNode, Callable[[], Any]]) -> dict[ListedNode, Any]:
        import ray

        calls = {
            node: self._actors[node].call.remote(one) for node, one in functions.items() if node in self.nodes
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


@dataclass(frozen=True)
class Diagnosis:
    findings: list[Finding]
    environments: dict[str, dict[str, str]]  # by node, the driver first

    @property
    def healthy(self) -> bool:
        return all(finding.level != "error" for finding in self.findings)


def diagnose(settings: CheckSettings) -> Diagnosis:
    environments = {DRIVER: environment()}
    here = Runner([ListedNode("", "", "127.0.0.1", cpus=1, gpus=len(nvidia_gpus()))])
    if not (address := cluster_address()):
        return Diagnosis(_merged(_examine(here, settings)), environments)
    findings = [_on(DRIVER, finding) for finding in check_versions(settings)]
    try:
        with connected(address) as nodes, ClusterRunner(nodes).started(not settings.packages_only) as runner:
            size = f"{counted(len(nodes), 'node')} and {counted(sum(node.gpus for node in nodes), 'GPU')}"
            findings.insert(0, Finding("cluster", "ok", f"{size} at {address}."))
            answers = runner.call(dict.fromkeys(runner.nodes, environment))
            environments |= {node.name: versions for node, versions in answers.items()}
            findings += [_sameness(environments), *_examine(runner, settings), *runner.findings]
    except SetupError as error:
        message, _, remedy = str(error).partition("\n")
        findings = [*_examine(here, settings), Finding("cluster", "error", message, remedy)]
    return Diagnosis(_merged(findings), environments)


def _examine(runner: Runner, settings: CheckSettings) -> list[Finding]:
    alone = runner.call({node: partial(examine, settings, node not in runner.busy) for node in runner.nodes})
    findings = list(_located(alone))
    if settings.packages_only:
        return findings
    message = "Another job holds the GPUs, so they were not tried."
    findings += [Finding("accelerator", "warning", message, nodes=(node.name,)) for node in runner.busy]
    if settings.storage:
        findings += _storage(runner, settings.storage)
    # A rank that cannot start would leave the others waiting.
    if any(item.level != "ok" and item.check in ("accelerator", "step") for item in findings):
        several = len(runner.nodes) > 1
        return findings + [Finding("all-reduce", "skipped", "Needs a working step on every node.")] * several
    return findings + _all_reduce(runner)


def _storage(runner: Runner, storage: str) -> list[Finding]:
    use = partial(use_storage, storage=storage, marks=f".rayft-doctor-{secrets.token_hex(4)}")
    new_folders = runner.call(dict.fromkeys(runner.nodes, partial(folders_to_create, storage)))
    numbers = {node: number for number, node in enumerate(runner.nodes)}
    write = partial(use, "Writing to", "leave_mark")
    faults = runner.call({node: partial(write, machine=number) for node, number in numbers.items()})
    writers = [node for node, found in faults.items() if not found]
    look = partial(use, "Reading from", "read_marks", machines=[numbers[node] for node in writers])
    read = runner.call(dict.fromkeys(writers, look))
    remove, removed = partial(use, "Deleting from", "remove_marks"), dict[ListedNode, Any]()
    # One goes first: on a network disk, deleting the same files at once fails with stale handles.
    for nodes in (writers[:1], writers[1:]):
        removed |= runner.call({node: partial(remove, new_folders=new_folders[node]) for node in nodes})
    return [*_located(faults), *_located(read), *_located(removed)]


def _all_reduce(runner: Runner) -> list[Finding]:
    """Try an all-reduce among the nodes that a run would put workers on."""
    nodes = [node for node in runner.nodes if node.gpus] or [node for node in runner.nodes if node.cpus]
    gpus = {node: node.gpus for node in nodes}
    ranks = sum(count or 1 for count in gpus.values())
    if ranks < 2:
        return []
    first = next(iter(gpus))
    if not (ports := runner.call({first: free_port})):
        return []
    address = f"[{first.ip}]:{ports[first]}" if ":" in first.ip else f"{first.ip}:{ports[first]}"
    joins, rank = {}, 0
    for node, count in gpus.items():
        joins[node] = partial(join_all_reduce, address, rank, ranks, count, len(gpus))
        rank += count or 1
    return [
        dataclasses.replace(item, nodes=()) if (item.check, item.level) == ("all-reduce", "ok") else item
        for item in _located(runner.call(joins))
    ]


def _sameness(environments: Mapping[str, dict[str, str]]) -> Finding:
    groups: dict[tuple[tuple[str, str], ...], list[str]] = {}
    for name, versions in environments.items():
        groups.setdefault(tuple(versions.items()), []).append(name)
    columns = {
        names[0] + (f" and {len(names) - 1} more" if names[1:] else ""): dict(versions)
        for versions, names in groups.items()
    }
    if table := differences(columns):
        return Finding("same", "error", f"The nodes have different versions:\n{table}", SAME_IMAGE)
    return Finding("same", "ok", "The driver and all nodes have the same Python and packages.")


def _located(answers: Mapping[ListedNode, list[Finding]]) -> Iterator[Finding]:
    return (_on(node.name, finding) for node, findings in answers.items() for finding in findings)


def _on(node_name: str, finding: Finding) -> Finding:
    return dataclasses.replace(finding, nodes=(node_name,)) if node_name else finding


def _merged(findings: list[Finding]) -> list[Finding]:
    """Return each finding once, with all the nodes that share it."""
    nodes: dict[Finding, dict[str, None]] = {}
    for finding in findings:
        nodes.setdefault(dataclasses.replace(finding, nodes=()), {}).update(dict.fromkeys(finding.nodes))
    return [dataclasses.replace(finding, nodes=tuple(names)) for finding, names in nodes.items()]
