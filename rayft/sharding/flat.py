"""For adapters on a model that every rank holds whole: what is trained lies in a few flat buffers.

The optimizer is sharded as under FSDP, and a step has the same two collectives. But FSDP walks every
parameter several times between two steps, and the device waits for that.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from rayft.config.sections import OptimizerConfig
from rayft.sharding.backend import Placement, Slice, allocate, mesh_of
from rayft.sharding.optimizer import (
    ParamGroup,
    adamw,
    grouped,
    scale,
    set_adam_state,
    set_adam_steps,
    set_rate,
    zero_moments,
)

_ALIGNMENT = 8  # elements: a GPU's fast products want a matrix to begin on 16 bytes


class FlatBackend:
    gathers_at_once = True

    def __init__(
        self,
        model: nn.Module,
        blocks: list[nn.Module],
        placement: Placement,
        optimizer: OptimizerConfig,
        groups: Mapping[str, ParamGroup],
    ) -> None:
        self._model, self._placement, self._mesh = model, placement, mesh_of(placement)
        device, count = placement.device, placement.shard_count
        members = grouped(model, groups)  # each group's weights lie together
        self._weights = [weight for weights in members.values() for weight in weights]
        self._strides = [
            _ALIGNMENT * math.ceil(weight.numel() / count / _ALIGNMENT) for weight in self._weights
        ]
        # Each weight whole and padded to a slice for every rank; and this rank's slices, end to end.
        working = torch.zeros(count * sum(self._strides), dtype=placement.dtype, device=device)
        self._sums = torch.zeros_like(working, dtype=torch.float32)
        self._master = torch.zeros(sum(self._strides), dtype=torch.float32, device=device)
        self._reduced = self._sums if count == 1 else torch.zeros_like(self._master)
        self._working, self._is_stale = working, True
        self._working_by_rank, self._sums_by_rank = self._by_rank(working), self._by_rank(self._sums)
        self._sum_of = dict(zip(self._weights, self._shaped(self._sums), strict=True))
        for weight, view in zip(self._weights, self._shaped(working), strict=True):
            torch.utils.swap_tensors(weight, nn.Parameter(view))
        allocate(model.parameters(), device, frozen=placement.dtype, trained=placement.dtype)
        model.to(device)

        state = self._create_optimizer(members, optimizer)
        slices = {kind: self._own_slices(flat) for kind, flat in state.items()}
        self.trained = {
            weight: Slice(self._start(weight, stride), stride, {kind: slices[kind][at] for kind in state})
            for at, (weight, stride) in enumerate(zip(self._weights, self._strides, strict=True))
        }
        self.frozen = {
            weight: Slice(0, weight.numel(), {"value": weight.detach().view(-1)})
            for weight in model.parameters()
            if not weight.requires_grad
        }
        self._gradients = self._own_slices(self._reduced)

    def filled(self, steps_taken: int) -> None:
        set_adam_steps(self._optimizer, steps_taken)
        self._is_stale = True

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._is_stale:
            self.gather()
        return self._model(*args, **kwargs)

    def recover(self) -> None:
        self.discard_gradients()

    def backward(self, loss: torch.Tensor, last: bool = True) -> None:
        self.accumulate(loss)
        if last:
            self.reduce()

    def accumulate(self, loss: torch.Tensor) -> None:
        self._add(torch.autograd.grad(loss, self._weights, allow_unused=True))

    def take_stray_gradients(self) -> None:
        """Those that another backend's backward pass has left on the weights."""
        self._add([weight.grad for weight in self._weights])
        for weight in self._weights:
            weight.grad = None

    def _add(self, grads: Sequence[torch.Tensor | None]) -> None:
        used = {
            self._sum_of[weight]: grad
            for weight, grad in zip(self._weights, grads, strict=True)
            if grad is not None
        }
        if used:
            torch._foreach_add_(list(used), list(used.values()))

    def gradients(self) -> list[torch.Tensor]:
        return self._gradients

    def update(self, lr: float, factor: float) -> None:
        scale([self._reduced], factor)
        set_rate(self._optimizer, lr)
        self._optimizer.step()
        self._is_stale = True
        self.discard_gradients()

    def discard_gradients(self) -> None:
        self._sums.zero_()

    def _create_optimizer(
        self, members: dict[ParamGroup, list[nn.Parameter]], settings: OptimizerConfig
    ) -> dict[str, torch.Tensor]:
        """It sees one stretch of each flat buffer for each group. Returns those buffers."""
        stride_of = dict(zip(self._weights, self._strides, strict=True))
        sizes = [sum(stride_of[weight] for weight in weights) for weights in members.values()]
        values, moments = self._master.split(sizes), zero_moments(self._master)
        self._optimizer = adamw(
            {group: [value] for group, value in zip(members, values, strict=True)}, settings
        )
        for at, value in enumerate(values):
            value.grad = self._reduced.split(sizes)[at]
            set_adam_state(
                self._optimizer, value, {kind: flat.split(sizes)[at] for kind, flat in moments.items()}
            )
        return {"value": self._master, **moments}

    def gather(self) -> None:
        self._is_stale, count = False, self._placement.shard_count
        if count == 1:
            self._working.copy_(self._master)
            return
        gathered = torch.empty_like(self._working)
        dist.all_gather_into_tensor(gathered, self._master.to(gathered.dtype), self._mesh.get_group("shard"))
        torch.split_with_sizes_copy(gathered.view(count, -1), self._strides, dim=1, out=self._working_by_rank)

    def reduce(self) -> None:
        placement = self._placement
        if placement.world_size == 1:
            return
        if placement.shard_count > 1:
            in_rank_order = torch.cat(self._sums_by_rank, dim=1).view(-1)
            dist.reduce_scatter_tensor(self._reduced, in_rank_order, group=self._mesh.get_group("shard"))
        if placement.shard_count < placement.world_size:
            dist.all_reduce(self._reduced, group=self._mesh.get_group("replicate"))
        self._reduced.div_(placement.world_size)

    def _by_rank(self, whole: torch.Tensor) -> list[torch.Tensor]:
        count = self._placement.shard_count
        return [part.view(count, -1) for part in whole.split([count * stride for stride in self._strides])]

    def _shaped(self, whole: torch.Tensor) -> list[torch.Tensor]:
        pairs = zip(self._weights, self._by_rank(whole), strict=True)
        return [part.view(-1)[: weight.numel()].view(weight.shape) for weight, part in pairs]

    def _start(self, weight: nn.Parameter, stride: int) -> int:
        return min(self._placement.shard_index * stride, weight.numel())

    def _own_slices(self, flat: torch.Tensor) -> list[torch.Tensor]:
        pairs = zip(self._weights, flat.detach().split(self._strides), strict=True)
        return [part[: weight.numel() - self._start(weight, len(part))] for weight, part in pairs]
