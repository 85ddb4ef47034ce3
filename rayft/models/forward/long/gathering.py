"""Attention when an example's tokens lie on several workers: each gathers the keys and values of all.

Unlike an exchange of heads, that works for any number of workers, and with grouped heads it sends less.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from rayft.models.forward.attention import Documents, attend
from rayft.models.forward.long.recomputing import is_in_a_recomputed_block

_MOST_ROUNDS = 8


def rounds_for(key_heads: int) -> int:
    """A few heads at a time, since the gradients of gathered keys are as long as the whole pass."""
    return math.gcd(key_heads, _MOST_ROUNDS)


def attend_across(
    group: Any,
    halves: Callable[[int], list[tuple[Documents, torch.Tensor]]],
    parts: list[torch.Tensor],
    scale: float,
    window: int,
    dropout: float,
    softcap: float | None,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """For a window, `halves` gives the early pieces and the late ones, with the gathered rows they see."""

    def one_round(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, sinks: Any) -> torch.Tensor:
        gathered, outputs = _Gathered.apply(torch.cat([key, value], dim=-1), group), []
        for queries, (documents, rows) in zip(query.chunk(2), halves(window), strict=True):
            keys, values = gathered.index_select(0, rows).split([key.shape[-1], value.shape[-1]], dim=-1)
            outputs.append(attend(queries, keys, values, documents, scale, window, dropout, softcap, sinks))
        return torch.cat(outputs)

    count = rounds_for(parts[1].shape[1])
    each = [
        *(part.chunk(count, dim=1) for part in parts),
        [None] * count if sinks is None else sinks.chunk(count),
    ]
    # What was gathered must not be kept for every block, or sharing would save little.
    keeps = is_in_a_recomputed_block() or not torch.is_grad_enabled()
    rounds = zip(*each, strict=True)
    return torch.cat(
        [one_round(*one) if keeps else checkpoint(one_round, *one, use_reentrant=False) for one in rounds],
        dim=1,
    )


class _Gathered(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: torch.Tensor, group: Any) -> torch.Tensor:
        ctx.group, ctx.shape = group, own.shape
        whole = own.new_empty(len(own) * group.size(), *own.shape[1:])
        dist.all_gather_into_tensor(whole, own, group)
        return whole

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        own = grad.new_empty(ctx.shape, dtype=torch.float32)
        dist.reduce_scatter_tensor(own, grad.float().contiguous(), group=ctx.group)
        return own.to(grad.dtype), None
