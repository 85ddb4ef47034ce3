"""All that can be found wrong with a model before its weights load."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from rayft.config.sections import Config, LoraConfig
from rayft.engine.parameter_groups import trained_embeddings
from rayft.errors import ConfigError, ModelError
from rayft.models.experts import fused_experts
from rayft.models.files.hub import check_hub_has_weights, is_folder, small_files
from rayft.models.files.tensor_files import TensorFiles
from rayft.models.forward.limits import check_fp8, check_precision, check_sharing
from rayft.models.opened import OpenedModel
from rayft.models.packed import check_quantizer_installed
from rayft.models.skeleton import Skeleton, build_skeleton
from rayft.models.weights.initial import InitialWeights


@dataclass(frozen=True)
class CheckedModel:
    skeleton: Skeleton
    contents: dict[str, str | None]
    lora: LoraConfig | None  # as the run records it


def check_model(config: Config, opened: OpenedModel) -> CheckedModel:
    """A hub model's weights are left to the nodes that train: its commit identifies them."""
    model = config.model
    skeleton = build_skeleton(opened, config.lora, with_files=is_folder(model))
    if model.pretrained and not is_folder(model):
        check_hub_has_weights(model)
    if skeleton.quantized:
        check_quantizer_installed()
    prior = InitialWeights(config, skeleton).prior
    check_precision(skeleton.model, model.precision)
    check_sharing(skeleton.model, 0, config.parallel.sequence)
    if model.precision == "fp8":
        check_fp8(skeleton.model, skeleton.blocks)
    scalars = [name for name in skeleton.trainable if not skeleton.shapes[name]]
    if scalars and config.parallel.strategy == "fsdp":
        raise ConfigError(f"FSDP cannot train {scalars[0]}, a scalar. Use parallel.strategy=zero3, or LoRA.")
    if config.optimizer.embedding_lr_factor != 1 and not trained_embeddings(skeleton.model):
        raise ConfigError(
            "optimizer.embedding_lr_factor is set, but this run does not train the embeddings. "
            "Name them in lora.train_modules, or leave it out."
        )
    contents = {
        "model.name": _folder_digest(small_files(model)["config.json"], opened.files)
        if is_folder(model)
        else None,
        "lora.init_from": prior.files.fingerprint() if prior else None,
    }
    lora = config.lora
    if lora and prior and skeleton.adapter and skeleton.adapter.notices:
        # The prior adapter has had its say in that, and may be gone when the run is exported.
        lora = dataclasses.replace(lora, experts=False) if fused_experts(skeleton.model) else lora
    return CheckedModel(skeleton, contents, lora)


def check_unchanged(
    config: Config, edition: int, contents: Mapping[str, str | None], with_adapter: bool
) -> None:
    """Reads the files anew. `contents` is what `check_model` found when the run began."""
    opened, adapter = OpenedModel(config.model, edition), config.lora and config.lora.init_from
    if adapter and with_adapter:
        now = check_model(config, opened).contents
    elif contents.get("model.name"):
        now = {"model.name": _folder_digest(small_files(config.model)["config.json"], opened.files)}
    else:  # a hub model is pinned to its commit
        return
    for key, source in (("model.name", config.model.name), ("lora.init_from", adapter)):
        if key in now and now[key] != contents.get(key):
            raise ModelError(
                f"{key}: {source} no longer holds what the run began with. "
                "Put those files back and run the same command again, or start a run under another name."
            )


def _folder_digest(architecture: Path, files: TensorFiles | None) -> str:
    settings = json.loads(architecture.read_bytes())
    settings.pop("transformers_version", None)
    text = json.dumps([settings, files and files.fingerprint()], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]
