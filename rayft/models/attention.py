"""Attention over examples packed end to end: each attends to itself, with no mask over the whole."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import functional

IMPLEMENTATION = "rayft_packed"
# What models hand to an attention function although it has no bearing on the result.
_IRRELEVANT = {
    "position_ids",
    "use_cache",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
}
_IRRELEVANT |= {"return_dict", "cache_position", "logits_to_keep", "sliding_window"}
_NO_WINDOW, _UNKNOWN_MASK = 0, 1


@dataclass
class Documents:
    """Travels with a forward pass, and records what the probe needs to know about it."""

    lengths: list[int]
    attention_calls: int = 0
    unsupported: set[str] = field(default_factory=set)


def register() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(IMPLEMENTATION, _attend)
    AttentionMaskInterface.register(IMPLEMENTATION, _describe_mask)


def _describe_mask(local_size: int | None = None, use_vmap: bool = False, **_: Any) -> torch.Tensor:
    """An empty tensor whose shape says which mask the model asked for.

    Some models give their sliding window only to the mask, and a shape survives every wrapper's casts.
    """
    return torch.empty(1, _UNKNOWN_MASK if use_vmap else 0, 0, local_size or _NO_WINDOW)


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    documents: Documents,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    documents.attention_calls += 1
    documents.unsupported |= {name for name in others.keys() - _IRRELEVANT if others[name] is not None}
    if attention_mask is None or attention_mask.shape[1:3] != (0, 0):
        documents.unsupported.add("a mask of its own")
    if is_causal is False or not getattr(module, "is_causal", True):
        documents.unsupported.add("attention in both directions")
    window = _NO_WINDOW if attention_mask is None else attention_mask.shape[-1]
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    # Split along the tokens of (batch, tokens, heads, size), so that the backward pass is one plain join.
    pieces = zip(
        *(part.transpose(1, 2).split(documents.lengths, dim=1) for part in (query, key, value)), strict=True
    )
    outputs = [
        _attend_one(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), scale, window, softcap, dropout)
        for q, k, v in pieces
    ]
    return torch.cat([output.transpose(1, 2) for output in outputs], dim=1), None


def _attend_one(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    scale: float,
    window: int,
    softcap: float | None,
    dropout: float,
) -> torch.Tensor:
    length = query.shape[2]
    if not softcap and not 0 < window < length:
        return functional.scaled_dot_product_attention(
            query, key, value, dropout_p=dropout, is_causal=True, scale=scale, enable_gqa=True
        )
    visible = torch.ones(length, length, dtype=torch.bool, device=query.device).tril()
    visible = visible.triu(1 - window) if window else visible
    key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for part in (key, value))
    if not softcap:
        return functional.scaled_dot_product_attention(query, key, value, visible, dropout, scale=scale)
    scores = softcap * torch.tanh(query @ key.transpose(2, 3) * scale / softcap)
    weights = scores.masked_fill(~visible, -torch.inf).softmax(dim=-1, dtype=torch.float32).to(query.dtype)
    return functional.dropout(weights, dropout) @ value
