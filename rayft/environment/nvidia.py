"""This machine's NVIDIA GPUs as the driver sees them, whatever torch makes of them."""

import os
import subprocess
from dataclasses import dataclass


@dataclass(frozen=True)
class Gpu:
    name: str
    driver: str
    memory_bytes: int | None  # None where the GPU shares the host's memory


def nvidia_gpus() -> list[Gpu]:
    """Those that CUDA_VISIBLE_DEVICES lets this process use."""
    query = "--query-gpu=index,uuid,name,driver_version,memory.total"
    try:
        output = subprocess.run(
            ["nvidia-smi", query, "--format=csv,noheader,nounits"],
            capture_output=True,
            text=True,
            timeout=30,
            check=True,
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    rows = [row for line in output.splitlines() if len(row := line.split(", ")) == 5]
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        names = [name.strip() for name in visible.split(",") if name.strip()]
        rows = [row for row in rows if row[0] in names or row[1].startswith(tuple(names))]
    return [Gpu(name, driver, int(mib) << 20 if mib.isdigit() else None) for _, _, name, driver, mib in rows]
