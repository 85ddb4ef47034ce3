"""A process that imports the libraries once, and forks Ray's workers when `client` asks.

Imports are most of what starting a worker costs. This process never joins Ray and never touches a device.
"""

import contextlib
import ctypes
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
import threading
from pathlib import Path
from typing import NoReturn

from rayft.launch.fork.client import peer
from rayft.launch.private_ray.core import import_what_ray_defers

_LIBRARIES = ("peft", "transformers.modeling_layers", "rayft.engine.loop", "rayft.sharding.fsdp")
_RAY_MODULES = ("rayft.launch.train.process_group", "rayft.launch.train.tasks")
_CUDA_NOT_INITIALISED = 3


def main(descriptor: int, strategy: str) -> None:
    """Reads the environment for Ray from its input, says when it is ready, and ends with its input."""
    listener, replies = socket.socket(fileno=descriptor), os.dup(1)
    os.dup2(2, 1)  # libraries print
    gc.disable()  # importing makes millions of objects that stay: collecting them is wasted
    _import_libraries(strategy)
    os.environ.update(json.loads(sys.stdin.readline()))  # Ray reads its settings when it is imported
    for name in _RAY_MODULES:
        importlib.import_module(name)
    import_what_ray_defers()
    if cuda_is_initialised():
        return
    gc.freeze()
    gc.enable()
    os.write(replies, b"ready\n")
    os.close(replies)
    _become_worker(*_forked_child(listener))


def cuda_is_initialised() -> bool:
    """No child could then use CUDA. Only its driver knows: torch does not count a mere question."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_NOT_INITIALISED)


def _import_libraries(strategy: str) -> None:
    for name in _LIBRARIES:
        importlib.import_module(name)
    import torch
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    get_checkpoint_conversion_mapping("llama")  # builds the table for every family
    if strategy == "zero3" and not torch.accelerator.is_available():  # it would question the device
        os.environ["DS_ACCELERATOR"] = "cpu"
        importlib.import_module("rayft.sharding.zero3")
        # The first look runs compilers for seconds, to see which of its kernels it could build.
        getattr(importlib.import_module("deepspeed.ops"), "__compatible_ops__", None)


def _forked_child(listener: socket.socket) -> tuple[socket.socket, int]:
    """Returns only in a child, with its client's connection and process id."""
    on_child_exit = signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # leaves no zombies
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        connection, _ = listener.accept()
        if (client := peer(connection)) is not None and os.fork() == 0:
            listener.close()
            signal.signal(signal.SIGCHLD, on_child_exit)
            return connection, client
        connection.close()
    os._exit(0)


def _become_worker(connection: socket.socket, client: int) -> None:
    """Take on what Ray gave the client, so as to be the process that it meant to start."""
    os.setsid()  # Ray ends a worker's whole process group
    outputs = socket.recv_fds(connection, 1, 2)[1]
    with connection.makefile("rb") as lines:
        request = json.loads(lines.readline())
    for target, source in enumerate([os.open(os.devnull, os.O_RDONLY), *outputs]):
        os.dup2(source, target)
        os.close(source)
    os.environ.clear()
    os.environ.update(request["environment"])
    os.chdir(request["directory"])
    with contextlib.suppress(OSError):  # short of memory, the kernel should kill a worker first
        Path("/proc/self/oom_score_adj").write_text(Path(f"/proc/{client}/oom_score_adj").read_text())
    connection.sendall(b".")
    threading.Thread(target=_end_with_client, args=(connection,), daemon=True).start()
    sys.argv = request["command"]
    runpy.run_path(sys.argv[0], run_name="__main__")


def _end_with_client(connection: socket.socket) -> NoReturn:
    with contextlib.suppress(OSError):
        connection.recv(1)
    os._exit(1)
