"""What runs in each Ray Train worker. It keeps its imports light, since the controller imports it too."""

import dataclasses
import gc
import itertools
import os
import socket
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import psutil
import ray
from ray import cloudpickle

from rayft.launch.policy.failures import failure_from
from rayft.launch.train.mailbox import HURRY, STOP
from rayft.launch.messages import GroupOrder, Ended, Worker

_COLLECTIVE_TIMEOUT = timedelta(minutes=30)  # the last resort: the driver finds hangs long before
_BEAT_S = 0.25
_LONGEST_BEAT_S = 0.5  # orders come with a beat, and `ray job stop` leaves three seconds to save
_BEATS_PER_S_OVER_ALL = 400

# Ray Train hands every group the same arguments, so what differs between groups arrives beforehand.
_introduction: tuple[Any, GroupOrder, list[Worker], str]


def introduce(mailbox: Any, attempt: GroupOrder, workers: list[Worker], first_host: str) -> None:
    global _introduction
    _introduction = mailbox, attempt, workers, first_host


def main() -> None:
    mailbox, attempt, workers, first_host = _introduction
    rank = ray.train.get_context().get_world_rank()
    reporter = MailboxReporter(mailbox, attempt.number, rank, len(workers))
    try:
        outcome = _train(reporter, attempt, workers, first_host)
    except BaseException as error:
        reporter.send_and_wait(failure_from(error, rank, reporter.step))
        raise
    reporter.advance(reporter.step, "done")
    reporter.send_and_wait(Ended(rank, outcome))
    if outcome == "stopped":
        threading.Event().wait()  # returning would tell Ray Train that the run is finished


class MailboxReporter:
    def __init__(self, mailbox: Any, number: int, rank: int, world_size: int) -> None:
        self.stop, self.hurry = threading.Event(), threading.Event()
        self.rank, self.step = rank, 0
        self._mailbox, self._number = mailbox, number
        self._activity, self._advanced = "loading", time.monotonic()
        interval_s = max(_BEAT_S, world_size / _BEATS_PER_S_OVER_ALL)
        threading.Thread(target=self._beat, args=(interval_s,), daemon=True).start()

    def send(self, message: Any) -> Any:
        return self._mailbox.post.remote(self._number, cloudpickle.dumps(message))

    def send_and_wait(self, message: Any) -> None:
        ray.get(self.send(message))

    def advance(self, step: int, activity: str) -> None:
        if not gc.isenabled():  # loading is over, and what it made need never be walked
            gc.freeze()
            gc.enable()
        self.step, self._activity, self._advanced = step, activity, time.monotonic()

    def meeting_port(self, port: int | None = None) -> int:
        while (known := ray.get(self._mailbox.meeting_port.remote(self._number, port))) is None:
            time.sleep(0.05)
        return int(known)

    def _beat(self, interval_s: float) -> None:
        while True:
            began = time.monotonic()
            idle_s = began - self._advanced
            orders, pause_s = ray.get(
                self._mailbox.beat.remote(self._number, self.rank, idle_s, self.step, self._activity)
            )
            for order, event in ((STOP, self.stop), (HURRY, self.hurry)):
                if order in orders:
                    event.set()
            due = began + max(interval_s, min(pause_s / 3, _LONGEST_BEAT_S))
            time.sleep(max(0.0, due - time.monotonic()))


def _train(reporter: MailboxReporter, attempt: GroupOrder, workers: list[Worker], first_host: str) -> str:
    gc.disable()  # importing makes millions of objects that stay: collecting them is wasted
    import torch

    from rayft.data.feeding.stream import RayFeed
    from rayft.data.unattended import unattended_datasets
    from rayft.engine import loop
    from rayft.tracking.console.quiet import quiet_libraries

    job, prepared = cloudpickle.loads(attempt.task)
    node_sizes = tuple(len(list(group)) for _, group in itertools.groupby(one.node_id for one in workers))
    torch.set_num_threads(attempt.threads[workers[reporter.rank].node_id])
    join_process_group(reporter.rank, len(workers), first_host, reporter.meeting_port)
    with quiet_libraries(), unattended_datasets():
        feed = RayFeed(prepared, job.config, reporter.rank, len(workers))
        return loop.run(dataclasses.replace(job, node_sizes=node_sizes), feed, reporter)


def join_process_group(
    rank: int, world_size: int, first_host: str, share_port: Callable[[int | None], int]
) -> None:
    """All sockets go on the address that Ray uses for this node, which on a laptop is loopback."""
    import torch
    import torch.distributed as dist
    from ray.train.torch import get_device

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
