"""What `model.precision` stands for."""

import torch

# fp8 is a way to multiply: weights and activations are held in bf16.
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.bfloat16}


def resolved_precision(setting: str, has_fast_bf16: bool) -> str:
    return setting if setting != "auto" else "bf16" if has_fast_bf16 else "fp32"


def working_dtype(setting: str) -> torch.dtype:
    """Of a stored run. Only one that never took a step still says `auto`."""
    return DTYPES[resolved_precision(setting, has_fast_bf16=False)]
