"""The errors that rayft reports without a traceback. Each message gives the place, cause and remedy."""

import contextlib
import re
from collections.abc import Iterator

Piece = tuple[int, str, int, int]  # of a checkpoint: the shard, the tensor, its first element and their count
# What libraries' errors say, where their types do not.
OUT_OF_MEMORY = re.compile(
    r"out of memory|can(no|')t allocate memory|low on memory|bad_alloc|STATUS_ALLOC_FAILED", re.IGNORECASE
)
LOST_PEER = re.compile(r"\b(gloo|nccl|hccl)|connection (reset|closed) by", re.IGNORECASE)


class RayftError(Exception):
    """Base of every error that rayft raises on purpose."""

    exit_code = 1


class InputError(RayftError):
    """A fault in config, data or environment. Trying again cannot help, so it is never retried."""

    exit_code = 2


class ConfigError(InputError):
    """A setting is unknown, out of range, or at odds with another one or with the stored run."""


class DataError(InputError):
    """A data source cannot be found or read, or one of its rows is unusable."""


class ModelError(InputError):
    """The model cannot be found, or cannot be trained as configured."""


class RewardError(InputError):
    """A reward function raised, took too long, or returned something other than a reward for each sample."""

    start = "The reward function "  # of every message, by which a run's log shows that one ended it


class HubOutageError(ModelError):
    """The hub gave no answer. Where the driver has just had one, a node's is worth waiting for."""


class SetupError(InputError):
    """The machine, the cluster or the storage is not fit for the run."""


class TrainingError(RayftError):
    """Training began and could not go on."""


class NotFiniteError(TrainingError):
    """A step produced NaN or infinity."""

    def __init__(self, what: str, step: int) -> None:
        super().__init__(what, step)
        self.step = step

    def __str__(self) -> str:
        return f"The {self.args[0]} of step {self.step} is not finite, so it was not used."


class DamagedCheckpointError(RayftError):
    """A checkpoint's file is missing, truncated or altered."""

    def __init__(self, message: str, piece: Piece | None = None) -> None:
        super().__init__(message)
        self.piece = piece


class StorageOutageError(RayftError):
    """An object store stopped answering. Not an OSError, so that nobody takes it for a damaged file."""


class Interrupted(RayftError):
    """A signal ended the run."""

    def __init__(self, message: str, signal_number: int = 2) -> None:
        super().__init__(message)
        self.exit_code = 128 + signal_number


class Stop(Exception):
    """Raise it in `on_step` to finish the run at that step. Its text, if any, is recorded as the cause."""


def refuse_a_later_format(place: object, kind: str, version: int, known: int) -> None:
    if version > known:
        raise SetupError(
            f"{place} has {kind} format {version}, and this rayft reads up to {known}. Upgrade rayft."
        )


@contextlib.contextmanager
def storage_errors(action: str) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise SetupError(
            f"Cannot {action}: {error}. Check the path, its permissions and the space."
        ) from None


@contextlib.contextmanager
def damage_explained() -> Iterator[None]:
    """Give a damaged checkpoint's error its remedy. A changed byte shows only when it is read."""
    try:
        yield
    except DamagedCheckpointError as error:
        raise SetupError(f"{error}. Choose another with --step; rayft status lists the kept steps.") from None
