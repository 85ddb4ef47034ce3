"""The output head and the loss as one operation, a chunk of positions at a time.

Each chunk's gradient is computed at once and its logits dropped, so memory does not grow with
positions times vocabulary.
"""

from dataclasses import dataclass
from typing import Any

import torch

from rayft.models.forward.compiled import compiled_when_large
from rayft.models.forward.frozen_head import sliced_loss
from rayft.models.forward.widening import widened


def logits_per_chunk(on_cpu: bool) -> int:
    return 1 << 23 if on_cpu else 1 << 27


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its head's output: Cohere and Granite scale it, Gemma caps it."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: torch.Tensor) -> torch.Tensor:
        scaled = logits if self.scale == 1.0 else logits * self.scale
        return scaled if self.cap is None else torch.tanh(scaled / self.cap) * self.cap


def head_loss(
    hidden: torch.Tensor,
    head: torch.nn.Linear,
    targets: torch.Tensor,
    transform: LogitTransform,
    weight: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`weight` times the summed loss, and each target's own loss (without a gradient)."""
    result: tuple[torch.Tensor, torch.Tensor] = _HeadLoss.apply(
        hidden, head.weight, head.bias, targets, transform, weight, torch.is_grad_enabled()
    )
    return result


@compiled_when_large
def _losses_and_gradient(
    raw: torch.Tensor, target: torch.Tensor, transform: LogitTransform, factor: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor | None]:
    logits = transform(raw.float())
    log_probabilities = logits.log_softmax(dim=1)
    losses = -log_probabilities.gather(1, target)[:, 0]
    if factor is None:
        return losses, None
    grad = log_probabilities.exp_()
    if torch.compiler.is_compiling():  # a scatter would keep the compiler from joining these steps
        grad = grad - (torch.arange(raw.shape[1], device=raw.device) == target).float()
    else:
        grad.scatter_add_(1, target, losses.new_full(target.shape, -1.0))
    if transform.cap is not None:
        grad *= 1 - (logits / transform.cap).square()
    # The factor goes in before the cast, since it carries fp16's loss scale.
    return losses, grad.mul_(factor).to(raw.dtype)


def _suits_slices(hidden: torch.Tensor, bias: torch.Tensor | None, transform: LogitTransform) -> bool:
    """fp16 might not hold a sum over the vocabulary that is not yet normalised."""
    plain = bias is None and transform == LogitTransform()
    return plain and hidden.device.type == "cpu" and hidden.dtype != torch.float16


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        matrix: torch.Tensor,
        bias: torch.Tensor | None,
        targets: torch.Tensor,
        transform: LogitTransform,
        weight: float,
        training: bool,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        wanted = [training and needed for needed in ctx.needs_input_grad[:3]]
        if _suits_slices(hidden, bias, transform) and not wanted[1]:
            at_once = logits_per_chunk(on_cpu=True) // 2
            losses, grad = sliced_loss(hidden, matrix, targets, at_once, weight if wanted[0] else None)
            ctx.grads = [grad, None, None]
            ctx.mark_non_differentiable(losses)
            return losses.sum() * weight, losses
        dtype = hidden.dtype
        if wanted[1]:  # a frozen head may be far too large for a copy in fp32
            hidden, matrix = widened(hidden), widened(matrix)
        hidden_grad = torch.empty_like(hidden) if wanted[0] else None
        matrix_grad = torch.zeros_like(matrix, dtype=torch.float32) if wanted[1] else None
        bias_grad = hidden.new_zeros(len(matrix), dtype=torch.float32) if wanted[2] else None
        losses = hidden.new_empty(len(hidden), dtype=torch.float32)
        rows_per_chunk = max(1, logits_per_chunk(hidden.device.type == "cpu") // len(matrix))
        factor = losses.new_full((), weight * transform.scale) if any(wanted) else None
        for start in range(0, len(hidden), rows_per_chunk):
            rows = slice(start, start + rows_per_chunk)
            logits = hidden[rows] @ matrix.T
            logits = logits if bias is None else logits.add_(bias)
            losses[rows], narrow = _losses_and_gradient(logits, targets[rows, None], transform, factor)
            del logits
            if narrow is None:
                continue
            if hidden_grad is not None:
                torch.mm(narrow, matrix, out=hidden_grad[rows])
            if matrix_grad is not None and narrow.dtype == torch.float32:
                matrix_grad.addmm_(narrow.T, hidden[rows])
            elif matrix_grad is not None:
                matrix_grad += narrow.T @ hidden[rows]
            if bias_grad is not None:
                bias_grad += narrow.sum(dim=0, dtype=torch.float32)
        grads = (hidden_grad, matrix_grad, bias_grad)
        ctx.grads = [None if grad is None else grad.to(dtype) for grad in grads]
        ctx.mark_non_differentiable(losses)
        return losses.sum() * weight, losses

    @staticmethod
    def backward(ctx: Any, outer: torch.Tensor, _: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None
        return *(None if grad is None else grad.mul_(outer) for grad in grads), None, None, None, None
