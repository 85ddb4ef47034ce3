"""A mixture's routed experts, with their adapters, as a single step of autograd.

A token is copied once for each of its experts, and passes over those copies cost as much as the products.
So no copy is kept, and routing weights are applied between the two products, where rows are narrowest.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from rayft.models.experts import adapter_factors, expert_adapters, grouped, grouped_outer, sorted_by_expert
from rayft.models.forward.gpu.compiled import compiled_when_large
from rayft.models.forward.recomputing import is_result_unused
from rayft.models.quantized import QuantizedWeight

_PROJECTIONS = ("gate_up_proj", "down_proj")
Clamped = tuple[float, float] | None  # gpt-oss's gate: the slope of its sigmoid, and its limit


def through_experts(mlp: Any, rows: torch.Tensor) -> torch.Tensor:
    _, weights, chosen = router_of(mlp)(rows)
    experts, adapters, tensors = bare_experts(mlp), expert_adapters(mlp.experts), []
    for name in _PROJECTIONS:
        matrices, adapter = getattr(experts, name), adapters.get(name)
        factors = adapter_factors(experts, adapter, experts.is_transposed) if adapter else (None, None)
        tensors += [None if isinstance(matrices, QuantizedWeight) else matrices, *factors]
    bias = experts.gate_up_proj_bias if experts.has_bias else None
    output: torch.Tensor = _Experts.apply(experts, chosen, rows, weights, bias, *tensors)
    if not experts.has_bias:
        return output
    by_expert = rows.new_zeros(len(rows), experts.num_experts).scatter(1, chosen, weights)
    return output + by_expert @ experts.down_proj_bias


def router_of(mlp: Any) -> Any:
    """It returns each token's logits, its experts' weights, and their numbers."""
    return mlp.router if hasattr(mlp, "router") else mlp.gate


def bare_experts(mlp: Any) -> Any:
    """Without PEFT's wrappers."""
    return mlp.experts.get_base_layer() if hasattr(mlp.experts, "base_layer") else mlp.experts


class _Projection(NamedTuple):
    """Of all experts. Each is a stack of (expert, in, out)."""

    matrices: torch.Tensor
    first: torch.Tensor | None  # an adapter's factors
    second: torch.Tensor | None

    @classmethod
    def of(cls, experts: Any, name: str, matrices: Any, first: Any, second: Any) -> "_Projection":
        matrices = getattr(experts, name).dense() if matrices is None else matrices
        return cls(matrices if experts.is_transposed else matrices.mT, first, second)

    def backwards(self) -> "_Projection":
        first, second = (one if one is None else one.mT for one in (self.second, self.first))
        return _Projection(self.matrices.mT, first, second)

    def low(self, ends: torch.Tensor, rows: torch.Tensor) -> Any:
        return None if self.first is None else grouped(ends, rows, self.first)

    def parts(self, ends: torch.Tensor, rows: torch.Tensor, low: Any) -> tuple[torch.Tensor, Any]:
        """The output of the matrices, and the adapter's. A grouped product cannot add to another."""
        more = None if self.second is None else grouped(ends, low, self.second)
        return grouped(ends, rows, self.matrices), more

    def times(self, ends: torch.Tensor, rows: torch.Tensor, low: Any) -> torch.Tensor:
        output, more = self.parts(ends, rows, low)
        return output if more is None else output.add_(more)


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        experts: Any,
        chosen: torch.Tensor,
        rows: torch.Tensor,
        weights: torch.Tensor,
        bias: torch.Tensor | None,
        *tensors: torch.Tensor | None,
    ) -> torch.Tensor:
        expert, order, ends = sorted_by_expert(chosen, experts.num_experts)
        token, places = order // chosen.shape[1], torch.empty_like(order)
        places = places.scatter_(0, order, torch.arange(len(order), device=order.device)).view_as(chosen)
        expert, weights = expert.view_as(chosen), weights.flatten()[order].view_as(chosen)

        up, copies = _Projection.of(experts, "gate_up_proj", *tensors[:3]), rows.index_select(0, token)
        up_low = up.low(ends, copies)
        gate_up = _in_rows_of(chosen, up.times(ends, copies, up_low))
        del up, copies
        inner = _gated(gate_up, weights, expert, _flat(bias), _clamped(experts)).flatten(0, 1)
        down = _Projection.of(experts, "down_proj", *tensors[3:])
        down_low = down.low(ends, inner)
        ctx.experts = experts
        ctx.save_for_backward(
            rows, weights, bias, expert, token, places, ends, gate_up, up_low, down_low, *tensors
        )
        if is_result_unused():
            return torch.empty_like(rows)
        return _by_token(places, *down.parts(ends, inner, down_low))

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        rows, weights, bias, expert, token, places, ends, gate_up, up_low, down_low, *tensors = (
            ctx.saved_tensors
        )
        experts, (_, _, wants_rows, _, wants_bias, *wants) = ctx.experts, ctx.needs_input_grad
        gradients = functools.partial(_gradients, ends, experts.is_transposed)

        down = _Projection.of(experts, "down_proj", *tensors[3:]).backwards()
        grad = grad.index_select(0, token)
        low_grad = down.low(ends, grad)
        inner_grad = _in_rows_of(places, down.times(ends, grad, low_grad))
        inner, gate_up_grad, weights_grad = _gated_backward(
            gate_up, inner_grad, weights, expert, _flat(bias), _clamped(experts)
        )
        of_down = gradients(wants[3:], inner.flatten(0, 1), down_low, low_grad, grad)
        del down, inner, inner_grad

        up = _Projection.of(experts, "gate_up_proj", *tensors[:3]).backwards()
        grad = gate_up_grad.flatten(0, 1)
        low_grad = up.low(ends, grad)
        of_up = gradients(
            wants[:3], rows.index_select(0, token) if any(wants[:3]) else rows, up_low, low_grad, grad
        )
        rows_grad = _by_token(places, *up.parts(ends, grad, low_grad)) if wants_rows else None
        bias_grad = None
        if wants_bias:
            each = torch.arange(experts.num_experts, device=grad.device)
            bias_grad = (each[:, None] == expert.flatten()).to(grad.dtype) @ grad
        return None, None, rows_grad, weights_grad.flatten()[places], bias_grad, *of_up, *of_down


def _gradients(
    ends: torch.Tensor, is_in_by_out: bool, wanted: list[bool], rows: Any, low: Any, low_grad: Any, grad: Any
) -> list[torch.Tensor | None]:
    """Of a projection's matrices, in their own layout, and of its adapter's two factors."""
    pairs = (rows, grad) if is_in_by_out else (grad, rows), (rows, low_grad), (low, grad)
    return [grouped_outer(ends, *pair) if wants else None for wants, pair in zip(wanted, pairs, strict=True)]


def _clamped(experts: Any) -> Clamped:
    return (experts.alpha, experts.limit) if hasattr(experts, "limit") else None


def _by_token(places: torch.Tensor, copies: torch.Tensor, more: torch.Tensor | None) -> torch.Tensor:
    return _summed(_in_rows_of(places, copies), None if more is None else _in_rows_of(places, more), places)


# A compiled function's arguments have one row for each token, unless they are flat.


def _in_rows_of(chosen: torch.Tensor, copies: torch.Tensor) -> torch.Tensor:
    return copies.unflatten(0, chosen.shape)


def _flat(bias: torch.Tensor | None) -> torch.Tensor | None:
    return None if bias is None else bias.flatten()


@compiled_when_large
def _summed(copies: torch.Tensor, more: torch.Tensor | None, places: torch.Tensor) -> torch.Tensor:
    """Each token's copies, added in a fixed order."""
    copies = copies if more is None else copies + more
    return functional.embedding(places, copies.flatten(0, 1)).sum(dim=1)


@compiled_when_large
def _gated(
    gate_up: torch.Tensor, weights: torch.Tensor, expert: torch.Tensor, bias: Any, clamped: Clamped
) -> torch.Tensor:
    gate, up = _halves(gate_up, expert, bias, clamped)
    if clamped:
        slope, limit = clamped
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit) + 1
    active = gate * torch.sigmoid(gate * slope) if clamped else functional.silu(gate)
    return active.mul_(up).mul_(weights[..., None])


@compiled_when_large
def _gated_backward(
    gate_up: torch.Tensor,
    grad: torch.Tensor,
    weights: torch.Tensor,
    expert: torch.Tensor,
    bias: Any,
    clamped: Clamped,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """What `_gated` gave, once more, and the gradients of `gate_up` and `weights`."""
    gate, up = _halves(gate_up, expert, bias, clamped)
    weighed = (grad * weights[..., None]).to(grad.dtype)
    if clamped:
        slope, limit = clamped
        gate_is_free, up_is_free = gate <= limit, up.abs() <= limit
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit) + 1
        active = gate * torch.sigmoid(gate * slope)
        gate_grad = torch.ops.aten.silu_backward(weighed * up, gate * slope) * gate_is_free
        both = torch.stack([gate_grad, weighed * active * up_is_free], dim=-1).flatten(-2)
    else:
        active = functional.silu(gate)
        both = torch.cat([torch.ops.aten.silu_backward(weighed * up, gate), weighed * active], dim=-1)
    inner = active.mul_(up)
    weights_grad = (inner * grad).sum(dim=-1, dtype=weights.dtype)
    return inner.mul_(weights[..., None]), both, weights_grad


def _halves(gate_up: torch.Tensor, expert: torch.Tensor, bias: Any, clamped: Clamped) -> Any:
    """gpt-oss's columns alternate between the two."""
    if bias is not None:
        gate_up = gate_up + functional.embedding(expert, bias.view(-1, gate_up.shape[-1]))
    return gate_up.unflatten(-1, (-1, 2)).unbind(-1) if clamped else gate_up.chunk(2, dim=-1)
