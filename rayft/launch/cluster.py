"""Joining a Ray cluster, or starting one that stays on this machine."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator
from unittest import mock

from rayft.config.sections import Config
from rayft.launch.forking import ForkServer, new_server_name
from rayft.launch.sizing import worker_range
from rayft.preflight import ray_cluster
from rayft.tracking.quiet import is_verbose

_OBJECT_STORE_BYTES = 1 << 30  # only token ids pass through it
_LOCAL_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name: listen on loopback only, on Linux too
    "RAY_USAGE_STATS_ENABLED": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # Only the dashboard would read these, and gathering them takes time from training on the same cores.
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "3600000",
}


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
        with _without_raylet_messages(), _local_cluster(config, server):
            yield


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _has_session() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


@contextlib.contextmanager
def _local_cluster(config: Config, server: ForkServer | None) -> Iterator[None]:
    import ray

    needed = worker_range(config).least
    # Workers that Ray starts ahead of time would not come from the server, and go unused.
    settings = _LOCAL_ENVIRONMENT | ({"RAY_enable_worker_prestart": "0"} if server else {})
    with mock.patch.dict(os.environ, settings), _on_loopback_without_dashboard():
        try:
            ray.init(
                "local",
                num_cpus=needed if needed > usable_cores() else None,  # Ray's own count respects cgroups
                object_store_memory=_OBJECT_STORE_BYTES,
                include_dashboard=False,
                log_to_driver=False,
                logging_level=logging.ERROR,
                runtime_env={"py_executable": server.python} if server else None,
            )
            if server:
                server.import_ray()
            yield
        finally:
            ray.shutdown()


@contextlib.contextmanager
def _on_loopback_without_dashboard() -> Iterator[None]:
    """Even with the dashboard off, Ray starts its server, which asks cloud metadata addresses who hosts
    it. No public setting prevents that, and the loopback switch is read only when Ray is imported."""
    from ray._private import node, ray_constants

    with (
        mock.patch.object(node.Node, "start_api_server", lambda *_, **__: None),
        mock.patch.object(node.Node, "start_log_monitor", lambda *_: None),  # no log goes to the driver
        mock.patch.object(node.Node, "start_monitor", lambda *_: None),  # there is nothing to autoscale
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
    ):
        yield


def _without_raylet_messages() -> contextlib.AbstractContextManager[object]:
    """Ray prints a paragraph for each dead worker, by a private function. rayft says it in one line."""
    from ray._private import worker

    if is_verbose():
        return contextlib.nullcontext()
    return mock.patch.object(worker, "print_to_stdstream", lambda *_, **__: None)
