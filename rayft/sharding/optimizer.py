"""AdamW as every backend uses it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from rayft.config.sections import OptimizerConfig


@dataclass(frozen=True)
class ParamGroup:
    """What may differ between parameters. It follows from the config, so no checkpoint holds it."""

    lr_factor: float
    weight_decay: float


def grouped(model: nn.Module, groups: Mapping[str, ParamGroup]) -> dict[ParamGroup, list[nn.Parameter]]:
    """The trained parameters, given each one's group by its name."""
    members: dict[ParamGroup, list[nn.Parameter]] = {}
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            members.setdefault(groups[name], []).append(weight)
    return members


def adamw(
    members: Mapping[ParamGroup, Sequence[torch.Tensor]], settings: OptimizerConfig
) -> torch.optim.AdamW:
    groups = [{"params": list(weights), **vars(group)} for group, weights in members.items()]
    groups = groups or [{"params": []}]  # a teacher trains nothing
    return torch.optim.AdamW(groups, 0.0, settings.betas, settings.eps, fused=True)  # each step sets its rate


def set_rate(optimizer: torch.optim.Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr * group["lr_factor"]


def create_adam_state(optimizer: torch.optim.Optimizer, weights: torch.Tensor) -> dict[str, torch.Tensor]:
    """A fresh optimizer has no state until its first step, so there would be nothing to restore into."""
    set_adam_state(optimizer, weights, moments := zero_moments(weights))
    return moments


def zero_moments(weights: torch.Tensor) -> dict[str, torch.Tensor]:
    return {"exp_avg": torch.zeros_like(weights), "exp_avg_sq": torch.zeros_like(weights)}


def set_adam_state(
    optimizer: torch.optim.Optimizer, weights: torch.Tensor, moments: dict[str, torch.Tensor]
) -> None:
    optimizer.state[weights] = {"step": weights.new_zeros(()), **moments}


def scale(gradients: list[torch.Tensor], factor: float) -> None:
    if factor != 1.0:
        torch._foreach_mul_(gradients, factor)


def set_adam_steps(optimizer: torch.optim.Optimizer, steps_taken: int) -> None:
    for state in optimizer.state.values():
        state["step"].fill_(steps_taken)
