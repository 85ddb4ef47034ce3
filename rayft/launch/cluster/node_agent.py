"""The actor on each node, which makes the node ready to train, and watches and ends its workers."""

import contextlib
import dataclasses
import functools
import math
import os
import select
import socket
import threading
import time
from pathlib import Path

import psutil

from rayft.config.data import DataConfig
from rayft.config.sections import Config
from rayft.errors import RayftError, SetupError
from rayft.host import ControlGroup, SchedulerMeter, gpu_usage, nvidia_gpus, usable_cores
from rayft.launch.cluster.fork_server import ForkServer, WarmUp, forked_from, warm_up
from rayft.launch.messages import DeadWorker, NodeReady, NodeReport, Watch
from rayft.models.hub import fetch_model, local_source
from rayft.packages import check_same_environment, check_this_machine, environment
from rayft.storage.location import open_folder
from rayft.storage.node_cache import NodeCache

_TAIL_BYTES = 16_000
_KILL_TAKES_S = 10
_QUICK_END_S = 0.5
_AWAITED_CONVERSION_S = 60.0  # workers do the rest, each its own share and on its device

_USAGE_INTERVAL_S = 10.0


class WatchedWorkers:
    """Watches a group's worker processes on one node, reports those that die, and ends the rest."""

    def __init__(self) -> None:
        self._workers: dict[int, psutil.Process] = {}
        self._error_logs: dict[int, Path | None] = {}
        self._meters: dict[int, SchedulerMeter] = {}
        self._kills_for_memory = 0
        self._watch: Watch | None = None
        self._lock = threading.Lock()

    def report(self, watch: Watch | None) -> NodeReport:
        """Report the dead workers. Each call carries the whole order, so a new agent can take over."""
        with self._lock:
            if watch is None or (self._watch and watch.number < self._watch.number):
                return NodeReport(None, {})
            if self._watch is None or watch.number != self._watch.number:
                self._hold(watch.pids)
            self._watch = watch
            if watch.end:
                self._end_workers()
            states = {pid: meter.state() for pid, meter in self._meters.items()}
            return NodeReport(watch, self._dead_workers(), states=states)

    def _hold(self, pids: tuple[int, ...]) -> None:
        """Holding the processes, rather than their ids, rules out ever ending a stranger."""
        self._workers, self._error_logs = {}, dict.fromkeys(pids)
        self._meters = {pid: SchedulerMeter(pid) for pid in (*pids, os.getpid())}
        self._kills_for_memory = ControlGroup().kills_for_memory()
        for pid in pids:
            with contextlib.suppress(psutil.Error, OSError):
                self._workers[pid] = psutil.Process(pid)
                self._error_logs[pid] = Path(f"/proc/{pid}/fd/2").readlink()
        threading.Thread(target=self._forget_strangers_kills, args=(self._workers,), daemon=True).start()

    def _dead_workers(self) -> dict[int, DeadWorker]:
        dead = {pid: log for pid, log in self._error_logs.items() if not _is_alive(self._workers.get(pid))}
        short_of_memory = bool(dead) and ControlGroup().kills_for_memory() > self._kills_for_memory
        return {pid: DeadWorker(_tail(log), short_of_memory) for pid, log in dead.items()}

    def _end_workers(self) -> None:
        """Kill the workers. Ray would only ask them to exit, which a frozen one cannot."""
        for process in self._workers.values():
            with contextlib.suppress(psutil.Error):
                process.kill()
        deadline = time.monotonic() + _QUICK_END_S
        while any(map(_is_alive, self._workers.values())) and time.monotonic() < deadline:
            time.sleep(0.01)

    def _forget_strangers_kills(self, workers: dict[int, psutil.Process]) -> None:
        """A kill that all the workers outlived must not be blamed for a later death."""
        while True:
            kills = ControlGroup().kills_for_memory()
            time.sleep(_KILL_TAKES_S)
            if not (workers and workers is self._workers and all(map(_is_alive, workers.values()))):
                return
            self._kills_for_memory = max(kills, self._kills_for_memory)


def _is_alive(process: psutil.Process | None) -> bool:
    """A process holds its device until its last thread has ended."""
    with contextlib.suppress(psutil.Error):
        if process is not None and process.is_running():
            return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    return False


def _tail(log: Path | None) -> str:
    if log is None or not log.is_file():
        return ""
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _TAIL_BYTES))
        return file.read().decode(errors="replace")


class NodeAgent(WatchedWorkers):
    def __init__(self, server_name: str | None, strategy: str, node_id: str, cache_name: str) -> None:
        super().__init__()
        self._server = ForkServer.if_possible(server_name, strategy, node_id) if server_name else None
        if self._server:
            self._server.import_ray()
        self._cache_name = cache_name
        self._cache: NodeCache | None = None
        self._is_warm = False
        self._converter: socket.socket | None = None  # its process lives for as long as this is open
        self._awaited_until = 0.0
        self._usage: dict[str, float] = {}
        self._has_gpus, self._left = False, threading.Event()
        threading.Thread(target=self._measure_usage, daemon=True).start()

    def prepare(
        self,
        config: Config,
        name: str,
        resource: str,
        driver_environment: dict[str, str],
        shared_file: tuple[str, str] | None,
        has_images: bool,
        joins: bool,
    ) -> NodeReady | RayftError:
        """Check the node and fetch the model, once for all its ranks. A fault is returned, not raised.

        A node that `joins` a group at work also converts weights, until it has workers of its own.
        """
        try:
            check_same_environment(driver_environment, environment(), name)
            check_this_machine(config.parallel.strategy)
            if shared_file:
                _check_storage_is_shared(*shared_file)
            adapter = config.lora.init_from if config.lora else None
            for key, source in (("model.name", config.model.name), ("lora.init_from", adapter)):
                if source and Path(source).is_absolute() and not Path(source).is_dir():
                    raise SetupError(f"{key}: it has no folder {source}. Use a shared disk or a hub id.")
            fetch_model(config)
            small_folder = local_source(config.model.name, config.model.revision)
            if config.objective.teacher:
                from rayft.run.inputs.teacher import teacher_config  # it imports torch

                fetch_model(teacher_config(config) or config)
            self._cache = self._cache or NodeCache(self._cache_name)
        except RayftError as error:
            return error if name in str(error) else type(error)(f"Node {name}: {error}")
        self._has_gpus = resource == "GPU"
        forking_failed = bool(self._server and not self._python)
        # The rest of the config may hold the user's own objects, which the server must not load.
        of_model = Config(seed=config.seed, model=config.model, lora=config.lora, data=DataConfig(train=""))
        self._warm_up(WarmUp(of_model, self._cache_name, resource == "CPU", small_folder, joins, has_images))
        return NodeReady(usable_cores(), self._python, forking_failed, _memory_bytes(resource))

    def report(self, watch: Watch | None) -> NodeReport:
        is_converting = self._is_converting(must_end=watch is not None)
        return dataclasses.replace(super().report(watch), usage=self._usage, is_converting=is_converting)

    def leave(self) -> None:
        self._left.set()
        self._is_converting(must_end=True)
        if self._server:
            self._server.close()  # the node's next agent needs its address
        if self._cache:
            self._cache.close()

    def _warm_up(self, order: WarmUp) -> None:
        """On a local cluster the agent has no server, and was itself forked from the one that workers are."""
        address = self._server.address if self._server and self._python else forked_from()
        if address and not self._is_warm:
            self._is_warm, self._awaited_until = True, math.inf if order.converts else 0.0
            self._converter = warm_up(address, order)
            self._awaited_until = time.monotonic() + _AWAITED_CONVERSION_S if self._converter else 0.0

    def _is_converting(self, *, must_end: bool) -> bool:
        with self._lock:
            if self._converter and (must_end or select.select([self._converter], [], [], 0)[0]):
                self._converter.close()
                self._converter, self._awaited_until = None, 0.0
        return time.monotonic() < self._awaited_until

    def _measure_usage(self) -> None:
        """In a thread, since nvidia-smi may take seconds, and a late report counts against the node."""
        psutil.cpu_percent()  # each call measures from the one before
        while not self._left.wait(_USAGE_INTERVAL_S):
            memory = psutil.virtual_memory()
            self._usage = {
                "cpu_utilization_percentage": psutil.cpu_percent(),
                "system_memory_usage_megabytes": memory.used / 1e6,
                "system_memory_usage_percentage": memory.percent,
                **(gpu_usage() if self._has_gpus else {}),
            }

    @functools.cached_property
    def _python(self) -> str | None:
        return self._server.python if self._server and self._server.becomes_ready() else None


def _memory_bytes(resource: str) -> int | None:
    if resource != "GPU":
        return ControlGroup().available_bytes() if resource == "CPU" else None
    if (
        os.environ.get("CUDA_VISIBLE_DEVICES") == ""
    ):  # Ray hides the devices from an actor that asked for none
        del os.environ["CUDA_VISIBLE_DEVICES"]
    return min((gpu.memory_bytes or 0 for gpu in nvidia_gpus()), default=0) or None


def _check_storage_is_shared(run_uri: str, lease_file: str) -> None:
    run = open_folder(run_uri)
    try:
        shared = run.exists(lease_file)
        if shared:
            probe = f"{lease_file}.{psutil.Process().pid}.probe"
            run.write(probe, b"probe")
            run.delete(probe)
    except OSError as error:
        raise SetupError(
            f"storage: it cannot write to {run}: {error}. Check its permissions and its space."
        ) from None
    if not shared:
        raise SetupError(
            f"storage: it does not see what the driver wrote to {run}. "
            "Use a folder that all nodes share, or storage=s3://bucket/prefix."
        )
