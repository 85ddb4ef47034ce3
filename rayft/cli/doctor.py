"""`rayft doctor`."""

import dataclasses
import json
import os
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rayft.cli.conventions import ConfigArguments, JsonFlag, errors_as_exit_codes
from rayft.errors import SetupError
from rayft.text import counted, printable, without_secrets

if TYPE_CHECKING:
    from rayft.doctor.diagnosis import Diagnosis
    from rayft.doctor.machine import CheckSettings
    from rayft.packages import Finding

_JSON_VERSION = 1
_MOST_NODES_NAMED = 4
_LEVELS = ("ok", "skipped", "warning", "error")  # the worst last, next to the prompt


def command(
    arguments: ConfigArguments = None,
    as_json: JsonFlag = False,
    packages: Annotated[bool, typer.Option("--packages", help="Check only versions and imports.")] = False,
) -> None:
    """Check this machine, or every node of the cluster at RAY_ADDRESS.

    With a config it also checks the storage, the model and MLflow. Exits with 2 if it finds an error.

    Example: rayft doctor config.yaml storage=s3://bucket/runs
    """
    with errors_as_exit_codes():
        from rayft.doctor.diagnosis import diagnose

        diagnosis = diagnose(dataclasses.replace(_settings(arguments or []), packages_only=packages))
    print(json.dumps(_as_json(diagnosis), indent=2) if as_json else printable("\n".join(_lines(diagnosis))))
    if not diagnosis.healthy:
        raise SystemExit(SetupError.exit_code)


def _settings(arguments: list[str]) -> "CheckSettings":
    from rayft.doctor.machine import CheckSettings

    if not arguments:
        return CheckSettings()
    from rayft.config.loading import UNSET, partial_config
    from rayft.run.directory import lasting_path
    from rayft.tracking.backends.mlflow.address import tracking_uri

    config = partial_config(arguments)
    model = config.model
    is_tracked = config.mlflow.uri or os.environ.get("MLFLOW_TRACKING_URI")
    # Nodes run in other folders, so relative paths are settled here.
    name = str(Path(model.name).absolute()) if os.path.isdir(model.name) else model.name  # noqa: PTH112
    return CheckSettings(
        strategy=config.parallel.strategy,
        precision=model.precision,
        model=None if name == UNSET else name,
        revision=model.revision,
        pretrained=model.pretrained,
        storage=config.storage
        if config.storage.startswith("s3://")
        else lasting_path(config.storage.removeprefix("file://")),
        mlflow_uri=tracking_uri(config) if is_tracked else None,
    )


def _as_json(diagnosis: "Diagnosis") -> dict[str, Any]:
    return {
        "version": _JSON_VERSION,
        "ok": diagnosis.healthy,
        "platform": platform.platform(),
        "environments": diagnosis.environments,
        "findings": [
            dataclasses.asdict(item)
            | {"message": without_secrets(item.message), "remedy": without_secrets(item.remedy)}
            for item in diagnosis.findings
        ],
    }


def _lines(diagnosis: "Diagnosis") -> Iterator[str]:
    shown = set()
    for finding in sorted(diagnosis.findings, key=lambda item: _LEVELS.index(item.level)):
        # Healthy nodes differ in small ways, such as free space. One stands for all; --json has each.
        if finding.level == "ok" and finding.check in shown:
            continue
        shown.add(finding.check)
        alike = [item for item in diagnosis.findings if (item.check, item.level) == (finding.check, "ok")]
        nodes = [name for item in alike for name in item.nodes] if finding.level == "ok" else finding.nodes
        yield from _finding_lines(finding, list(nodes))
    errors = sum(finding.level == "error" for finding in diagnosis.findings)
    yield f"{counted(errors, 'error')}." if errors else "No errors."


def _finding_lines(finding: "Finding", nodes: list[str]) -> Iterator[str]:
    first, *rest = finding.message.splitlines()
    if finding.level in ("ok", "skipped"):
        first += f" [{_counted(nodes)}]" if nodes else ""
    elif nodes:
        more = f" and {len(nodes) - _MOST_NODES_NAMED} more" if nodes[_MOST_NODES_NAMED:] else ""
        rest.append(f"On: {', '.join(nodes[:_MOST_NODES_NAMED])}{more}")
    yield f"{finding.level:<8}{finding.check:<12}{first}"
    for line in (*rest, *(f"Fix: {finding.remedy}".splitlines() if finding.remedy else ())):
        yield " " * 20 + line


def _counted(machines: list[str]) -> str:
    """The driver is no node, and has its own check of versions."""
    from rayft.doctor.diagnosis import DRIVER

    nodes = counted(len(machines) - (DRIVER in machines), "node")
    return machines[0] if len(machines) == 1 else f"the driver and {nodes}" if DRIVER in machines else nodes
