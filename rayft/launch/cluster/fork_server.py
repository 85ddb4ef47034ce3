"""A process that imports the libraries once, and forks Ray's workers when `fork_client` asks.

Imports are most of what starting a worker costs, and building the model much of the rest. The process never
joins Ray and never touches a device.
`ForkServer` starts it, and `main` runs in it.
"""

import contextlib
import ctypes
import functools
import gc
import importlib
import json
import os
import pickle
import runpy
import secrets
import select
import shlex
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from rayft.config.sections import Config
from rayft.launch.cluster import fork_client
from rayft.launch.private_ray.core import import_what_ray_defers
from rayft.process import python_running
from rayft.tracking.console.quiet import is_verbose

_IMPORTS_LIMIT_S = 180
_SETTINGS = {
    "OMP_NUM_THREADS": "1",  # OpenMP's threads do not survive a fork. Workers set their own count.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # asking whether there is a GPU must not initialise CUDA
}

_LIBRARIES = ("peft", "transformers.modeling_layers", "rayft.engine.loop", "rayft.sharding.fsdp")
_RAY_MODULES = ("ray.train.torch", "rayft.launch.train.tasks")
_CUDA_NOT_INITIALISED = 3
_FOR_WARM_UPS = "-warm-up"  # ends the server's second address

_address: str | None = None  # in the server, and so in what it forks


@dataclass(frozen=True)
class WarmUp:
    """Asks the server to build a run's model, for `engine/ahead.py`."""

    config: Config
    attempt: str
    on_cpu: bool
    small_folder: str  # on this node, with the model's config and tokenizer
    converts: bool  # a child of the server is then to fill the node's cache of weights
    has_images: bool = False


def new_server_name() -> str:
    return f"rayft-{secrets.token_hex(8)}"


def forked_from() -> str | None:
    """Return the address of the server that forked this process, if one did."""
    return _address


def warm_up(address: str, order: WarmUp) -> socket.socket | None:
    """Wait for the server to do it. Workers manage without, so a failure only costs time.

    If a child goes on to convert weights, return its connection. Either ends with the other.
    """
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_IMPORTS_LIMIT_S)
        connection.connect(address + _FOR_WARM_UPS)
        if fork_client.peer(connection) is not None:
            connection.sendall(pickle.dumps(order))
            if connection.recv(1) and order.converts:
                return connection.dup()
    return None


class ForkServer:
    """Starts the server, which imports in the background, and ends when it is closed or this process ends."""

    def __init__(self, name: str, strategy: str, node_id: str = "") -> None:
        # For the `py_executable` of a runtime environment.
        self.python = shlex.join([sys.executable, "-I", "-S", fork_client.__file__, name])
        # Ray hides the devices from an actor that asked for none, and a library might remember that.
        environment = {
            key: value for key, value in os.environ.items() if value or not key.endswith("_VISIBLE_DEVICES")
        }
        self.address = fork_client.address(name, node_id)
        with socket.socket(socket.AF_UNIX) as for_workers, socket.socket(socket.AF_UNIX) as for_warm_ups:
            for listener, ending in ((for_workers, ""), (for_warm_ups, _FOR_WARM_UPS)):
                listener.bind(self.address + ending)
                listener.listen(socket.SOMAXCONN)
            descriptors = for_workers.fileno(), for_warm_ups.fileno()
            self._process = subprocess.Popen(
                python_running(__name__, *descriptors, strategy),
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=None if is_verbose() else subprocess.DEVNULL,
                env={**environment, **_SETTINGS},
                pass_fds=descriptors,
                start_new_session=True,  # Ctrl-C is for the driver
            )
        self.pid = self._process.pid

    @classmethod
    def if_possible(cls, name: str, strategy: str, node_id: str = "") -> "ForkServer | None":
        if sys.platform == "linux" and os.environ.get("RAYFT_FORK_WORKERS") != "0":
            with contextlib.suppress(OSError):
                return cls(name, strategy, node_id)
        return None

    def import_ray(self) -> None:
        """Let the server import Ray, once this process has the settings of the Ray that workers will join."""
        assert self._process.stdin is not None
        settings = {key: value for key, value in os.environ.items() if key.startswith("RAY_")}
        with contextlib.suppress(OSError):
            self._process.stdin.write(json.dumps(settings).encode() + b"\n")

    def becomes_ready(self) -> bool:
        """Wait for the server's imports, and say whether they succeeded."""
        assert self._process.stdout is not None
        answered = select.select([self._process.stdout], [], [], _IMPORTS_LIMIT_S)[0]
        return bool(answered and self._process.stdout.readline() == b"ready\n")

    def close(self) -> None:
        with self._process:
            self._process.kill()


def main(for_workers: int, for_warm_ups: int, strategy: str) -> None:
    """Run the server.

    It reads Ray's settings from its input, says when it is ready, and ends with its input.
    """
    global _address
    listeners, replies = [socket.socket(fileno=one) for one in (for_workers, for_warm_ups)], os.dup(1)
    _address = listeners[0].getsockname().decode()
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
    _become_worker(*_forked_child(*listeners))


def cuda_is_initialised() -> bool:
    """Say whether CUDA is initialised, after which no forked child could use it.

    Only the driver knows, since torch does not count a mere question.
    """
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


def _forked_child(for_workers: socket.socket, for_warm_ups: socket.socket) -> tuple[socket.socket, int]:
    """Serve each client. It returns only in a worker, with its client's connection and process id."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # leaves no zombies
    while sys.stdin not in (ready := select.select([for_workers, for_warm_ups, sys.stdin], [], [])[0]):
        is_for_worker = for_workers in ready
        connection, _ = (for_workers if is_for_worker else for_warm_ups).accept()
        client = fork_client.peer(connection)
        order = None if is_for_worker or client is None else _warmed_up(connection)
        if client is not None and (is_for_worker or (order and order.converts)) and os.fork() == 0:
            for_workers.close()
            for_warm_ups.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            if order:
                _convert(connection, order)
            return connection, client
        connection.close()
    os._exit(0)


def _warmed_up(connection: socket.socket) -> WarmUp | None:
    import torch

    from rayft.engine.ahead import build_ahead

    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # or a child's exit status could not be had
    gc.disable()
    try:
        connection.settimeout(_IMPORTS_LIMIT_S)
        with connection.makefile("rb") as stream:
            order: WarmUp = pickle.load(stream)  # from this user's own agent
        connection.settimeout(None)
        build = functools.partial(
            build_ahead, order.config, order.attempt, order.on_cpu, order.small_folder, order.has_images
        )
        # A model's module may import a library that opens the GPU, after which no worker could be forked.
        if not torch.accelerator.is_available() or leaves_cuda_alone(build):
            build()
        connection.sendall(b".")
    except Exception:  # the workers will meet it too, and report it
        traceback.print_exc()
        return None
    finally:
        gc.freeze()
        gc.enable()
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    return order


def leaves_cuda_alone(work: Callable[[], None]) -> bool:
    """Try it in a child."""
    if (child := os.fork()) == 0:
        try:
            work()
            os._exit(int(cuda_is_initialised()))
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def _convert(connection: socket.socket, order: WarmUp) -> NoReturn:
    from rayft.engine.ahead import convert_ahead

    try:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # workers are about to measure what is free there
        threading.Thread(target=_end_with_client, args=(connection,), daemon=True).start()
        convert_ahead(order.config, order.attempt, order.on_cpu, order.has_images)
    finally:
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
