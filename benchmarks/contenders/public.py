"""rayft as people run it: `rayft train`, with Ray, the data pipeline and MLflow."""

import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.contenders.process import environment, failure_text, rayft_command
from benchmarks.contenders.trial import Failure, Result, Trial


def train(trial: Trial) -> Result | Failure:
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "train.jsonl")
        data.write_text("".join(json.dumps(row) + "\n" for row in trial.rows))
        settings = ["name=trial", f"data.train={data}", *trial.rayft_settings(f"{folder}/runs")]
        done = subprocess.run(
            [rayft_command(), "train", *settings],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env=environment(),
        )
        if done.returncode:
            return Failure("", failure_text(done.returncode, done.stdout))
        steps, events = (
            _lines(Path(folder, "runs/trial", f"{name}.jsonl")) for name in ("metrics", "events")
        )
    if [step["tokens"] for step in steps] != [sum(len(row["input_ids"]) for row in s) for s in trial.steps]:
        return Failure("", "It trained on other tokens than the trial's.")
    return Result(
        setting=choices([event for event in events if event["event"] == "workers"][-1]),
        began=steps[0]["time"] - steps[0]["step_s"],
        step_ends=[step["time"] for step in steps],
        losses=[step["loss"] for step in steps],
        peak_memory_bytes=max(step["peak_memory_bytes"] for step in steps),
    )


def choices(ready: dict[str, Any]) -> str:
    """What `auto` chose."""
    keys = ("precision", "micro_batch_tokens", "recomputed_blocks")
    return "{}, {} tokens a pass, {} blocks recomputed".format(*(str(ready[key]).lower() for key in keys))


def _lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]
