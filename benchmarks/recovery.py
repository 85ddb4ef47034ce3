"""Seconds without a finished step, and steps redone, for each fault: rayft beside plain Ray Train.

    python -m benchmarks.recovery [--patience SECONDS] [--only rayft|plain] [--verbose]

Both train the same tiny Llama on two one-CPU nodes with Ray's default settings, and save equally often.
"""

import argparse
import itertools
import sys
import time

from benchmarks.disturbance import Steps, endless_run, workplace
from tests.support.clusters import Driver, Nodes, rayft_train

SAVE_EVERY = 100
# The fault, and the workers that the run has once it is over. A frozen worker goes last: it may never be.
FAULTS = {
    "worker killed": (lambda nodes: nodes.workers()[-1].kill(), 2),
    "node lost": (Nodes.lose, 1),
    "node added": (Nodes.add, 2),
    "worker frozen": (lambda nodes: nodes.workers()[-1].suspend(), 2),
}


def cost(steps, nodes, fault, workers, patience_s):
    """The longest pause between steps after the fault, and how far back the run went in it."""
    resumed = steps.all()[-1]
    halfway = steps.wait_for(
        lambda step: (
            step["time"] > resumed["time"]
            and step["step"] > SAVE_EVERY
            and step["step"] % SAVE_EVERY == SAVE_EVERY // 2
        ),
        patience_s,
    )
    if not halfway:
        return "not tried: the run had not recovered from the fault before"
    began = time.time()
    fault(nodes)
    if not steps.wait_for(lambda step: step["time"] > began + 2 and step["workers"] == workers, patience_s):
        return f"over {patience_s:g} s"
    pairs = itertools.pairwise(step for step in steps.all() if step["time"] >= halfway["time"])
    before, after = max(pairs, key=lambda pair: pair[1]["time"] - pair[0]["time"])
    redone = before["step"] + 1 - after["step"]
    pause_s, since_s = after["time"] - before["time"], after["time"] - began
    return f"{pause_s:.1f} s, {redone} steps redone ({since_s:.0f} s after the event)"


def costs(start, patience_s, verbose):
    with Nodes(2) as nodes, start(nodes.environment) as driver:
        steps, began = Steps(driver), time.time()
        assert steps.wait_for(lambda step: step["workers"] == 2, 240), driver.output()
        yield "first step", f"{steps.all()[0]['time'] - began:.1f} s after the command"
        for name, (fault, workers) in FAULTS.items():
            yield name, cost(steps, nodes, fault, workers, patience_s)
            assert driver.process.poll() is None, driver.output()
        if verbose:
            print(driver.output(), file=sys.stderr)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--patience", type=float, default=100)
    parser.add_argument("--only", choices=("rayft", "plain"))
    parser.add_argument("--verbose", action="store_true", help="also print what each run printed")
    options = parser.parse_args()
    with workplace() as folder:
        settings = [*endless_run(folder, "rayft"), f"checkpoint.every_steps={SAVE_EVERY}"]
        plain = [sys.executable, "-m", "benchmarks.plain_ray_train", folder / "model", folder / "train.jsonl"]
        plain += [folder / "plain", str(SAVE_EVERY)]
        contenders = {
            "rayft": lambda environment: rayft_train(folder / "runs" / "rayft", settings, environment),
            "plain": lambda environment: Driver(folder / "plain", plain, environment),
        }
        for contender in [options.only] if options.only else contenders:
            for fault, result in costs(contenders[contender], options.patience, options.verbose):
                print(f"{contender:<7}{fault:<15}{result}", flush=True)


if __name__ == "__main__":
    main()
