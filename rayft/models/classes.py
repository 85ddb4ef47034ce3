"""Which of transformers' classes a model is built as, and which of its parts serve text."""

import copy
import inspect
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from rayft.errors import ModelError

# Inside the language model, and skipped when there is no image.
_IMAGE_BLOCKS = ("MllamaCrossAttentionDecoderLayer",)
# Outside it, yet called on plain text too.
_ALWAYS_CALLED = ("Gemma3nMultimodalEmbedder",)
_ENCODER_TOWERS = ("vision_tower", "multi_modal_projector")
_FOR_SOUND = re.compile("audio|speech|sound")


def auto_classes(architecture: Any) -> dict[str, Any]:
    """The architecture's classes that write text, by how the name of their auto class ends."""
    import transformers

    # The first also holds decoders with an audio tower.
    tables = {"ForSeq2SeqLM": transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING}
    if not architecture.is_encoder_decoder:
        tables["ForImageTextToText"] = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        tables["ForCausalLM"] = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return {name: table[type(architecture)] for name, table in tables.items() if type(architecture) in table}


def model_class(architecture: Any, prefer_text: bool = False) -> Any:
    """The class that the model was published as. `prefer_text` takes a wrapper's text-only twin, if any."""
    found = list(auto_classes(architecture).values())
    if not found or "pixel_values" in _required_inputs(found[-1]):
        raise ModelError(
            f"model.name: transformers has no class that takes text alone and writes text for this "
            f"{architecture.model_type} model. Use a causal language model, a vision-language model such as "
            "Gemma 3, or an encoder-decoder such as T5."
        )
    if _reads_ahead(architecture):
        raise ModelError(
            f"model.name: this {architecture.model_type} model is an encoder, whose tokens see those after "
            "them, so it cannot learn to write. Use a causal language model or an encoder-decoder."
        )
    named = [one for one in found if one.__name__ in (architecture.architectures or ())]
    return found[-1] if prefer_text else (named or found)[0]


def _required_inputs(kind: Any) -> list[str]:
    return [
        name for name, one in inspect.signature(kind.forward).parameters.items() if one.default is one.empty
    ]


def _reads_ahead(architecture: Any) -> bool:
    import transformers

    is_masked = type(architecture) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    looks_back = any(getattr(architecture, key, False) for key in ("is_decoder", "causal"))
    return is_masked and not (looks_back or architecture.is_encoder_decoder)


def empty_model(architecture: Any, dtype: torch.dtype, prefer_text: bool = False) -> Any:
    """The model with its parameters on the meta device, and real buffers."""
    from accelerate import init_empty_weights
    from transformers.initialization import no_init_weights

    kind, architecture = model_class(architecture, prefer_text), copy.deepcopy(architecture)
    if hasattr(text := architecture.get_text_config(), "output_router_logits"):
        text.output_router_logits = False  # that loss depends on how a batch is split over workers
    for setting in ("layerdrop", "encoder_layerdrop", "decoder_layerdrop"):
        if getattr(text, setting, 0):
            setattr(text, setting, 0.0)  # ranks that skipped different blocks would wait for each other
    for part in (architecture, text):
        vars(part).pop("quantization_config", None)  # weights are dequantized as they are read
    if kind.config_class is type(text):
        architecture = text
    try:
        with init_empty_weights(include_buffers=False), no_init_weights():
            # What the public AutoModel.from_config calls, once it has chosen a class.
            return kind._from_config(
                architecture, dtype=dtype, attn_implementation=own_attention(architecture)
            )
    except (ValueError, ImportError, AssertionError) as error:
        cause = " ".join(str(error).split())
        raise ModelError(
            f"transformers cannot build this {architecture.model_type} model: {cause}"
        ) from error


def own_attention(architecture: Any) -> str | None:
    """sdpa cannot cap attention scores, so a model that caps them needs its eager code."""
    return "eager" if getattr(architecture.get_text_config(), "attn_logit_softcapping", None) else None


def is_wrapper(model: Any) -> bool:
    return not model.config.is_encoder_decoder and model.config.get_text_config() is not model.config


def remove_towers(model: Any) -> None:
    """Takes out what serves only images or sound. The little that has to stay is frozen."""
    for name in _towers(model):
        model.set_submodule(name, _Removed(name))
    if is_wrapper(model):
        language = {weight for part in _language_parts(model) for weight in part.parameters()}
        for weight in model.parameters():
            weight.requires_grad_(weight.requires_grad and weight in language)


def vision_parts(model: Any) -> list[str]:
    """The names of the tower and its projector. There are none if they cannot run apart from the rest."""
    takes_features = "mm_encoder_outputs" in inspect.signature(model.forward).parameters
    has_token = getattr(model.config, "image_token_id", None) is not None
    encodes = is_wrapper(model) and hasattr(model.base_model, "get_image_features")
    has_image_blocks = any(type(module).__name__ in _IMAGE_BLOCKS for module in model.modules())
    if has_image_blocks or not (takes_features and has_token and encodes):
        return []
    return [name for name in _towers(model) if not _FOR_SOUND.search(name)]


def _language_parts(model: Any) -> list[nn.Module]:
    parts = (model.get_decoder(), model.get_output_embeddings(), model.get_input_embeddings())
    return [part for part in parts if part is not None]


def _towers(model: Any) -> list[str]:
    modules = dict(model.named_modules())
    if not is_wrapper(model):
        return [name for name in modules if name.rpartition(".")[2] in _ENCODER_TOWERS]
    language, kept = model.get_decoder(), set(_language_parts(model))

    def outside(parent: nn.Module, prefix: str) -> list[str]:
        found = []
        for name, child in parent.named_children():
            if child in kept or type(child).__name__ in _ALWAYS_CALLED:
                continue
            if kept & set(child.modules()):
                found += outside(child, f"{prefix}{name}.")
            elif any(True for _ in child.parameters()):
                found.append(prefix + name)
        return found

    inside = [name for name, module in modules.items() if type(module).__name__ in _IMAGE_BLOCKS]
    return ([] if language in (model, model.base_model) else outside(model, "")) + inside


class _Removed(nn.Module):
    device = None  # some models move their inputs to a tower's before they see that it has none

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name

    def forward(self, *_: Any, **__: Any) -> None:
        raise ModelError(
            f"model.name: this model calls its {self._name} even on plain text, which rayft does not "
            "expect of a tower. Use another model."
        )


def renaming(source: Any, target: Any) -> Callable[[str], str]:
    """Maps names in one class of a model to those in another: a wrapper nests its text-only twin's parts."""
    if type(source) is type(target):
        return lambda name: name
    paths = list(zip(language_paths(source), language_paths(target), strict=True))

    def renamed(name: str) -> str:
        moved = (new + name.removeprefix(old) for old, new in paths if f"{name}.".startswith(f"{old}."))
        return next(moved, name)

    return renamed


def language_paths(model: Any) -> list[str]:
    """The names of the decoder, the head and the embeddings."""
    names = {module: name for name, module in model.named_modules()}
    return [names[part] for part in _language_parts(model)]
