"""Joining a Ray cluster, or starting one that stays on this machine."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator
from unittest import mock

from rayft.config.sections import Config
from rayft.environment import ray_cluster
from rayft.launch.fork.starting import ForkServer, new_server_name
from rayft.launch.policy.sizing import worker_range
from rayft.launch.private_ray.core import on_loopback_without_dashboard, without_raylet_messages
from rayft.launch.signals import Signals
from rayft.tracking.console.quiet import is_verbose

_OBJECT_STORE_BYTES = 1 << 30  # only token ids pass through it
_STAYING_LOCAL = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name: listen on loopback only, on Linux too
    "RAY_USAGE_STATS_ENABLED": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


class Connection(contextlib.ExitStack):
    """To this process's Ray session, else the cluster in RAY_ADDRESS, else a new local one.

    Nothing is joined until `open`. Make it early: a local cluster's fork server imports meanwhile.
    """

    def __init__(self, config: Config, signals: Signals | None = None) -> None:
        super().__init__()
        self._least_workers, self._signals = worker_range(config).least, signals
        self._server = None
        if not _has_session() and not ray_cluster.cluster_address():
            self._server = ForkServer.if_possible(new_server_name(), config.parallel.strategy)
        if self._server:
            self.callback(self._server.close)

    def open(self) -> None:
        if _has_session():
            return
        if not is_verbose():
            self.enter_context(without_raylet_messages())
        address = ray_cluster.cluster_address()
        self.enter_context(ray_cluster.connected(address) if address else self._local_cluster())
        if self._signals:
            self.enter_context(self._signals.handled())  # Ray has just put in a SIGTERM handler of its own

    @contextlib.contextmanager
    def _local_cluster(self) -> Iterator[None]:
        import ray

        try:
            with mock.patch.dict(os.environ, _STAYING_LOCAL), on_loopback_without_dashboard():
                ray.init(
                    "local",
                    # Ray's own count respects control groups.
                    num_cpus=self._least_workers if self._least_workers > usable_cores() else None,
                    object_store_memory=_OBJECT_STORE_BYTES,
                    include_dashboard=False,
                    log_to_driver=False,
                    logging_level=logging.ERROR,
                    runtime_env={"py_executable": self._server.python} if self._server else None,
                )
                if self._server:
                    self._server.import_ray()
            yield
        finally:
            ray.shutdown()


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _has_session() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())
