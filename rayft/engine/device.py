"""What rayft asks of the hardware, through `torch.accelerator` wherever that has it."""

import resource
import sys

import torch
import torch.distributed as dist

from rayft.cgroup import ControlGroup


def current_device() -> torch.device:
    """The accelerator that the process group was made for, or the CPU under gloo."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or dist.get_backend() == "gloo":
        return torch.device("cpu")
    return torch.device(accelerator.type, torch.accelerator.current_device_index())


def has_fast_bf16(device: torch.device) -> bool:
    """Emulated bf16 does not count: it is several times slower than fp32."""
    if device.type == "cpu":
        features = torch.cpu.get_capabilities()
        return any(features.get(name) for name in ("amx_bf16", "avx512_bf16"))
    if device.type == "cuda":
        return bool(torch.get_device_module(device).is_bf16_supported(including_emulation=False))
    return True


def free_memory_bytes(device: torch.device, ranks_on_node: int) -> int:
    if device.type == "cpu":
        return ControlGroup().available_bytes() // ranks_on_node
    return torch.accelerator.get_memory_info()[0]


def peak_memory_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return torch.accelerator.max_memory_allocated()


def has_fast_fp16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 7


def device_name(device: torch.device) -> str:
    return "CPU" if device.type == "cpu" else str(torch.get_device_module(device).get_device_name())
