"""The device that a benchmark runs on: its clock, its memory and its matrix-multiply peak."""

import contextlib
import functools
import importlib.metadata
import os
import platform
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from rayft.engine import device as hardware

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
_CPU_SHAPES = [(512, 576, 1536), (1024, 1024, 1024), (2048, 2048, 2048)]
_ACCELERATOR_SHAPES = [(4096, 4096, 4096), (8192, 8192, 8192), (8192, 4096, 14336)]


@functools.cache
def take_device() -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        torch.set_num_threads(cores or 1)  # torch's default leaves out hyperthreads, and rayft's does not
        return torch.device("cpu")
    torch.accelerator.set_device_index(0)
    return torch.device(accelerator.type, 0)


def now() -> float:
    """The time, once the device has done what it was given."""
    if take_device().type != "cpu":
        torch.accelerator.synchronize()
    return time.time()


def peak_memory_bytes() -> int:
    return hardware.peak_memory_bytes(take_device())


def has_fast_bf16() -> bool:
    return hardware.has_fast_bf16(take_device())


def describe(precision: str | None) -> Iterator[dict[str, Any]]:
    """Without a precision, it takes the one that rayft's `auto` would."""
    device = take_device()
    precision = precision or ("bf16" if has_fast_bf16() else "fp32")
    shapes = _CPU_SHAPES if device.type == "cpu" else _ACCELERATOR_SHAPES
    versions = {}
    for name in ("torch", "transformers", "peft", "trl"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    yield {
        "device": device.type,
        "name": _name(device),
        "precision": precision,
        # rayft widens bf16 products where that is faster, so the limit is the higher of the two.
        "peak_flops": max(
            _best_flops(*shape, dtype) for shape in shapes for dtype in {DTYPES[precision], torch.float32}
        ),
        "versions": versions,
    }


def _best_flops(rows: int, inner: int, columns: int, dtype: torch.dtype) -> float:
    device = take_device()
    left, right, out = (
        torch.randn(shape, dtype=dtype, device=device)
        for shape in ((rows, inner), (columns, inner), (rows, columns))
    )
    repeats = 1 if device.type == "cpu" else 10
    times: list[float] = []
    while len(times) < 3 or sum(times) < 0.6:
        began = now()
        for _ in range(repeats):
            torch.mm(left, right.T, out=out)
        times.append(now() - began)
    return 2 * rows * inner * columns * repeats / min(times)


def _name(device: torch.device) -> str:
    if device.type != "cpu":
        return str(torch.get_device_module(device).get_device_name())
    name = platform.machine()
    with contextlib.suppress(OSError, IndexError):
        name = Path("/proc/cpuinfo").read_text().split("model name")[1].splitlines()[0].strip(" \t:")
    return f"{name}, {torch.get_num_threads()} threads"
