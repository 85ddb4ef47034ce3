"""Doctor's examination, in order: each machine alone, then all of them together."""

import dataclasses
import secrets
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from rayft.doctor.examiners import EveryNode, Examiners, ThisMachine
from rayft.doctor.machine import Subject, check_versions
from rayft.environment.checks import SAME_IMAGE, differences, environment
from rayft.environment.findings import Finding
from rayft.environment.ray_cluster import ListedNode, cluster_address, connected
from rayft.errors import SetupError

DRIVER = "driver"


@dataclass(frozen=True)
class Diagnosis:
    findings: list[Finding]
    environments: dict[str, dict[str, str]]  # by node, the driver first

    @property
    def healthy(self) -> bool:
        return all(finding.level != "error" for finding in self.findings)


def diagnose(subject: Subject) -> Diagnosis:
    environments = {DRIVER: environment()}
    if not (address := cluster_address()):
        return Diagnosis(_merged(_examine(ThisMachine(subject), subject)), environments)
    findings = [_on(DRIVER, finding) for finding in check_versions(subject)]
    examiners = EveryNode()
    try:
        with connected(address) as nodes, examiners.started(nodes, subject):
            gpus = sum(node.gpus for node in nodes)
            findings.insert(
                0, Finding("cluster", "ok", f"{len(nodes)} node(s) and {gpus} GPU(s) at {address}.")
            )
            answers = examiners.call("environment", dict.fromkeys(examiners.nodes, ()))
            environments |= {node.name: versions for node, versions in answers.items()}
            findings += [_sameness(environments), *_examine(examiners, subject), *examiners.findings]
    except SetupError as error:
        message, _, remedy = str(error).partition("\n")
        findings = [*_examine(ThisMachine(subject), subject), Finding("cluster", "error", message, remedy)]
    return Diagnosis(_merged(findings), environments)


def _examine(examiners: Examiners, subject: Subject) -> list[Finding]:
    alone = examiners.call("examine", {node: (node not in examiners.busy,) for node in examiners.nodes})
    findings = list(_located(alone))
    if subject.packages_only:
        return findings
    message = "Another job holds the GPUs, so they were not tried."
    findings += [Finding("accelerator", "warning", message, nodes=(node.name,)) for node in examiners.busy]
    if subject.storage:
        findings += _storage(examiners)
    # A rank that cannot start would leave the others waiting.
    if any(item.level != "ok" and item.check in ("accelerator", "step") for item in findings):
        several = len(examiners.nodes) > 1
        return findings + [Finding("all-reduce", "skipped", "Needs a working step on every node.")] * several
    return findings + _all_reduce(examiners)


def _storage(examiners: Examiners) -> list[Finding]:
    marks = f".rayft-doctor-{secrets.token_hex(4)}"
    numbers = {node: number for number, node in enumerate(examiners.nodes)}
    faults = examiners.call("leave_mark", {node: (marks, number) for node, number in numbers.items()})
    writers = [node for node, found in faults.items() if not found]
    read = examiners.call("read_marks", dict.fromkeys(writers, (marks, [numbers[node] for node in writers])))
    # One goes first: on a network disk, deleting the same files at once fails with stale handles.
    removed = examiners.call("remove_marks", dict.fromkeys(writers[:1], (marks,)))
    removed |= examiners.call("remove_marks", dict.fromkeys(writers[1:], (marks,)))
    return [*_located(faults), *_located(read), *_located(removed)]


def _all_reduce(examiners: Examiners) -> list[Finding]:
    """Among the nodes that a run would put workers on."""
    nodes = [node for node in examiners.nodes if node.gpus] or [node for node in examiners.nodes if node.cpus]
    gpus = {node: node.gpus for node in nodes}
    ranks = sum(count or 1 for count in gpus.values())
    if ranks < 2:
        return []
    first = next(iter(gpus))
    if not (ports := examiners.call("free_port", {first: ()})):
        return []
    address = f"[{first.ip}]:{ports[first]}" if ":" in first.ip else f"{first.ip}:{ports[first]}"
    arguments, rank = {}, 0
    for node, count in gpus.items():
        arguments[node] = (address, rank, ranks, count, len(gpus))
        rank += count or 1
    return [
        dataclasses.replace(item, nodes=()) if (item.check, item.level) == ("all-reduce", "ok") else item
        for item in _located(examiners.call("all_reduce", arguments))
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
    """Each finding once, with all the nodes that share it."""
    nodes: dict[Finding, dict[str, None]] = {}
    for finding in findings:
        nodes.setdefault(dataclasses.replace(finding, nodes=()), {}).update(dict.fromkeys(finding.nodes))
    return [dataclasses.replace(finding, nodes=tuple(names)) for finding, names in nodes.items()]
