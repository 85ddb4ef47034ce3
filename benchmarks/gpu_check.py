"""Try rayft on this machine's GPU, and write one report to send to its developers.

    make gpu-check

It needs PyTorch, transformers, PEFT and pytest, downloads nothing, and gives up on whatever is unfinished
after nine and a half minutes. It runs the GPU tests, trains Llama-3-8B (16 GB of random weights, in the
temporary folder) beside Trainer, and profiles a step. A card under 22 GB gets a model of 135M instead.
With REHEARSE_ON_CPU=1 the same parts run on processors, on a tiny model.
"""

import argparse
import contextlib
import dataclasses
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.architectures import LLAMA_8B, SMOLLM, architecture_of
from benchmarks.contenders.process import all_or_exit
from benchmarks.contenders.trial import Trial
from benchmarks.workloads import batches, random_examples

_ON_CPU = bool(os.environ.get("REHEARSE_ON_CPU"))
_TINY = SMOLLM | {"num_hidden_layers": 1, "vocab_size": 512}
# Seconds from the start by which each part must be over, so that one that hangs leaves time for the others.
_TESTS_END_S, _SPEED_ENDS_S, _PROFILE_ENDS_S = 230, 460, 570
_TEST_PROCESSES = 1 if _ON_CPU else min(6, os.cpu_count() or 1)
_PYTEST = ["-m", "pytest", "--confcutdir=tests/gpu", "-p", "no:cacheprovider"]
_GIB = 2**30


def run_until(deadline: float, *arguments: str) -> tuple[bool, str]:
    """Whether Python ran those well, and what it printed."""
    environment = os.environ | {
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "PYTHONUNBUFFERED": "1",
    }
    with tempfile.TemporaryFile("w+") as log:
        command, ending = [sys.executable, *arguments], ""
        child = subprocess.Popen(command, stdout=log, stderr=log, env=environment, start_new_session=True)
        try:
            child.wait(max(1.0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            ending = "\nStopped: its time was up."
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)  # with the ranks that it started
        log.seek(0)
        return child.wait() == 0, log.read() + ending


def tests(deadline: float, selection: str) -> tuple[bool, str]:
    """They are small and spend their time starting up, so several share the GPU."""
    found, listing = run_until(deadline, *_PYTEST, "--collect-only", "-q", "-k", selection, "tests/gpu")
    if not found:
        return False, listing
    names = [line for line in listing.splitlines() if line.startswith("tests/gpu") and "::" in line]
    shares = [share for at in range(_TEST_PROCESSES) if (share := names[at::_TEST_PROCESSES])]
    with ThreadPoolExecutor(len(shares)) as pool:
        options = [*_PYTEST, "-v", "--no-header", "--tb=short", "--disable-warnings"]
        passed, texts = zip(
            *pool.map(lambda share: run_until(deadline, *options, *share), shares), strict=True
        )
    return all(passed), "\n".join(texts)


def speed(deadline: float, folder: str, memory_bytes: int) -> tuple[bool, str]:
    options = ["--contenders", "rayft-bare,trainer", "--rounds", "1", "--warmup-steps", "1", "--steps", "3"]
    options += ["--model", folder, "--case", "long", "--length", str(_length(folder))]
    options += ["--batch-size", "8" if memory_bytes > 60 * _GIB else "2"]
    peer = "micro-batch=1" + ",checkpointing" * (memory_bytes < 60 * _GIB)
    return run_until(deadline, "-m", "benchmarks.throughput", *options, "--peer-setting", peer)


def describe() -> Iterator[dict]:
    import torch

    from benchmarks import machine

    facts = next(machine.describe(None)) | {"python": platform.python_version(), "cuda": torch.version.cuda}
    on_cpu = facts["device"] == "cpu"
    memory_bytes = 0 if on_cpu else torch.accelerator.get_memory_info()[1]
    yield facts | {"count": torch.accelerator.device_count(), "memory_bytes": memory_bytes}


def profile(folder: str) -> None:
    """Prints the kernels of a third step with dropout, and the plan beside the peak."""
    import torch

    from benchmarks.contenders import bare

    length = _length(folder)
    steps = batches(random_examples(4, length, architecture_of(folder)["vocab_size"]), 4, 3)
    trial = Trial(folder, "auto", True, steps, overrides=("lora.dropout=0.1",))
    with torch.profiler.profile(
        schedule=torch.profiler.schedule(wait=1, warmup=1, active=1, repeat=1)
    ) as profiler:
        [result] = bare.train(trial, after_step=profiler.step)
    order = "self_cpu_time_total" if _ON_CPU else "self_device_time_total"
    print(profiler.key_averages().table(sort_by=order, row_limit=30, max_name_column_width=70))
    print(f"Chosen: {result.setting}\nNotices: {list(result.notices)}\nLosses: {result.losses}")
    print(f"The second step: {4 * length / (result.step_ends[1] - result.step_ends[0]):,.0f} tokens/s")
    print(f"Peak: {result.peak_memory_bytes / _GIB:.2f} GiB. Plan: {_planned_bytes(trial) / _GIB:.2f} GiB")


def _planned_bytes(trial: Trial) -> int:
    from benchmarks.contenders.overrides import config_from
    from rayft.memory.sizes import sizes_of
    from rayft.models.opened import OpenedModel
    from rayft.models.skeleton import build_skeleton
    from rayft.plan.hardware import this_machine
    from rayft.plan.layouts import Scenario

    config, hardware = config_from(trial.rayft_settings("")), dataclasses.replace(this_machine(), count=1)
    sizes = sizes_of(build_skeleton(OpenedModel(config.model), config.lora))
    return (
        Scenario(config, sizes, hardware, 1, trial.longest, suits_fp16=True, all_alike=True)
        .layout()
        .memory.total
    )


def _length(folder: str) -> int:
    return 32 if _ON_CPU else 4096 if architecture_of(folder) == LLAMA_8B else 2048


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--tests", default="test", help="only these, as for pytest's -k")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that what it started is stopped too
    options, began = parser.parse_args(), time.monotonic()
    [facts] = all_or_exit("benchmarks.gpu_check:describe")
    if facts["device"] == "cpu" and not _ON_CPU:
        sys.exit("PyTorch sees no GPU here. Check `nvidia-smi`, and that torch is a CUDA build.")
    report, failed = [f"# rayft on {facts['name']}\n\n```json\n{json.dumps(facts, indent=2)}\n```\n"], []

    def add(title: str, passed: bool, text: str) -> None:
        failed.extend([title] * (not passed))
        heading = (
            f"{title}: {'done' if passed else 'FAILED'}, {time.monotonic() - began:.0f} s from the start"
        )
        report.append(f"## {heading}\n\n```\n{text.strip()}\n```\n")
        options.report.write_text("\n".join(report))
        print(heading, flush=True)

    add("Tests", *tests(began + _TESTS_END_S, options.tests))
    architecture = _TINY if _ON_CPU else LLAMA_8B if facts["memory_bytes"] > 21 * _GIB else SMOLLM
    with tempfile.TemporaryDirectory() as folder:
        all_or_exit("benchmarks.random_weights:write_model", architecture, Path(folder))
        add("Speed", *speed(began + _SPEED_ENDS_S, folder, facts["memory_bytes"]))
        code = "import sys, benchmarks.gpu_check as check; check.profile(sys.argv[1])"
        add("Profile", *run_until(began + _PROFILE_ENDS_S, "-c", code, folder))
    print(f"The report is {options.report}. It holds versions, timings and this machine's paths.")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
