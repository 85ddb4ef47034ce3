"""The loss of a frozen head on a CPU, a slice of the vocabulary at a time.

A CPU's cache holds a slice of the head but not all of it, so this reads the head once for all positions.
The softmax is kept unnormalised under a running maximum, as flash attention keeps its own.
"""

import torch

from rayft.models.forward.widening import widened


def sliced_loss(
    hidden: torch.Tensor,
    matrix: torch.Tensor,
    targets: torch.Tensor,
    logits_at_once: int,
    factor: float | None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Each target's loss and, with a `factor`, that times its gradient with respect to `hidden`."""
    count = len(hidden)
    highest = hidden.new_full((count, 1), -torch.inf, dtype=torch.float32)
    own_logit, others = torch.zeros_like(highest), torch.zeros_like(highest)
    pull = torch.zeros_like(hidden, dtype=torch.float32)
    width, wide = max(1, logits_at_once // max(hidden.shape)), widened(hidden)
    for start in range(0, len(matrix), width):
        part = widened(matrix[start : start + width])
        logits = (wide @ part.T).float()
        before, highest = highest, torch.maximum(highest, logits.amax(dim=1, keepdim=True))
        fading = (before - highest).exp_()
        rows = ((targets >= start) & (targets < start + width)).nonzero()[:, 0]
        own_logit[rows, 0] = logits[rows, targets[rows] - start]
        # The target is left out and joins at the end: where it is nearly certain, a difference of
        # two rounded sums would be all error.
        logits[rows, targets[rows] - start] = -torch.inf
        weights = logits.sub_(highest).exp_()
        others.mul_(fading).add_(weights.sum(dim=1, keepdim=True))
        if factor is not None:
            pull.mul_(fading).add_(weights.to(part.dtype) @ part)
    everything = others + (own_logit - highest).exp()
    losses = (everything.log() + highest - own_logit)[:, 0]
    if factor is None:
        return losses, None
    return losses, pull.sub_(others * matrix[targets]).mul_(factor / everything).to(hidden.dtype)
