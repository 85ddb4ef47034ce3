"""A finished run's `final/` folder."""

import torch

from rayft.checkpoint.manifest import Manifest
from rayft.checkpoint.store import CheckpointStore
from rayft.config.sections import Config
from rayft.export.model_files import Spread, write_model_files
from rayft.models.opened import OpenedModel
from rayft.models.precision import working_dtype
from rayft.run.record import RunRecord
from rayft.run.stored.snapshot import CONFIGS, checkpoint_snapshot
from rayft.storage.folder import Folder


def final_weight_type(config: Config) -> torch.dtype | None:
    """None for an adapter."""
    return None if config.lora else working_dtype(config.model.precision)


def write_final(
    record: RunRecord,
    opened: OpenedModel,
    store: CheckpointStore,
    manifest: Manifest,
    out: Folder,
    spread: Spread | None = None,
) -> None:
    """The adapter, or without LoRA the whole model, with the tokenizer. It replaces what `out` held."""
    for name in CONFIGS:
        out.delete(name)
    out.delete_all()
    write_model_files(
        record, opened, checkpoint_snapshot(store, manifest), out, final_weight_type(record.config), spread
    )
