"""A model with its adapters but without weights: parameters on the meta device, buffers real."""

from collections import Counter
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from rayft.config.sections import LoraConfig
from rayft.errors import ConfigError, ModelError
from rayft.models.classes import empty_model, remove_towers, vision_parts
from rayft.models.experts import (
    check_needs_no_balancing,
    expert_tensors,
    fused_experts,
    other_experts,
    take_over_experts,
)
from rayft.models.lora import Adapter, add_adapter
from rayft.models.names import parameter_names, plain_name
from rayft.models.opened import OpenedModel
from rayft.models.precision import kept_precise
from rayft.models.quantized import QuantizedLinear, QuantizedWeight
from rayft.models.stored import StoredWeights
from rayft.models.tower import Tower, tower_of


@dataclass(frozen=True)
class Skeleton:
    model: Any
    blocks: list[nn.Module]
    adapter: Adapter | None
    stored: StoredWeights | None
    # Each parameter's names. A tied one has several, and the first is its name in a checkpoint.
    names: dict[str, list[str]]
    shapes: dict[str, tuple[int, ...]]
    trainable: list[str]
    # By the name of the weight that each stands for. `names` and `shapes` have its codes and scales instead.
    quantized: dict[str, QuantizedWeight]
    notices: list[str]
    tower: Tower | None = None  # `blocks` has none of its own

    def parameter_names(self) -> dict[nn.Parameter, list[str]]:
        """Of the parameters as they are now: a backend may have replaced some, and taken the tower out."""
        return parameter_names(self.model) | (parameter_names(self.tower.module) if self.tower else {})


def build_skeleton(
    opened: OpenedModel,
    lora: LoraConfig | None,
    dtype: torch.dtype = torch.float32,
    *,
    with_files: bool = False,
    with_tower: bool = False,
    saved: Container[str] | None = None,
) -> Skeleton:
    """Builds the model on the meta device. Without `with_files`, its config decides which weights are tied.

    A vision tower is left out, unless it is asked for or trained.
    `saved` has the names in a full fine-tune's checkpoint, which tell that without the base being read.
    """
    as_published = opened.settings.pretrained and not opened.settings.as_text_model
    notices = opened.quantization.notices(opened.settings.name) if opened.quantization else []
    model = empty_model(opened.architecture, dtype, prefer_text=not as_published)
    stored = StoredWeights(model, opened.weights) if with_files and opened.weights else None
    _tie_weights(model, stored, saved)
    trains_tower = opened.settings.train_vision
    parts = _checked_vision_parts(model, opened) if with_tower or trains_tower else {}
    if as_published:
        remove_towers(model)
    blocks, quantized = find_blocks(model), {}
    if trains_tower:
        _put_back(model, parts, trained=True)
    adapter = None if lora is None else add_adapter(model, lora, opened)
    if with_tower and not trains_tower:  # only now, so that it gets no adapters
        _put_back(model, parts, trained=False)
    tower = Tower(model, list(parts), opened.processor) if parts and opened.processor else None
    if tower and trains_tower and not tower.is_trained:
        raise ConfigError(
            "model.train_vision is true, but lora.targets selects no layer of the vision tower. "
            "Name some of them too, or use lora.targets=all-linear."
        )
    if lora and lora.quantize_base:
        quantized = _quantize_blocks(model, blocks, dtype, with_experts=lora.quantize_experts)
        if others := other_experts(model):
            notices.append(
                f"Experts such as {others[0]} have a form of their own, and are not held in 4 bits."
            )
    take_over_experts(model)
    names = parameter_names(model)
    return Skeleton(
        model=model,
        blocks=blocks,
        adapter=adapter,
        stored=stored,
        names={aliases[0]: aliases for aliases in names.values()},
        shapes={aliases[0]: tuple(parameter.shape) for parameter, aliases in names.items()},
        trainable=[aliases[0] for parameter, aliases in names.items() if parameter.requires_grad],
        quantized=quantized,
        notices=notices + (adapter.notices if adapter else []),
        tower=tower,
    )


def _checked_vision_parts(model: Any, opened: OpenedModel) -> dict[str, nn.Module]:
    settings, names = opened.settings, vision_parts(model)
    need = "model.train_vision is true" if settings.train_vision else "There are images in the data"
    remedy = "leave that setting out" if settings.train_vision else "remove the images"
    if not settings.pretrained or settings.as_text_model:
        setting = "as_text_model=true" if settings.pretrained else "pretrained=false"
        raise ConfigError(f"{need}, but model.{setting} builds only a language model. Drop it, or {remedy}.")
    if not (names and opened.processor):
        lack = "no vision tower that runs apart from its language model"
        raise ModelError(
            f"{need}, but {settings.name} has {'no processor' if names else lack}. "
            f"Choose another model, or {remedy}."
        )
    return {name: model.get_submodule(name) for name in names}


def _put_back(model: Any, parts: dict[str, nn.Module], trained: bool) -> None:
    for name, part in parts.items():
        model.set_submodule(name, part)
    tower_of(model, list(parts)).requires_grad_(trained)


def _quantize_blocks(
    model: Any, blocks: list[nn.Module], dtype: torch.dtype, with_experts: bool
) -> dict[str, QuantizedWeight]:
    """Replace the blocks' frozen matrices in an empty model. Returns them by the names that they had."""
    in_blocks = {module for block in blocks for module in block.modules()}
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    fragile = kept_precise(model)
    quantized: dict[str, QuantizedWeight] = {}
    for name, module in list(model.named_modules()):
        # A subclass computes something else, as some routers do.
        if type(module) is not nn.Linear or module not in in_blocks or uses[id(module.weight)] > 1:
            continue
        if any(part.requires_grad for part in module.parameters()) or fragile & set(name.split(".")):
            continue
        quantized[plain_name(f"{name}.weight")] = layer = QuantizedLinear(module, dtype)
        model.set_submodule(name, layer)
    for name, experts in fused_experts(model).items() if with_experts else ():
        for tensor in expert_tensors(experts):
            if not (weight := getattr(experts, tensor)).requires_grad and uses[id(weight)] == 1:
                delattr(experts, tensor)
                quantized[f"{name}.{tensor}"] = stack = QuantizedWeight(weight.shape, dtype)
                setattr(experts, tensor, stack)
    if not quantized:
        raise ConfigError(
            f"lora.quantize_base: the blocks of this {model.config.model_type} model have no frozen "
            "torch.nn.Linear layers, and no others can be quantized. Set lora.quantize_base=null."
        )
    return quantized


def check_may_begin(skeleton: Skeleton, pretrained: bool) -> None:
    """Refuses a new run that would lack adapters or load balancing. One that has begun so goes on."""
    if not pretrained:
        check_needs_no_balancing(skeleton.model)
    if skeleton.adapter and skeleton.adapter.refusal:
        raise ConfigError(skeleton.adapter.refusal)


def _tie_weights(model: Any, stored: StoredWeights | None, saved: Container[str] | None) -> None:
    """Tie as the config says, except weights that are stored with different values (as flan-T5's are)."""
    for target, source in model.get_expanded_tied_weights_keys(all_submodels=True).items():
        if stored and target in stored and source in stored:
            differ = (
                not stored.equal(target, source) if saved is None else target in saved and source in saved
            )
            if differ:
                continue
        owner, _, attribute = target.rpartition(".")
        setattr(model.get_submodule(owner), attribute, model.get_parameter_or_buffer(source))


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """The repeated layers: members of the outermost module lists that own all their parameters."""
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))

    def is_block(module: nn.Module) -> bool:
        own = Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))
        composite = any(module.children()) and not isinstance(module, nn.ModuleList | nn.ModuleDict)
        return composite and bool(own) and all(uses[key] == count for key, count in own.items())

    def search(module: nn.Module) -> list[nn.Module]:
        if isinstance(module, nn.ModuleList):
            return [member for member in module if is_block(member)]
        return [block for child in module.children() for block in search(child)]

    return search(model)
