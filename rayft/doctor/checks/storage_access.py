"""Whether all machines see one storage: each leaves a mark, then reads the others. These run isolated."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

from rayft.doctor.checks.space import free_bytes
from rayft.environment.findings import Finding, shown_size
from rayft.storage.location import open_folder

_NETWORK_DISK_LAG_S = 5  # an NFS client may remember for a while that a file was not there


def leave_mark(storage: str, marks: str, machine: int) -> list[Finding]:
    (open_folder(storage) / marks).write(str(machine), marks.encode())
    return []


def read_marks(storage: str, marks: str, machines: list[int]) -> Iterator[Finding]:
    folder = open_folder(storage) / marks
    deadline = time.monotonic() + _NETWORK_DISK_LAG_S
    while unseen := {str(machine) for machine in machines} - set(folder.children()):
        if time.monotonic() > deadline:
            message = (
                f"{storage} is not shared: what {len(unseen)} other machine(s) wrote there is not visible."
            )
            yield Finding(
                "storage", "error", message, "Set storage to s3://... or a disk that every node mounts."
            )
            return
        time.sleep(0.5)
    if any(folder.read(str(machine)) != marks.encode() for machine in machines):
        raise OSError("a file came back changed")
    room = f", with {shown_size(free_bytes(folder.local_path))} free" if folder.local_path else ""
    yield Finding("storage", "ok", f"{storage} can be written and read{room}.")


def remove_marks(storage: str, marks: str, new_folders: list[str]) -> list[Finding]:
    (open_folder(storage) / marks).delete_all()
    for folder in new_folders:
        with contextlib.suppress(OSError):
            Path(folder).rmdir()
    return []


def folders_to_create(storage: str) -> list[str]:
    """The folders that writing to the storage would create, innermost first."""
    if storage.startswith("s3://") or not (path := open_folder(storage).local_path):
        return []
    return [str(folder) for folder in (path, *path.parents) if not os.path.lexists(folder)]
