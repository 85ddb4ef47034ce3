"""The forward pass of a Llama-like block over packed examples, on the block's own parameters."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from rayft.models.forward.attention import Documents, attend, window_of
from rayft.models.forward.fused.pointwise import Rotation, added_and_normed, normed
from rayft.models.forward.fused.projections import can_project, project

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_LAYERS = [f"self_attn.{name}_proj" for name in "qkvo"] + [
    f"mlp.{name}_proj" for name in ("gate", "up", "down")
]


def can_fuse(model: Any, blocks: list[nn.Module]) -> bool:
    """By the model's description. The probe then compares the results with the model's own."""
    text = model.config.get_text_config()
    return (
        text.model_type in FAMILIES
        and text.hidden_act == "silu"
        and bool(blocks)
        and all(can_project(block.get_submodule(name)) for block in blocks for name in _LAYERS)
    )


def has_dropout(model: Any) -> bool:
    rate = getattr(model.config.get_text_config(), "attention_dropout", 0)
    return bool(rate) or any(isinstance(one, nn.Dropout) and one.p > 0 for one in model.modules())


def fused_forward(
    block: Any,
    fp8: bool,
    in_tiles: Callable[..., torch.Tensor] | None,
    hidden: torch.Tensor,
    *,
    attention_mask: torch.Tensor,
    position_embeddings: tuple[torch.Tensor, torch.Tensor],
    documents: Documents,
    **_: Any,
) -> torch.Tensor:
    attention, mlp = block.self_attn, block.mlp
    rows, inputs = added_and_normed(block.input_layernorm, hidden.squeeze(0))
    layers = attention.q_proj, attention.k_proj, attention.v_proj
    query, key, value = (
        part.view(len(rows), -1, attention.head_dim) for part in project(layers, inputs, fp8=fp8)
    )
    if hasattr(attention, "q_norm"):
        query, key = normed(attention.q_norm, query), normed(attention.k_norm, key)
    cos, sin = (part.view(len(rows), 1, -1) for part in position_embeddings)
    half = sin[..., : attention.head_dim // 2]
    sin = torch.cat([-half, half], dim=-1)
    attended = attend(
        Rotation.apply(query, cos, sin),
        Rotation.apply(key, cos, sin),
        value,
        documents,
        scale=attention.scaling,
        window=window_of(attention_mask),
        dropout=attention.attention_dropout if block.training else 0.0,
    )
    [addition] = project([attention.o_proj], attended.flatten(1), fp8=fp8)
    rows, inputs = added_and_normed(block.post_attention_layernorm, rows, addition)
    del addition

    def through_mlp(inputs: torch.Tensor) -> torch.Tensor:
        gate, up = project([mlp.gate_proj, mlp.up_proj], inputs, fp8=fp8)
        return project([mlp.down_proj], gate, times=up, fp8=fp8)[0]

    return rows[None] + (in_tiles(through_mlp, inputs) if in_tiles else through_mlp(inputs))
