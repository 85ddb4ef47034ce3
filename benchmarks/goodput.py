"""Useful steps under one fault a minute, as a share of an undisturbed run's.

    python -m benchmarks.goodput [--model tiny] [--minutes 10] [--calm-minutes 3] [--storage FOLDER]

A two-layer Llama trains on random tokens, or SmolLM2-135M on the example tickets, on two one-CPU nodes. The
four kinds of fault take turns. A lost or drained node is replaced at once, as an autoscaler would in time.
A worker is frozen by SIGSTOP, which its node can see. A deadlock takes at least 5 s longer to notice.

It reports two shares. Goodput, as in `rayft status`, is the time spent in steps that stand. Useful work also
counts the missing node's work as lost, which here is half of the cluster's. One worker is faster than two for
the small model, so in that share no step counts for more than an undisturbed step's time.

`--storage` names a new folder that keeps both runs, for `benchmarks.promise` to draw.
"""

import argparse
import itertools
import random
import time
from pathlib import Path

from benchmarks.disturbance import MODELS, endless_run, workplace
from tests.support.clusters import Nodes, rayft_train

TICKETS = Path(__file__).parents[1] / "examples" / "tickets" / "train.jsonl"
FAULTS = {
    "worker killed": lambda nodes: nodes.workers()[-1].kill(),
    "node lost": lambda nodes: (nodes.lose(), nodes.add()),
    "worker frozen": lambda nodes: nodes.workers()[-1].suspend(),
    "node drained": lambda nodes: (nodes.drain(), nodes.add()),
}


def schedule(minutes):
    generator, kinds = random.Random(0), itertools.cycle(FAULTS)
    return [(60 * minute + generator.uniform(15, 25), next(kinds)) for minute in range(minutes)]


def observe(folder, run, model, seconds, faults):
    """The steps that stand, from the first until `seconds` after it, and the run's events."""
    settings = [*endless_run(folder, run.name, model), f"storage={run.parent}"]
    settings += [f"data.train={TICKETS}"] * (model != "tiny")
    with Nodes(2) as nodes, rayft_train(run, settings, nodes.environment) as driver:
        began = driver.wait_until(driver.steps, "the first step")[0]["time"]
        for when, kind in faults:
            time.sleep(max(0, began + when - time.time()))
            driver.wait_until(nodes.workers, "workers to disturb")
            FAULTS[kind](nodes)
        time.sleep(max(0, began + seconds - time.time()))
        # The step that is under way, or the restart, counts too.
        driver.wait_until(lambda: any(step["time"] > began + seconds for step in driver.steps()), "a step")
        return driver.steps(), driver.events()


def span_s(steps):
    return steps[-1]["time"] - steps[0]["time"]


def credit(step, step_s):
    return step_s if step["workers"] == 2 else min(step_s, step["step_s"])


def report_shares(calm, disturbed, events):
    step_s, total_s = span_s(calm) / (len(calm) - 1), span_s(disturbed)
    print(f"Undisturbed: {step_s:.3f} s a step. Disturbed: {len(disturbed) - 1} steps in {total_s:.0f} s.")
    print(f"Goodput: {sum(step['step_s'] for step in disturbed[1:]) / total_s:.1%}")
    print(f"Useful work: {sum(credit(step, step_s) for step in disturbed[1:]) / total_s:.1%}")
    lost = dict.fromkeys(("restarts", "steps on one node", "slower steps on two"), 0.0)
    restarted = [event["time"] for event in events if event["event"] == "workers"]
    for before, step in itertools.pairwise(disturbed):
        cause = "steps on one node" if step["workers"] == 1 else "slower steps on two"
        if any(before["time"] < when <= step["time"] for when in restarted):
            cause = "restarts"
        lost[cause] += step["time"] - before["time"] - credit(step, step_s)
    for cause, seconds in lost.items():
        print(f"  lost to {cause}: {seconds:.0f} s ({seconds / total_s:.1%})")


def report_restarts(events):
    for event in (event for event in events if event["event"] in ("recovered", "resize")):
        cost = f"{event['seconds']:5.1f} s {event['steps_redone']:4} steps redone"
        print(f"{event['event']:<10}{cost}  {event['cause']}")
        print(" " * 12 + ", ".join(f"{seconds:.1f} {name}" for name, seconds in event["phases"].items()))


def report_agreement(calm, disturbed):
    pairs = list(zip(calm, disturbed, strict=False))
    print(f"Steps in both runs: {len(pairs)}")
    print(f"  batches that differ: {sum(a['batch_digest'] != b['batch_digest'] for a, b in pairs)}")
    print(f"  largest relative loss difference: {max(abs(b['loss'] / a['loss'] - 1) for a, b in pairs):.1e}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="tiny")
    parser.add_argument("--minutes", type=int, default=10)
    parser.add_argument("--calm-minutes", type=float, default=3)
    parser.add_argument("--storage", type=Path)
    options = parser.parse_args()
    with workplace() as folder:
        runs = (options.storage or folder / "runs").resolve()
        runs.mkdir(parents=True)  # runs that are already there would be continued
        calm, _ = observe(folder, runs / "calm", options.model, 60 * options.calm_minutes, [])
        disturbed, events = observe(
            folder, runs / "disturbed", options.model, 60 * options.minutes, schedule(options.minutes)
        )
    report_restarts(events)
    report_shares(calm, disturbed, events)
    report_agreement(calm, disturbed)


if __name__ == "__main__":
    main()
