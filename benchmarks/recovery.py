"""Seconds without a finished step, where they go, and steps redone, for each fault.

    python -m benchmarks.recovery [CONTENDER ...] [--faults killed,lost,added,frozen] [--patience SECONDS]

Each contender trains with LoRA on two one-CPU nodes with Ray's default settings, and saves every 100 steps.
`tiny` and `plain`, an elastic Ray Train script, train a two-layer Llama. `135m` and `135m-4bit` train
SmolLM2-135M-Instruct, which must be in the hub's cache.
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
    "killed": (lambda nodes: nodes.workers()[-1].kill(), 2),
    "lost": (Nodes.lose, 1),
    "added": (Nodes.add, 2),
    "frozen": (lambda nodes: nodes.workers()[-1].suspend(), 2),
}
REAL = ["model.name=HuggingFaceTB/SmolLM2-135M-Instruct"]
SETTINGS = {"tiny": [], "135m": REAL, "135m-4bit": [*REAL, "lora.quantize_base=nf4"]}


def phases(driver, since, until):
    """Between those two times. A run that keeps no events has none to show."""
    ready = [event for event in driver.events("workers") if since < event["time"] <= until]
    if not ready:
        return ""
    placing_s, loading_s, loaded = (ready[-1][key] for key in ("placing_s", "loading_s", "time"))
    before_s = loaded - loading_s - placing_s - since
    parts = {
        "until the order": before_s,
        "placing": placing_s,
        "loading": loading_s,
        "first step": until - loaded,
    }
    return ", ".join(f"{seconds:.1f} {part}" for part, seconds in parts.items())


def cost(driver, steps, nodes, name, every, patience_s):
    """The longest pause between steps after the fault, and how far back the run went in it."""
    (fault, workers), resumed = FAULTS[name], steps.all()[-1]
    halfway = steps.wait_for(
        lambda step: step["time"] > resumed["time"] and step["step"] % every == every // 2, patience_s
    )
    if not halfway:
        return "not tried: the run had not recovered from the fault before"
    began, groups = time.time(), len(driver.events("workers"))
    fault(nodes)

    def is_after(step):
        restarts = [event for event in driver.events("workers")[groups:] if event["time"] < step["time"]]
        return step["time"] > began + 2 and step["workers"] == workers and (restarts or not groups)

    if not steps.wait_for(is_after, patience_s):
        return f"over {patience_s:g} s"
    pairs = itertools.pairwise(step for step in steps.all() if step["time"] >= halfway["time"])
    before, after = max(pairs, key=lambda pair: pair[1]["time"] - pair[0]["time"])
    redone = before["step"] + 1 - after["step"]
    pause_s, since_s = after["time"] - before["time"], after["time"] - began
    where = phases(driver, before["time"], after["time"])
    return f"{pause_s:.1f} s, {redone} steps redone ({since_s:.0f} s after the event)  {where}"


def start(contender, folder, environment):
    if contender == "plain":
        command = [
            sys.executable,
            "-m",
            "benchmarks.plain_ray_train",
            folder / "model",
            folder / "train.jsonl",
        ]
        return Driver(folder / "plain", [*command, folder / "plain", str(SAVE_EVERY)], environment)
    settings = [*endless_run(folder, contender), f"checkpoint.every_steps={SAVE_EVERY}", *SETTINGS[contender]]
    return rayft_train(folder / "runs" / contender, settings, environment)


def costs(contender, folder, faults, patience_s):
    every = 1 if SETTINGS.get(contender) else SAVE_EVERY  # the real model would take minutes to get halfway
    with Nodes(2) as nodes, start(contender, folder, nodes.environment) as driver:
        steps, began = Steps(driver), time.time()
        assert steps.wait_for(lambda step: step["workers"] == 2, 240), driver.output()
        first = steps.all()[0]["time"]
        yield "start", f"{first - began:.1f} s after the command  {phases(driver, began, first)}"
        for name in faults:
            yield name, cost(driver, steps, nodes, name, every, patience_s)
            assert driver.process.poll() is None, driver.output()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contenders", nargs="*", default=[*SETTINGS, "plain"])
    parser.add_argument("--faults", default=",".join(FAULTS))
    parser.add_argument("--patience", type=float, default=100)
    options = parser.parse_args()
    with workplace() as folder:
        for contender in options.contenders:
            for fault, result in costs(contender, folder, options.faults.split(","), options.patience):
                print(f"{contender:<10}{fault:<8}{result}", flush=True)


if __name__ == "__main__":
    main()
