"""Matrix products in 8 bits, by torchao: each operand is scaled by its largest value."""

import functools

import torch
from torchao.float8.float8_scaling_utils import hp_tensor_to_float8_dynamic
from torchao.float8.float8_training_tensor import GemmInputRole, LinearMMConfig, ScaledMMConfig

from rayft.models.forward.compiled import compiled_when_large

_TILE = 16
_FIRST_CAPABILITY = (8, 9)


def suits(matrix: torch.Tensor) -> bool:
    return not any(size % _TILE for size in matrix.shape)


def product(rows: torch.Tensor, matrix: torch.Tensor, *, of_gradient: bool) -> torch.Tensor:
    multiply = _gradient_product if of_gradient else _forward_product
    return multiply(rows, matrix, _settings(rows.device))


@functools.cache
def _settings(device: torch.device) -> LinearMMConfig:
    native = device.type == "cuda" and torch.cuda.get_device_capability(device) >= _FIRST_CAPABILITY
    backward = ScaledMMConfig(emulate=not native)
    return LinearMMConfig(ScaledMMConfig(emulate=not native, use_fast_accum=True), backward, backward)


@compiled_when_large
def _forward_product(rows: torch.Tensor, matrix: torch.Tensor, settings: LinearMMConfig) -> torch.Tensor:
    return _multiply(rows, torch.float8_e4m3fn, GemmInputRole.INPUT, matrix, settings)


@compiled_when_large
def _gradient_product(rows: torch.Tensor, matrix: torch.Tensor, settings: LinearMMConfig) -> torch.Tensor:
    return _multiply(rows, torch.float8_e5m2, GemmInputRole.GRAD_OUTPUT, matrix, settings)


def _multiply(
    rows: torch.Tensor, kind: torch.dtype, role: GemmInputRole, matrix: torch.Tensor, settings: LinearMMConfig
) -> torch.Tensor:
    """Uses torchao's casts directly, which are not public: its layers cannot take an adapter's gradient."""
    left = hp_tensor_to_float8_dynamic(rows, kind, settings, gemm_input_role=role)
    right = hp_tensor_to_float8_dynamic(
        matrix, torch.float8_e4m3fn, settings, gemm_input_role=GemmInputRole.WEIGHT
    )
    return torch.mm(left, right)
