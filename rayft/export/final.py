"""What a run leaves when it finishes: a result that is written once, and a copy of it in `final/`."""

import functools
import hashlib
import shutil

import torch

from rayft.config.sections import Config
from rayft.errors import SetupError
from rayft.export.destination import replace_model
from rayft.export.model_files import Spread, write_model_files
from rayft.models.opened import OpenedModel
from rayft.models.precision import working_dtype
from rayft.run.record import RunRecord
from rayft.run.results import (
    CONFIGS,
    FINAL,
    RESULT_MANIFEST,
    FileList,
    StoredResult,
    read_file_list,
    result_at,
    standard_files,
)
from rayft.run.snapshot import Snapshot, final_snapshot
from rayft.storage.checkpoint_paths import RESULTS, result_name, steps_named
from rayft.storage.folder import Folder
from rayft.storage.hashing import FileHash, write_hashed
from rayft.storage.location import open_folder

_UNFINISHED = ".rayft-unfinished"  # without a manifest, it marks a folder as rayft's to remove
_BYTES_AT_ONCE = 16 << 20


def final_weight_type(config: Config) -> torch.dtype | None:
    """The type of the whole model's weights, or None if an adapter is written."""
    return None if config.lora else working_dtype(config.model.precision)


def write_result(
    run: Folder, record: RunRecord, opened: OpenedModel, snapshot: Snapshot, spread: Spread | None = None
) -> StoredResult:
    """Writes the adapter, or without LoRA the whole model. A step that has a result already keeps it."""
    if result := result_at(run, snapshot.step):
        made_from = {result.checkpoint, _checkpoint_digest(snapshot)} - {None}
        if len(made_from) > 1:
            raise SetupError(
                f"Step {snapshot.step} has been trained again since {result.uri} was written, and a result "
                "never changes. Move that folder away, then run the same command again."
            )
        return result
    out = _begin_result(run, snapshot.step)
    written = write_model_files(record, opened, snapshot, out, final_weight_type(record.config), spread)
    return _commit_result(out, record, snapshot, written.files)


def keep_earlier_final(run: Folder, record: RunRecord) -> None:
    """A `final/` that is no copy of a result becomes one, with the same bytes."""
    final = run / FINAL
    snapshot = None if read_file_list(final) else final_snapshot(run)
    if snapshot is None or result_at(run, snapshot.step):
        return
    out, files = _begin_result(run, snapshot.step), {}
    for name in sorted(final.files(), key=lambda name: name in CONFIGS):
        with final.open_read(name) as original:
            copy = functools.partial(shutil.copyfileobj, original, length=_BYTES_AT_ONCE)
            files[name] = write_hashed(out, name, copy)
    _commit_result(out, record, snapshot, files)


def write_final(run: Folder, result: StoredResult, spread: Spread | None = None) -> None:
    """Copy the result to `final/`. With links instead, an edit there would change the result too."""
    final, source = run / FINAL, open_folder(result.uri)
    final.drop_link()
    final.delete_partial_files()
    listed = read_file_list(final)
    earlier = listed.files if listed else standard_files(final.files(), final.read)

    def copy(names: list[str]) -> None:
        if spread and any(name.endswith(".safetensors") for name in names):
            spread(functools.partial(_copy_part, source.uri, final.uri, names))
        else:
            for name in names:
                final.copy_from(source, name)

    replace_model(final, earlier, FileList(result.step, sorted(result.files)), copy)


def _copy_part(source: str, out: str, names: list[str], part: int, parts: int) -> None:
    for name in names[part::parts]:
        open_folder(out).copy_from(open_folder(source), name)


def _begin_result(run: Folder, step: int) -> Folder:
    for begun in steps_named((run / RESULTS).children()):
        _remove_if_unfinished(run / result_name(begun))
    out = run / result_name(step)
    if out.is_link or out.files():
        raise SetupError(
            f"{out} is there but is not a whole result, and rayft does not write over it. "
            "Restore it or move it away, then run the same command again."
        )
    out.write(_UNFINISHED, b"")
    return out


def _remove_if_unfinished(folder: Folder) -> None:
    if folder.exists(_UNFINISHED) and not folder.exists(RESULT_MANIFEST) and not folder.is_link:
        for name in folder.files().keys() - {_UNFINISHED}:  # the mark goes last
            folder.delete(name)
        folder.delete_all()


def _commit_result(
    out: Folder, record: RunRecord, snapshot: Snapshot, files: dict[str, FileHash]
) -> StoredResult:
    result = StoredResult(
        uri=out.uri,
        run_id=record.resolved.run_id,
        step=snapshot.step,
        eval_loss=snapshot.eval_loss,
        eval_data=snapshot.eval_data,
        checkpoint=_checkpoint_digest(snapshot),
        files=files,
    )
    sizes = out.files()
    if unseen := [name for name, file in files.items() if sizes.get(name) != file.size]:
        raise SetupError(
            f"{out}/{unseen[0]} was written, but the driver does not see it whole. "
            "Use storage that all nodes share, then run the same command again."
        )
    result.write(out)
    out.delete(_UNFINISHED)
    return result


def _checkpoint_digest(snapshot: Snapshot) -> str | None:
    if snapshot.manifest is None:
        return None
    headers = "".join(file.header_sha256 for file in snapshot.manifest.files)
    return hashlib.sha256(headers.encode()).hexdigest()
