"""Try rayft on this machine's GPU, and print and write one report to send to its developers.

    make gpu-check

It needs PyTorch, transformers, PEFT and pytest, downloads nothing, and gives up on whatever is unfinished
just short of ten minutes. It runs the GPU tests, times four kinds of run beside Trainer, and profiles a
step. The models have random weights, 26 GB of them, in the temporary folder. Smaller cards get smaller ones.
With REHEARSE_ON_CPU=1 the same parts run on processors, on tiny models.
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
from typing import Any

from benchmarks.architectures import LLAMA_8B, QWEN3_30B, SMOLLM, Architecture
from benchmarks.contenders.process import all_or_exit, environment
from benchmarks.contenders.settings import Setting
from benchmarks.contenders.trial import Failure, Result, Trial
from benchmarks.workloads import batches, chat_like_examples, random_examples

_ON_CPU = bool(os.environ.get("REHEARSE_ON_CPU"))
# Seconds from the start by which a part must be over, so that one that hangs leaves time for the others.
_TESTS_END_S, _PROFILE_ENDS_S = 160, 575
_TEST_PROCESSES = 1 if _ON_CPU else min(8, os.cpu_count() or 1)
_CONTENDERS = ("rayft", "Trainer")
_GIB = 2**30


@dataclasses.dataclass(frozen=True)
class Case:
    """A run to time: one step to warm up, and three that count."""

    ends_s: int
    model: str  # the name of its folder
    architecture: Architecture
    length: int
    batch_size: int
    peer: Setting
    lora: bool = True
    is_chat: bool = False

    def trial(self, folder: str) -> Trial:
        examples = chat_like_examples if self.is_chat else random_examples
        rows = examples(4 * self.batch_size, self.length, self.architecture["vocab_size"])
        return Trial(f"{folder}/{self.model}", "auto", self.lora, batches(rows, self.batch_size, 4), 1)


def cases(memory_bytes: int) -> dict[str, Case]:
    """The full fine-tune has the width of Llama-3-8B, and the mixture that of Qwen3-30B-A3B."""
    is_large = memory_bytes > 60 * _GIB
    whole, length = (LLAMA_8B, 4096) if memory_bytes > 21 * _GIB else (SMOLLM, 2048)
    shallow = {"num_hidden_layers": 4} if is_large else {"num_hidden_layers": 1, "vocab_size": 32000}
    wide, mixture = LLAMA_8B | shallow, QWEN3_30B | shallow
    if _ON_CPU:
        tiny = {"num_hidden_layers": 1, "vocab_size": 512}
        whole = wide = SMOLLM | tiny
        mixture, length = mixture | tiny | {"hidden_size": 64, "num_experts": 12, "head_dim": 8}, 48
    size, peer = 8 if is_large else 2, Setting(checkpointing=not is_large)
    padding = dataclasses.replace(peer, micro_batch=3, by_length=True, few_shapes=True)
    return {
        "LoRA, equal lengths": Case(300, "whole", whole, length, size, peer),
        "LoRA, chat-like lengths": Case(365, "whole", whole, length // 3, 3 * size, padding, is_chat=True),
        "All weights": Case(430, "wide", wide, length, size, Setting(), lora=False),
        "LoRA on a mixture": Case(515, "mixture", mixture, length, size, Setting(1 + is_large)),
    }


def run_until(deadline: float, *arguments: str, on_one_device: bool = True) -> tuple[bool, str]:
    """Whether Python ran those well, and what it printed."""
    # Tests run side by side, where each one's threads would spin on all the cores.
    variables = environment() if on_one_device else {"OMP_NUM_THREADS": "2", **os.environ}
    variables |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONUNBUFFERED": "1"}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        command, ending = [sys.executable, *arguments], ""
        child = subprocess.Popen(command, stdout=log, stderr=log, env=variables, start_new_session=True)
        try:
            child.wait(max(1.0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            ending = "\nStopped: its time was up."
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)  # with the ranks that it started
        log.seek(0)
        return child.wait() == 0, log.read() + ending


def call_until(deadline: float, function: str, *arguments: Any) -> tuple[bool, str]:
    """One of this module's, in a process of its own."""
    code = f"import json, sys, benchmarks.gpu_check as check; check.{function}(*json.loads(sys.argv[1]))"
    return run_until(deadline, "-c", code, json.dumps(arguments))


def tests(deadline: float, selection: str, folder: str = "tests/gpu") -> tuple[bool, str]:
    """They are small and spend their time starting up, so several share the GPU."""

    def pytest(*arguments: str) -> tuple[bool, str]:
        command = ["-m", "pytest", f"--confcutdir={folder}", "-p", "no:cacheprovider", *arguments]
        return run_until(deadline, *command, on_one_device=False)

    found, listing = pytest("--collect-only", "-q", "-k", selection, folder)
    if not found:
        return False, listing
    names = [line for line in listing.splitlines() if line.startswith(folder) and "::" in line]
    shares = [share for at in range(_TEST_PROCESSES) if (share := names[at::_TEST_PROCESSES])]
    options = ["-v", "--no-header", "--no-summary", "--tb=short", "-p", "benchmarks.gpu_check"]
    with ThreadPoolExecutor(len(shares)) as pool:
        passed, texts = zip(*pool.map(lambda share: pytest(*options, *share), shares), strict=True)
    return all(passed), "\n".join(texts)


def pytest_runtest_logreport(report: Any) -> None:
    """A hook of pytest's, which by itself shows tracebacks only at an end that it may never reach."""
    if report.failed:
        print(f"\n{report.nodeid} failed:\n{report.longreprtext}\n{report.capstderr[-2000:]}", flush=True)


def describe() -> Iterator[dict]:
    import torch

    from benchmarks import machine

    facts = next(machine.describe(None)) | {"python": platform.python_version(), "cuda": torch.version.cuda}
    on_cpu = facts["device"] == "cpu"
    memory_bytes = 0 if on_cpu else torch.accelerator.get_memory_info()[1]
    yield facts | {"count": torch.accelerator.device_count(), "memory_bytes": memory_bytes}


def write_models(folder: str, facts: dict) -> None:
    from benchmarks.random_weights import write_model

    for name, architecture in {
        one.model: one.architecture for one in cases(facts["memory_bytes"]).values()
    }.items():
        next(write_model(architecture, Path(folder, name)))


def time_one(folder: str, facts: dict, title: str, contender: str) -> None:
    """Prints what it found, and leaves its cells of the summary in the folder."""
    case = cases(facts["memory_bytes"])[title]
    trial = case.trial(folder)
    if contender == "rayft":
        from benchmarks.contenders import bare

        [result] = bare.train(trial)
    else:
        from benchmarks.contenders import peers

        [result] = peers.train("trainer", case.peer, dataclasses.replace(trial, precision=facts["precision"]))
    if isinstance(result, Failure):
        sys.exit(f"{contender} failed: {result.error}")
    speed = result.tokens_per_s(trial)
    print(f"{contender}: {speed:,.0f} tokens/s\n{_account(result)}")
    Path(folder, f"{title}, {contender}").write_text(json.dumps([speed, result.peak_memory_bytes / _GIB]))


def summary(folder: str, titles: list[str]) -> str:
    lines = [
        "| Run | rayft, tokens/s | Peak, GiB | Trainer, tokens/s | Peak, GiB | Ratio |",
        "| --- " * 6 + "|",
    ]
    for title in titles:
        paths = [Path(folder, f"{title}, {contender}") for contender in _CONTENDERS]
        ours, theirs = found = [path.exists() and json.loads(path.read_text()) for path in paths]
        cells = [f"{one[0]:,.0f} | {one[1]:.1f}" if one else "none |" for one in found]
        ratio = f"{ours[0] / theirs[0]:.2f}" if ours and theirs else ""
        lines.append(f"| {title} | {' | '.join(cells)} | {ratio} |")
    return "\n".join(lines)


def profile(folder: str, facts: dict) -> None:
    """Prints the kernels of a third step with dropout, and the plan beside the peak."""
    import torch

    from benchmarks.contenders import bare

    case = dataclasses.replace(cases(facts["memory_bytes"])["LoRA, equal lengths"], batch_size=4)
    trial = case.trial(folder)
    trial = dataclasses.replace(trial, steps=trial.steps[:3], overrides=("lora.dropout=0.1",))
    with torch.profiler.profile(
        schedule=torch.profiler.schedule(wait=1, warmup=1, active=1, repeat=1)
    ) as profiler:
        [result] = bare.train(trial, after_step=profiler.step)
    order = "self_cpu_time_total" if _ON_CPU else "self_device_time_total"
    print(profiler.key_averages().table(sort_by=order, row_limit=30, max_name_column_width=70))
    print(_account(result))
    print(f"The second step: {4 * case.length / (result.step_ends[1] - result.step_ends[0]):,.0f} tokens/s")
    print(f"Peak: {result.peak_memory_bytes / _GIB:.2f} GiB. Plan: {_planned_bytes(trial) / _GIB:.2f} GiB")


def _account(result: Result) -> str:
    lines = [f"Chosen: {result.setting}", f"Losses: {', '.join(f'{loss:.4f}' for loss in result.losses)}"]
    lines += [f"Notice: {notice}" for notice in result.notices]
    return "\n".join(lines + [f"Start-up check: {margin}" for margin in result.margins])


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--tests", default="test", help="only these, as for pytest's -k")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that what it started is stopped too
    options, began = parser.parse_args(), time.monotonic()
    [facts] = all_or_exit("benchmarks.gpu_check:describe")
    if facts["device"] == "cpu" and not _ON_CPU:
        sys.exit("PyTorch sees no GPU here. Check `nvidia-smi`, and that torch is a CUDA build.")
    report, failed, timed = [], [], cases(facts["memory_bytes"])

    def add(text: str) -> None:
        report.append(text)
        options.report.write_text("\n".join(report))
        print(text, flush=True)

    def add_part(title: str, *outcomes: tuple[bool, str]) -> None:
        passed, text = all(one for one, _ in outcomes), "\n\n".join(one.strip() for _, one in outcomes)
        failed.extend([title] * (not passed))
        state = f"{'done' if passed else 'FAILED'}, {time.monotonic() - began:.0f} s from the start"
        add(f"## {title}: {state}\n\n```\n{text}\n```\n")

    add(f"# rayft on {facts['name']}\n\n```json\n{json.dumps(facts, indent=2)}\n```\n")
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as pool:
        writing = pool.submit(call_until, began + 2 * _TESTS_END_S, "write_models", folder, facts)
        add_part("Tests", tests(began + _TESTS_END_S, options.tests))
        if not writing.result()[0]:
            add_part("Writing the models", writing.result())
        for title, case in timed.items():
            runs = (
                call_until(began + case.ends_s, "time_one", folder, facts, title, one) for one in _CONTENDERS
            )
            add_part(title, *runs)
        add_part("Profile", call_until(began + _PROFILE_ENDS_S, "profile", folder, facts))
        add(f"## Summary\n\n{summary(folder, list(timed))}\n\nFailed: {'; '.join(failed) or 'nothing'}.\n")
    print(f"The report is {options.report}. It holds versions, timings and this machine's paths.")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
