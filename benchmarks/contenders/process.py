"""Running a generator in a process of its own, so that it has its own imports and its own peak memory.

The caller should not import torch: on Linux a child's `ru_maxrss` starts at its parent's size.
"""

import importlib
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.contenders.trial import Failure


def environment() -> dict[str, str]:
    """One device for everyone, and nothing reported to anyone."""
    changes = {"HF_HUB_DISABLE_TELEMETRY": "1", "TOKENIZERS_PARALLELISM": "false"}
    changes["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    return {key: value for key, value in os.environ.items() if key != "MLFLOW_TRACKING_URI"} | changes


def failure_text(code: int, output: str) -> str:
    return "\n".join([*output.strip().splitlines()[-25:], f"(exit code {code})"])


def in_own_process(function: str, *arguments: Any) -> Iterator[Any]:
    """What the generator `module:name` yields, as it comes, and a `Failure` if the process fails."""
    with tempfile.TemporaryFile() as request, tempfile.TemporaryFile() as log:
        pickle.dump((function, arguments), request)
        request.seek(0)
        command = [sys.executable, "-m", __name__]
        with subprocess.Popen(
            command, stdin=request, stdout=subprocess.PIPE, stderr=log, env=environment()
        ) as child:
            assert child.stdout is not None
            try:
                while True:
                    yield pickle.load(child.stdout)
            except EOFError:
                child.wait()
            finally:
                child.kill()
        if child.returncode:
            log.seek(0)
            yield Failure("", failure_text(child.returncode, log.read().decode(errors="replace")))


def all_or_exit(function: str, *arguments: Any) -> list[Any]:
    answers = list(in_own_process(function, *arguments))
    for answer in answers:
        if isinstance(answer, Failure):
            sys.exit(f"{function} failed:\n{answer.error}")
    return answers


def rayft_command() -> str:
    beside_python = Path(sys.executable).with_name("rayft")
    return str(beside_python) if beside_python.exists() else "rayft"


def _serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what libraries print must not land among the answers
    function, arguments = pickle.load(sys.stdin.buffer)
    module, _, name = function.partition(":")
    for answer in getattr(importlib.import_module(module), name)(*arguments):
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    _serve()
