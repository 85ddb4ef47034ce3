"""DeepSpeed's ZeRO-3. The engine scales and clips gradients itself, the same way for both backends."""

import logging
from collections.abc import Mapping
from typing import Any

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.utils import set_z3_leaf_modules
from torch import nn

from rayft.config.sections import ZERO_BUCKET_ELEMENTS, OptimizerConfig
from rayft.errors import TrainingError
from rayft.sharding.backend import Placement, Slice, allocate
from rayft.sharding.optimizer import (
    ParamGroup,
    adamw,
    create_adam_state,
    grouped,
    scale,
    set_adam_steps,
    set_rate,
)


class Zero3Backend:
    gathers_at_once = False

    def __init__(
        self,
        model: nn.Module,
        blocks: list[nn.Module],
        placement: Placement,
        optimizer: OptimizerConfig,
        groups: Mapping[str, ParamGroup],
    ) -> None:
        logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
        if placement.device.type == "cpu":
            _fit_deepspeed_to_cpus()
        deepspeed.init_distributed(torch.distributed.get_backend(), auto_mpi_discovery=False, verbose=False)
        settings = _settings(blocks or [model], placement)
        # A block is gathered as a whole, whichever of its experts or weights its forward pass touches.
        if blocks:
            set_z3_leaf_modules(model, list({type(block) for block in blocks}))
        for block in blocks:
            block.register_forward_pre_hook(_make_input_require_grad)
        for module in [*blocks, model]:
            # One block at a time, so that no rank ever allocates the whole model.
            allocate(module.parameters(), placement.device, frozen=placement.dtype, trained=placement.dtype)
            deepspeed.zero.Init(
                module=module,
                config_dict_or_path=settings,
                remote_device="cpu" if placement.offload else None,
                pin_memory=placement.offload and placement.device.type != "cpu",
            )
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._optimizer, self._factor = adamw(grouped(model, groups), optimizer), 1.0
        self._optimizer.register_step_pre_hook(self._scale_gradients)
        self.engine = deepspeed.initialize(
            model=model.to(placement.device), optimizer=self._optimizer, config=settings
        )[0]
        check_partitioned(model)
        states = _master_partitions(self.engine.optimizer, self._optimizer, trained)
        self.trained = {weight: _slice(weight, placement, states[weight]) for weight in trained}
        self.frozen = {
            weight: _slice(weight, placement, {"value": _working_partition(weight)})
            for weight in model.parameters()
            if not weight.requires_grad
        }

    def filled(self, steps_taken: int) -> None:
        set_adam_steps(self._optimizer, steps_taken)
        _release_gathered(self.engine.optimizer)  # a forward pass may have left the old weights gathered
        # DeepSpeed copies master weights to the working ones only after a step.
        for weight, part in self.trained.items():
            _working_partition(weight)[: part.value.numel()].copy_(part.value)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.engine(*args, **kwargs)

    def recover(self) -> None:
        self.engine.empty_partition_cache()
        self.engine.module.zero_grad()  # of a backward pass that broke off before they were reduced
        self.discard_gradients()

    def backward(self, loss: torch.Tensor, last: bool = True) -> None:
        self.engine.backward(loss, scale_wrt_gas=False)

    def gradients(self) -> list[torch.Tensor]:
        _finish_accumulating(self.engine.optimizer)
        return [
            _gradient_partition(self.engine.optimizer, weight)[: part.value.numel()]
            for weight, part in self.trained.items()
        ]

    def update(self, lr: float, factor: float) -> None:
        self._factor = factor
        set_rate(self._optimizer, lr)
        self.engine.step()
        if not self.engine.was_step_applied():
            raise TrainingError("DeepSpeed skipped an update whose gradients rayft had found finite.")

    def discard_gradients(self) -> None:
        _forget_gradients(self.engine.optimizer)

    def _scale_gradients(self, *_: Any) -> None:
        """Only now are they in the buffers that the optimizer reads, with offload or without."""
        scale([flat.grad for group in self._optimizer.param_groups for flat in group["params"]], self._factor)


def check_partitioned(model: nn.Module) -> None:
    if whole := [
        name for name, weight in model.named_parameters() if getattr(weight, "ds_tensor", None) is None
    ]:
        raise TrainingError(
            f"ZeRO-3 left {len(whole)} parameters unpartitioned, the first being {whole[0]}. "
            "Use parallel.strategy=fsdp for this model."
        )


def _make_input_require_grad(_: nn.Module, inputs: tuple[Any, ...]) -> None:
    """DeepSpeed frees a block when its input's gradient arrives; with none to wait for, too early."""
    if inputs and torch.is_grad_enabled():
        inputs[0].requires_grad_(True)


def _settings(blocks: list[nn.Module], placement: Placement) -> dict[str, Any]:
    block_size = max(sum(weight.numel() for weight in block.parameters()) for block in blocks)
    offload = {"device": "cpu" if placement.offload else "none", "pin_memory": placement.device.type != "cpu"}
    return {
        "train_micro_batch_size_per_gpu": 1,
        "managed_gradient_accumulation": False,
        "gradient_clipping": 0.0,
        "bf16": {"enabled": placement.dtype == torch.bfloat16},
        "fp16": {"enabled": placement.dtype == torch.float16, "loss_scale": 1.0},
        "communication_data_type": "fp32",
        "data_types": {"grad_accum_dtype": "fp32"},
        "zero_force_ds_cpu_optimizer": False,  # its own would need a compiler
        "zero_optimization": {
            "stage": 3,
            "offload_param": offload,
            "offload_optimizer": offload,
            # The defaults keep up to a billion elements gathered; hold about two blocks, as FSDP does.
            "stage3_param_persistence_threshold": 0,
            "stage3_max_reuse_distance": 0,
            "stage3_max_live_parameters": 2 * block_size,
            "stage3_prefetch_bucket_size": block_size,
            "reduce_bucket_size": min(block_size, ZERO_BUCKET_ELEMENTS),
            "sub_group_size": 2 * ZERO_BUCKET_ELEMENTS,
        },
    }


def _slice(weight: Any, placement: Placement, tensors: dict[str, torch.Tensor]) -> Slice:
    stride = weight.partition_numel()
    start = min(placement.rank * stride, weight.ds_numel)
    length = min(stride, weight.ds_numel - start)  # the rest is padding
    return Slice(start, stride, {kind: tensor.detach()[:length] for kind, tensor in tensors.items()})


# What follows uses parts of DeepSpeed that are not public.


def _fit_deepspeed_to_cpus() -> None:
    # Its shared-memory collectives would be compiled at the first start, for minutes; gloo does the same job.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # It refuses fp16 on processors that only emulate it, where PyTorch is slow but right.
    get_accelerator().is_fp16_supported = lambda: True


def _working_partition(weight: Any) -> torch.Tensor:
    partition: torch.Tensor = weight.ds_tensor.data
    return partition


def _master_partitions(
    zero: Any, optimizer: torch.optim.Optimizer, weights: list[nn.Parameter]
) -> dict[nn.Parameter, dict[str, torch.Tensor]]:
    """Views of each weight's fp32 master and moments. The public getters may return copies."""
    groups = [
        {"value": flat, **create_adam_state(optimizer, flat)} for flat in zero.fp32_partitioned_groups_flat
    ]
    places = {weight: zero.grad_position[zero.get_param_id(weight)] for weight in weights}
    return {
        weight: {kind: flat.detach().narrow(0, offset, length) for kind, flat in groups[group].items()}
        for weight, (group, offset, length) in places.items()
    }


def _finish_accumulating(zero: Any) -> None:
    """What DeepSpeed does at the start of a step, so that the gradients can be read before it."""
    zero.finalize_gradient_accumulation_boundary()  # under offload, they go to the host only now
    zero._fill_missing_grad_partitions()  # or an unused parameter would keep an earlier step's
    if zero.offload_optimizer:
        get_accelerator().synchronize()  # those copies do not block


def _release_gathered(zero: Any) -> None:
    zero._partition_all_parameters()


def _forget_gradients(zero: Any) -> None:
    """What DeepSpeed's step does when it sees an overflow."""
    zero._pre_step()
    _release_gathered(zero)
    zero._overflow_clean_up(zero.loss_scale)


def _gradient_partition(zero: Any, weight: nn.Parameter) -> torch.Tensor:
    partition: torch.Tensor = zero._get_fp32_grad_state_partition(weight, release_swap_buffers=True)[0]
    return partition
