"""What rayft asks of the hardware, through `torch.accelerator` wherever that has it."""

import ctypes
import platform
import resource
import sys

import psutil
import torch
import torch.distributed as dist

_M_MXFAST, _M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = 1, -1, -2, -3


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


def reuse_freed_memory() -> None:
    """By default glibc hands each pass's activations back to the kernel, and the next faults them in anew."""
    if platform.libc_ver()[0] == "glibc":
        set_option = ctypes.CDLL(None).mallopt
        set_option(_M_MMAP_THRESHOLD, 32 << 20)  # the most that it takes
        set_option(_M_MXFAST, 0)  # the scraps from aligning a tensor would keep freed ones from joining
        set_option(_M_TRIM_THRESHOLD, 2**31 - 1)
        set_option(_M_TOP_PAD, 64 << 20)  # or a thread's arena would drop each heap that falls empty


def free_memory_bytes(device: torch.device, ranks_on_node: int) -> int:
    if device.type == "cpu":
        return int(psutil.virtual_memory().available // ranks_on_node)
    return torch.accelerator.get_memory_info()[0]


def peak_memory_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return torch.accelerator.max_memory_allocated()
