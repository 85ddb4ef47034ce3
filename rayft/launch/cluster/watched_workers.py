"""A group's worker processes on one node: which have died, what they said last, and ending the rest."""

import contextlib
import threading
import time
from pathlib import Path

import psutil

from rayft.cgroup import ControlGroup
from rayft.launch.messages import DeadWorker, NodeReport, Watch

_TAIL_BYTES = 16_000
_KILL_TAKES_S = 10
_QUICK_END_S = 0.5


class WatchedWorkers:
    def __init__(self) -> None:
        self._workers: dict[int, psutil.Process] = {}
        self._error_logs: dict[int, Path | None] = {}
        self._kills_for_memory = 0
        self._watch: Watch | None = None
        self._lock = threading.Lock()

    def report(self, watch: Watch | None) -> NodeReport:
        """Each question carries the whole order, so a new agent takes up where the last one stopped."""
        with self._lock:
            if watch is None or (self._watch and watch.number < self._watch.number):
                return NodeReport(None, {})
            if self._watch is None or watch.number != self._watch.number:
                self._hold(watch.pids)
            self._watch = watch
            if watch.end:
                self._end_workers()
            return NodeReport(watch, self._dead_workers())

    def _hold(self, pids: tuple[int, ...]) -> None:
        """Holding the processes, rather than their ids, rules out ever ending a stranger."""
        self._workers, self._error_logs = {}, dict.fromkeys(pids)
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
        """Ray asks a worker to exit, which a frozen one cannot."""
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
