"""PyTorch's FSDP2."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from rayft.config.sections import OptimizerConfig
from rayft.sharding.backend import Placement, Slice, allocate, mesh_of
from rayft.sharding.optimizer import (
    ParamGroup,
    adamw,
    create_adam_state,
    grouped,
    scale,
    set_adam_steps,
    set_rate,
)


class FsdpBackend:
    gathers_at_once = False

    def __init__(
        self,
        model: nn.Module,
        blocks: list[nn.Module],
        placement: Placement,
        optimizer: OptimizerConfig,
        groups: Mapping[str, ParamGroup],
    ) -> None:
        self._model: Any = model
        self._units = _shard(model, blocks, placement)
        self._reshards, self._has_run = placement.reshard, False
        # Under offload, sums that wait for the other replicas would stay on the device.
        self._defers_replicas = placement.shard_count < placement.world_size and not placement.offload
        slices = {parameter: _slice(parameter, placement) for parameter in model.parameters()}
        self.frozen = {parameter: part for parameter, part in slices.items() if not parameter.requires_grad}
        self.trained = {parameter: part for parameter, part in slices.items() if parameter.requires_grad}
        # The optimizer sees plain flat tensors: dispatching on DTensors costs more than LoRA's arithmetic.
        members = grouped(model, groups)
        values = {group: [slices[weight].value for weight in members[group]] for group in members}
        self._optimizer = adamw(values, optimizer)
        for part in self.trained.values():
            part.tensors.update(create_adam_state(self._optimizer, part.value))

    def filled(self, steps_taken: int) -> None:
        set_adam_steps(self._optimizer, steps_taken)
        for unit in self._units:
            unit.reshard()  # a forward pass may have left the old weights gathered

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._has_run = True
        return self._model(*args, **kwargs)

    def recover(self) -> None:
        if not self._has_run:  # FSDP makes its state in the first pass
            return
        if hasattr(self._model, "reset_iter_state"):
            self._model.reset_iter_state()
        else:
            _end_the_pass_in_torch_2_11(self._units)
        _forget_unreduced_gradients(self._units)
        self.discard_gradients()

    def backward(self, loss: torch.Tensor, last: bool = True) -> None:
        if not self._reshards:
            for unit in self._units:
                unit.unshard()  # FSDP fails to hold back the gradients of a block that has never run
                unit.set_reshard_after_backward(last, recurse=False)
                unit.set_requires_gradient_sync(last, recurse=False)
        elif self._defers_replicas:  # nodes meet once a step
            for unit in self._units:
                unit.set_requires_all_reduce(last, recurse=False)
        loss.backward()

    def gradients(self) -> list[torch.Tensor]:
        gradients = []
        for parameter, part in self.trained.items():
            if part.value.grad is None:
                unused = parameter.grad is None
                part.value.grad = torch.zeros_like(part.value) if unused else _flat(parameter.grad)
            gradients.append(part.value.grad)
        return gradients

    def update(self, lr: float, factor: float) -> None:
        scale(self.gradients(), factor)
        set_rate(self._optimizer, lr)
        self._optimizer.step()
        self._model.reshard()  # an evaluation or a trial leaves the root's old weights gathered
        self.discard_gradients()

    def discard_gradients(self) -> None:
        for parameter, part in self.trained.items():
            parameter.grad = part.value.grad = None


def _shard(model: nn.Module, blocks: list[nn.Module], placement: Placement) -> list[Any]:
    """Returns the modules whose weights are gathered, and whose gradients are reduced, together."""
    mesh = mesh_of(placement)
    precision = MixedPrecisionPolicy(placement.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    offload = (
        CPUOffloadPolicy(pin_memory=placement.device.type != "cpu") if placement.offload else OffloadPolicy()
    )
    unsplit = placement.holds_frozen_whole
    whole = {
        weight for weight in model.parameters() if not weight.requires_grad and (unsplit or weight.ndim == 0)
    }
    units = [*blocks, model]
    for unit in units:
        # One block at a time, so that no rank ever allocates more than it keeps.
        allocate(unit.parameters(), placement.device, frozen=placement.dtype, trained=torch.float32)
        fully_shard(
            unit,
            mesh=mesh,
            reshard_after_forward=placement.reshard and unit is not model,
            mp_policy=precision,
            offload_policy=offload,
            ignored_params=whole,
        )
    return units


def _forget_unreduced_gradients(units: list[Any]) -> None:
    """A backward pass that raised leaves them on the gathered weights, which only private names reach."""
    for unit in units:
        for group in _parameter_groups(unit._get_fsdp_state()):
            for parameter in group.fsdp_params:
                parameter.unsharded_accumulated_grad = None
                if (gathered := getattr(parameter, "_unsharded_param", None)) is not None:
                    gathered.grad = None


def _end_the_pass_in_torch_2_11(units: list[Any]) -> None:
    """It has no public way. Gathers that are under way are waited for, and every unit is idle and sharded."""
    from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState

    for state in (unit._get_fsdp_state() for unit in units):
        state._training_state = TrainingState.IDLE
        state._state_ctx.iter_forward_root, state._state_ctx.post_backward_final_callback_queued = None, False
        for group in _parameter_groups(state):
            group.finalize_backward()
            group.comm_ctx.post_forward_order = []
            group._training_state, group._partial_reduce_output = TrainingState.IDLE, None
            group.reshard()


def _parameter_groups(state: Any) -> list[Any]:
    """PyTorch 2.11 has at most one."""
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [group for group in groups if group]


def _flat(tensor: Any) -> torch.Tensor:
    with torch.no_grad():
        local: torch.Tensor = tensor.to_local() if isinstance(tensor, DTensor) else tensor
    return local.detach().view(-1)


def _slice(parameter: nn.Parameter, placement: Placement) -> Slice:
    if not isinstance(parameter, DTensor):
        return Slice(0, parameter.numel(), {"value": _flat(parameter)})
    stride = math.ceil(len(parameter) / placement.shard_count) * math.prod(parameter.shape[1:])
    return Slice(min(placement.shard_index * stride, parameter.numel()), stride, {"value": _flat(parameter)})
