"""The process that rehearses. It imports the libraries once, and forks for each scenario."""

import contextlib
import ctypes
import hashlib
import importlib
import importlib.metadata
import importlib.util
import multiprocessing
import os
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path

from tests.support.rehearsal.scenario import Outcome, Scenario

_SOURCE = Path(__file__).with_name("absent_cuda.cpp")


class RehearsalError(Exception):
    pass


def is_possible() -> bool:
    """A CUDA build of PyTorch answers for the device itself."""
    return sys.platform == "linux" and not (_torch_folder() / "lib" / "libtorch_cuda.so").exists()


@contextlib.contextmanager
def rehearsing() -> Iterator[Callable[[Scenario], Outcome]]:
    ours, theirs = multiprocessing.Pipe()
    command = [sys.executable, "-m", __name__, str(theirs.fileno())]
    with subprocess.Popen(command, pass_fds=[theirs.fileno()]), ours:
        theirs.close()

        def rehearse(scenario: Scenario) -> Outcome:
            ours.send(scenario)
            if isinstance(answer := ours.recv(), str):
                raise RehearsalError(answer)
            return answer

        yield rehearse


def answer_for_cuda() -> None:
    """Call it before torch is imported. The library is compiled once for each release of PyTorch."""
    key = hashlib.sha256(_SOURCE.read_bytes() + importlib.metadata.version("torch").encode()).hexdigest()
    library, torch = Path(sys.prefix) / f"absent-cuda-{key[:12]}.so", _torch_folder()
    if not library.exists():
        with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
            command = ["c++", "-std=c++20", "-shared", "-fPIC", f"-I{torch}/include", _SOURCE]
            command += [f"-L{torch}/lib", "-lc10", "-ltorch_cpu", f"-Wl,-rpath,{torch}/lib"]
            subprocess.run([*command, "-o", f"{scratch}/built"], check=True)
            Path(scratch, "built").replace(library)
    ctypes.CDLL(str(library))


def _torch_folder() -> Path:
    return Path(importlib.util.find_spec("torch").origin).parent


def _serve(connection: Connection) -> None:
    answer_for_cuda()
    run = importlib.import_module("tests.support.rehearsal.run")
    with contextlib.suppress(EOFError):
        while scenario := connection.recv():
            if os.fork() == 0:
                try:
                    connection.send(run.rehearse(scenario))
                except BaseException:
                    connection.send(traceback.format_exc())
                os._exit(0)
            if status := os.wait()[1]:
                connection.send(f"The rehearsal died with status {status}.")
    os._exit(0)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
