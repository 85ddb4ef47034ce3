"""Resolving `micro_batch_tokens: auto` and `activation_checkpointing: auto`. Neither changes a result."""

from dataclasses import dataclass

from rayft.config.sections import ParallelConfig
from rayft.models.memory import activation_bytes_per_token, state_bytes
from rayft.models.skeleton import Skeleton
from rayft.sharding.backend import Placement

# Beyond these a larger micro-batch costs memory and gains no speed.
_ENOUGH_CPU_TOKENS = 768
_ENOUGH_ACCELERATOR_TOKENS = 16384
_USABLE_SHARE = 0.7


@dataclass(frozen=True)
class Budget:
    micro_batch_tokens: int
    activation_checkpointing: bool


def choose_budget(
    parallel: ParallelConfig, skeleton: Skeleton, placement: Placement, longest: int, free_bytes: int
) -> Budget:
    """Call it before the skeleton is sharded, with the memory that is free on every rank."""
    itemsize = placement.dtype.itemsize
    held = 0 if placement.offload else state_bytes(skeleton, itemsize) // placement.shard_count
    room = int(free_bytes * _USABLE_SHARE) - held
    tokens, checkpointing = parallel.micro_batch_tokens, parallel.activation_checkpointing
    if checkpointing == "auto":
        needed = max(longest, 0 if tokens == "auto" else tokens)
        checkpointing = needed * activation_bytes_per_token(skeleton, itemsize, False) > room
    if tokens == "auto":
        enough = _ENOUGH_CPU_TOKENS if placement.device.type == "cpu" else _ENOUGH_ACCELERATOR_TOKENS
        tokens = max(1, min(enough, room // activation_bytes_per_token(skeleton, itemsize, checkpointing)))
    return Budget(tokens, checkpointing)
