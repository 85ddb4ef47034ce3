"""How the cost of `rayft status` depends on a run's age, on generated logs: python benchmarks/status.py"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

STEPS_PER_SAVE = 100
STEP = {"epoch": 0, "grad_norm": 0.71, "lr": 2e-4, "examples": 32, "tokens": 30_000, "target_tokens": 9000}
STEP |= {"tokens_per_s": 15e3, "step_s": 2.0, "data_wait_s": 0.001, "workers": 8, "batch_digest": "ab" * 8}
AS_THE_DRIVER = """
import sys
from rayft.storage.location import open_folder
from rayft.tracking.log.runlog import RunLog
log = RunLog(open_folder(sys.argv[1]))
log.take_over()
log.close()
"""


def write_logs(folder: Path, steps: int) -> None:
    with (folder / "metrics.jsonl").open("w") as metrics, (folder / "events.jsonl").open("w") as events:
        print(json.dumps({"event": "start", "time": 0, "step": 0, "total_steps": 2 * steps}), file=events)
        for step in range(1, steps + 1):
            print(json.dumps({"step": step, "time": 2.0 * step, "loss": step**-0.1, **STEP}), file=metrics)
            if step % STEPS_PER_SAVE == 0:
                removal = {"event": "checkpoint_removed", "step": step - 2 * STEPS_PER_SAVE}
                for event in ({"event": "save", "step": step, "uri": "generated"}, removal):
                    print(json.dumps({**event, "time": 2.0 * step}), file=events)


def cost_of_status(folder: Path) -> str:
    began = time.monotonic()
    command = [sys.executable, "-c", "from rayft.cli.app import main; main()", "status", str(folder)]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    assert status == 0
    return f"{time.monotonic() - began:.1f} s, {usage.ru_maxrss / 1000:.0f} MB"


if __name__ == "__main__":
    for steps in (10_000, 1_000_000):
        with tempfile.TemporaryDirectory() as name:
            write_logs(Path(name), steps)
            without = cost_of_status(Path(name))
            subprocess.run([sys.executable, "-c", AS_THE_DRIVER, name], check=True)
            print(f"{steps:>9,} steps: {cost_of_status(Path(name))}; without digest.json {without}")
