"""A run's folder that was moved is the same run. One that was copied is another, with its own MLflow run."""

import contextlib
import dataclasses
import secrets

from rayft.config.validation import validated
from rayft.errors import ConfigError, RayftError
from rayft.run.lease import Lease
from rayft.run.record import RunRecord, read_record
from rayft.storage.folder import Folder
from rayft.storage.location import open_folder
from rayft.tracking.log.runlog import RunLog


def claim(folder: Folder, lease: Lease) -> None:
    """Make the record name the place where it is."""
    record = read_record(folder)
    if record is None or _place(record).uri == folder.uri:
        return
    storage, _, name = folder.uri.rpartition("/")
    config, resolved = dataclasses.replace(record.config, storage=storage or "/", name=name), record.resolved
    # The original is where the record says. If it was renamed, it is among its old neighbours.
    storages = {uri: open_folder(uri) for uri in (record.config.storage, config.storage)}
    if any(_has_original(one, resolved.run_id, folder, lease) for one in storages.values()):
        resolved = dataclasses.replace(resolved, run_id=secrets.token_hex(16))
    try:
        validated(config)
    except ConfigError:  # the folder has a name that no run may have, such as `a~`
        config = record.config
    RunRecord(config, resolved).write(folder)


def _place(record: RunRecord) -> Folder:
    return open_folder(record.config.storage) / record.config.name


def _has_original(storage: Folder, run_id: str, own: Folder, lease: Lease) -> bool:
    """Whether another folder has that id, and is where its record says or went on after this one."""
    names = []
    with contextlib.suppress(OSError, RayftError):
        names = storage.children()
    for folder in (storage / name for name in names):
        with contextlib.suppress(OSError, RayftError):
            record = read_record(folder)
            # With the lease's file, it is this folder, perhaps by another path.
            if not record or record.resolved.run_id != run_id or folder.exists(lease.file):
                continue
            if _place(record).uri == folder.uri or _last_active(folder) > _last_active(own):
                return True
    return False


def _last_active(run: Folder) -> float:
    return max((event.time for event in RunLog(run).events()), default=0.0)
