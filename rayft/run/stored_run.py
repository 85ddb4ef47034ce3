"""A run as its folder holds it, opened only to be read: no lease is taken and nothing in it changes."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from rayft.checkpoint.store import pinned
from rayft.config.sections import Config
from rayft.errors import ModelError, SetupError, storage_errors
from rayft.models.opened import OpenedModel
from rayft.run.inputs.content import Inputs, run_that_holds
from rayft.run.lease import live_driver
from rayft.run.record import RunRecord, read_record
from rayft.run.results import FINAL
from rayft.run.snapshot import Snapshot, StepChoice, choose_snapshot
from rayft.storage.checkpoint_paths import manifest_name, storage_of
from rayft.storage.folder import Folder
from rayft.storage.location import open_folder

Location = str | os.PathLike[str]


@dataclass(frozen=True)
class StoredRun:
    folder: Folder
    record: RunRecord
    model: OpenedModel

    @property
    def config(self) -> Config:
        return self.record.config

    @property
    def inputs(self) -> Inputs:
        return Inputs(self.folder, self.record)

    @property
    def final(self) -> Folder:
        return self.folder / FINAL

    def snapshot(self, step: StepChoice, notice: Callable[[str], None]) -> Snapshot:
        with storage_errors(f"read {self.folder}"):
            return choose_snapshot(self.folder, step, notice)

    @contextlib.contextmanager
    def held_snapshot(self, step: StepChoice, notice: Callable[[str], None]) -> Iterator[Snapshot]:
        """The snapshot of that step, which a live run does not remove meanwhile."""
        while True:
            snapshot = self.snapshot(step, notice)
            if snapshot.manifest is None or live_driver(self.folder) is None:
                yield snapshot
                return
            with pinned(self.folder, snapshot.step):
                if self.folder.exists(manifest_name(snapshot.step)):
                    yield snapshot
                    return

    def check_base(self) -> None:
        """Refuses a changed base: on other weights, an adapter gives wrong answers without an error."""
        self.inputs.model(self.config.model.name, with_tokenizer=False)
        _ = self.model.architecture  # a hub model's commit must still be there


def open_run(location: Location) -> StoredRun:
    folder = open_folder(os.fspath(location))
    with storage_errors(f"read {folder}"):
        record = read_record(folder)
        if record is None:
            raise SetupError(f"There is no run at {folder}. RUN is <storage>/<name>, such as runs/default.")
        config = _as_found(record, folder)
        opened = Inputs(folder, record).opened_model(config.model)
    return StoredRun(folder, dataclasses.replace(record, config=config), opened)


def _as_found(record: RunRecord, folder: Folder) -> Config:
    """The config for the run as it is found: it may have moved, and its starting adapter may be gone."""
    config, model = record.config, record.config.model
    if run_that_holds(model.name):
        with contextlib.suppress(ModelError):  # `check_base` says so, to whoever needs the base
            model = dataclasses.replace(
                model, name=Inputs(folder, record).model(model.name, with_tokenizer=False)
            )
    lora = config.lora and dataclasses.replace(config.lora, init_from=None)
    return dataclasses.replace(config, storage=storage_of(folder), model=model, lora=lora)
