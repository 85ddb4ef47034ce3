"""A snapshot as files that stock PEFT or transformers loads."""

import copy
import dataclasses
import json
import tempfile
from pathlib import Path

import torch

from rayft.config.sections import Config
from rayft.export.card import CARD, model_card
from rayft.export.full_model import write_full_model
from rayft.export.inference_settings import generation_config, trained_tokenizer
from rayft.export.merge import MergedWeights
from rayft.models.lora import ADAPTER_KEY_PREFIX
from rayft.models.opened import OpenedModel
from rayft.models.skeleton import build_skeleton
from rayft.run.record import RunRecord
from rayft.run.stored.snapshot import CONFIGS, Snapshot
from rayft.run.stored.trained import trained_weights
from rayft.storage.folder import Folder
from rayft.storage.tensor_file import write_tensors

# All that an export, or `save_pretrained`, may leave in a folder and a loader would pick up.
MODEL_FILE_PATTERNS = (
    *CONFIGS,
    CARD,
    *("adapter_model.*", "model*.safetensors", "model.safetensors.index.json", "pytorch_model*.bin*"),
    *("generation_config.json", "chat_template.jinja", "additional_chat_templates/*.jinja"),
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json"),
    *("added_tokens.json", "vocab.json", "merges.txt", "spiece.model"),
)


def write_model_files(
    record: RunRecord, opened: OpenedModel, snapshot: Snapshot, out: Folder, dtype: torch.dtype | None
) -> float:
    """The whole model in `dtype`, or with None the adapter. Returns `MergedWeights.rounding_error`."""
    config, rounding_error = record.config, 0.0
    if config.lora:  # the snapshot has replaced all that it gave, and it may be gone
        config = dataclasses.replace(config, lora=dataclasses.replace(config.lora, init_from=None))
    with tempfile.TemporaryDirectory() as temporary:
        small = Path(temporary)
        trained_tokenizer(record, opened).save_pretrained(small)
        generation_config(record, opened).to_json_file(small / "generation_config.json")
        (small / CARD).write_text(
            model_card(record, opened, snapshot, is_adapter=dtype is None), encoding="utf-8"
        )
        if dtype is None:
            _write_adapter(config, opened, snapshot, out, small)
        else:
            rounding_error = _write_model(config, opened, snapshot, dtype, out, small)
        for path in sorted(small.rglob("*.*"), key=lambda path: path.name in CONFIGS):
            out.write(path.relative_to(small).as_posix(), path.read_bytes())
    return rounding_error


def _write_model(
    config: Config, opened: OpenedModel, snapshot: Snapshot, dtype: torch.dtype, out: Folder, small: Path
) -> float:
    skeleton = build_skeleton(opened, config.lora, dtype, with_files=True)
    plain = build_skeleton(opened, None, dtype, with_files=True) if config.lora else skeleton
    with trained_weights(snapshot, skeleton) as trained:
        merged = MergedWeights(config, skeleton, trained, dtype)
        write_full_model(plain, merged.value, merged.adapted, dtype, out, small)
    return merged.rounding_error


def _write_adapter(config: Config, opened: OpenedModel, snapshot: Snapshot, out: Folder, small: Path) -> None:
    # Only the stored weights tell whether embeddings are really tied, and only trained ones need that.
    needs_ties = bool(config.model.add_tokens or (config.lora and config.lora.train_modules))
    skeleton = build_skeleton(opened, config.lora, with_files=needs_ties)
    assert skeleton.adapter is not None
    tensors: dict[str, torch.Tensor] = {}
    with trained_weights(snapshot, skeleton) as trained:
        for name in trained.shapes:
            keys = (ADAPTER_KEY_PREFIX + alias for alias in skeleton.names[name])
            tensors |= dict.fromkeys(keys, trained.whole(name))
    with out.open_write("adapter_model.safetensors") as file:
        write_tensors(file, tensors, {"format": "pt"})
    settings = copy.copy(skeleton.adapter.peft_config)
    settings.base_model_name_or_path, settings.revision = config.model.name, config.model.revision
    settings.inference_mode = True
    (small / "adapter_config.json").write_text(json.dumps(settings.to_dict(), indent=2, default=sorted))
