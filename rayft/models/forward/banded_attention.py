"""Causal attention over short documents on a CPU, as plain matrix products.

PyTorch's fused kernel computes the scores twice and spreads badly over few heads. For a short document it
is cheaper to keep them. A band of queries is multiplied only with the keys up to its end.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch

_LONGEST = 512  # the kept scores grow with the square of it
_BAND = 64


def suits_bands(query: torch.Tensor, longest: int) -> bool:
    return query.is_cpu and longest <= _LONGEST


def scores_kept(longest: int) -> float:
    """For each token and head."""
    return (min(longest, _LONGEST) + _BAND) / 2


def attend_in_bands(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, lengths: list[int], scale: float
) -> torch.Tensor:
    """Takes and returns (tokens, heads, size). It works in fp32, since rounded scores would cost accuracy."""
    output: torch.Tensor = _BandedAttention.apply(query.float(), key.float(), value.float(), lengths, scale)
    return output.to(query.dtype)


def _bands(lengths: list[int], group: int) -> Iterator[tuple[slice, slice]]:
    """The query rows of each band, `group` of them for each token, and the keys that they see."""
    for first, end in itertools.pairwise([0, *itertools.accumulate(lengths)]):
        count = max(1, round((end - first) / _BAND))
        edges = [first + (end - first) * index // count for index in range(count + 1)]
        yield from ((slice(a * group, b * group), slice(first, b)) for a, b in itertools.pairwise(edges))


@functools.cache
def _future(group: int) -> torch.Tensor:
    return torch.full((2 * _BAND, 2 * _BAND), -torch.inf).triu(1).repeat_interleave(group, dim=0)


def _by_key_head(heads: torch.Tensor, key_heads: int) -> torch.Tensor:
    return heads.unflatten(1, (key_heads, -1)).transpose(0, 1).flatten(1, 2)


def _by_token(rows: torch.Tensor, tokens: int) -> torch.Tensor:
    return rows.unflatten(1, (tokens, -1)).transpose(0, 1).flatten(1, 2)


class _BandedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        lengths: list[int],
        scale: float,
    ) -> torch.Tensor:
        tokens, key_heads = key.shape[:2]
        group = query.shape[1] // key_heads
        query, key, value = (_by_key_head(part, key_heads) for part in (query * scale, key, value))
        ctx.bands, ctx.scale, weights, outputs = list(_bands(lengths, group)), scale, [], []
        for rows, seen in ctx.bands:
            scores = query[:, rows] @ key[:, seen].mT
            own = scores.shape[1] // group
            scores[:, :, -own:] += _future(group)[: own * group, :own]
            weights.append(torch.softmax(scores, dim=-1, out=scores))
            outputs.append(scores @ value[:, seen])
        ctx.save_for_backward(query, key, value, *weights)
        return _by_token(torch.cat(outputs, dim=1), tokens)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        query, key, value, *weights = ctx.saved_tensors
        tokens, grad = len(grad), _by_key_head(grad, len(key))
        query_grads, key_grad, value_grad = [], key.new_zeros(key.shape), value.new_zeros(value.shape)
        for (rows, seen), weight in zip(ctx.bands, weights, strict=True):
            value_grad[:, seen] += weight.mT @ grad[:, rows]
            score_grad = (grad[:, rows] @ value[:, seen].mT).mul_(weight)
            score_grad.addcmul_(weight, score_grad.sum(dim=-1, keepdim=True), value=-1)
            query_grads.append(score_grad @ key[:, seen])
            key_grad[:, seen] += score_grad.mT @ query[:, rows]
        query_grad = torch.cat(query_grads, dim=1).mul_(ctx.scale)
        return *(_by_token(part, tokens) for part in (query_grad, key_grad, value_grad)), None, None
