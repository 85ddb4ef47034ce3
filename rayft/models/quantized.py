"""QLoRA's frozen weights, held in bitsandbytes' 4-bit NF4 format.

Each group of 64 weights has 32 bytes of codes and one fp32 scale, and depends on no other group. So a rank
can quantize its own slice alone, and gets the same bytes on any layout and any device.
"""

import functools
import importlib.util
import logging
import math
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from rayft.errors import SetupError

_GROUP = 64
_BYTES_PER_GROUP = {"codes": _GROUP // 2, "scales": 4}
QUANTIZED_PARTS = tuple(_BYTES_PER_GROUP)
_QUANTIZED_AT_ONCE = 1 << 22  # temporaries take about 16 bytes for each weight

ReadWeights = Callable[[int, int], torch.Tensor]  # elements of the flattened, unquantized weight
Product = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


class QuantizedWeight(nn.Module):
    """`codes` and `scales` are bytes viewed as int32, which every backend can send, and are sharded like any
    frozen weight. As floats, some would be NaNs, whose bits a GPU's copies do not keep."""

    codes: nn.Parameter
    scales: nn.Parameter

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        nn.Module.__init__(self)
        self.dense_shape, self._dtype = tuple(shape), dtype
        self._groups = math.ceil(math.prod(shape) / _GROUP)
        for part, size in _BYTES_PER_GROUP.items():
            empty = torch.empty(self._groups * size // 4, dtype=torch.int32, device="meta")
            self.register_parameter(part, nn.Parameter(empty, requires_grad=False))

    def dense(self) -> torch.Tensor:
        """The weight in the working type, made anew. The parameters must be gathered."""
        return self._dequantized(self.codes.detach(), self.scales.detach(), self._dtype)

    def quantized_part(
        self, part: str, start: int, stop: int, read: ReadWeights, device: torch.device | None = None
    ) -> torch.Tensor:
        """Elements of `codes` or `scales`, made on `device` from just the weights that they stand for."""
        dtype = self.codes.dtype
        if start == stop:
            return torch.empty(0, dtype=dtype)
        per_group = _BYTES_PER_GROUP[part] // dtype.itemsize
        first, end = start // per_group, math.ceil(stop / per_group)
        weights = read(first * _GROUP, min(end * _GROUP, math.prod(self.dense_shape)))
        pieces = [_quantized(part, piece.to(device)).cpu() for piece in weights.split(_QUANTIZED_AT_ONCE)]
        return torch.cat(pieces).view(dtype)[start - first * per_group : stop - first * per_group]

    def as_quantized(self, read: ReadWeights, dtype: torch.dtype) -> torch.Tensor:
        """What `dense` gives in a run of that type, without the weight having been loaded."""
        codes, scales = (
            self.quantized_part(part, 0, getattr(self, part).numel(), read) for part in QUANTIZED_PARTS
        )
        return self._dequantized(codes, scales, dtype)

    def _dequantized(self, codes: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        library = quantizer()
        state = library.QuantState(
            scales.view(torch.float32),
            (self._groups, _GROUP),  # its AVX-512 kernel misreads rows that end inside a group
            blocksize=_GROUP,
            quant_type="nf4",
            dtype=dtype,
        )
        groups: torch.Tensor = library.dequantize_4bit(codes.view(torch.uint8), state)
        return groups.view(-1)[: math.prod(self.dense_shape)].view(self.dense_shape)


class QuantizedLinear(QuantizedWeight, nn.Linear):
    def __init__(self, linear: nn.Linear, dtype: torch.dtype) -> None:
        super().__init__((linear.out_features, linear.in_features), dtype)
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self.register_parameter("bias", linear.bias)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return quantized_product(
            input, self, lambda rows, weight: functional.linear(rows, weight, self.bias), torch.matmul
        )

    @property
    def weight(self) -> torch.Tensor:  # type: ignore[override]
        """The dense weight, for code such as DoRA's. Until it is gathered, it has only a shape and a type."""
        codes = self.codes
        if codes.is_meta or type(codes.detach()) is not torch.Tensor or not codes.numel():
            return torch.empty(self.dense_shape, dtype=self._dtype, device="meta")
        return self.dense()


def quantized_product(
    rows: torch.Tensor, weight: QuantizedWeight, forward: Product, backward: Product
) -> torch.Tensor:
    """Calls `forward` with the rows and the dense weight, and later `backward` with a gradient and that."""
    output: torch.Tensor = _QuantizedProduct.apply(rows, weight, forward, backward)
    return output


class _QuantizedProduct(torch.autograd.Function):
    """Dequantizes again for the backward pass. Autograd would keep every layer's dense weight until then."""

    @staticmethod
    def forward(
        ctx: Any, rows: torch.Tensor, weight: QuantizedWeight, forward: Product, backward: Product
    ) -> torch.Tensor:
        ctx.weight, ctx.back = weight, backward
        return forward(rows, weight.dense())

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        return ctx.back(gradient, ctx.weight.dense()), None, None, None


def _quantized(part: str, weights: torch.Tensor) -> torch.Tensor:
    """The bytes that the library makes on a CPU. Its GPU kernel rounds otherwise, and these steps do not."""
    groups = functional.pad(weights.float(), (0, -len(weights) % _GROUP)).view(-1, _GROUP)
    scales = groups.abs().amax(dim=1)
    if part == "scales":
        return scales.view(torch.uint8)
    levels = quantizer().get_4bit_type("nf4", device="cpu")
    between = ((levels[:-1] + levels[1:]) / 2).to(weights.device)
    scaled = groups * scales.clamp(min=1e-38).reciprocal()[:, None]
    codes = torch.bucketize(scaled.view(-1), between, out_int32=True)
    return (codes[::2] << 4 | codes[1::2]).to(torch.uint8)


def check_quantizer_installed() -> None:
    if importlib.util.find_spec("bitsandbytes") is None:
        raise SetupError(
            "lora.quantize_base and 4-bit models need bitsandbytes, which is not installed here. "
            "On every node: pip install 'bitsandbytes>=0.50.2'"
        )


@functools.cache
def quantizer() -> Any:
    """bitsandbytes' functions. On a CPU with bf16 instructions a plain import would fetch a kernel from the
    hub, through the `kernels` package, or warn that it could not. rayft does not use that kernel."""
    check_quantizer_installed()
    logger, kernels = logging.getLogger("bitsandbytes.backends.cpu.ops"), sys.modules.get("kernels")
    sys.modules["kernels"], logger.disabled = None, True  # type: ignore[assignment]
    try:
        return importlib.import_module("bitsandbytes.functional")
    finally:
        logger.disabled = False
        del sys.modules["kernels"]
        if kernels:
            sys.modules["kernels"] = kernels
