"""bf16 matrix products at fp32's speed, on a CPU that has no bf16 instructions.

The factors are widened, multiplied and summed in fp32, and rounded once, as bf16 hardware does. Replacing
the CPU kernels reaches every thread and compiled code, and unlike a dispatch mode slows no other operator.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

_PRODUCTS = {"mm": False, "bmm": False, "addmm": True, "baddbmm": True}  # whether it has an in-place form


@functools.cache  # which also keeps the library, and so its kernels, alive
def widen_products(
    widen: Callable[[torch.Tensor], torch.Tensor] = torch.Tensor.float,
) -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    for product, in_place in _PRODUCTS.items():
        plain = torch.library.get_kernel(f"aten::{product}", "CPU")
        for name in (product, f"{product}.out", *([f"{product}_"] if in_place else [])):
            own = torch.library.get_kernel(f"aten::{name}", "CPU")
            kernel = functools.partial(_product, widen, own, plain, name.endswith("_"))
            with warnings.catch_warnings(action="ignore"):  # that a kernel is being replaced
                library.impl(name, kernel, "CPU", with_keyset=True)
    return library


def _product(
    widen: Any, own: Any, plain: Any, in_place: bool, keys: Any, *tensors: torch.Tensor, **named: Any
) -> Any:
    if any(tensor.dtype != torch.bfloat16 for tensor in tensors):
        return own.call_boxed(keys, *tensors, **named)
    out = tensors[0] if in_place else named.pop("out", None)
    wide = plain.call_boxed(keys, *map(widen, tensors), **named)
    if out is None:
        return wide.bfloat16()
    return (out if out.shape == wide.shape else out.resize_(wide.shape)).copy_(wide)
