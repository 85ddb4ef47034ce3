"""The output head and the loss as one operation, a chunk of positions at a time.

Each chunk's gradient is computed at once and its logits dropped, so memory does not grow with
positions times vocabulary.
"""

from dataclasses import dataclass
from typing import Any

import torch

from rayft.models.forward.compiled import compiled_when_large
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
    token_rows, token_ids = getattr(head, "token_rows", None), getattr(head, "token_ids", None)
    result: tuple[torch.Tensor, torch.Tensor] = _HeadLoss.apply(
        hidden,
        head.weight,
        head.bias,
        token_rows,
        token_ids,
        targets,
        transform,
        weight,
        torch.is_grad_enabled(),
    )
    return result


@compiled_when_large
def _losses_and_gradient(
    raw: torch.Tensor, target: torch.Tensor, transform: LogitTransform, factor: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor | None]:
    logits = transform(raw.float())
    own = logits.gather(1, target)
    slope = None if transform.cap is None else 1 - (logits / transform.cap).square()
    # The target stays out of the sum: where it is nearly certain, 1 - p would be all rounding.
    logits = _with_targets(logits, target, torch.full_like(own, -torch.inf))
    highest = logits.amax(dim=1, keepdim=True)
    weights = logits.sub_(highest).exp_()
    others = weights.sum(dim=1, keepdim=True)
    odds_against = highest - own + others.log()
    losses = torch.nn.functional.softplus(odds_against)[:, 0]
    if factor is None:
        return losses, None
    # The factor goes in before the cast, since it carries fp16's loss scale.
    grad = _with_targets(weights, target, -others).mul_(factor * odds_against.sigmoid() / others)
    return losses, (grad if slope is None else grad.mul_(slope)).to(raw.dtype)


def _with_targets(rows: torch.Tensor, target: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    if torch.compiler.is_compiling():  # a scatter would keep the compiler from joining the steps
        return torch.where(torch.arange(rows.shape[1], device=rows.device) == target, values, rows)
    return rows.scatter_(1, target, values)


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        matrix: torch.Tensor,
        bias: torch.Tensor | None,
        token_rows: torch.Tensor | None,  # trained, and standing in for the matrix's at `token_ids`
        token_ids: torch.Tensor,
        targets: torch.Tensor,
        transform: LogitTransform,
        weight: float,
        training: bool,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        wanted = [training and needed for needed in ctx.needs_input_grad[:4]]
        dtype = hidden.dtype
        if wanted[1]:  # a frozen head may be far too large for a copy in fp32
            hidden, matrix = widened(hidden), widened(matrix)
        hidden_grad = torch.empty_like(hidden) if wanted[0] else None
        matrix_grad = torch.zeros_like(matrix, dtype=torch.float32) if wanted[1] else None
        bias_grad = hidden.new_zeros(len(matrix), dtype=torch.float32) if wanted[2] else None
        token_grad = torch.zeros_like(token_rows, dtype=torch.float32) if token_rows is not None else None
        losses = hidden.new_empty(len(hidden), dtype=torch.float32)
        rows_per_chunk = max(1, logits_per_chunk(hidden.device.type == "cpu") // len(matrix))
        factor = losses.new_full((), weight * transform.scale) if any(wanted) else None
        for start in range(0, len(hidden), rows_per_chunk):
            rows = slice(start, start + rows_per_chunk)
            logits = hidden[rows] @ matrix.T
            if token_rows is not None:
                logits.index_copy_(1, token_ids, hidden[rows] @ token_rows.T)
            logits = logits if bias is None else logits.add_(bias)
            losses[rows], narrow = _losses_and_gradient(logits, targets[rows, None], transform, factor)
            del logits
            if narrow is None:
                continue
            if hidden_grad is not None:
                torch.mm(narrow, matrix, out=hidden_grad[rows])
            if token_rows is not None and token_grad is not None:
                at_tokens = narrow.index_select(1, token_ids)
                token_grad += at_tokens.T @ hidden[rows]
                if hidden_grad is not None:
                    hidden_grad[rows].addmm_(at_tokens, token_rows - matrix.index_select(0, token_ids))
            if matrix_grad is not None and narrow.dtype == torch.float32:
                matrix_grad.addmm_(narrow.T, hidden[rows])
            elif matrix_grad is not None:
                matrix_grad += narrow.T @ hidden[rows]
            if bias_grad is not None:
                bias_grad += narrow.sum(dim=0, dtype=torch.float32)
        grads = (hidden_grad, matrix_grad, bias_grad, token_grad)
        ctx.grads = [None if grad is None else grad.to(dtype) for grad in grads]
        ctx.mark_non_differentiable(losses)
        return losses.sum() * weight, losses

    @staticmethod
    def backward(ctx: Any, outer: torch.Tensor, _: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None
        return *(None if grad is None else grad.mul_(outer) for grad in grads), *[None] * 5
