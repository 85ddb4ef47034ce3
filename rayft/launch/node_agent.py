"""A small actor on each node: it makes the node ready to train, and is the driver's eyes and hands there."""

import contextlib
import re
import threading
import time
from pathlib import Path

import psutil

from rayft.config.sections import Config
from rayft.errors import RayftError, SetupError
from rayft.launch.cluster import usable_cores
from rayft.launch.forking import ForkServer
from rayft.launch.messages import DeadWorker, NodeReady
from rayft.models.hub import fetch_model
from rayft.preflight.quick import check_same_environment, check_this_machine, environment
from rayft.storage.location import open_folder

_TAIL_BYTES = 16_000
_KILL_TAKES_S = 10


class NodeAgent:
    def __init__(self) -> None:
        self._workers: dict[int, psutil.Process] = {}
        self._error_logs: dict[int, Path | None] = {}
        self._server: ForkServer | None = None
        self._kills_for_memory = 0
        threading.Thread(target=self._forget_strangers_kills, daemon=True).start()

    def start_importing(self, server_name: str, strategy: str, node_id: str) -> None:
        self._server = ForkServer.if_possible(server_name, strategy, node_id)
        if self._server:
            self._server.import_ray()

    def prepare(
        self, config: Config, name: str, driver_environment: dict[str, str], run_uri: str, lease_file: str
    ) -> NodeReady | RayftError:
        """Check the node and fetch the model, once for all its ranks. A fault is returned, not raised."""
        try:
            check_same_environment(driver_environment, environment(), name)
            check_this_machine(config.parallel.strategy)
            _check_storage_is_shared(run_uri, lease_file)
            adapter = config.lora.init_from if config.lora else None
            for key, source in (("model.name", config.model.name), ("lora.init_from", adapter)):
                if source and Path(source).is_absolute() and not Path(source).is_dir():
                    raise SetupError(f"{key}: it has no folder {source}. Use a shared disk or a hub id.")
            fetch_model(config)
        except RayftError as error:
            return error if name in str(error) else type(error)(f"Node {name}: {error}")
        python = self._server.python if self._server and self._server.becomes_ready() else None
        return NodeReady(usable_cores(), python)

    def watch(self, pids: list[int]) -> None:
        """Holding the processes, rather than their ids, rules out ever ending a stranger."""
        self._workers, self._error_logs = {}, dict.fromkeys(pids)
        self._kills_for_memory = kills_for_memory()
        for pid in pids:
            with contextlib.suppress(psutil.Error, OSError):
                self._workers[pid] = psutil.Process(pid)
                self._error_logs[pid] = Path(f"/proc/{pid}/fd/2").readlink()

    def _forget_strangers_kills(self) -> None:
        """A kill that all the workers outlived must not be blamed for a later death."""
        while True:
            kills = kills_for_memory()
            time.sleep(_KILL_TAKES_S)
            if all(map(_is_alive, list(self._workers.values()))):
                self._kills_for_memory = max(kills, self._kills_for_memory)

    def dead_workers(self) -> dict[int, DeadWorker]:
        """By process id."""
        short_of_memory = kills_for_memory() > self._kills_for_memory
        return {
            pid: DeadWorker(_tail(log), short_of_memory)
            for pid, log in self._error_logs.items()
            if not _is_alive(self._workers.get(pid))
        }

    def end_workers(self) -> None:
        """Ray asks a worker to exit, which a frozen one cannot."""
        for process in self._workers.values():
            with contextlib.suppress(psutil.Error):
                process.kill()


def kills_for_memory(
    membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")
) -> int:
    """Processes of this control group that the kernel has killed for lack of memory; 0 if it won't say."""
    with contextlib.suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            name = "memory.oom_control" if controllers else "memory.events"  # version 1, or 2
            # A container may see its own group as the root.
            for file in (root / controllers / group.lstrip("/") / name, root / controllers / name):
                if file.exists() and (count := re.search(r"^oom_kill (\d+)", file.read_text(), re.MULTILINE)):
                    return int(count[1])
    return 0


def _is_alive(process: psutil.Process | None) -> bool:
    with contextlib.suppress(psutil.Error):
        return process is not None and process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _tail(log: Path | None) -> str:
    if log is None or not log.is_file():
        return ""
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _TAIL_BYTES))
        return file.read().decode(errors="replace")


def _check_storage_is_shared(run_uri: str, lease_file: str) -> None:
    run = open_folder(run_uri)
    try:
        shared = run.exists(lease_file)
        if shared:
            probe = f"{lease_file}.{psutil.Process().pid}.probe"
            run.write(probe, b"")
            run.delete(probe)
    except OSError as error:
        raise SetupError(f"storage: it cannot write to {run}: {error}. Check its permissions.") from None
    if not shared:
        raise SetupError(
            f"storage: it does not see what the driver wrote to {run}. "
            "Use a folder that all nodes share, or storage=s3://bucket/prefix."
        )
