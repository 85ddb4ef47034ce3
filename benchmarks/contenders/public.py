"""rayft as people run it: `rayft train`, with Ray, the data pipeline and MLflow."""

import contextlib
import json
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

from benchmarks.contenders.process import environment, failure_text, rayft_command
from benchmarks.contenders.trial import Failure, Result, Trial, token_count


def train(trial: Trial) -> Result | Failure:
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "train.jsonl")
        data.write_text("".join(json.dumps(row) + "\n" for row in trial.rows))
        settings = ["name=trial", f"data.train={data}", *trial.rayft_settings(f"{folder}/runs")]
        with Path(folder, "log").open("w") as log:
            command = [rayft_command(), "train", *settings]
            driver = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT, env=environment())
        samples = _others_seconds(driver, Path(folder, "runs/trial/metrics.jsonl"))
        if code := driver.wait():
            return Failure("", failure_text(code, Path(folder, "log").read_text()))
        steps, events = (
            _lines(Path(folder, "runs/trial", f"{name}.jsonl")) for name in ("metrics", "events")
        )
    if trial.is_tokenized and [step["tokens"] for step in steps] != list(map(token_count, trial.steps)):
        return Failure("", "It trained on other tokens than the trial's.")
    timed = [
        one for one in samples if steps[max(0, trial.warmup_steps - 1)]["time"] < one[0] < steps[-1]["time"]
    ]
    ready = [event for event in events if event["event"] == "workers"][-1]
    return Result(
        setting=choices(ready),
        began=ready["time"] if trial.is_dpo else steps[0]["time"] - steps[0]["step_s"],  # with the reference
        step_ends=[step["time"] for step in steps],
        losses=[step["loss"] for step in steps],
        peak_memory_bytes=max(step["peak_memory_bytes"] for step in steps),
        cores_for_others=(timed[-1][1] - timed[0][1]) / (timed[-1][0] - timed[0][0]) if timed[1:] else None,
        logged=() if trial.is_tokenized else steps,
    )


def _others_seconds(driver: Any, metrics: Path) -> list[tuple[float, float]]:
    """Until the driver ends: the time, and the processor time of all its processes but the worker."""
    samples, others = [], []
    while driver.poll() is None:
        time.sleep(1)
        with contextlib.suppress(psutil.Error):
            if not others and metrics.exists() and metrics.stat().st_size:
                family = [driver, *driver.children(recursive=True)]
                others = [one for one in family if not is_worker(one)]
            if others:
                samples.append((time.time(), sum(sum(one.cpu_times()[:2]) for one in others)))
    return samples


def is_worker(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return "RayTrainWorker" in " ".join(process.cmdline())
    return False


def choices(ready: dict[str, Any]) -> str:
    """What `auto` chose."""
    keys = ("precision", "micro_batch_tokens", "recomputed_blocks")
    return "{}, {} tokens a pass, {} blocks recomputed".format(*(str(ready[key]).lower() for key in keys))


def _lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]
