"""The block's elementwise steps, each with its derivative written out."""

from typing import Any

import torch
from torch.nn import functional

from rayft.models.forward.compiled import compiled_when_large


@compiled_when_large
def gated(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return functional.silu(gate).mul_(up)


@compiled_when_large
def gated_backward(
    gate: torch.Tensor, up: torch.Tensor, grad: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The product once more, and the gradients of `gate` and `up`."""
    active = functional.silu(gate)
    gate_grad, up_grad = torch.ops.aten.silu_backward(grad * up, gate), grad * active
    return active.mul_(up), gate_grad, up_grad


def normed(norm: Any, rows: torch.Tensor) -> torch.Tensor:
    if rows.is_cuda:
        return functional.rms_norm(rows, rows.shape[-1:], norm.weight, norm.variance_epsilon)
    output: torch.Tensor = _RmsNorm.apply(rows, norm.weight, norm.variance_epsilon)
    return output


class _RmsNorm(torch.autograd.Function):
    """Without a kernel for it, PyTorch's own takes twice the passes and keeps fp32 copies of its input."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
        length = torch.linalg.vector_norm(rows, dim=-1, keepdim=True, dtype=torch.float32)
        factor = length.square_().div_(rows.shape[-1]).add_(epsilon).rsqrt_()
        ctx.save_for_backward(rows, weight, factor)
        return (rows * factor).mul_(weight).to(rows.dtype)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None, None]:
        rows, weight, factor = ctx.saved_tensors
        unit, unit_grad = rows * factor, grad * weight.float()
        weight_grad = (
            (unit * grad).flatten(0, -2).sum(dim=0).to(weight.dtype) if ctx.needs_input_grad[1] else None
        )
        along = (unit_grad * unit).mean(dim=-1, keepdim=True)
        return unit_grad.addcmul_(unit, along, value=-1).mul_(factor).to(rows.dtype), weight_grad, None


class Rotation(torch.autograd.Function):
    """Rotary position encoding. `sin` has its first half negated."""

    @staticmethod
    def forward(ctx: Any, heads: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotated(heads, cos, sin)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotated(grad.contiguous(), cos, -sin), None, None


@compiled_when_large
def _rotated(heads: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    first, second = heads.chunk(2, dim=-1)
    return torch.cat([second, first], dim=-1).mul_(sin).addcmul_(heads, cos)
