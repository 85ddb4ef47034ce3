"""One rank of an all-reduce over all devices, and the network that NCCL chose. It runs isolated."""

import datetime
import os
import re
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from rayft.environment.findings import Finding

TIMEOUT_S = 90
_ELEMENTS = {"cpu": 2**22, "accelerator": 2**26}  # 16 and 256 MiB: enough to hide the latency
_ROUNDS = 5


def all_reduce(
    address: str, rank: int, ranks: int, device_index: int | None, nodes: int
) -> Iterator[Finding]:
    with tempfile.TemporaryDirectory(prefix="rayft-nccl-") as folder:
        log = Path(folder, "log")
        os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT,NET", NCCL_DEBUG_FILE=str(log))
        backend, bytes_per_s = _measure(address, rank, ranks, device_index)
        if nodes > 1 and device_index == 0 and log.exists():
            yield from efa_use(efa_devices(Path("/sys/class/infiniband")), log.read_text(errors="replace"))
    if rank == 0:
        speed = f"{bytes_per_s / 1e9:.2f} GB/s bus bandwidth"
        yield Finding("all-reduce", "ok", f"{ranks} ranks on {nodes} node(s) over {backend}: {speed}.")


def _measure(address: str, rank: int, ranks: int, device_index: int | None) -> tuple[str, float]:
    import torch
    import torch.distributed as dist

    device = torch.device("cpu")
    if device_index is not None:
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        if accelerator is None:
            raise RuntimeError("Ray counts a GPU on this node, but torch sees none")
        torch.accelerator.set_device_index(device_index)
        device = torch.device(accelerator.type, device_index)
    backend = dist.get_default_backend_for_device(device)
    timeout = datetime.timedelta(seconds=TIMEOUT_S)
    dist.init_process_group(backend, f"tcp://{address}", timeout, world_size=ranks, rank=rank)
    values = torch.full(
        (_ELEMENTS["cpu" if device_index is None else "accelerator"],), rank + 1.0, device=device
    )
    dist.all_reduce(values)
    if not bool((values == ranks * (ranks + 1) / 2).all()):
        raise RuntimeError("the sum came out wrong")
    start = time.perf_counter()
    for _ in range(_ROUNDS):
        dist.all_reduce(values)
    values[0].item()  # waits for the device
    seconds = (time.perf_counter() - start) / _ROUNDS
    dist.destroy_process_group()
    # As nccl-tests counts it, so that figures for different numbers of ranks compare.
    return backend, values.nbytes / seconds * 2 * (ranks - 1) / ranks


def efa_devices(infiniband: Path) -> int:
    return sum(driver.resolve().name == "efa" for driver in infiniband.glob("*/device/driver"))


def efa_use(devices: int, nccl_log: str) -> Iterator[Finding]:
    if not devices:
        return
    if re.search(r"selected provider is efa", nccl_log, re.IGNORECASE):
        yield Finding("efa", "ok", f"NCCL uses EFA; this node has {devices} device(s).")
        return
    network = re.search(r"Using network (.+)", nccl_log)
    yield Finding(
        "efa",
        "warning",
        f"This node has {devices} EFA device(s), but NCCL uses {network[1].strip() if network else 'none'}.",
        "Install libfabric and aws-ofi-nccl in the image, and request vpc.amazonaws.com/efa for the pod.",
    )
