"""Faults of the storage and of checkpoints, as errors that give the remedy."""

import contextlib
from collections.abc import Iterator

from rayft.errors import DamagedCheckpointError, SetupError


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
    """A changed byte shows only when it is read."""
    try:
        yield
    except DamagedCheckpointError as error:
        raise SetupError(f"{error}. Choose another with --step; rayft status lists the kept steps.") from None
