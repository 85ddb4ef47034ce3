"""The output head and the loss as one operation, a chunk of positions at a time.

Each chunk's gradient is computed at once and its logits dropped, so memory does not grow with
positions times vocabulary.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

from rayft.models.forward.cpu import widened
from rayft.models.forward.gpu import compiled
from rayft.models.forward.gpu.compiled import compiled_when_large

_TILE = 64  # of a GPU's fast products, which also need each row to begin on 16 bytes
_COPIES_FOR_A_DIVERGENCE = 4  # of a chunk's logits, beside what a target's loss takes

# How much each target's loss counts in the gradient. Where that depends on the losses, it is their function.
LossWeights = torch.Tensor | Callable[[torch.Tensor], torch.Tensor]
# The loss to differentiate, each target's own loss, and how many targets are the likeliest token.
Losses = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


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


@dataclass(frozen=True)
class TeacherLogits:
    """A teacher's logits at each target, which are made a chunk at a time."""

    hidden: torch.Tensor
    head: Any
    transform: LogitTransform
    vocabulary: int  # columns from here on are padding, in the student's logits too
    is_reverse: bool  # KL(student || teacher), in place of KL(teacher || student)

    def divergences(self, logits: torch.Tensor, targets: slice = slice(None)) -> torch.Tensor:
        """Between its distribution and that of the student's logits, at each of those targets."""
        own = self.transform(_Head.of(self.head).logits(self.hidden[targets]).float())
        teacher, student = (each[:, : self.vocabulary].log_softmax(dim=1) for each in (own, logits))
        first, second = (student, teacher) if self.is_reverse else (teacher, student)
        return (first.exp() * (first - second)).sum(dim=1)


def head_loss(
    hidden: torch.Tensor,
    head: torch.nn.Linear,
    targets: torch.Tensor,
    transform: LogitTransform,
    scale: float,
    loss_weights: LossWeights | None = None,
    teacher: TeacherLogits | None = None,
) -> Losses:
    """The gradient of the loss is that of `scale` times the sum of the targets' weighted losses."""
    token_rows, token_ids = getattr(head, "token_rows", None), getattr(head, "token_ids", None)
    result: Losses = _HeadLoss.apply(
        hidden,
        head.weight,
        head.bias,
        token_rows,
        token_ids,
        targets,
        transform,
        scale,
        loss_weights,
        teacher,
        torch.is_grad_enabled(),
    )
    return result


@compiled_when_large
def _losses_and_gradient(
    raw: torch.Tensor,
    target: torch.Tensor,
    transform: LogitTransform,
    factor: torch.Tensor | None,
    vocabulary: int,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """Between them, whether each target is the likeliest token. Columns from `vocabulary` on are padding."""
    logits = transform(raw.float())
    own = logits.gather(1, target)
    slope = None if transform.cap is None else 1 - (logits / transform.cap).square()
    if vocabulary < raw.shape[1]:
        logits = logits.masked_fill(torch.arange(raw.shape[1], device=raw.device) >= vocabulary, -torch.inf)
    # The target stays out of the sum: where it is nearly certain, 1 - p would be all rounding.
    logits = _with_targets(logits, target, torch.full_like(own, -torch.inf))
    highest = logits.amax(dim=1, keepdim=True)
    weights = logits.sub_(highest).exp_()
    others = weights.sum(dim=1, keepdim=True)
    odds_against = highest - own + others.log()
    losses, hits = functional.softplus(odds_against)[:, 0], (own > highest)[:, 0]
    if factor is None:
        return losses, hits, None
    # The factor goes in before the cast, since it carries fp16's loss scale.
    grad = _with_targets(weights, target, -others).mul_(factor * odds_against.sigmoid() / others)
    return losses, hits, (grad if slope is None else grad.mul_(slope)).to(raw.dtype)


def _divergences_and_gradient(
    raw: torch.Tensor,
    teacher: TeacherLogits,
    rows: slice,
    transform: LogitTransform,
    factor: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    with torch.set_grad_enabled(factor is not None):
        raw = raw.detach().requires_grad_()
        divergences = teacher.divergences(transform(raw.float()), rows)
    if factor is None:
        return divergences, None
    return divergences.detach(), torch.autograd.grad(divergences, raw, factor[:, 0] / transform.scale)[0]


def _with_targets(rows: torch.Tensor, target: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    if torch.compiler.is_compiling():  # a scatter would keep the compiler from joining the steps
        return torch.where(torch.arange(rows.shape[1], device=rows.device) == target, values, rows)
    return rows.scatter_(1, target, values)


def wants_whole_tiles(matrix: torch.Tensor) -> bool:
    return not matrix.is_cpu and len(matrix) % 8 > 0


class _Head:
    """The head's matrix. If added tokens have made its size odd, its last rows are a padded piece apart."""

    def __init__(
        self,
        matrix: torch.Tensor,
        bias: torch.Tensor | None,
        token_rows: torch.Tensor | None,
        token_ids: Any,
    ) -> None:
        self.matrix, self.token_rows, self.token_ids = matrix, token_rows, token_ids
        self.body, self.tail, self.bias, self.size = matrix, None, bias, len(matrix)
        if wants_whole_tiles(matrix):
            self.body, tail = matrix.split([self.size - self.size % _TILE, self.size % _TILE])
            self.tail, self.size = functional.pad(tail, (0, 0, 0, _TILE - len(tail))), len(self.body) + _TILE
            self.bias = None if bias is None else functional.pad(bias, (0, self.size - len(bias)))

    @classmethod
    def of(cls, head: Any) -> "_Head":
        return cls(
            head.weight, head.bias, getattr(head, "token_rows", None), getattr(head, "token_ids", None)
        )

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        logits = hidden.new_empty(len(hidden), self.size)
        torch.mm(hidden, self.body.T, out=logits[:, : len(self.body)])
        if self.tail is not None:
            torch.mm(hidden, self.tail.T, out=logits[:, len(self.body) :])
        if self.token_rows is not None:
            logits.index_copy_(1, self.token_ids, hidden @ self.token_rows.T)
        return logits if self.bias is None else logits.add_(self.bias)

    def write_hidden_gradient(self, grad: torch.Tensor, out: torch.Tensor) -> None:
        if self.tail is None:
            torch.mm(grad, self.body, out=out)
        else:
            torch.mm(grad[:, len(self.body) :], self.tail, out=out)
            out.addmm_(grad[:, : len(self.body)], self.body)
        if self.token_rows is not None:
            change = self.token_rows - self.matrix.index_select(0, self.token_ids)
            out.addmm_(grad.index_select(1, self.token_ids), change)


def _add_product(total: torch.Tensor, grad: torch.Tensor, hidden: torch.Tensor) -> None:
    """Adds `grad.T @ hidden` to a sum in fp32."""
    if grad.dtype == torch.float32:
        total.addmm_(grad.T, hidden)
    elif grad.is_cuda and compiled.is_worth_compiling(grad):  # only cuBLAS sums into a wider type
        torch.addmm(total, grad.T, hidden, torch.float32, out=total)
    else:
        total += grad.T @ hidden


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
        scale: float,
        weights: LossWeights | None,
        teacher: TeacherLogits | None,
        training: bool,
    ) -> Losses:
        wanted = [training and needed for needed in ctx.needs_input_grad[:4]]
        dtype = hidden.dtype
        if wanted[1]:  # a frozen head may be far too large for a copy in fp32
            hidden, matrix = widened(hidden), widened(matrix)
        head, vocabulary = _Head(matrix, bias, token_rows, token_ids), len(matrix)
        hidden_grad = torch.empty_like(hidden) if wanted[0] else None
        matrix_grad = hidden.new_zeros(head.size, hidden.shape[1], dtype=torch.float32) if wanted[1] else None
        bias_grad = hidden.new_zeros(head.size, dtype=torch.float32) if wanted[2] else None
        token_grad = torch.zeros_like(token_rows, dtype=torch.float32) if token_rows is not None else None
        losses = hidden.new_empty(len(hidden), dtype=torch.float32)
        hits = torch.empty_like(losses, dtype=torch.bool)
        divergences, copies = torch.empty_like(losses), _COPIES_FOR_A_DIVERGENCE if teacher else 1
        rows_per_chunk = max(1, logits_per_chunk(hidden.is_cpu) // vocabulary // copies)
        if not hidden.is_cpu and rows_per_chunk > _TILE:
            rows_per_chunk -= rows_per_chunk % _TILE
        chunks = [slice(start, start + rows_per_chunk) for start in range(0, len(hidden), rows_per_chunk)]

        def through(rows: slice, factor: torch.Tensor | None) -> torch.Tensor | None:
            raw = head.logits(hidden[rows])
            if teacher:  # first, since the targets' losses overwrite the logits
                divergences[rows], taught = _divergences_and_gradient(raw, teacher, rows, transform, factor)
            losses[rows], hits[rows], narrow = _losses_and_gradient(
                raw, targets[rows, None], transform, None if teacher else factor, vocabulary
            )
            return taught if teacher else narrow

        # A frozen head's rows of gradient can be weighed afterwards. A trained head sums them at once.
        later = weights if callable(weights) and hidden_grad is not None and not any(wanted[1:]) else None
        factor = None
        if any(wanted):
            factor = losses.new_full((len(losses), 1), transform.scale * (1 if later else scale))
            if callable(weights) and not later:
                for rows in chunks:
                    through(rows, None)
                weights = weights(losses)
            if isinstance(weights, torch.Tensor):
                factor = factor * weights[:, None]
        for rows in chunks:
            narrow = through(rows, None if factor is None else factor[rows])
            if narrow is None:
                continue
            if hidden_grad is not None:
                head.write_hidden_gradient(narrow, hidden_grad[rows])
            if matrix_grad is not None:
                _add_product(matrix_grad, narrow, hidden[rows])
            if bias_grad is not None:
                bias_grad += narrow.sum(dim=0, dtype=torch.float32)
            if token_grad is not None:
                token_grad += narrow.index_select(1, token_ids).T @ hidden[rows]
            del narrow
        if later and hidden_grad is not None:
            hidden_grad.mul_(later(losses)[:, None] * scale)
        grads = [
            hidden_grad,
            *(None if grad is None else grad[:vocabulary] for grad in (matrix_grad, bias_grad)),
            token_grad,
        ]
        ctx.grads = [None if grad is None else grad.to(dtype) for grad in grads]
        total = (divergences if teacher else losses).sum() * scale
        losses = torch.stack([losses, divergences], dim=1) if teacher else losses
        ctx.mark_non_differentiable(losses)
        return total, losses, hits.sum()

    @staticmethod
    def backward(ctx: Any, outer: torch.Tensor, *_: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None
        return *(None if grad is None else grad.mul_(outer) for grad in grads), *[None] * 7
