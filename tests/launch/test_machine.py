"""What cannot work on this machine is refused before anything starts, and what its processes are doing."""

import os
import resource
import shutil
import sys

import psutil
import pytest

import rayft
from rayft.host import SchedulerMeter
from rayft.launch.cluster.connection import Connection
from tests.support.clusters import wait_until

CONFIG = rayft.load_config(None, ["model.name=m", "data.train=d"])


def test_ray_client_is_refused_with_the_remedy(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "ray://127.0.0.1:10001")
    with pytest.raises(rayft.InputError, match=r"(?s)Ray Client.*ray job submit"):
        Connection(CONFIG)


def test_too_few_open_files_are_refused(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (64, 64))
    with pytest.raises(rayft.InputError, match=r"may open 64 files.*ulimit -n"):
        Connection(CONFIG)


def test_full_temporary_folders_are_named(monkeypatch):
    usage = shutil.disk_usage("/")._replace(free=4096)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(rayft.InputError, match=r"(?s)/tmp is full.*TMPDIR"):
        Connection(CONFIG)


@pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="the kernel keeps no such times")  # noqa: PTH110
def test_a_process_that_waits_for_a_core_is_told_from_a_stopped_and_a_sleeping_one(monkeypatch):
    monkeypatch.setattr("rayft.host._STATE_WINDOW_S", 0.3)
    spinners = [psutil.Popen([sys.executable, "-S", "-c", "while True: pass"]) for _ in range(4)]
    sleeper = psutil.Popen(["sleep", "60"])
    try:
        for spinner in spinners:
            spinner.cpu_affinity([min(os.sched_getaffinity(0))])
        meter, of_sleeper = SchedulerMeter(spinners[0].pid), SchedulerMeter(sleeper.pid)
        wait_until(lambda: meter.state() == "starved", "starvation", patience_s=10)
        spinners[0].suspend()
        wait_until(lambda: meter.state() == "stopped", "the stop to show", patience_s=10)
        spinners[0].resume()
        wait_until(lambda: meter.state() == "starved", "it to go on", patience_s=10)
        wait_until(lambda: of_sleeper.state() == "idle", "the sleep to show", patience_s=10)
    finally:
        for process in (*spinners, sleeper):
            process.kill()
            process.wait()
