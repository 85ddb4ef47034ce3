"""FlexAttention over packed examples, for soft caps and sinks. No other kernel drops their scores."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from rayft.models.forward.gpu.compiled import OPTIONS

_BLOCK = 128
_SHORTEST = 2 * _BLOCK  # a shorter pass would be given a kernel of its own, for decoding
# Training and evaluation, frozen keys, split examples and a teacher multiply them. One too many raises.
_MOST_VARIANTS = 64


def is_available(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8


def block_mask(
    lengths: Sequence[int], window: int, device: torch.device, key_lengths: Sequence[int] = ()
) -> Any:
    """Worked out from the lengths: PyTorch's own way looks at every pair of tokens."""
    from torch.nn.attention.flex_attention import BlockMask

    padding = max(0, _SHORTEST - sum(lengths))
    lengths, key_lengths = [*lengths, padding], [*(key_lengths or lengths), padding]
    counts, ends = (sum(lengths), sum(key_lengths)), np.cumsum(key_lengths)
    # The last and the first key that each query sees.
    latest = np.arange(counts[0]) + np.repeat(ends - np.cumsum(lengths), lengths)
    earliest = np.repeat(ends - key_lengths, lengths)
    earliest = np.maximum(earliest, latest - window + 1) if window else earliest
    tops, lefts = np.arange(0, counts[0], _BLOCK)[:, None], np.arange(0, counts[1], _BLOCK)
    bottoms, rights = (tops + _BLOCK - 1).clip(max=counts[0] - 1), lefts + _BLOCK - 1
    touched = (lefts <= latest[bottoms]) & (rights >= earliest[tops])
    whole = (rights <= latest[tops]) & (lefts >= earliest[bottoms]) & (tops + _BLOCK <= counts[0])

    def moved(values: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(values.astype(np.int32, order="C")).to(device, non_blocking=True)

    def listed(chosen: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        return moved(chosen.sum(axis=1)[None, None]), moved(np.argsort(~chosen, kind="stable")[None, None])

    first, last, partial = moved(earliest), moved(latest), touched & ~whole
    lists = [part for one in (partial, whole, partial.T, whole.T) for part in listed(one)]

    def is_visible(_: Any, __: Any, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        return (key <= last[query]) & (key >= first[query])

    arguments: list[Any] = [counts, *lists, (_BLOCK, _BLOCK), is_visible]
    return BlockMask(*arguments)


def attend(
    parts: list[torch.Tensor], mask: Any, scale: float, softcap: float | None, sinks: torch.Tensor | None
) -> torch.Tensor:
    """Takes queries, keys and values, and returns the result, as (tokens, heads, size)."""
    count = len(parts[0])
    if missing := mask.shape[-2] - count:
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
    options["score_mod"] = capping(softcap, parts[0].device) if softcap else None
    with torch.compiler.config.patch(recompile_limit=_MOST_VARIANTS):  # type: ignore[attr-defined]
        output, extra = _kernel()(*parts, **options)
    return output, extra.lse


@functools.cache
def capping(cap: float, device: torch.device) -> Callable[..., torch.Tensor]:
    limit = torch.full((), cap, device=device)  # the compiler would take a float for a variable, and fail
    return lambda score, *_: limit * torch.tanh(score / limit)


@functools.cache
def _kernel() -> Any:
    from torch.nn.attention.flex_attention import flex_attention

    return torch.compile(flex_attention, dynamic=True, fullgraph=True, options=OPTIONS)
