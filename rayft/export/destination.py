"""Where an export may go, and how it takes the place of an earlier one. Other files are never touched."""

import contextlib
import re
import secrets
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePath, PurePosixPath

from rayft.errors import ConfigError, SetupError
from rayft.run.inputs.content import INPUTS
from rayft.run.record import read_record
from rayft.run.results import CONFIGS, FINAL, RESULT_MANIFEST, FileList, read_file_list, standard_files
from rayft.run.stored_run import StoredRun
from rayft.storage.checkpoint_paths import CHECKPOINTS, RESULTS
from rayft.storage.folder import Folder
from rayft.storage.location import open_folder

_RUN_PARTS = (CHECKPOINTS, RESULTS, FINAL, INPUTS, "failures", "reference", ".drivers")
_STAGING = re.compile(r"\.rayft-export-[0-9a-f]{8}")


def check_destination(run: StoredRun, out: Folder, force: bool) -> None:
    target = _resolved(out)
    for what, folder in _needed(run):
        if target.is_relative_to(_resolved(folder)) or _resolved(folder).is_relative_to(target):
            raise ConfigError(f"{out} overlaps {what}, {folder}. Export to another folder.")
    if owner := _run_that_owns(out):
        raise ConfigError(f"{out} is a part of the run in {owner}. Export to another folder.")
    if out.exists(RESULT_MANIFEST):
        raise ConfigError(f"{out} holds a run's result, which never changes. Export to another folder.")
    if out.local_path and out.local_path.exists() and not out.local_path.is_dir():
        raise ConfigError(f"{out} is a file. Export to a folder.")
    if not force and not all(map(_STAGING.fullmatch, out.children())):
        raise ConfigError(
            f"{out} is not empty. Choose another folder, or add --force to replace the model in it."
        )


def _run_that_owns(out: Folder) -> Folder | None:
    for uri in (out.uri, str(_resolved(out)) if out.local_path else ""):
        names = uri.split("/")
        for depth, name in enumerate(names):
            # A prefix policy may hide the folder above, and its config.yaml may be another program's.
            with contextlib.suppress(SetupError, OSError, ConfigError, ValueError):
                if name in _RUN_PARTS and read_record(above := open_folder("/".join(names[:depth]) or "/")):
                    return above
    return None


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


def export_into(out: Folder, step: int, write: Callable[[Folder], list[str]]) -> list[str]:
    """Replaces the export in `out`, once `write` has filled a hidden folder and returned the names."""
    for name in filter(_STAGING.fullmatch, out.children()):
        (out / name).delete_all()  # of an export that was killed
    path, staged = out.local_path, out / f".rayft-export-{secrets.token_hex(4)}"
    is_new = path is not None and not path.exists()

    def move(names: list[str]) -> None:
        for name in names:
            if path and staged.local_path:
                (path / name).parent.mkdir(exist_ok=True)
                (staged.local_path / name).replace(path / name)
            else:
                out.copy_from(staged, name)

    try:
        written = sorted(write(staged))
        if not staged.files().keys() >= set(written):
            raise SetupError(f"Another export to {out} began meanwhile. Wait for it, or use another folder.")
        listed = read_file_list(out)
        earlier = [*standard_files(out.files(), out.read), *(listed.files if listed else [])]
        replace_model(out, earlier, FileList(step, written), move)
    finally:
        staged.delete_all()
        if is_new and path and path.exists() and not any(path.iterdir()):
            path.rmdir()
    return written


def replace_model(
    out: Folder, earlier: Iterable[str], new: FileList, put: Callable[[list[str]], None]
) -> None:
    """Remove the `earlier` files, and have `put` bring the new ones.

    Stopped anywhere, it leaves a whole model or no config, and no file that a list or an index does not name.
    """
    present = out.files()  # which has nothing outside the folder or behind a link
    for name in sorted(present.keys() & earlier, key=lambda name: (name not in CONFIGS, ".index." in name)):
        out.delete(name)
    for inner in {name.partition("/")[0] for name in new.files if "/" in name}:
        (out / inner).drop_link()
    new.write(out)
    put([name for name in new.files if name not in CONFIGS])
    put([name for name in new.files if name in CONFIGS])
