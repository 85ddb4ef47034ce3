"""Where a planned run begins. Training tells the parent's data by its content, and a plan by its settings."""

import contextlib
import dataclasses
import re
from dataclasses import dataclass

from rayft.config.sections import Config
from rayft.errors import ConfigError, InputError
from rayft.run.record import RunRecord, read_record
from rayft.storage.location import open_folder

_CHECKPOINT = re.compile(r"(.+)/checkpoints/step-(\d+)")


@dataclass(frozen=True)
class Beginning:
    step: int = 0
    steps_on_other_data: int = 0
    notice: str | None = None


def beginning_of(config: Config) -> Beginning:
    """The config's paths are absolute."""
    if not (checkpoint := config.train.branch_from):
        return Beginning()
    if not (match := _CHECKPOINT.fullmatch(checkpoint)):
        raise ConfigError(
            f"train.branch_from: {checkpoint} is not a checkpoint. Give one inside its run's folder, "
            "such as runs/default/checkpoints/step-000100."
        )
    step, parent = int(match[2]), _parent(match[1])
    notice = f"The steps and tokens are those after step {step:,} of train.branch_from"
    if parent is None:
        return Beginning(step, step, f"{notice}. That run was not read, and is taken to have other data.")
    if _order(config) != _order(parent.config):
        return Beginning(step, step, f"{notice}, from the first epoch of this data.")
    return Beginning(step, parent.resolved.steps_on_other_data, f"{notice}, at its place in the data.")


def _parent(run: str) -> RunRecord | None:
    """An object store is not asked: a plan is often made far from it, without credentials."""
    with contextlib.suppress(OSError, InputError):
        return None if "://" in run else read_record(open_folder(run))
    return None


def _order(config: Config) -> tuple[object, int]:
    return dataclasses.replace(config.data, eval=None), config.train.batch_size
