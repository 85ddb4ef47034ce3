"""Attention over examples packed end to end: each attends to itself, with no mask over the whole."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right

from rayft.models.forward.cpu import attend_backwards, widened
from rayft.models.forward.gpu import flash, flex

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
ROUND_LENGTH = 512
_BAND = 2048  # queries at a time under a window, where no kernel knows windows
_SHORT = 512  # up to here a CPU attends faster in fp32, even one whose bf16 products are fast


@dataclass
class Documents:
    """Travels with a forward pass, and records what the start-up check needs to know about it."""

    lengths: list[int]
    # Where documents share their beginnings: each row's place in them, and the row at each place.
    places: torch.Tensor | None = None
    rows: torch.Tensor | None = None
    key_lengths: list[int] | None = None  # if the queries are only the last of each document's tokens
    across: Callable[..., torch.Tensor] | None = None  # attends instead, if other workers have more of them
    # For each document whose images see ahead: the last of its tokens that each one sees.
    reaches: list[torch.Tensor | None] | None = None
    sees_ahead_in_windows_only: bool = False
    attention_calls: int = 0
    unsupported: set[str] = field(default_factory=set)
    needs_scores: bool = False  # it met a soft cap or sinks
    uses_flex: bool = False  # for those
    uses_cudnn: bool = False
    edges: list[torch.Tensor] = field(default_factory=list)  # of queries and of keys, on the device
    block_masks: dict[int, Any] = field(default_factory=dict)  # by window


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
    s_aux: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    documents.attention_calls += 1
    documents.unsupported |= {name for name in others.keys() - _IRRELEVANT if others[name] is not None}
    if attention_mask is None or attention_mask.shape[1:3] != (0, 0):
        documents.unsupported.add("a mask of its own")
    if is_causal is False or not getattr(module, "is_causal", True):
        documents.unsupported.add("attention in both directions")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    query, key, value = (part.squeeze(0).transpose(0, 1) for part in (query, key, value))
    window = window_of(attention_mask)
    return attend(query, key, value, documents, scale, window, dropout, softcap, s_aux)[None], None


def window_of(mask: torch.Tensor | None) -> int:
    return _NO_WINDOW if mask is None else mask.shape[-1]


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    documents: Documents,
    scale: float,
    window: int,
    dropout: float,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """Takes and returns (tokens, heads, size). A sink is a score of each head's that belongs to no key."""
    parts, lengths = [query, key, value], documents.lengths
    if documents.across:
        return documents.across(parts, scale, window, dropout, softcap, sinks)
    if documents.rows is not None:
        # Unlike indexing, this sums the gradients of a shared row in fp32 and in a fixed order on a GPU.
        parts = [
            functional.embedding(documents.rows, part.flatten(1)).unflatten(1, part.shape[1:])
            for part in parts
        ]
    key_lengths = documents.key_lengths or lengths
    longest = max(key_lengths)
    parts = [part.float() if part.is_cpu and longest <= _SHORT else widened(part) for part in parts]
    needs_scores = bool(softcap) or sinks is not None
    documents.needs_scores |= needs_scores
    attend_one = functools.partial(
        _attend_one, scale=scale, window=window, softcap=softcap, sinks=sinks, dropout=dropout
    )
    if documents.reaches and (window or not documents.sees_ahead_in_windows_only):
        output = _attend_each(attend_one, parts, lengths, key_lengths, documents.reaches)
    elif needs_scores and documents.uses_flex and not dropout:
        if window not in documents.block_masks:
            documents.block_masks[window] = flex.block_mask(lengths, window, query.device, key_lengths)
        output = flex.attend(parts, documents.block_masks[window], scale, softcap, sinks)
    elif (
        not needs_scores
        and not 0 < window < longest
        and key_lengths == lengths
        and _are_fixed_blocks(lengths)
        and (documents.uses_cudnn or not query.is_cuda)
    ):
        with flash.allowing_cudnn() if query.is_cuda else contextlib.nullcontext():
            output = attend_one(*(part.unflatten(0, (len(lengths), -1)).transpose(1, 2) for part in parts))
        output = output.transpose(1, 2).flatten(0, 1)
    elif not needs_scores and not dropout and flash.suits(query, value):
        documents.edges = documents.edges or [
            flash.edges(one, query.device) for one in (lengths, key_lengths)
        ]
        reach = (window - 1 if 0 < window < longest else -1, 0)
        output = flash.variable_length_attention()(
            *parts, *documents.edges, max(lengths), longest, scale=scale, window_size=reach
        )
    else:
        output = _attend_each(attend_one, parts, lengths, key_lengths, [None] * len(lengths))
    output = output.to(query.dtype)
    return output if documents.places is None else output.index_select(0, documents.places)


def _attend_each(
    attend_one: Callable[..., torch.Tensor],
    parts: list[torch.Tensor],
    lengths: list[int],
    key_lengths: list[int],
    reaches: list[torch.Tensor | None],
) -> torch.Tensor:
    """Splits along the tokens, so that the backward pass is one plain join."""
    sizes = zip(parts, (lengths, key_lengths, key_lengths), strict=True)
    pieces = zip(*(part[None].split(size, dim=1) for part, size in sizes), reaches, strict=True)
    outputs = [attend_one(*(part.transpose(1, 2) for part in piece), reach=reach) for *piece, reach in pieces]
    return torch.cat([output.transpose(1, 2) for output in outputs], dim=1).squeeze(0)


def _are_fixed_blocks(lengths: list[int]) -> bool:
    """cuDNN's attention is the fastest but prepares anew for each length, so it gets only those that recur.

    Those are examples cut to a round length, less the last token, which is never fed.
    """
    return len(set(lengths)) == 1 and (lengths[0] + 1) % ROUND_LENGTH == 0


def _attend_one(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    scale: float,
    window: int,
    softcap: float | None,
    sinks: torch.Tensor | None,
    dropout: float,
    reach: torch.Tensor | None = None,
) -> torch.Tensor:
    """The queries are those of the last keys. Each sees the keys up to its own, or up to its `reach`."""
    length, needs_scores = key.shape[2], softcap or sinks is not None
    earlier = length - query.shape[2]
    if (
        0 < window < length - _BAND
        and query.shape[2] > _BAND
        and not (needs_scores or dropout)
        and reach is None
    ):
        return _attend_in_bands(query, key, value, scale, window)
    if earlier and query.is_cpu and not needs_scores:
        return attend_backwards(query, key, value, scale, window, dropout)
    if query.is_cuda and not flash.suits(query, value):
        # The kernel that is left takes no grouped heads, and the one after it keeps all the scores.
        key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for part in (key, value))
    if not needs_scores and not 0 < window < length and reach is None:
        mask = _causal_at_the_end(query.shape[2], length) if earlier else None
        return functional.scaled_dot_product_attention(
            query, key, value, mask, dropout, is_causal=not earlier, scale=scale, enable_gqa=True
        )
    visible = torch.ones(query.shape[2], length, dtype=torch.bool, device=query.device).tril(earlier)
    visible = visible if reach is None else torch.arange(length, device=query.device) <= reach[:, None]
    visible = visible.triu(earlier + 1 - window) if window else visible
    key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for part in (key, value))
    if not needs_scores:
        return functional.scaled_dot_product_attention(query, key, value, visible, dropout, scale=scale)
    scores = query @ key.transpose(2, 3) * scale
    scores = (softcap * torch.tanh(scores / softcap) if softcap else scores).masked_fill(~visible, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(1, -1, 1, 1).expand(*scores.shape[:3], 1)], dim=-1)
    weights = scores.softmax(dim=-1, dtype=torch.float32)[..., :length].to(query.dtype)
    return functional.dropout(weights, dropout) @ value


def _attend_in_bands(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float, window: int
) -> torch.Tensor:
    """Each band of queries meets only the keys in its window, so no mask grows with the length squared."""
    outputs, start = [], key.shape[2] - query.shape[2]
    for band in query.split(_BAND, dim=2):
        seen = slice(max(0, start + 1 - window), start := start + band.shape[2])
        outputs.append(_attend_one(band, key[:, :, seen], value[:, :, seen], scale, window, None, None, 0.0))
    return torch.cat(outputs, dim=2)


def _causal_at_the_end(queries: int, keys: int) -> torch.Tensor:
    """Given the true sizes, PyTorch would reserve eight bytes of the host for each pair, and use none."""
    bias = causal_lower_right(1, 1)
    bias.seq_len_q, bias.seq_len_kv = queries, keys
    return bias
