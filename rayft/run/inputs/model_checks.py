"""All that can be found wrong with a model before its weights load."""

import dataclasses

from rayft.config.sections import Config
from rayft.errors import ConfigError
from rayft.models.experts import fused_experts
from rayft.models.forward.limits import check_fp8, check_precision, check_sequence_parallel
from rayft.models.hub import check_hub_has_weights, is_folder
from rayft.models.initial_weights import InitialWeights
from rayft.models.lora import trained_embeddings
from rayft.models.opened import OpenedModel
from rayft.models.prior_adapter import check_prior_settings
from rayft.models.quantized import check_quantizer_installed
from rayft.models.skeleton import Skeleton, build_skeleton
from rayft.objectives.choice import check_framing


def check_weights(config: Config, opened: OpenedModel, *, has_begun: bool = False) -> Skeleton:
    """Refuses a model that lacks some. A hub model's weights are left to the nodes to read.

    The config of `lora.init_from` matters only to a run that has not begun.
    """
    model, lora = config.model, config.lora
    check_framing(config, opened.framing.is_causal)
    skeleton = build_skeleton(opened, lora, with_files=is_folder(model))
    if model.pretrained and not is_folder(model):
        check_hub_has_weights(model)
    if skeleton.quantized:
        check_quantizer_installed()
    if lora and lora.init_from and skeleton.adapter and not has_begun:
        check_prior_settings(lora, lora.init_from, skeleton.adapter.token_ids)
    InitialWeights(config, skeleton)  # every weight can be had
    return skeleton


def check_model(config: Config, opened: OpenedModel, *, has_begun: bool = False) -> Skeleton:
    """Refuses a model that cannot be trained so."""
    model, skeleton = config.model, check_weights(config, opened, has_begun=has_begun)
    check_precision(skeleton.model, model.precision)
    check_sequence_parallel(skeleton.model, 0, config.parallel.sequence, model.train_vision)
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
    return skeleton


def check_takes_images(config: Config, opened: OpenedModel) -> None:
    """Refuses a model whose tower cannot be run, or lacks weights."""
    skeleton = build_skeleton(opened, config.lora, with_files=is_folder(config.model), with_tower=True)
    check_sequence_parallel(skeleton.model, 0, config.parallel.sequence, has_tower=True)
    InitialWeights(config, skeleton)


def with_experts_settled(config: Config, skeleton: Skeleton) -> Config:
    """States what `lora.experts=auto` chose, since a branch or an export may not share the reasons."""
    lora, adapter = config.lora, skeleton.adapter
    if not (lora and adapter and lora.experts == "auto" and fused_experts(skeleton.model)):
        return config
    if adapter.experts and lora.targets != "all-linear":  # `true` would take those that it does not name, too
        return config
    return dataclasses.replace(config, lora=dataclasses.replace(lora, experts=bool(adapter.experts)))
