"""Where a run's checkpoints lie. It is here because `tracking` needs it too, and without torch."""

import re

from rayft.storage.folder import Folder

MANIFEST = "manifest.json"
_ROOT = "checkpoints"
_STEP_FOLDER = re.compile(r"step-(\d+)")


def checkpoint_name(step: int) -> str:
    """Its folder, relative to the run's."""
    return f"{_ROOT}/step-{step:06d}"


def manifest_name(step: int) -> str:
    return f"{checkpoint_name(step)}/{MANIFEST}"


def begun_steps(run: Folder) -> list[int]:
    """Those that have a folder, oldest first."""
    return sorted(
        int(match[1]) for name in (run / _ROOT).children() if (match := _STEP_FOLDER.fullmatch(name))
    )


def committed_steps(run: Folder) -> list[int]:
    """Those that have a manifest, oldest first."""
    return [step for step in begun_steps(run) if run.exists(manifest_name(step))]
