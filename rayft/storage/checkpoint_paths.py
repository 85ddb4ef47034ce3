"""Where a run's checkpoints, results and samples lie. `tracking` needs it too, without torch."""

import re
from collections.abc import Iterable

from rayft.storage.folder import Folder

MANIFEST = "manifest.json"
CHECKPOINTS = "checkpoints"
RESULTS = "results"
SAMPLES = "samples"
_STEP_FOLDER = re.compile(r"step-(\d+)")


def storage_of(run: Folder) -> str:
    """Return the storage in which the run's folder is now, whatever its record says."""
    return run.uri.rpartition("/")[0] or "/"


def checkpoint_name(step: int) -> str:
    """Return the step's folder, relative to the run's."""
    return f"{CHECKPOINTS}/step-{step:06d}"


def result_name(step: int) -> str:
    """Return the step's folder, relative to the run's."""
    return f"{RESULTS}/step-{step:06d}"


def samples_name(step: int) -> str:
    return f"{SAMPLES}/step-{step:06d}.parquet"


def sampled_steps(run: Folder) -> list[int]:
    """Return the steps whose samples are stored, oldest first."""
    names = (run / SAMPLES).children()
    return steps_named(name.removesuffix(".parquet") for name in names if name.endswith(".parquet"))


def manifest_name(step: int) -> str:
    return f"{checkpoint_name(step)}/{MANIFEST}"


def begun_steps(run: Folder) -> list[int]:
    """Return the steps that have a checkpoint folder, oldest first."""
    return steps_named((run / CHECKPOINTS).children())


def steps_named(folders: Iterable[str]) -> list[int]:
    return sorted(int(match[1]) for name in folders if (match := _STEP_FOLDER.fullmatch(name)))


def committed_steps(run: Folder) -> list[int]:
    """Return the steps whose checkpoint has a manifest, oldest first."""
    return [step for step in begun_steps(run) if run.exists(manifest_name(step))]
