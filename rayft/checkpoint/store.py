"""A run's checkpoints: committing, finding and removing them. One process does this, for all ranks.

The manifest is written last and removed first, so stopping anywhere leaves each checkpoint whole or absent.
"""

import contextlib
import itertools
import json
import re
import secrets
import threading
import time
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from rayft.checkpoint.manifest import CheckpointManifest, Progress
from rayft.checkpoint.shards import CheckpointReader
from rayft.config.sections import CheckpointConfig
from rayft.errors import DamagedCheckpointError, Piece, RayftError, SetupError
from rayft.storage.checkpoint_paths import (
    CHECKPOINTS,
    MANIFEST,
    begun_steps,
    checkpoint_name,
    committed_steps,
    sampled_steps,
    samples_name,
)
from rayft.storage.folder import Folder

_COPIES_AT_ONCE = 8
# As workers name them. A save that broke off has no manifest to list its shards.
_SHARD = re.compile(r"shard-\d+-(whole-)?[0-9a-z]+\.safetensors")

_PINS = ".pins"
_PIN_RENEWAL_S = 60.0
_PIN_EXPIRY_S = 600.0  # a killed reader's pin lasts this long, which is far more than clocks differ


class UnseenShardError(SetupError):
    """A worker saved its shard somewhere that the driver does not see."""

    def __init__(self, message: str, indexes: list[int]) -> None:
        super().__init__(message)
        self.indexes = indexes


@dataclass(frozen=True)
class _Seen:
    """What retention remembers of a whole checkpoint."""

    progress: Progress
    sizes: dict[str, int]  # by name within `checkpoints/`


class CheckpointStore:
    def __init__(self, run: Folder) -> None:
        self._run = run
        self._seen: dict[int, _Seen] = {}

    def folder(self, step: int) -> Folder:
        return self._run / checkpoint_name(step)

    def steps(self) -> list[int]:
        """Return the committed steps, oldest first."""
        return committed_steps(self._run)

    def checked(self, step: int) -> CheckpointManifest:
        """Return the manifest, if every file is there at its size. Contents are verified as they are read."""
        folder = self.folder(step)
        manifest = CheckpointManifest.decode(folder.read(MANIFEST), f"{folder}/{MANIFEST}")
        if manifest.step != step:
            raise DamagedCheckpointError(f"{folder} holds step {manifest.step}")
        if faults := _faults(folder, manifest):
            raise DamagedCheckpointError(faults[min(faults)])
        return manifest

    def confirms(self, step: int, piece: Piece | None) -> bool:
        """Say whether the damage that a worker reported shows here too, and so is not its node's trouble."""
        try:
            with CheckpointReader(self.folder(step), self.checked(step)) as reader:
                if piece:
                    reader.verify(*piece)
        except (DamagedCheckpointError, FileNotFoundError):
            return True
        return False

    def commit(self, manifest: CheckpointManifest) -> None:
        folder = self.folder(manifest.step)
        if faults := _faults(folder, manifest):
            raise UnseenShardError(
                f"A worker saved its shard, but for the driver {faults[min(faults)]}. "
                "Use storage that all nodes share.",
                list(faults),
            )
        folder.write(MANIFEST, manifest.encode())
        if not folder.is_link:
            for name in _shards_in(folder) - {file.name for file in manifest.files}:
                folder.delete(name)  # left by a group that died while saving this step

    def copy_shards(self, source: Folder, manifest: CheckpointManifest) -> None:
        """Copy the shards of another run's checkpoint. The copy remains to be committed."""
        target = self.folder(manifest.step)
        with ThreadPoolExecutor(_COPIES_AT_ONCE) as threads:
            list(threads.map(lambda file: _copy(source, target, file.name), manifest.files))

    def remove(self, step: int) -> None:
        """Remove a checkpoint, but not files that rayft did not write, nor what a symbolic link leads to."""
        folder = self.folder(step)
        folder.drop_link()
        folder.delete(MANIFEST)
        # A network disk may refuse while a killed worker's file is open. Retention tries again.
        with contextlib.suppress(OSError):
            for name in _shards_in(folder):
                folder.delete(name)
            if not folder.files():
                folder.delete_all()

    def prune(
        self,
        settings: CheckpointConfig,
        latest: int,
        damaged: Collection[int] = (),
        finished: Collection[int] = (),
    ) -> list[int]:
        """Remove, up to the latest step, what need not be kept, and return those steps.

        The steps at which the run `finished` are kept for good.
        A checkpoint that cannot be read does not count as kept. It might still become whole, so it stays for
        as long as a whole one would.
        """
        begun = [step for step in begun_steps(self._run) if step <= latest]
        self._seen.pop(latest, None)  # it may have been saved anew
        whole = self._whole(set(begun) - set(damaged))
        if latest not in whole:
            return []
        best, costs = whole[latest].best_cost, {one.cost for one in whole.values()}
        best_is_missing = settings.keep_best and best is not None and best not in costs
        kept = steps_to_keep(whole, settings) | pinned_steps(self._run) | set(finished)
        removed = []
        for step in begun:
            is_passed = step in whole or sum(later > step for later in whole) >= settings.keep
            may_be_best = best_is_missing and step not in whole and step not in damaged
            if is_passed and step not in kept and not may_be_best:
                self.remove(step)
                removed.append(step)
        if settings.keep_samples is not None:
            # A restart goes back further if the latest checkpoint proves damaged.
            last = min(latest - settings.keep_samples, sorted(whole)[-settings.keep :][0])
            for step in itertools.takewhile(lambda step: step <= last, sampled_steps(self._run)):
                self._run.delete(samples_name(step))
        return removed

    def _whole(self, steps: set[int]) -> dict[int, Progress]:
        """One listing shows which checkpoints are as they were. Only the others' manifests are read."""
        sizes = (self._run / CHECKPOINTS).files()
        self._seen = {
            step: seen
            for step, seen in self._seen.items()
            if step in steps and all(sizes.get(name) == size for name, size in seen.sizes.items())
        }
        for step in steps - self._seen.keys():
            with contextlib.suppress(DamagedCheckpointError, FileNotFoundError):
                manifest, place = self.checked(step), checkpoint_name(step).removeprefix(f"{CHECKPOINTS}/")
                own = {f"{place}/{file.name}": file.size for file in manifest.files}
                own[f"{place}/{MANIFEST}"] = sizes.get(f"{place}/{MANIFEST}", -1)
                self._seen[step] = _Seen(manifest.progress, own)
        return {step: seen.progress for step, seen in self._seen.items()}

    def remove_unfinished(self, group_id: str) -> None:
        """Remove the saves that only this group, which has ended, wrote to.

        Other files may be part of a whole checkpoint.
        """
        for step in begun_steps(self._run):
            folder = self.folder(step)
            if not folder.is_link and all(group_id in name for name in folder.files()):
                self.remove(step)


def best_step(costs: Mapping[int, float | None]) -> int | None:
    scored = [(cost, step) for step, cost in costs.items() if cost is not None]
    return min(scored)[1] if scored else None


def steps_to_keep(saved: Mapping[int, Progress], settings: CheckpointConfig) -> set[int]:
    """Return the latest steps, and the best on each evaluation data.

    A change of that data may be an accident, so each has its own.
    """
    bests = (
        best_step({step: one.cost for step, one in saved.items() if one.eval_data == data})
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
    target.copy_from(source, name)


def _shards_in(folder: Folder) -> set[str]:
    return set(filter(_SHARD.fullmatch, folder.files()))


def _faults(folder: Folder, manifest: CheckpointManifest) -> dict[int, str]:
    """Return what is wrong with each missing or cut shard, by its index."""
    sizes, faults = folder.files(), {}
    for index, file in enumerate(manifest.files):
        if file.name not in sizes:
            faults[index] = f"{folder}/{file.name} is missing"
        elif sizes[file.name] != file.size:
            faults[index] = f"{folder}/{file.name} has {sizes[file.name]:,} bytes instead of {file.size:,}"
    return faults


@contextlib.contextmanager
def pinned(run: Folder, step: int) -> Iterator[None]:
    """Ask a live run not to remove that checkpoint yet. A reader that may not write there goes without."""
    folder, name, done = run / _PINS, f"{secrets.token_hex(8)}.json", threading.Event()

    def write() -> None:
        with contextlib.suppress(OSError, RayftError):
            folder.write(name, json.dumps({"step": step, "renewed": time.time()}).encode())

    def renew() -> None:
        while not done.wait(_PIN_RENEWAL_S):
            write()

    write()
    threading.Thread(target=renew, daemon=True).start()
    try:
        yield
    finally:
        done.set()
        with contextlib.suppress(OSError, RayftError):
            folder.delete(name)


def pinned_steps(run: Folder) -> set[int]:
    folder, steps = run / _PINS, set()
    for name in folder.children():
        with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            pin = json.loads(folder.read(name))
            if time.time() - pin["renewed"] < _PIN_EXPIRY_S:
                steps.add(pin["step"])
            else:
                folder.delete(name)
    return steps
