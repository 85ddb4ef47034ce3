"""The checks that every run makes, on the driver and on each node. They read metadata and import nothing."""

import platform
from collections.abc import Mapping

from rayft.environment.findings import aligned
from rayft.environment.installed import COMPANIONS, STACK, installed, rayft_itself
from rayft.environment.versions import version_faults
from rayft.errors import SetupError

SAME_IMAGE = "Run every node from one image, or install the same versions on each."
_MOST_FAULTS_SHOWN = 6
# A head without GPUs may lack these, and a rayft that was uploaded as a module knows no version.
_MAY_BE_ABSENT = (*COMPANIONS, "deepspeed", "rayft")


def check_this_machine(strategy: str) -> None:
    """Raise SetupError if the installed packages cannot train with this strategy."""
    errors = [fault for fault in version_faults(strategy) if fault.level == "error"]
    if not errors:
        return
    lines = []
    for fault in errors[:_MOST_FAULTS_SHOWN]:
        lines += [fault.message, *(f"  {line}" for line in fault.remedy.splitlines())]
    more = f"lists {len(errors) - _MOST_FAULTS_SHOWN} more" if errors[_MOST_FAULTS_SHOWN:] else "checks again"
    raise SetupError("\n".join([*lines, f"`rayft doctor` {more}."]))


def environment() -> dict[str, str]:
    """The versions of Python and of the installed packages that matter."""
    packages = [rayft_itself(), *map(installed, (*STACK, *COMPANIONS))]
    return {"python": platform.python_version(), **{item.name: item.version for item in packages if item}}


def check_same_environment(driver: Mapping[str, str], node: Mapping[str, str], node_name: str) -> None:
    """Raise SetupError if two results of `environment` differ in a way that matters."""
    if table := differences({"driver": driver, node_name: node}):
        raise SetupError(f"Node {node_name} has other versions than the driver:\n{table}\n{SAME_IMAGE}")


def differences(environments: Mapping[str, Mapping[str, str]]) -> str:
    """A table with a column for each named environment and a row for each difference, or empty text."""
    names = dict.fromkeys(name for versions in environments.values() for name in versions)
    rows = [
        [name, *(versions.get(name, "missing") for versions in environments.values())]
        for name in names
        if _differ(name, [versions.get(name) for versions in environments.values()])
    ]
    return aligned([["", *environments], *rows]) if rows else ""


def _differ(name: str, versions: list[str | None]) -> bool:
    present = [version for version in versions if version is not None]
    if len(present) < len(versions) and name not in _MAY_BE_ABSENT:
        return True
    if name == "python":
        return len({tuple(version.split(".")[:2]) for version in present}) > 1
    releases, _, builds = zip(*(version.partition("+") for version in present), strict=True)
    return len(set(releases)) > 1 or len(set(builds) - {"", "cpu"}) > 1
