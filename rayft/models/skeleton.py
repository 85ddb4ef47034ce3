"""A model with its adapters but without weights: parameters on the meta device, buffers real."""

import copy
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from rayft.config.sections import LoraConfig
from rayft.errors import ModelError
from rayft.framing import framing_of
from rayft.models.lora import Adapter, add_adapter
from rayft.models.names import parameter_names
from rayft.models.opened import OpenedModel
from rayft.models.quantized import QuantizedLinear, quantize_blocks
from rayft.models.stored import StoredWeights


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
    quantized: dict[str, QuantizedLinear]


def build_skeleton(
    opened: OpenedModel,
    lora: LoraConfig | None,
    dtype: torch.dtype = torch.float32,
    *,
    with_files: bool = False,
) -> Skeleton:
    """Without the weight files, the model's config alone decides which weights are tied."""
    if getattr(opened.architecture, "quantization_config", None):
        raise ModelError(
            f"{opened.settings.name} holds quantized weights. Use the model that it was made from."
        )
    model = empty_model(opened.architecture, dtype)
    stored = StoredWeights(model, opened.files) if with_files and opened.files else None
    _tie_weights(model, stored)
    adapter = None if lora is None else add_adapter(model, lora, bool(opened.settings.add_tokens))
    blocks, quantized = find_blocks(model), {}
    if lora and lora.quantize_base:
        quantized = quantize_blocks(model, blocks, dtype)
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
    )


def auto_class(architecture: Any) -> Any:
    import transformers

    auto = getattr(transformers, f"AutoModel{framing_of(architecture).auto_suffix}")
    if type(architecture) not in auto._model_mapping:  # the private name for its public table
        raise ModelError(
            f"model.name: a {architecture.model_type} model does not generate text. "
            "Use a causal language model, or an encoder-decoder such as T5."
        )
    return auto


def own_attention(architecture: Any) -> str | None:
    """sdpa cannot cap attention scores, so a model that caps them needs its eager code."""
    return "eager" if getattr(architecture.get_text_config(), "attn_logit_softcapping", None) else None


def empty_model(architecture: Any, dtype: torch.dtype) -> Any:
    from accelerate import init_empty_weights
    from transformers.initialization import no_init_weights

    auto = auto_class(architecture)
    architecture = copy.deepcopy(architecture)
    if hasattr(text := architecture.get_text_config(), "output_router_logits"):
        text.output_router_logits = False  # that loss depends on how a batch is split over workers
    for setting in ("layerdrop", "encoder_layerdrop", "decoder_layerdrop"):
        if getattr(text, setting, 0):
            setattr(text, setting, 0.0)  # ranks that skipped different blocks would wait for each other
    try:
        with init_empty_weights(include_buffers=False), no_init_weights():
            return auto.from_config(
                architecture, dtype=dtype, attn_implementation=own_attention(architecture)
            )
    except (ValueError, ImportError, AssertionError) as error:
        cause = " ".join(str(error).split())
        raise ModelError(
            f"transformers cannot build this {architecture.model_type} model: {cause}"
        ) from error


def _tie_weights(model: Any, stored: StoredWeights | None) -> None:
    """Tie as the config says, except weights that are stored with different values (as flan-T5's are)."""
    for target, source in model.get_expanded_tied_weights_keys(all_submodels=True).items():
        if stored and target in stored and source in stored and not stored.equal(target, source):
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
