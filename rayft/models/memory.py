"""How much memory a worker needs."""

from rayft.models.skeleton import Skeleton


def activation_bytes_per_token(skeleton: Skeleton, itemsize: int, checkpointing: bool) -> int:
    """A block keeps about one input and one output of each of its matrices for the backward pass."""
    hidden = skeleton.model.get_input_embeddings().weight.shape[-1]
    blocks = skeleton.blocks or [skeleton.model]
    kept = [
        sum(sum(weight.shape[-2:]) for weight in block.parameters() if weight.ndim > 1) for block in blocks
    ]
    return itemsize * (len(blocks) * hidden + 2 * max(kept) if checkpointing else sum(kept) + max(kept))


def state_bytes(skeleton: Skeleton, itemsize: int) -> int:
    """Weights, gradients and optimizer state, over all workers."""
    return sum(
        weight.numel() * (16 if weight.requires_grad else itemsize) for weight in skeleton.model.parameters()
    )
