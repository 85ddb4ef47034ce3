"""What the engine needs from a way of sharding."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.constants import default_pg_timeout
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh


@dataclass(frozen=True)
class Placement:
    device: torch.device
    dtype: torch.dtype
    rank: int
    world_size: int
    shard_count: int  # ranks that hold one copy between them: fewer than all under hybrid sharding
    offload: bool
    reshard: bool = True  # false: each rank keeps the whole model, and only what is trained is ever sent

    @property
    def shard_index(self) -> int:
        return self.rank % self.shard_count

    @property
    def holds_frozen_whole(self) -> bool:
        """Under FSDP, which with nothing to split would still copy each frozen weight for every pass."""
        return (self.shard_count == 1 or not self.reshard) and not self.offload

    @property
    def in_first_replica(self) -> bool:
        return self.rank < self.shard_count


@dataclass(frozen=True)
class Slice:
    """This rank's part of a flattened parameter, as views of the live tensors.

    Shard `i` holds up to `stride` elements from `i * stride` on, so the last shards may be short or empty.
    """

    start: int
    stride: int
    tensors: dict[str, torch.Tensor]  # "value", and for a trained parameter Adam's moments, all in fp32

    @property
    def value(self) -> torch.Tensor:
        return self.tensors["value"]

    @property
    def stop(self) -> int:
        return self.start + self.value.numel()


class Backend(Protocol):
    """Holds a model whose slices are allocated but not filled."""

    frozen: dict[nn.Parameter, Slice]
    trained: dict[nn.Parameter, Slice]
    gathers_at_once: bool  # every weight is whole throughout `forward`, and no block has hooks

    def filled(self, steps_taken: int) -> None:
        """Take up what was written into the slices."""

    def forward(self, *args: Any, **kwargs: Any) -> Any: ...

    def recover(self) -> None:
        """Let go of gathered weights and of gradients, even after a pass that raised."""

    def backward(self, loss: torch.Tensor, last: bool = True) -> None:
        """Add the gradient, averaged over ranks in fp32, to what has accumulated."""

    def gradients(self) -> list[torch.Tensor]:
        """This rank's slices of the accumulated gradients. Not before the last backward pass."""

    def update(self, lr: float, factor: float) -> None:
        """Take an optimizer step on the gradients times `factor`, and forget them."""

    def discard_gradients(self) -> None:
        """Forget what has accumulated. Not before the last backward pass."""


def mesh_of(placement: Placement) -> DeviceMesh:
    replicas = placement.world_size // placement.shard_count
    layout = ({"replicate": replicas} if replicas > 1 else {}) | {"shard": placement.shard_count}
    mesh = init_device_mesh(placement.device.type, tuple(layout.values()), mesh_dim_names=tuple(layout))
    if replicas > 1 and dist.get_backend() == "nccl":  # a replica's passes may outlast its ten minutes
        for group in mesh.get_all_groups():
            group.set_timeout(default_pg_timeout)
    return mesh


def allocate(
    parameters: Iterable[nn.Parameter], device: torch.device, frozen: torch.dtype, trained: torch.dtype
) -> None:
    """Give meta parameters memory, in place: unlike `to_empty`, this keeps ties and buffers."""
    for parameter in parameters:
        if parameter.is_meta:
            dtype = trained if parameter.requires_grad else frozen
            dtype = dtype if parameter.is_floating_point() else parameter.dtype  # 4-bit weights are integers
            memory = torch.empty(parameter.shape, dtype=dtype, device=device)
            torch.utils.swap_tensors(parameter, nn.Parameter(memory, parameter.requires_grad))
