"""All that the engine does differently on a CPU and on an accelerator."""

import ctypes
import os
import platform
import resource
import sys
from concurrent.futures import Executor, Future

import torch
import torch.distributed as dist

from rayft.host import ControlGroup

_M_MXFAST, _M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = 1, -1, -2, -3
_SUMMED_AT_ONCE = 1 << 18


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


def runs_behind_the_host(device: torch.device) -> bool:
    return device.type != "cpu"


def squared_norm(tensors: list[torch.Tensor]) -> torch.Tensor:
    """In fp64. A CPU adds in a row, where fp32 would lose a large tensor's terms; a GPU adds in a tree."""
    if tensors[0].is_cpu:
        pieces = (piece for tensor in tensors for piece in tensor.split(_SUMMED_AT_ONCE))
        norms = [torch.linalg.vector_norm(piece, dtype=torch.float64) for piece in pieces]
    else:
        norms = list(torch._foreach_norm(tensors))
    return torch.stack(norms).double().square().sum()


def before_loading(device: torch.device) -> None:
    if device.type == "cuda":
        grow_segments()
        # On Hopper PyTorch prefers cuDNN's attention, which plans anew for each shape, for up to a second.
        torch.backends.cuda.enable_cudnn_sdp(False)


def connect(device: torch.device, threads: Executor) -> Future[None]:
    """NCCL takes seconds to set up its links, at the first collective. Make no other until this is done."""
    nothing = torch.zeros(1, device=device)

    def first_collective() -> None:
        if device.type != "cpu":
            torch.accelerator.set_device_index(device.index)  # each thread has its own
        dist.all_reduce(nothing)

    return threads.submit(first_collective)


def after_loading(device: torch.device) -> None:
    if device.type == "cpu":
        reuse_freed_memory()


def reuse_freed_memory() -> None:
    """By default glibc hands each pass's activations back to the kernel, and the next faults them in anew."""
    if platform.libc_ver()[0] == "glibc":
        set_option = ctypes.CDLL(None).mallopt
        set_option(_M_MMAP_THRESHOLD, 32 << 20)  # the most that it takes
        set_option(_M_MXFAST, 0)  # the scraps from aligning a tensor would keep freed ones from joining
        set_option(_M_TRIM_THRESHOLD, 2**31 - 1)
        set_option(_M_TOP_PAD, 64 << 20)  # or a thread's arena would drop each heap that falls empty


def grow_segments() -> None:
    """Or CUDA's cache fills with blocks that are each a little too short. The user's own settings stand."""
    if not any(os.environ.get(name) for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")):
        # Not public, but the variable is read only once, and a worker has used its device by now.
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
