"""A run's checkpoints: committing, finding and removing them. One process does this, for all ranks.

The manifest is written last and removed first, so stopping anywhere leaves each checkpoint whole or absent.
"""

import contextlib
import shutil
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor

from rayft.checkpoint.manifest import Manifest, Progress
from rayft.checkpoint.pins import pinned_steps
from rayft.checkpoint.shards import CheckpointReader
from rayft.config.sections import CheckpointConfig
from rayft.errors import DamagedCheckpointError, Piece, SetupError
from rayft.storage.checkpoint_paths import MANIFEST, begun_steps, checkpoint_name, committed_steps
from rayft.storage.folder import Folder

_COPIES_AT_ONCE, _BYTES_AT_ONCE = 8, 16 << 20


class UnseenShardError(SetupError):
    """A worker saved its shard somewhere that the driver does not see."""

    def __init__(self, message: str, indexes: list[int]) -> None:
        super().__init__(message)
        self.indexes = indexes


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
        if faults := _faults(folder, manifest):
            raise DamagedCheckpointError(faults[min(faults)])
        return manifest

    def confirms(self, step: int, piece: Piece | None) -> bool:
        """Whether the damage that a worker reported shows here too, rather than being its node's trouble."""
        try:
            with CheckpointReader(self.folder(step), self.checked(step)) as reader:
                if piece:
                    reader.verified(*piece)
        except (DamagedCheckpointError, FileNotFoundError):
            return True
        return False

    def commit(self, manifest: Manifest) -> None:
        folder = self.folder(manifest.step)
        if faults := _faults(folder, manifest):
            raise UnseenShardError(
                f"A worker saved its shard, but for the driver {faults[min(faults)]}. "
                "Use storage that all nodes share.",
                list(faults),
            )
        folder.write(MANIFEST, manifest.encode())
        for name in folder.files().keys() - {MANIFEST, *(file.name for file in manifest.files)}:
            folder.delete(name)  # left by a group that died while saving this step

    def copy_shards(self, source: Folder, manifest: Manifest) -> None:
        """Of another run's checkpoint. It remains to be committed."""
        target = self.folder(manifest.step)
        with ThreadPoolExecutor(_COPIES_AT_ONCE) as threads:
            list(threads.map(lambda file: _copy(source, target, file.name), manifest.files))

    def remove(self, step: int) -> None:
        self.folder(step).delete(MANIFEST)
        # A network disk may refuse while a killed worker's file is open. Retention tries again.
        with contextlib.suppress(OSError):
            self.folder(step).delete_all()

    def prune(self, settings: CheckpointConfig, latest: int, damaged: Collection[int] = ()) -> list[int]:
        """Remove, up to the latest step, what need not be kept, and return those steps.

        A checkpoint that cannot be read does not count as kept. It might still become whole, so it stays for
        as long as a whole one would.
        """
        begun, whole = [step for step in begun_steps(self._run) if step <= latest], {}
        for step in set(begun) - set(damaged):
            with contextlib.suppress(DamagedCheckpointError, FileNotFoundError):
                whole[step] = self.checked(step).progress
        if latest not in whole:
            return []
        best, losses = whole[latest].best_eval_loss, {one.eval_loss for one in whole.values()}
        best_is_missing = settings.keep_best and best is not None and best not in losses
        kept = steps_to_keep(whole, settings) | pinned_steps(self._run)
        removed = []
        for step in begun:
            is_passed = step in whole or sum(later > step for later in whole) >= settings.keep
            may_be_best = best_is_missing and step not in whole and step not in damaged
            if is_passed and step not in kept and not may_be_best:
                self.remove(step)
                removed.append(step)
        return removed

    def remove_unfinished(self, group_id: str) -> None:
        """What that group, which has ended, wrote in vain. Other files may be part of a whole checkpoint."""
        for step in begun_steps(self._run):
            folder = self.folder(step)
            if all(group_id in name for name in folder.files()):
                self.remove(step)


def best_step(eval_losses: Mapping[int, float | None]) -> int | None:
    scored = [(loss, step) for step, loss in eval_losses.items() if loss is not None]
    return min(scored)[1] if scored else None


def steps_to_keep(saved: Mapping[int, Progress], settings: CheckpointConfig) -> set[int]:
    """Each evaluation data has its own best step, since a change of that data may be an accident."""
    bests = (
        best_step({step: one.eval_loss for step, one in saved.items() if one.eval_data == data})
        for data in {one.eval_data for one in saved.values() if settings.keep_best}
    )
    return {*sorted(saved)[-settings.keep :], *(step for step in bests if step is not None)}


def _copy(source: Folder, target: Folder, name: str) -> None:
    """No shard is ever changed, so on one disk a hard link will do."""
    if source.local_path and target.local_path:
        with contextlib.suppress(OSError):
            target.local_path.mkdir(parents=True, exist_ok=True)
            (target.local_path / name).hardlink_to(source.local_path / name)
            return
    with source.open_read(name) as reader, target.open_write(name) as writer:
        shutil.copyfileobj(reader, writer, _BYTES_AT_ONCE)


def _faults(folder: Folder, manifest: Manifest) -> dict[int, str]:
    """By the shard's index."""
    sizes, faults = folder.files(), {}
    for index, file in enumerate(manifest.files):
        if file.name not in sizes:
            faults[index] = f"{folder}/{file.name} is missing"
        elif sizes[file.name] != file.size:
            faults[index] = f"{folder}/{file.name} has {sizes[file.name]:,} bytes instead of {file.size:,}"
    return faults
