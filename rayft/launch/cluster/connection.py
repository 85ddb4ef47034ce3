"""Joining a Ray cluster, or starting one that stays on this machine."""

import contextlib
import os
import sys
from collections.abc import Iterator
from unittest import mock

from rayft.config.sections import Config
from rayft.launch.fork.starting import ForkServer, new_server_name
from rayft.launch.cluster.local import local_cluster
from rayft.launch.policy.sizing import worker_range
from rayft.environment import ray_cluster
from rayft.tracking.console.quiet import is_verbose


@contextlib.contextmanager
def local_fork_server(config: Config) -> Iterator[ForkServer | None]:
    """For a cluster that `connected` would start. Enter it early: it imports while the caller does."""
    is_local = not _has_session() and not ray_cluster.cluster_address()
    server = ForkServer.if_possible(new_server_name(), config.parallel.strategy) if is_local else None
    with contextlib.closing(server) if server else contextlib.nullcontext():
        yield server


@contextlib.contextmanager
def connected(config: Config, server: ForkServer | None = None) -> Iterator[None]:
    """Use this process's Ray session, else the cluster in RAY_ADDRESS, else a new local one."""
    if _has_session():
        yield
    elif address := ray_cluster.cluster_address():
        with _without_raylet_messages(), ray_cluster.connected(address):
            yield
    else:
        needed = worker_range(config).least
        with _without_raylet_messages(), local_cluster(needed if needed > usable_cores() else None, server):
            yield


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _has_session() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def _without_raylet_messages() -> contextlib.AbstractContextManager[object]:
    """Ray prints a paragraph for each dead worker, by a private function. rayft says it in one line."""
    from ray._private import worker

    if is_verbose():
        return contextlib.nullcontext()
    return mock.patch.object(worker, "print_to_stdstream", lambda *_, **__: None)
