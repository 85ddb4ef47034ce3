"""A snapshot as files that stock PEFT or transformers loads."""

import dataclasses
import functools
import json
import math
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from rayft.config.sections import Config
from rayft.errors import ModelError
from rayft.export.adapter import write_adapter
from rayft.export.base_files import copy_base_files, write_config
from rayft.export.card import CARD, model_card
from rayft.export.full_model import WrittenPart, write_weights
from rayft.models.opened import OpenedModel
from rayft.run.record import RunRecord
from rayft.run.results import CONFIGS
from rayft.run.snapshot import Snapshot
from rayft.storage.folder import Folder
from rayft.storage.hashing import FileHash
from rayft.storage.location import open_folder

# Calls a function with `(part, parts)` once for each part, wherever it likes, and gives the results.
Spread = Callable[[Callable[[int, int], Any]], list[Any]]


@dataclass(frozen=True)
class WrittenModel:
    files: dict[str, FileHash]
    rounding: float  # what casting changed in the adapted weights, relative to what the adapter changed


def write_model_files(
    record: RunRecord,
    opened: OpenedModel,
    snapshot: Snapshot,
    out: Folder,
    dtype: torch.dtype | None,
    spread: Spread | None = None,
) -> WrittenModel:
    """Writes the whole model in `dtype`, or with None the adapter."""
    config, parts = record.config, []
    if config.lora:  # the snapshot has replaced all that it gave, and it may be gone
        config = dataclasses.replace(config, lora=dataclasses.replace(config.lora, init_from=None))
    with tempfile.TemporaryDirectory() as temporary:
        small = Path(temporary)
        copy_base_files(record, opened, small)
        card = model_card(
            dataclasses.replace(record, config=config), opened, snapshot, is_adapter=dtype is None
        )
        (small / CARD).write_text(card, encoding="utf-8")
        if dtype is None:
            files = write_adapter(config, opened, snapshot, out, small)
        else:
            if spread:
                parts = spread(functools.partial(_write_part, config, snapshot, dtype, out.uri))
            else:
                parts = [write_weights(config, opened, snapshot, dtype, out)]
            files = {name: file for part in parts for name, file in part.hashes.items()}
            _write_index(parts, small)
            write_config(opened, parts[0].class_name, dtype, parts[0].is_untied, small)
        for path in sorted(small.rglob("*.*"), key=lambda path: path.name in CONFIGS):
            name, content = path.relative_to(small).as_posix(), path.read_bytes()
            out.write(name, content)
            files[name] = FileHash.of(content)
    update = sum(part.update_squares for part in parts)
    error = sum(part.error_squares for part in parts)
    return WrittenModel(files, math.sqrt(error / update) if update else 0.0)


def _write_part(
    config: Config, snapshot: Snapshot, dtype: torch.dtype, out: str, part: int, parts: int
) -> WrittenPart:
    return write_weights(config, OpenedModel(config.model), snapshot, dtype, open_folder(out), part, parts)


def _write_index(parts: list[WrittenPart], small: Path) -> None:
    if left_out := set.intersection(*(part.left_out for part in parts)):
        raise ModelError(
            f"The run trained {min(left_out)}, which rayft cannot put into a whole model of this kind. "
            "Export the adapter, and merge it with PEFT."
        )
    files = {key: name for part in parts for key, name in part.files.items()}
    if len(set(files.values())) > 1:
        index = {"metadata": {"total_size": sum(part.total_bytes for part in parts)}, "weight_map": files}
        (small / "model.safetensors.index.json").write_text(json.dumps(index, indent=2, sort_keys=True))
