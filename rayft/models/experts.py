"""A mixture's routed experts, fused into tensors of (expert, ., .), when they are adapted or held in 4 bits.

PEFT adds a full-size update to every expert in each pass. Here a token meets only its own experts' factors.
"""

import functools
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from rayft.errors import ConfigError
from rayft.models.names import plain_name
from rayft.models.quantized import Product, QuantizedWeight, quantized_product

_TENSORS = ("gate_up_proj", "up_proj", "down_proj")
_EVERY_TOKEN = "Llama4TextExperts"  # each of its experts is given all tokens
_BALANCING_WEIGHTS = ("router_aux_loss_coef", "aux_loss_coef", "moe_loss_weight")
_ALIGNMENT = 16  # bytes, for the rows of a grouped product


def fused_experts(model: nn.Module) -> dict[str, Any]:
    """The expert modules that follow transformers' common interface, and Llama 4's, by name."""
    return {
        plain_name(name): module
        for name, module in model.named_modules()
        if (hasattr(type(module), "_apply_gate") and hasattr(module, "has_gate"))
        or type(module).__name__ == _EVERY_TOKEN
    }


def other_experts(model: nn.Module) -> list[str]:
    """The names of experts that are fused in a way of their own, which rayft cannot adapt or quantize."""
    known = set(fused_experts(model).values())
    return [
        name
        for name, module in model.named_modules()
        if "Expert" in type(module).__name__
        and module not in known
        and any(weight.ndim > 1 for weight in module.parameters(recurse=False))
    ]


def check_needs_no_balancing(model: Any) -> None:
    """For random weights. The usual loss needs the whole step's routing before the first backward pass."""
    is_mixture = any(name.endswith(".experts") for name, _ in model.named_modules())
    if not (is_mixture or fused_experts(model) or other_experts(model)):
        return
    text = model.config.get_text_config()
    key = next((key for key in _BALANCING_WEIGHTS if hasattr(text, key)), None)
    if key and not getattr(text, key):
        return
    remedy = "Start from pretrained weights, or use a dense model."
    if key and text is model.config:
        remedy += f" To train without balancing all the same, set model.overrides.{key}=0.0."
    raise ConfigError(
        "model.pretrained=false: a mixture of experts that starts from random weights needs load balancing, "
        f"or a few experts get all the tokens, and rayft has none. {remedy}"
    )


def expert_tensors(experts: nn.Module) -> list[str]:
    return [name for name in _TENSORS if getattr(experts, name, None) is not None]


def expert_adapters(outermost: Any) -> dict[str, Any]:
    """PEFT's nested wrappers around one module, from the outside in, by the tensor that each adapts."""
    found, layer = {}, outermost
    while hasattr(layer, "parameter_name"):
        found[layer.parameter_name], layer = layer, layer.base_layer
    return found


def update_factors(experts: Any, a: torch.Tensor, b: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Turns PEFT's A and B into two stacks whose product has the fused tensor's own layout."""
    a = a.view(experts.num_experts, -1, a.shape[1])
    b = b.view(len(b), -1, experts.num_experts).permute(2, 0, 1)
    return (a.mT, b.mT) if getattr(experts, "is_transposed", False) else (b, a)


def take_over_experts(model: nn.Module) -> None:
    for name, experts in fused_experts(model).items():
        outermost = model.get_submodule(name)
        adapters = expert_adapters(outermost)
        if adapters or any(isinstance(child, QuantizedWeight) for child in experts.children()):
            forward = _on_every_token if type(experts).__name__ == _EVERY_TOKEN else _on_routed_tokens
            outermost.forward = functools.partial(forward, experts, adapters)


def _on_routed_tokens(
    experts: Any,
    adapters: dict[str, Any],
    hidden_states: torch.Tensor,
    top_k_index: torch.Tensor,
    top_k_weights: torch.Tensor,
) -> torch.Tensor:
    """Uses the experts' private steps between the two products, as transformers' own kernels do."""
    chosen, order, ends = sorted_by_expert(top_k_index, experts.num_experts)
    product = functools.partial(grouped, ends)

    def through(name: str, rows: torch.Tensor) -> torch.Tensor:
        rows = _projected(experts, name, adapters.get(name), rows, product, experts.is_transposed)
        return rows + getattr(experts, f"{name}_bias")[chosen] if experts.has_bias else rows

    # Unlike indexing, this sums a token's gradients in a fixed order.
    rows = functional.embedding(order // top_k_index.shape[-1], hidden_states)
    if experts.has_gate:
        rows = through("down_proj", experts._apply_gate(through("gate_up_proj", rows)))
    else:
        rows = through("down_proj", experts.act_fn(through("up_proj", rows)))
    if getattr(experts, "has_post_expert_norm", False):
        rows = experts._apply_post_expert_norm(rows, chosen)
    by_token = functional.embedding(order.argsort(), rows).view(*top_k_index.shape, -1)
    return (by_token * top_k_weights[..., None]).sum(dim=-2).to(hidden_states.dtype)


def _on_every_token(experts: Any, adapters: dict[str, Any], hidden_states: torch.Tensor) -> torch.Tensor:
    def through(name: str, rows: torch.Tensor) -> torch.Tensor:
        return _projected(experts, name, adapters.get(name), rows, torch.bmm, is_in_by_out=True)

    rows = hidden_states.view(experts.num_experts, -1, experts.hidden_size)
    gate, up = through("gate_up_proj", rows).chunk(2, dim=-1)
    return through("down_proj", up * experts.act_fn(gate)).flatten(0, 1)


def _projected(
    experts: Any, name: str, adapter: Any, rows: torch.Tensor, product: Product, is_in_by_out: bool
) -> torch.Tensor:
    """`product` multiplies rows by matrices of (expert, in, out)."""

    def times(rows: torch.Tensor, stack: torch.Tensor) -> torch.Tensor:
        return product(rows, stack if is_in_by_out else stack.mT)

    weight = getattr(experts, name)
    if isinstance(weight, QuantizedWeight):
        output = quantized_product(rows, weight, times, lambda gradient, stack: times(gradient, stack.mT))
    else:
        output = times(rows, weight)
    if adapter is None:
        return output
    first, second = adapter_factors(experts, adapter, is_in_by_out)
    return output + product(product(rows, first), second)


def adapter_factors(experts: Any, adapter: Any, is_in_by_out: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """Stacks of (expert, in, rank) and (expert, rank, out), scaled and padded for a grouped product."""
    left, right = update_factors(experts, adapter.lora_A["default"].weight, adapter.lora_B["default"].weight)
    first, second = (left, right) if is_in_by_out else (right.mT, left.mT)
    if spare := -first.shape[2] % (_ALIGNMENT // first.itemsize):
        first, second = functional.pad(first, (0, spare)), functional.pad(second, (0, 0, 0, spare))
    return first.mT.contiguous().mT, second.contiguous() * adapter.scaling["default"]


def sorted_by_expert(chosen: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The tokens' choices in the order of the experts, where each came from, and where each expert's end."""
    experts, order = chosen.flatten().sort(stable=True)
    each = torch.arange(count, device=chosen.device)
    return experts, order, torch.searchsorted(experts, each, right=True, out_int32=True)


def grouped(ends: torch.Tensor, rows: torch.Tensor, stack: torch.Tensor) -> torch.Tensor:
    """Multiplies the rows up to each end by that expert's matrix."""
    if _has_grouped_product(rows, stack.shape[1:]):
        return functional.grouped_mm(rows.contiguous(), stack, offs=ends)
    parts = rows.tensor_split(ends[:-1].tolist())
    return torch.cat([part @ matrix for part, matrix in zip(parts, stack, strict=True)])


def grouped_outer(ends: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """`left.T @ right` over each expert's rows, as a stack."""
    if _has_grouped_product(left, (left.shape[1], right.shape[1])):
        return functional.grouped_mm(left.T, right, offs=ends)
    pairs = zip(*(part.tensor_split(ends[:-1].tolist()) for part in (left, right)), strict=True)
    return torch.stack([one.T @ other for one, other in pairs])


def _has_grouped_product(rows: torch.Tensor, widths: tuple[int, ...]) -> bool:
    is_too_old = rows.is_cuda and torch.cuda.get_device_capability(rows.device)[0] < 8
    return not is_too_old and not any(width * rows.itemsize % _ALIGNMENT for width in widths)
