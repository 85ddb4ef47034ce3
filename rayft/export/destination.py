"""Where an export may go, and how it takes the place of an earlier one. Other files are never touched."""

import contextlib
import fnmatch
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath, PurePosixPath

from rayft.errors import ConfigError
from rayft.export.model_files import MODEL_FILE_PATTERNS
from rayft.run.record import read_record
from rayft.run.stored.snapshot import CONFIGS
from rayft.run.stored.stored_run import StoredRun
from rayft.storage.folder import Folder
from rayft.storage.local import LocalFolder
from rayft.storage.location import open_folder

_RUN_PARTS = ("checkpoints", "final", "failures", "reference", ".drivers")


def check_destination(run: StoredRun, out: Folder, force: bool) -> None:
    target = _resolved(out)
    for what, folder in _needed(run):
        if target.is_relative_to(_resolved(folder)) or _resolved(folder).is_relative_to(target):
            raise ConfigError(f"{out} overlaps {what}, {folder}. Export to another folder.")
    if out.local_path and out.local_path.exists() and not out.local_path.is_dir():
        raise ConfigError(f"{out} is a file. Export to a folder.")
    if out.children() and not force:
        raise ConfigError(
            f"{out} is not empty. Choose another folder, or add --force to replace the model in it."
        )


def _needed(run: StoredRun) -> Iterator[tuple[str, Folder]]:
    from huggingface_hub.constants import HF_HUB_CACHE

    for part in _RUN_PARTS:
        yield "a part of the run", run.folder / part
    yield "the hub's cache", open_folder(HF_HUB_CACHE)
    written = read_record(run.folder) or run.record  # as written, it still names lora.init_from
    lora = written.config.lora
    for what, name in (
        ("the base model", written.config.model.name),
        ("lora.init_from", lora and lora.init_from),
    ):
        if name and (name.startswith("s3://") or Path(name).is_dir()):
            yield what, open_folder(name)


def _resolved(folder: Folder) -> PurePath:
    return folder.local_path.resolve() if folder.local_path else PurePosixPath(folder.uri)


def model_files(names: Iterable[str]) -> list[str]:
    """Those of the names that belong to a model, with the ones that mark it as whole first."""
    found = [
        name
        for name in names
        if any(
            fnmatch.fnmatchcase(name, one) and name.count("/") == one.count("/")
            for one in MODEL_FILE_PATTERNS
        )
    ]
    return sorted(found, key=lambda name: name not in CONFIGS)


@contextlib.contextmanager
def replacing(out: Folder) -> Iterator[Folder]:
    """Gives the folder to write to. On a disk, an earlier export stays until the new one is whole."""
    path = out.local_path
    if path is None:
        _clear(out)
        yield out
        return
    is_new = not path.exists()
    path.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix=".", suffix=".partial", dir=path) as temporary:
            staged = LocalFolder(Path(temporary))
            yield staged
            _clear(out)
            for name in sorted(staged.files(), key=lambda name: name in CONFIGS):
                (path / name).parent.mkdir(exist_ok=True)
                (staged.path / name).replace(path / name)
    finally:
        if is_new and not any(path.iterdir()):
            path.rmdir()


def _clear(out: Folder) -> None:
    for name in model_files(out.files()):
        out.delete(name)
