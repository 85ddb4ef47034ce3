"""What a model's config says about how it can be trained, where a short trial could not find out."""

from typing import Any, Literal

from torch import nn

from rayft.errors import ConfigError
from rayft.execution import Arrangement
from rayft.models.classes import is_wrapper
from rayft.models.forward.fused.block import FAMILIES, can_fuse
from rayft.models.precision import kept_precise

_PACKABLE_LAYERS = {"full_attention", "sliding_attention"}
# Settings that act on a token's index in the whole input, or only on long inputs.
_UNPACKABLE_SETTINGS = ("attention_chunk_size", "attn_temperature_tuning", "alibi", "index_topk")
_BATCH_DEPENDENT_SETTINGS = ("expert_capacity",)


def fastest_arrangement(model: Any, longest: int) -> tuple[Arrangement, str]:
    """The fastest that could be right for examples up to that length, and why no faster one is."""
    text = model.config.get_text_config()
    if setting := _first_set(text, _BATCH_DEPENDENT_SETTINGS):
        return "single", f"{setting} makes its results depend on the batch"
    if longest > _rope_changes_after(text, "longrope"):
        return "single", "its position encoding depends on the longest example in the batch"
    if model.config.is_encoder_decoder:
        return "padded", "it is an encoder-decoder"
    if not (model.get_decoder() if is_wrapper(model) else model).is_backend_compatible():
        return "padded", "its attention cannot be replaced"
    if other := set(getattr(text, "layer_types", None) or ()) - _PACKABLE_LAYERS:
        return "padded", f"it has {min(other)} layers"
    if any(isinstance(module, nn.Conv1d) for module in model.modules()):
        return "padded", "it has convolution layers"
    if setting := _first_set(text, _UNPACKABLE_SETTINGS):
        return "padded", f"it sets {setting}"
    return "packed", ""


def check_sequence_parallel(model: Any, longest: int, degree: int | str, has_tower: bool = False) -> None:
    reason = "it runs with its vision tower" if has_tower else fastest_arrangement(model, longest)[1]
    if degree not in ("auto", 1) and reason:
        raise ConfigError(
            f"parallel.sequence is {degree}, but workers cannot share this model's examples, since {reason}. "
            "Set parallel.sequence=auto."
        )


def has_sinks(model: Any) -> bool:
    return any(isinstance(getattr(module, "sinks", None), nn.Parameter) for module in model.modules())


def check_length(model: Any, longest: int) -> None:
    text = model.config.get_text_config()
    limit = getattr(text, "max_position_embeddings", None)
    if longest > _rope_changes_after(text, "dynamic"):
        cause = "dynamic RoPE scaling makes an example's result depend on those before it"
    elif (
        limit
        and longest > limit > 0
        and not getattr(text, "rope_parameters", None)
        and _has_table(model, limit)
    ):
        cause = "the model has no position embeddings"
    else:
        return
    raise ConfigError(
        f"The longest example has {longest:,} tokens, and beyond {limit:,} {cause}. "
        f"Set data.max_length={limit}."
    )


def context_length(architecture: Any, side: Literal["encoder", "decoder"] = "decoder") -> int | None:
    """How many tokens a transformers config says that its model takes. T5, Mamba and BLOOM state none."""
    text = getattr(architecture, side, None) or architecture.get_text_config()
    stated = (f"max_{side}_position_embeddings", "max_position_embeddings", "max_seq_len")
    return next((length for name in stated if (length := getattr(text, name, None) or 0) > 0), None)


def check_precision(model: Any, precision: str) -> None:
    if precision == "fp16" and (fragile := ", ".join(sorted(kept_precise(model)))):
        raise ConfigError(
            f"model.precision=fp16: transformers says that this model's {fragile} layers overflow in fp16. "
            "Use bf16 or fp32."
        )


def check_fp8(model: Any, blocks: list[nn.Module]) -> None:
    if model.config.get_text_config().model_type not in FAMILIES or not can_fuse(model, blocks):
        raise ConfigError(
            f"model.precision=fp8 works for {', '.join(FAMILIES)} models, without DoRA. Use bf16."
        )


def _has_table(model: Any, rows: int) -> bool:
    embeddings = (module for module in model.modules() if isinstance(module, nn.Embedding))
    return any(0 <= table.num_embeddings - rows <= 2 for table in embeddings)  # OPT and BART keep two spare


def _first_set(text: Any, settings: tuple[str, ...]) -> str | None:
    return next((setting for setting in settings if getattr(text, setting, None)), None)


def _rope_changes_after(text: Any, rope_type: str) -> float:
    parameters = getattr(text, "rope_parameters", None) or {}
    by_layer = [value for value in parameters.values() if isinstance(value, dict)] or [parameters]
    own_limit = "original_max_position_embeddings" if rope_type == "longrope" else None
    limits = [
        rope.get(own_limit) or text.max_position_embeddings
        for rope in by_layer
        if rope.get("rope_type") == rope_type
    ]
    return min(limits, default=float("inf"))
