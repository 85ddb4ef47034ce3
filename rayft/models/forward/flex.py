"""FlexAttention over packed examples, for soft caps and sinks. No other kernel drops their scores."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional

_BLOCK = 128
_SHORTEST = 2 * _BLOCK  # a shorter pass would be given a kernel of its own, for decoding


def is_available(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8


def block_mask(lengths: Sequence[int], window: int, device: torch.device) -> Any:
    """Worked out from the lengths: PyTorch's own way looks at every pair of tokens."""
    from torch.nn.attention.flex_attention import BlockMask

    lengths = [*lengths, max(0, _SHORTEST - sum(lengths))]
    places = np.arange(sum(lengths))
    earliest = np.repeat(np.cumsum(lengths) - lengths, lengths)  # the first key that each query sees
    earliest = np.maximum(earliest, places - window + 1) if window else earliest
    firsts = places[::_BLOCK]
    lasts = firsts + _BLOCK - 1
    touched = (firsts <= firsts[:, None]) & (lasts >= earliest[firsts, None])
    whole = (lasts < firsts[:, None]) & (firsts >= earliest[lasts.clip(max=places[-1]), None])
    whole &= lasts[:, None] < len(places)

    def moved(values: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(values.astype(np.int32, order="C")).to(device, non_blocking=True)

    def listed(chosen: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        return moved(chosen.sum(axis=1)[None, None]), moved(np.argsort(~chosen, kind="stable")[None, None])

    bounds, partial = moved(earliest), touched & ~whole
    lists = [part for one in (partial, whole, partial.T, whole.T) for part in listed(one)]

    def is_visible(_: Any, __: Any, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        return (key <= query) & (key >= bounds[query])

    arguments: list[Any] = [(len(places), len(places)), *lists, (_BLOCK, _BLOCK), is_visible]
    return BlockMask(*arguments)


def attend(
    parts: list[torch.Tensor], mask: Any, scale: float, softcap: float | None, sinks: torch.Tensor | None
) -> torch.Tensor:
    """Takes queries, keys and values, and returns the result, as (tokens, heads, size)."""
    count = len(parts[0])
    if missing := mask.shape[-1] - count:
        parts = [functional.pad(part, (0, 0, 0, 0, 0, missing)) for part in parts]
    output, sums = run_kernel(
        [part.contiguous()[None].transpose(1, 2) for part in parts], mask, scale, softcap
    )
    attended = output.squeeze(0).transpose(0, 1)
    if sinks is not None:  # a sink takes its share of the weights, and adds nothing
        attended = attended * (sums.squeeze(0).T - sinks).sigmoid()[..., None].to(attended.dtype)
    return attended[:count] if missing else attended


def run_kernel(
    parts: list[torch.Tensor], mask: Any, scale: float, softcap: float | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The result, and the logarithm of each query's summed weights."""
    from torch.nn.attention.flex_attention import AuxRequest

    options = {"block_mask": mask, "scale": scale, "enable_gqa": True, "return_aux": AuxRequest(lse=True)}
    output, extra = _kernel()(*parts, score_mod=_capping(softcap) if softcap else None, **options)
    return output, extra.lse


@functools.cache
def _capping(cap: float) -> Callable[..., torch.Tensor]:
    return lambda score, *_: cap * torch.tanh(score / cap)


@functools.cache
def _kernel() -> Any:
    from torch.nn.attention.flex_attention import flex_attention

    return torch.compile(flex_attention, dynamic=True, fullgraph=True)
