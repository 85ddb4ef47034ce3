"""How far a run has come. It keeps the checkpoints and the logs in step with each other."""

from rayft.checkpoint.manifest import Manifest
from rayft.checkpoint.parts import ShardWritten, manifest_of
from rayft.checkpoint.store import CheckpointStore
from rayft.config.sections import CheckpointConfig
from rayft.errors import DamagedCheckpointError
from rayft.storage.folder import Folder
from rayft.tracking.log.events import CheckpointDamaged, CheckpointRemoved, Saved
from rayft.tracking.tracker import Tracker


class Ledger:
    def __init__(self, run: Folder, settings: CheckpointConfig, tracker: Tracker) -> None:
        self.store = CheckpointStore(run)
        self.latest: Manifest | None = None
        self._settings = settings
        self._tracker = tracker

    @property
    def step(self) -> int:
        return self.latest.step if self.latest else 0

    def rewind(self) -> None:
        """Go back to the last good checkpoint. Only while no worker is running."""
        self.latest = None
        for step in reversed(self.store.steps()):
            try:
                self.latest = self.store.checked(step)
                break
            except DamagedCheckpointError as error:
                self.discard(step, str(error))
        self.store.remove_unfinished()
        self._tracker.cut_back(self.step)

    def discard(self, step: int, cause: str) -> None:
        self._tracker.event(CheckpointDamaged(step=step, cause=cause))
        self.store.remove(step)

    def commit(self, parts: list[ShardWritten]) -> None:
        manifest = manifest_of(parts)
        self._tracker.flush()  # a checkpoint must never be ahead of the metrics
        self.store.commit(manifest)
        self.latest = manifest
        self._tracker.event(
            Saved(
                step=manifest.step,
                uri=self.store.folder(manifest.step).uri,
                seconds=max(part.blocked_s + part.write_s for part in parts),
                blocked_s=max(part.blocked_s for part in parts),
                bytes=sum(file.size for file in manifest.files),
                cause=parts[0].cause,
            )
        )
        for step in self.store.prune(self._settings):
            self._tracker.event(CheckpointRemoved(step=step, cause="retention"))
