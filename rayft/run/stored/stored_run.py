"""A run as its folder holds it, opened only to be read: no lease is taken and nothing in it changes."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from rayft.checkpoint.pins import pinned
from rayft.config.sections import Config
from rayft.errors import ModelError, SetupError
from rayft.models.opened import OpenedModel
from rayft.run.lease import live_driver
from rayft.run.model_checks import check_model
from rayft.run.record import RECORD, RunRecord, read_record
from rayft.run.stored.snapshot import Snapshot, StepChoice, choose_snapshot
from rayft.storage.checkpoint_paths import manifest_name
from rayft.storage.faults import storage_errors
from rayft.storage.folder import Folder
from rayft.storage.location import open_folder

Location = str | os.PathLike[str]
_TEMPLATE = "chat_template.jinja"


@dataclass(frozen=True)
class StoredRun:
    folder: Folder
    record: RunRecord
    model: OpenedModel

    @property
    def config(self) -> Config:
        return self.record.config

    @property
    def final(self) -> Folder:
        return self.folder / "final"

    def snapshot(self, step: StepChoice, notice: Callable[[str], None]) -> Snapshot:
        with storage_errors(f"read {self.folder}"):
            return choose_snapshot(self.folder, step, notice)

    @contextlib.contextmanager
    def held_snapshot(self, step: StepChoice, notice: Callable[[str], None]) -> Iterator[Snapshot]:
        """A live run does not remove it meanwhile."""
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
        """An adapter on other weights than it was trained on gives wrong answers without an error."""
        name, trained_on = self.config.model.name, self.record.resolved.contents.get("model.name")
        if trained_on is None:  # a hub model, which the stored commit identifies
            _ = self.model.architecture
            return
        remedy = f"Put it back, or set model.name in {self.folder}/{RECORD} to where it is now."
        if not open_folder(name).exists("config.json"):
            raise ModelError(f"The run was trained from the model in {name}, which is not there. {remedy}")
        if check_model(self.config, self.model).contents["model.name"] != trained_on:
            raise ModelError(f"{name} no longer holds the model that the run was trained from. {remedy}")


def open_run(location: Location) -> StoredRun:
    folder = open_folder(os.fspath(location))
    with storage_errors(f"read {folder}"):
        record = read_record(folder)
        if record is None:
            raise SetupError(f"There is no run at {folder}. RUN is <storage>/<name>, such as runs/default.")
        config = _as_found(record.config, folder)
    opened = OpenedModel(config.model, record.resolved.edition)
    return StoredRun(folder, dataclasses.replace(record, config=config), opened)


def _as_found(config: Config, folder: Folder) -> Config:
    """The folder may have moved, and the files that the run began from may be gone."""
    model, final = config.model, folder / "final"
    if model.chat_template and final.exists(_TEMPLATE):
        model = dataclasses.replace(model, chat_template=final.read(_TEMPLATE).decode())
    lora = config.lora and dataclasses.replace(config.lora, init_from=None)
    return dataclasses.replace(config, storage=folder.uri.rpartition("/")[0] or "/", model=model, lora=lora)
