"""A Ray cluster that stays on this machine, with no more running in it than training needs.

Its processes share their cores with the workers, so whatever they do is taken from training.
"""

import contextlib
import logging
import os
import subprocess
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from rayft.launch.fork.starting import ForkServer

_OBJECT_STORE_BYTES = 1 << 30  # only token ids pass through it
_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name: listen on loopback only, on Linux too
    "RAY_USAGE_STATS_ENABLED": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # Only the dashboard or the autoscaler would read these.
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_event_stats": "0",
    "RAY_io_context_event_loop_lag_collection_interval_ms": "-1",
    "RAY_gcs_pull_resource_loads_period_milliseconds": "60000",
    "RAY_report_worker_backlog_interval_ms": "60000",
    # These look after a full object store or disk, ten times a second.
    "RAY_raylet_check_gc_period_milliseconds": "5000",
    "RAY_local_fs_monitor_interval_ms": "5000",
    "RAY_memory_monitor_refresh_ms": "1000",  # a kill by the kernel is understood as well
    "RAY_raylet_report_resources_period_milliseconds": "500",
    "RAY_enable_pipe_based_agent_to_parent_health_check": "1",  # rather than by polling
}
# Workers that Ray starts ahead of time would not come from the server, and forking one costs less than
# keeping it idle.
_WITH_FORKING = {
    "RAY_enable_worker_prestart": "0",
    "RAY_num_workers_soft_limit": "0",
    "RAY_idle_worker_killing_time_threshold_ms": "5000",
    "RAY_kill_idle_workers_interval_ms": "1000",
}
_running = threading.Event()


@contextlib.contextmanager
def local_cluster(cpus: int | None, server: ForkServer | None) -> Iterator[None]:
    """Without `cpus` Ray counts them, and respects cgroups."""
    import ray

    settings = _ENVIRONMENT | (_WITH_FORKING if server else {})
    with mock.patch.dict(os.environ, settings), _on_loopback_without_dashboard():
        try:
            ray.init(
                "local",
                num_cpus=cpus,
                object_store_memory=_OBJECT_STORE_BYTES,
                include_dashboard=False,
                log_to_driver=False,
                logging_level=logging.ERROR,
                runtime_env={"py_executable": server.python} if server else None,
            )
            _running.set()
            if server:
                server.import_ray()
            from rayft.data.unattended import unattended_datasets  # slow, so the server goes first

            with unattended_datasets():
                yield
        finally:
            _running.clear()
            ray.shutdown()


def drives_a_local_cluster() -> bool:
    return _running.is_set()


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
        _with_idle_agent(),
    ):
        yield


def _with_idle_agent() -> contextlib.AbstractContextManager[object]:
    """The raylet is given the agent's command line as one of its own arguments."""
    from ray._private import services

    start = services.start_ray_process
    theirs = subprocess.list2cmdline([str(Path(services.RAY_PATH, "dashboard", "agent.py"))])
    ours = subprocess.list2cmdline(["-P", str(Path(__file__).with_name("idle_agent.py")), "--minimal"])

    def start_changed(command: list[str], *args: Any, **kwargs: Any) -> Any:
        return start([word.replace(theirs, ours) for word in command], *args, **kwargs)

    return mock.patch.object(services, "start_ray_process", start_changed)
