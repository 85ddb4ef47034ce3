"""The forward pass of a Llama-like block over packed examples, on the block's own parameters."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from rayft.models.forward.attention import Documents, attend, window_of
from rayft.models.forward.fused.mixture import through_experts
from rayft.models.forward.fused.pointwise import Rotation, added_and_normed, normed
from rayft.models.forward.fused.projections import can_project, project

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text")
MIXTURES = ("gpt_oss", "mixtral", "qwen3_moe")
_IN_ATTENTION = [f"self_attn.{name}_proj" for name in "qkvo"]
_IN_MLP = [f"mlp.{name}_proj" for name in ("gate", "up", "down")]


def can_fuse(model: Any, blocks: list[nn.Module]) -> bool:
    """By the model's description. The start-up check then compares the results with the model's own."""
    text = model.config.get_text_config()
    return (
        text.model_type in FAMILIES + MIXTURES
        and text.hidden_act == "silu"
        and not getattr(text, "router_jitter_noise", 0)
        and bool(blocks)
        and all(
            can_project(block.get_submodule(name))
            for block in blocks
            for name in _IN_ATTENTION + _IN_MLP * (not has_experts(block))
        )
    )


def has_experts(block: Any) -> bool:
    return hasattr(block.mlp, "experts")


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
    cos, sin = (part[..., : attention.head_dim // 2] for part in (cos, sin))  # all but gpt-oss repeat these
    cos, sin = torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)
    attended = attend(
        Rotation.apply(query, cos, sin),
        Rotation.apply(key, cos, sin),
        value,
        documents,
        scale=attention.scaling,
        window=window_of(attention_mask),
        dropout=attention.attention_dropout if block.training else 0.0,
        sinks=getattr(attention, "sinks", None),
    )
    [addition] = project([attention.o_proj], attended.flatten(1), fp8=fp8)
    rows, inputs = added_and_normed(block.post_attention_layernorm, rows, addition)
    del addition

    def through_mlp(inputs: torch.Tensor) -> torch.Tensor:
        if has_experts(block):
            return through_experts(mlp, inputs)
        gate, up = project([mlp.gate_proj, mlp.up_proj], inputs, fp8=fp8)
        return project([mlp.down_proj], gate, times=up, fp8=fp8)[0]

    return rows[None] + (in_tiles(through_mlp, inputs) if in_tiles else through_mlp(inputs))
