"""A checkpoint as files that stock PEFT or transformers loads."""

import copy
import json
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from rayft.checkpoint.manifest import Manifest
from rayft.checkpoint.shards import ShardReader
from rayft.checkpoint.store import CheckpointStore
from rayft.config.sections import Config
from rayft.export.full_model import write_full_model
from rayft.models.hub import load_architecture
from rayft.models.lora import ADAPTER_KEY_PREFIX
from rayft.models.skeleton import DTYPES, Skeleton, build_skeleton, pretrained_files
from rayft.models.tokenizer import load_tokenizer
from rayft.run.record import RunRecord
from rayft.storage.folder import Folder
from rayft.storage.tensor_file import write_tensors

# Written last, so a folder that has one of these is whole.
_CONFIGS = ("adapter_config.json", "config.json")


def is_whole(out: Folder) -> bool:
    return any(out.exists(name) for name in _CONFIGS)


def write_final(record: RunRecord, store: CheckpointStore, manifest: Manifest, out: Folder) -> None:
    """The adapter, or without LoRA the whole model, with the tokenizer. It replaces what `out` held."""
    config = record.config
    for name in _CONFIGS:
        out.delete(name)
    out.delete_all()
    with ShardReader(store.folder(manifest.step), manifest) as reader, tempfile.TemporaryDirectory() as small:
        load_tokenizer(config.model).save_pretrained(small)
        if config.lora:
            _write_adapter(config, manifest, reader.whole, out, Path(small))
        else:
            dtype = DTYPES[config.model.precision]
            skeleton = build_skeleton(config, pretrained_files(config.model), dtype)
            write_full_model(skeleton, reader.whole, dtype, out, Path(small))
        _generation_config(config, record.resolved.end_of_turn_ids).to_json_file(
            Path(small, "generation_config.json")
        )
        for path in sorted(Path(small).rglob("*.*"), key=lambda path: path.name in _CONFIGS):
            out.write(path.relative_to(small).as_posix(), path.read_bytes())


def _write_adapter(
    config: Config, manifest: Manifest, value: Callable[[str], torch.Tensor], out: Folder, small: Path
) -> None:
    # Only the stored weights tell whether embeddings are really tied, and only trained ones need that.
    needs_ties = bool(config.model.add_tokens or (config.lora and config.lora.train_modules))
    skeleton: Skeleton = build_skeleton(config, pretrained_files(config.model) if needs_ties else None)
    assert skeleton.adapter is not None
    tensors = {}
    for name in manifest.parameters:
        tensors.update(
            dict.fromkeys((ADAPTER_KEY_PREFIX + alias for alias in skeleton.names[name]), value(name))
        )
    with out.open_write("adapter_model.safetensors") as file:
        write_tensors(file, tensors, {"format": "pt"})
    settings = copy.copy(skeleton.adapter.peft_config)
    settings.base_model_name_or_path, settings.revision = config.model.name, config.model.revision
    settings.inference_mode = True
    (small / "adapter_config.json").write_text(json.dumps(settings.to_dict(), indent=2, default=sorted))


def _generation_config(config: Config, end_of_turn_ids: Sequence[int]) -> Any:
    """The model's own, but stopping also where the trained answers end."""
    from transformers import GenerationConfig

    try:
        generation = GenerationConfig.from_pretrained(config.model.name, revision=config.model.revision)
    except OSError:
        generation = GenerationConfig.from_model_config(load_architecture(config.model))
    own = generation.eos_token_id
    own = [] if own is None else [own] if isinstance(own, int) else own
    generation.eos_token_id = list(dict.fromkeys([*end_of_turn_ids, *own])) or None
    return generation
