"""QLoRA's frozen base: linear layers whose weights are held in bitsandbytes' 4-bit NF4 format.

Each group of 64 weights has 32 bytes of codes and one fp32 scale, and depends on no other group. So a rank
can quantize its own slice alone, and gets the same bytes on any layout.
"""

import functools
import importlib.util
import logging
import math
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from rayft.errors import ConfigError, SetupError
from rayft.models.names import plain_name

_GROUP = 64
_BYTES_PER_GROUP = {"codes": _GROUP // 2, "scales": 4}
PACKED_PARTS = tuple(_BYTES_PER_GROUP)
_QUANTIZED_AT_ONCE = 1 << 20  # the library's temporaries take about 20 bytes for each weight

ReadWeights = Callable[[int, int], torch.Tensor]  # elements of the flattened, unquantized weight


class QuantizedLinear(nn.Linear):
    """`codes` and `scales` are bytes viewed as int32, which every backend can send, and are sharded like any
    frozen weight. As floats, some would be NaNs, whose bits a GPU's copies do not keep."""

    codes: nn.Parameter
    scales: nn.Parameter

    def __init__(self, linear: nn.Linear, dtype: torch.dtype) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self._dtype = dtype
        self._groups = math.ceil(self.in_features * self.out_features / _GROUP)
        for part, size in _BYTES_PER_GROUP.items():
            empty = torch.empty(self._groups * size // 4, dtype=torch.int32, device="meta")
            self.register_parameter(part, nn.Parameter(empty, requires_grad=False))
        self.register_parameter("bias", linear.bias)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        output: torch.Tensor = _DequantizingLinear.apply(input, self)
        return output

    def dense(self) -> torch.Tensor:
        """The (out, in) weight in the working type, made anew. The parameters must be gathered."""
        return self._dequantized(self.codes.detach(), self.scales.detach(), self._dtype)

    @property
    def weight(self) -> torch.Tensor:  # type: ignore[override]
        """For code that reads the weight itself, such as DoRA. Until gathered, just its shape and type."""
        codes = self.codes
        if codes.is_meta or type(codes.detach()) is not torch.Tensor or not codes.numel():
            return torch.empty(self.out_features, self.in_features, dtype=self._dtype, device="meta")
        return self.dense()

    def packed(self, part: str, start: int, stop: int, read: ReadWeights) -> torch.Tensor:
        """Elements of `codes` or `scales`, from just the weights that they stand for."""
        dtype = self.codes.dtype
        if start == stop:
            return torch.empty(0, dtype=dtype)
        per_group = _BYTES_PER_GROUP[part] // dtype.itemsize
        first, end = start // per_group, math.ceil(stop / per_group)
        weights = read(first * _GROUP, min(end * _GROUP, self.in_features * self.out_features))
        pieces = [_quantized(part, piece) for piece in weights.split(_QUANTIZED_AT_ONCE)]
        return torch.cat(pieces).view(dtype)[start - first * per_group : stop - first * per_group]

    def as_quantized(self, read: ReadWeights, dtype: torch.dtype) -> torch.Tensor:
        """What `dense` gives in a run of that type, without the layer having been loaded."""
        codes, scales = (self.packed(part, 0, getattr(self, part).numel(), read) for part in PACKED_PARTS)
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
        return groups.view(-1)[: self.out_features * self.in_features].view(self.out_features, -1)


class _DequantizingLinear(torch.autograd.Function):
    """Dequantizes again for the backward pass. Autograd would keep every layer's dense weight until then."""

    @staticmethod
    def forward(ctx: Any, input: torch.Tensor, layer: QuantizedLinear) -> torch.Tensor:
        ctx.layer = layer
        return functional.linear(input, layer.dense(), layer.bias)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient @ ctx.layer.dense(), None


def quantize_blocks(model: Any, blocks: list[nn.Module], dtype: torch.dtype) -> dict[str, QuantizedLinear]:
    """Replace the blocks' frozen linear layers in an empty model. Returns them by their weights' names."""
    in_blocks = {module for block in blocks for module in block.modules()}
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    fragile = kept_precise(model)
    layers = {}
    for name, module in list(model.named_modules()):
        # A subclass computes something else, as some routers do.
        if type(module) is not nn.Linear or module not in in_blocks or uses[id(module.weight)] > 1:
            continue
        if any(part.requires_grad for part in module.parameters()) or fragile & set(name.split(".")):
            continue
        layers[plain_name(f"{name}.weight")] = layer = QuantizedLinear(module, dtype)
        model.set_submodule(name, layer)
    if not layers:
        raise ConfigError(
            f"lora.quantize_base: the blocks of this {model.config.model_type} model have no frozen "
            "torch.nn.Linear layers, and no others can be quantized. Set lora.quantize_base=null."
        )
    return layers


def check_quantizer_installed() -> None:
    if importlib.util.find_spec("bitsandbytes") is None:
        raise SetupError(
            "lora.quantize_base needs bitsandbytes, which is not installed here. "
            "On every node: pip install 'bitsandbytes>=0.50.2'"
        )


def kept_precise(model: Any) -> set[str]:
    """Reads a private list of transformers, whose own quantizers pass over these modules too."""
    return set(model._keep_in_fp32_modules or ())


def _quantized(part: str, weights: torch.Tensor) -> torch.Tensor:
    """Always on the CPU and from the stored values, so that neither device nor precision changes a code."""
    groups = functional.pad(weights.float(), (0, -len(weights) % _GROUP)).view(-1, _GROUP)
    if part == "scales":  # as the library finds them, without its far slower search for the codes
        return groups.abs().amax(dim=1).view(torch.uint8)
    codes: torch.Tensor = quantizer().quantize_4bit(groups, blocksize=_GROUP, quant_type="nf4")[0]
    return codes.view(-1)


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
