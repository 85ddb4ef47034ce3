"""A finished run's `final/` folder."""

import torch

from rayft.checkpoint.manifest import Manifest
from rayft.checkpoint.store import CheckpointStore
from rayft.config.sections import Config
from rayft.export.model_files import CONFIGS, write_model_files
from rayft.run.stored.snapshot import Snapshot, checkpoint_snapshot
from rayft.models.skeleton import DTYPES
from rayft.run.record import RunRecord
from rayft.storage.folder import Folder
from rayft.tracking.log.runlog import RunLog


def is_whole(out: Folder) -> bool:
    return any(out.exists(name) for name in CONFIGS)


def final_weight_type(config: Config) -> torch.dtype | None:
    """None for an adapter."""
    return None if config.lora else DTYPES.get(config.model.precision, torch.float32)


def write_final(record: RunRecord, store: CheckpointStore, manifest: Manifest, out: Folder) -> None:
    """The adapter, or without LoRA the whole model, with the tokenizer. It replaces what `out` held."""
    for name in CONFIGS:
        out.delete(name)
    out.delete_all()
    write_model_files(record, checkpoint_snapshot(store, manifest), out, final_weight_type(record.config))


def final_snapshot(run: Folder) -> Snapshot | None:
    log = RunLog(run)
    ends = [event["step"] for event in log.events() if event.get("state") == "finished"]
    if not (ends and is_whole(run / "final")):
        return None
    eval_loss = next((line.get("eval_loss") for line in log.steps() if line["step"] == ends[-1]), None)
    return Snapshot((run / "final").uri, ends[-1], eval_loss, None)
