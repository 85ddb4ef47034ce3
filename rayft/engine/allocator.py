"""Settings of the allocators, for passes whose tensors have another size each time."""

import ctypes
import os
import platform

import torch

_M_MXFAST, _M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = 1, -1, -2, -3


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
