"""FlashAttention over all packed examples at once, and the switches for its version 3 and for cuDNN's."""

import contextlib
import functools
import importlib.util
import inspect
import itertools
from typing import Any

import torch
from torch.nn import attention as kernels


def suits(query: torch.Tensor, value: torch.Tensor) -> bool:
    size = query.shape[-1]
    fits = query.itemsize == 2 and size == value.shape[-1] and size <= 256 and size % 8 == 0
    return fits and query.is_cuda and _has_flash_attention(query.device)


@functools.cache
def _has_flash_attention(device: torch.device) -> bool:
    return (
        torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(device)[0] >= 8
    )


def edges(lengths: list[int], device: torch.device) -> torch.Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32).to(device, non_blocking=True)


@functools.cache
def variable_length_attention() -> Any:
    from torch.nn.attention.varlen import varlen_attn

    must_ask = "enable_gqa" in inspect.signature(varlen_attn).parameters  # PyTorch 2.11 does it unasked
    return functools.partial(varlen_attn, enable_gqa=True) if must_ask else varlen_attn


def has_version_3(device: torch.device) -> bool:
    is_hopper = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9
    return is_hopper and importlib.util.find_spec("flash_attn_interface") is not None


def use_version_3(wanted: bool) -> None:
    """PyTorch then calls it wherever it would call its own flash attention, which is version 2."""
    is_active = kernels.current_flash_attention_impl() == "FA3"
    if wanted and not is_active:
        kernels.activate_flash_attention_impl("FA3")
    elif is_active and not wanted:
        kernels.restore_flash_attention_impl()


def allowing_cudnn() -> contextlib.AbstractContextManager[Any]:
    kinds = kernels.SDPBackend
    return kernels.sdpa_kernel(
        [kinds.CUDNN_ATTENTION, kinds.FLASH_ATTENTION, kinds.EFFICIENT_ATTENTION, kinds.MATH]
    )
