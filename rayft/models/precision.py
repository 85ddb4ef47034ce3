"""What `model.precision` stands for, and which weights transformers holds more precisely."""

from typing import Any

import torch

from rayft.models.names import named_weights

# fp8 is a way to multiply: weights and activations are held in bf16.
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.bfloat16}
_SAFE_IN_FP16 = ("llama", "mistral", "qwen2", "qwen3")  # Gemma's and T5's activations overflow, for instance


def resolved_precision(setting: str, has_fast_bf16: bool, may_take_fp16: bool = False) -> str:
    return setting if setting != "auto" else "bf16" if has_fast_bf16 else "fp16" if may_take_fp16 else "fp32"


def suits_fp16(architecture: Any) -> bool:
    return architecture.model_type in _SAFE_IN_FP16 or architecture.dtype == torch.float16


def working_dtype(setting: str) -> torch.dtype:
    """The type that a stored run computes in. Only one that never took a step still says `auto`."""
    return DTYPES[resolved_precision(setting, has_fast_bf16=False)]


def kept_precise(model: Any) -> set[str]:
    """The modules that transformers' own quantizers pass over, by its private list."""
    return set(model._keep_in_fp32_modules or ())


def always_in_fp32(model: Any) -> list[str]:
    """The parameters that transformers, by another private list, holds in fp32 in any model."""
    marks = set(model._keep_in_fp32_modules_strict or ())
    return [
        name for name in named_weights(model) if any(mark in name for mark in marks) and ".lora_" not in name
    ]
