"""Linear layers that read one input, with their adapters, as a single step of autograd.

The adapters' A matrices are applied as one, every sum happens inside a matrix product, and a gated
input is computed again in the backward pass rather than kept.
"""

import functools
import importlib.util
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from rayft.models.forward.cpu import widened
from rayft.models.forward.dropout import Masks, PlacedDropout, masks_of
from rayft.models.forward.fused import fp8 as eight_bits
from rayft.models.forward.fused.pointwise import gated, gated_backward
from rayft.models.forward.gpu import compiled
from rayft.models.forward.recomputing import is_result_unused
from rayft.models.quantized import QuantizedLinear

_WEIGHTS_PER_LAYER = 4
_HIGHEST_RANK_IN_KERNELS = 128  # a tile of A must fit in shared memory


@dataclass(frozen=True)
class _Layer:
    base: Any
    dropout: nn.Module | None = None
    scaling: float = 0.0  # zero without an adapter


def can_project(layer: Any) -> bool:
    if hasattr(layer, "lora_A"):
        return not layer.use_dora["default"] and can_project(layer.base_layer)
    return type(layer) in (nn.Linear, QuantizedLinear)


def project(
    modules: Sequence[Any], rows: torch.Tensor, *, times: torch.Tensor | None = None, fp8: bool
) -> tuple[torch.Tensor, ...]:
    """Each layer's output for `rows`. With `times` it is for `silu(rows) * times`, and ends a block."""
    layers, weights = zip(*map(_taken_apart, modules), strict=True)
    outputs: tuple[torch.Tensor, ...] = _Projections.apply(
        layers, fp8, rows, times, *itertools.chain(*weights)
    )
    return outputs


def _taken_apart(module: Any) -> tuple[_Layer, tuple[torch.Tensor | None, ...]]:
    if not hasattr(module, "lora_A"):
        matrix = None if isinstance(module, QuantizedLinear) else module.weight
        return _Layer(module), (matrix, module.bias, None, None)
    layer = _Layer(module.base_layer, module.lora_dropout["default"], module.scaling["default"])
    adapter = module.lora_A["default"].weight, module.lora_B["default"].weight
    return layer, (*_taken_apart(layer.base)[1][:2], *adapter)


def _by_kind(values: Sequence[Any]) -> list[Sequence[Any]]:
    """Weights, biases, As and Bs, each with one entry for each layer."""
    return [values[kind::_WEIGHTS_PER_LAYER] for kind in range(_WEIGHTS_PER_LAYER)]


def _unchanged(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def _joined(tensors: list[torch.Tensor], dim: int) -> torch.Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, dim)


def _plus(total: torch.Tensor | None, more: torch.Tensor) -> torch.Tensor:
    return more if total is None else total.add_(more)


def _plus_product(total: torch.Tensor | None, rows: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    """The adapter's part comes first, so that it joins the large product before that is rounded."""
    return rows @ matrix if total is None else total.addmm_(rows, matrix)


class _Projections(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        layers: Sequence[_Layer],
        fp8: bool,
        source: torch.Tensor,
        times: torch.Tensor | None,
        *weights: torch.Tensor | None,
    ) -> tuple[torch.Tensor, ...]:
        matrices, biases, a_matrices, b_matrices = _by_kind(weights)
        wide = _unchanged if fp8 else widened
        rows = wide(source if times is None else gated(source, times))
        adapters = {at: (layer.scaling, layer.dropout) for at, layer in enumerate(layers) if layer.scaling}
        groups, lows, narrow = _lora_downs(adapters, rows), [], None
        outputs: list[Any] = [None] * len(layers)
        for group in groups:
            low = group.low(rows, wide(_joined([a_matrices[at] for at in group.members], 0)))
            for at, part in zip(group.members, group.each(low, 1), strict=True):
                outputs[at] = part @ wide(b_matrices[at]).T
            lows.append(low)
        ctx.layers, ctx.groups, ctx.fp8 = layers, groups, fp8
        ctx.save_for_backward(source, times, *weights, *lows)
        if times is not None and is_result_unused():
            return tuple(source.new_empty(len(source), layer.base.out_features) for layer in layers)
        for at, (layer, matrix, bias) in enumerate(zip(layers, matrices, biases, strict=True)):
            matrix = wide(layer.base.dense() if matrix is None else matrix)
            if fp8 and eight_bits.suits(layer.base):
                narrow = narrow or eight_bits.quantized_input(rows)
                outputs[at] = _plus(
                    outputs[at], eight_bits.product(narrow, layer.base, matrix, of_gradient=False)
                )
            else:
                outputs[at] = _plus_product(outputs[at], rows, matrix.T)
            if bias is not None:
                outputs[at] += bias
        return tuple(output.to(source.dtype) for output in outputs)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        source, times, *saved = ctx.saved_tensors
        weights, lows = saved[: _WEIGHTS_PER_LAYER * len(grads)], saved[_WEIGHTS_PER_LAYER * len(grads) :]
        matrices, _, a_matrices, b_matrices = _by_kind(weights)
        wide = _unchanged if ctx.fp8 else widened
        grads = tuple(map(wide, grads))
        low_grads = [
            _joined([grads[at] @ wide(b_matrices[at]) for at in group.members], 1).mul_(group.scaling)
            for group in ctx.groups
        ]

        rows, source_grad, times_grad = source, None, None
        if times is not None or ctx.needs_input_grad[2]:
            for group, low_grad in zip(ctx.groups, low_grads, strict=True):
                joined = wide(_joined([a_matrices[at] for at in group.members], 0))
                source_grad = _plus(source_grad, group.rows_gradient(low_grad, joined))
            for layer, matrix, grad in zip(ctx.layers, matrices, grads, strict=True):
                matrix = wide(layer.base.dense() if matrix is None else matrix)
                if ctx.fp8 and eight_bits.suits(layer.base):
                    narrow = eight_bits.quantized_gradient(grad)
                    source_grad = _plus(
                        source_grad, eight_bits.product(narrow, layer.base, matrix, of_gradient=True)
                    )
                else:
                    source_grad = _plus_product(source_grad, grad, matrix)
        if times is not None and source_grad is not None:
            rows, source_grad, times_grad = gated_backward(source, times, source_grad.to(source.dtype))
        rows = wide(rows)

        wants_matrix, wants_bias, _, _ = _by_kind(ctx.needs_input_grad[4:])
        found: list[list[torch.Tensor | None]] = [
            [
                grad.T @ rows if wants_matrix[at] else None,
                grad.sum(dim=0) if wants_bias[at] else None,
                None,
                None,
            ]
            for at, grad in enumerate(grads)
        ]
        for group, low, low_grad in zip(ctx.groups, lows, low_grads, strict=True):
            a_grads, parts = group.a_gradients(low_grad, rows), group.each(low, 1)
            for at, a_grad, part in zip(group.members, a_grads, parts, strict=True):
                found[at][2:] = a_grad, grads[at].T @ part
        return None, None, source_grad, times_grad, *itertools.chain(*found)


@dataclass(frozen=True)
class LoraDown:
    """From the input down to the rank, through dropout, for adapters whose A matrices are joined."""

    members: list[int]
    scaling: float  # of `low` and of its gradient
    masks: Masks | None = None  # of their dropout: one for each, made again whenever it is needed

    def low(self, rows: torch.Tensor, a: torch.Tensor) -> torch.Tensor:
        if not (masks := self.masks):
            low = rows @ a.T
        elif kernels := self._kernels(rows, len(a)):
            low = kernels.low(rows, a, masks)
        else:
            low = torch.cat(
                [masks.applied(rows, at) @ one.T for at, one in enumerate(self.each(a, 0))], dim=1
            )
        return low.mul_(self.scaling)

    def rows_gradient(self, low_grad: torch.Tensor, a: torch.Tensor) -> torch.Tensor:
        if not (masks := self.masks):
            return low_grad @ a
        if kernels := self._kernels(a, len(a)):
            gradient: torch.Tensor = kernels.rows_gradient(low_grad, a, masks)
            return gradient
        pairs = enumerate(zip(self.each(low_grad, 1), self.each(a, 0), strict=True))
        return functools.reduce(
            torch.Tensor.add_, (masks.applied(grad @ one, at) for at, (grad, one) in pairs)
        )

    def a_gradients(self, low_grad: torch.Tensor, rows: torch.Tensor) -> Sequence[torch.Tensor]:
        if not (masks := self.masks):
            return self.each(low_grad.T @ rows, 0)
        if kernels := self._kernels(rows, low_grad.shape[1]):
            return self.each(kernels.a_gradient(low_grad, rows, masks), 0)
        return [grad.T @ masks.applied(rows, at) for at, grad in enumerate(self.each(low_grad, 1))]

    def each(self, joined: torch.Tensor, dim: int) -> Sequence[torch.Tensor]:
        return joined.chunk(len(self.members), dim)

    def _kernels(self, wide: torch.Tensor, joined_ranks: int) -> Any:
        fits = wide.itemsize == 2 and joined_ranks <= _HIGHEST_RANK_IN_KERNELS * len(self.members)
        return fits and compiled.is_worth_compiling(wide) and kernels_for(wide.device)


def _lora_downs(adapters: dict[int, tuple[float, Any]], rows: torch.Tensor) -> list[LoraDown]:
    """From each adapted layer's scaling and dropout. Only a pass that has keys for it drops anything."""
    alike: dict[tuple[float, float], list[int]] = {}
    for at, (scaling, dropout) in adapters.items():
        drops = isinstance(dropout, PlacedDropout) and dropout.keys.tokens is not None
        alike.setdefault((scaling, dropout.p if drops else 0.0), []).append(at)
    return [
        LoraDown(members, scaling / (1 - rate), masks_of([adapters[at][1] for at in members], rows))
        if rate
        else LoraDown(members, scaling)
        for (scaling, rate), members in alike.items()
    ]


@functools.cache
def kernels_for(device: torch.device) -> Any:
    is_recent = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
    if not (is_recent and importlib.util.find_spec("triton")):
        return None
    from rayft.models.forward.gpu import dropout_kernels

    return dropout_kernels
