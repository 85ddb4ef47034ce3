"""Starting a fork server, and telling Ray to start workers through it. Without one they import anew."""

import contextlib
import json
import os
import secrets
import select
import shlex
import socket
import subprocess
import sys

from rayft.children import python_running
from rayft.launch.fork import client
from rayft.tracking.console.quiet import is_verbose

_IMPORTS_LIMIT_S = 180
_SETTINGS = {
    "OMP_NUM_THREADS": "1",  # OpenMP's threads do not survive a fork. Workers set their own count.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # asking whether there is a GPU must not initialise CUDA
}


def new_server_name() -> str:
    return f"rayft-{secrets.token_hex(8)}"


class ForkServer:
    """It imports in the background, and ends when it is closed or this process ends."""

    def __init__(self, name: str, strategy: str, node_id: str = "") -> None:
        # For the `py_executable` of a runtime environment.
        self.python = shlex.join([sys.executable, "-I", "-S", client.__file__, name])
        # Ray hides the devices from an actor that asked for none, and a library might remember that.
        environment = {
            key: value for key, value in os.environ.items() if value or not key.endswith("_VISIBLE_DEVICES")
        }
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(client.address(name, node_id))
            listener.listen(socket.SOMAXCONN)
            self._process = subprocess.Popen(
                python_running("rayft.launch.fork.server", listener.fileno(), strategy),
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=None if is_verbose() else subprocess.DEVNULL,
                env={**environment, **_SETTINGS},
                pass_fds=[listener.fileno()],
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
        """Call it once this process has the settings of the Ray that the workers will join."""
        assert self._process.stdin is not None
        settings = {key: value for key, value in os.environ.items() if key.startswith("RAY_")}
        with contextlib.suppress(OSError):
            self._process.stdin.write(json.dumps(settings).encode() + b"\n")

    def becomes_ready(self) -> bool:
        """Waits for the imports."""
        assert self._process.stdout is not None
        answered = select.select([self._process.stdout], [], [], _IMPORTS_LIMIT_S)[0]
        return bool(answered and self._process.stdout.readline() == b"ready\n")

    def close(self) -> None:
        with self._process:
            self._process.kill()
