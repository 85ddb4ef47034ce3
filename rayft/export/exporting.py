"""`rayft.export_run`: a kept step of a run, as a folder that loads without rayft."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

import torch

from rayft.config.sections import Config
from rayft.errors import ConfigError, ModelError, RayftError, SetupError, damage_explained, storage_errors
from rayft.export.destination import check_destination, export_into
from rayft.export.final import final_weight_type
from rayft.export.model_files import write_model_files
from rayft.models.precision import DTYPES
from rayft.run.results import read_file_list, result_at, standard_files
from rayft.run.snapshot import Snapshot, StepChoice, final_snapshot
from rayft.run.stored_run import Location, StoredRun, open_run
from rayft.storage.folder import Folder
from rayft.storage.location import open_folder
from rayft.tracking.console.quiet import quiet_libraries

WeightType = Literal["fp32", "bf16", "fp16"]
_NOTABLE_ROUNDING = 0.01


@dataclass(frozen=True, kw_only=True)
class Export:
    out: str
    """The folder or URI that was written."""
    step: int
    is_adapter: bool
    """True for a PEFT adapter, false for a plain transformers model."""
    url: str | None
    """Where it was pushed."""


def export_run(
    run: Location,
    out: Location,
    *,
    merge: bool = False,
    step: StepChoice = None,
    dtype: WeightType | None = None,
    force: bool = False,
    push: str | None = None,
    on_notice: Callable[[str], None] = lambda text: None,
) -> Export:
    """Write a LoRA run's adapter, or with `merge` or without LoRA a whole model. It needs no cluster.

    A merged model is fp32 unless `dtype` says otherwise: 16 bits round much of a small update away.
    """
    if not os.fspath(out):
        raise ConfigError("OUT is empty. Give the folder to write to.")
    stored, folder = open_run(run), open_folder(os.fspath(out))
    weight_type = _weight_type(stored.config, merge, dtype)
    if push and folder.local_path is None:
        raise ConfigError(
            f"--push uploads from a disk, and {folder} is not on one. Export to a local folder."
        )
    with (
        stored.held_snapshot(step, on_notice) as snapshot,
        quiet_libraries(),
        damage_explained(),
        storage_errors(f"export to {folder}"),
    ):
        check_destination(stored, folder, force)
        is_like_final = weight_type == final_weight_type(stored.config)
        ready_made = _ready_made(stored, snapshot, is_like_final, on_notice)
        upload = HubUpload(push, force) if push else None

        def write(staged: Folder) -> list[str]:
            if ready_made:
                source, names = ready_made
                for name in names:
                    staged.copy_from(source, name)
                return names
            model = write_model_files(stored.record, stored.model, snapshot, staged, weight_type)
            if model.rounding > _NOTABLE_ROUNDING:
                on_notice(
                    f"Rounding to {dtype} moved the weights {model.rounding:.0%} as far as training did. "
                    "For a supervised run, --check-loss shows what that costs. "
                    "Leave out --dtype to keep the update whole."
                )
            return list(model.files)

        written = export_into(folder, snapshot.step, write)
        if upload and folder.local_path:
            upload.push(folder.local_path, written, f"Step {snapshot.step} of {stored.config.name}")
    url = str(upload.url) if upload else None
    return Export(out=folder.uri, step=snapshot.step, is_adapter=weight_type is None, url=url)


def _weight_type(config: Config, merge: bool, dtype: WeightType | None) -> torch.dtype | None:
    """The type of the whole model's weights, or None if an adapter is written."""
    if dtype is not None and dtype not in get_args(WeightType):
        raise ConfigError(f"--dtype is {dtype!r}, but must be one of {', '.join(get_args(WeightType))}.")
    if config.lora and dtype and not merge:
        raise ConfigError(
            "--dtype is for whole models, and an adapter stays fp32. Add --merge, or remove it."
        )
    if dtype:
        return DTYPES[dtype]
    return torch.float32 if config.lora and merge else final_weight_type(config)


def _ready_made(
    run: StoredRun, snapshot: Snapshot, is_like_final: bool, notice: Callable[[str], None]
) -> tuple[Folder, list[str]] | None:
    """A result's files, if the base model is gone and they are just what was asked for."""
    try:
        run.check_base()
    except ModelError as error:
        found = _result_files(run, snapshot.step) if is_like_final else None
        if found is None:
            raise
        notice(f"{error}\nCopying {found[0]} as it is.")
        return found
    return None


def _result_files(run: StoredRun, step: int) -> tuple[Folder, list[str]] | None:
    if result := result_at(run.folder, step):
        return open_folder(result.uri), list(result.files)
    if (final := final_snapshot(run.folder)) and final.step == step:
        listed = read_file_list(run.final)
        return run.final, listed.files if listed else list(run.final.files())
    return None


class HubUpload:
    """An upload to the hub. Making one creates a private repository, so a refusal comes before the work."""

    def __init__(self, name: str, force: bool) -> None:
        from huggingface_hub import HfApi

        self._api = HfApi()
        with _hub_errors(name):
            self.url = self._api.create_repo(name, private=True, exist_ok=True)
            self._earlier = standard_files(self._api.list_repo_files(self.url.repo_id), self._read)
        if self._earlier and not force:
            raise ConfigError(
                f"{self.url} already holds {self._earlier[0]}. Choose another repository, or add --force."
            )

    def _read(self, name: str) -> bytes:
        return Path(self._api.hf_hub_download(self.url.repo_id, name)).read_bytes()

    def push(self, folder: Path, names: list[str], message: str) -> None:
        """Uploads the files in one commit, which also removes what is left of an earlier model."""
        from huggingface_hub import CommitOperationAdd, CommitOperationDelete

        with _hub_errors(self.url.repo_id, f" The export itself is whole, in {folder}."):
            operations: list[CommitOperationAdd | CommitOperationDelete] = [
                *(CommitOperationDelete(name) for name in self._earlier if name not in names),
                *(CommitOperationAdd(name, folder / name) for name in names),
            ]
            self._api.create_commit(self.url.repo_id, operations, commit_message=message)


@contextlib.contextmanager
def _hub_errors(name: str, note: str = "") -> Iterator[None]:
    try:
        yield
    except RayftError:
        raise
    except Exception as error:  # the client raises its own, httpx's and plain ones
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise SetupError(
            f"Cannot push to {name}: {cause}\n"
            f"It takes a name such as you/model, the network, and a token that may write in HF_TOKEN.{note}"
        ) from None
