"""A run's checkpoints: committing, finding and removing them. One process does this, for all ranks.

The manifest is written last and removed first, so stopping anywhere leaves each checkpoint whole or absent.
"""

import contextlib
from collections.abc import Mapping

from rayft.checkpoint.manifest import Manifest
from rayft.checkpoint.shards import CheckpointReader
from rayft.config.sections import CheckpointConfig
from rayft.errors import DamagedCheckpointError, Piece, SetupError
from rayft.storage.checkpoint_paths import MANIFEST, begun_steps, checkpoint_name, committed_steps
from rayft.storage.folder import Folder


class CheckpointStore:
    def __init__(self, run: Folder) -> None:
        self._run = run

    def folder(self, step: int) -> Folder:
        return self._run / checkpoint_name(step)

    def steps(self) -> list[int]:
        """The committed steps, oldest first."""
        return committed_steps(self._run)

    def checked(self, step: int) -> Manifest:
        """The manifest, if every file is there at its size. Contents are verified as they are read."""
        folder = self.folder(step)
        manifest = Manifest.decode(folder.read(MANIFEST), f"{folder}/{MANIFEST}")
        if manifest.step != step:
            raise DamagedCheckpointError(f"{folder} holds step {manifest.step}")
        if fault := _first_fault(folder, manifest):
            raise DamagedCheckpointError(fault)
        return manifest

    def confirms(self, step: int, piece: Piece | None) -> bool:
        """Whether the damage that a worker reported shows here too, rather than being its node's trouble."""
        try:
            with CheckpointReader(self.folder(step), self.checked(step)) as reader:
                if piece:
                    reader.verified(*piece)
        except DamagedCheckpointError:
            return True
        return False

    def commit(self, manifest: Manifest) -> None:
        folder = self.folder(manifest.step)
        if fault := _first_fault(folder, manifest):
            raise SetupError(
                f"A worker saved its shard, but for the driver {fault}. Use storage that all nodes share."
            )
        folder.write(MANIFEST, manifest.encode())
        for name in folder.files().keys() - {MANIFEST, *(file.name for file in manifest.files)}:
            folder.delete(name)  # left by a group that died while saving this step

    def remove(self, step: int) -> None:
        self.folder(step).delete(MANIFEST)
        # A network disk may refuse while a killed worker's file is open. The next rewind tries again.
        with contextlib.suppress(OSError):
            self.folder(step).delete_all()

    def prune(self, settings: CheckpointConfig) -> list[int]:
        """Remove what need not be kept, and return those steps. A damaged checkpoint counts for nothing."""
        committed = self.steps()
        eval_losses = {}
        for step in committed:
            try:
                eval_losses[step] = self.checked(step).progress.eval_loss
            except DamagedCheckpointError:
                continue
        kept = steps_to_keep(eval_losses, settings)
        removed = [step for step in committed if step not in kept]
        for step in removed:
            self.remove(step)
        return removed

    def remove_unfinished(self) -> None:
        """Only while no worker is saving."""
        for step in set(begun_steps(self._run)) - set(self.steps()):
            self.remove(step)


def best_step(eval_losses: Mapping[int, float | None]) -> int | None:
    scored = [(loss, step) for step, loss in eval_losses.items() if loss is not None]
    return min(scored)[1] if scored else None


def steps_to_keep(eval_losses: Mapping[int, float | None], settings: CheckpointConfig) -> set[int]:
    best = best_step(eval_losses) if settings.keep_best else None
    return set(sorted(eval_losses)[-settings.keep :]) | (set() if best is None else {best})


def _first_fault(folder: Folder, manifest: Manifest) -> str | None:
    sizes = folder.files()
    for file in manifest.files:
        if file.name not in sizes:
            return f"{folder}/{file.name} is missing"
        if sizes[file.name] != file.size:
            return f"{folder}/{file.name} has {sizes[file.name]:,} bytes instead of {file.size:,}"
    return None
