"""Forming the workers' process group."""

import os
import socket
from collections.abc import Callable
from datetime import timedelta

import psutil
import ray
import torch
import torch.distributed as dist
from ray.train.torch import get_device

_COLLECTIVE_TIMEOUT = timedelta(minutes=30)  # the last resort: the driver finds hangs long before


def join_process_group(
    rank: int, world_size: int, first_host: str, share_port: Callable[[int | None], int]
) -> None:
    """All sockets go on the address that Ray uses for this node, which on a laptop is loopback."""
    device = get_device()
    if device.type != "cpu":
        torch.accelerator.set_device_index(device.index)
    else:
        os.environ["DS_ACCELERATOR"] = "cpu"
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(world_size), LOCAL_RANK=str(device.index or 0))
    own_host = ray.util.get_node_ip_address()
    for name, addresses in psutil.net_if_addrs().items():
        if any(address.address == own_host for address in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
    descriptor = port = None
    if rank == 0:
        listener = socket.create_server(
            (own_host, 0), family=socket.AF_INET6 if ":" in own_host else socket.AF_INET
        )
        port, descriptor = listener.getsockname()[1], listener.detach()
    store = dist.TCPStore(
        first_host,
        share_port(port),
        world_size,
        is_master=rank == 0,
        timeout=_COLLECTIVE_TIMEOUT,
        master_listen_fd=descriptor,
    )
    backend = dist.get_default_backend_for_device(device)
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=world_size, timeout=_COLLECTIVE_TIMEOUT
    )
