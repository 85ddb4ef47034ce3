"""What Ray and tracking add to a steady step: `rayft train` against the bare engine.

    python -m benchmarks.overhead examples.jsonl

The examples come from `benchmarks.throughput --save-examples`. Both train on the same steps at the same time,
in turns of two seconds, and each is charged for its own turns. `--control` runs the bare engine against
itself, which shows the method's error.
"""

import argparse
import itertools
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import psutil

from benchmarks import workloads
from benchmarks.architectures import SMOLLM_NAME
from benchmarks.contenders import public
from benchmarks.contenders.process import in_own_process
from benchmarks.contenders.trial import Failure, Result, Trial
from benchmarks.taking_turns import Program, take_turns

_WARMUP_STEPS = 2
_SAVES = "checkpoint.every_steps=3"  # the default goes by the clock, which runs on during the other's turns


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("examples", type=Path)
    parser.add_argument("--model", default=SMOLLM_NAME)
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--control", action="store_true")
    options = parser.parse_args()
    rows = workloads.read_examples(options.examples)
    steps = workloads.batches(rows, options.batch_size, _WARMUP_STEPS + options.steps + 1)
    trial = Trial(options.model, options.precision, True, steps, _WARMUP_STEPS, overrides=(_SAVES,))
    with ThreadPoolExecutor() as threads:
        program, outcome = _started(threads, _bare if options.control else public.train, trial)
        while not (options.control or outcome.done() or _has_a_worker(program)):
            time.sleep(0.2)  # so that the two reach each step together
        bare_program, bare_outcome = _started(threads, _bare, trial)
        take_turns([program, bare_program])
    seconds, bare_seconds = _step_seconds(program, outcome), _step_seconds(bare_program, bare_outcome)
    if outcome.result().setting != bare_outcome.result().setting:
        sys.exit("The two chose different settings: there is too little memory for both.")
    print("| Step | Seconds | Bare | Added |\n| --- | --- | --- | --- |")
    for step, (own, bare) in enumerate(zip(seconds, bare_seconds, strict=True), start=_WARMUP_STEPS + 1):
        print(f"| {step} | {own:.2f} | {bare:.2f} | {own / bare - 1:+.1%} |")
    added = [own / bare - 1 for own, bare in zip(seconds, bare_seconds, strict=True)]
    error = (
        f", with a standard error of {statistics.stdev(added) / len(added) ** 0.5:.1%}" if added[1:] else ""
    )
    print(f"\nIn all {sum(seconds) / sum(bare_seconds) - 1:+.1%}{error}.")
    print(f"The median step: {statistics.median(added):+.1%}.")


def _bare(trial: Trial) -> Result | Failure:
    outcome: Result | Failure
    outcome, *_ = in_own_process("benchmarks.contenders.bare:train", trial)
    return outcome


def _started(
    threads: ThreadPoolExecutor, train: Callable[[Trial], Result | Failure], trial: Trial
) -> tuple[Program, Future[Result | Failure]]:
    known = set(psutil.Process().children())
    outcome = threads.submit(train, trial)
    while not (new := set(psutil.Process().children()) - known):
        if outcome.done():
            sys.exit(f"It did not start: {outcome.result()}")
        time.sleep(0.05)
    return Program(new.pop()), outcome


def _has_a_worker(program: Program) -> bool:
    return any(map(public.is_worker, program.family()))


def _step_seconds(program: Program, outcome: Future[Result | Failure]) -> list[float]:
    if isinstance(result := outcome.result(), Failure):
        sys.exit(result.error)
    ends = result.step_ends[_WARMUP_STEPS - 1 : -1]  # during the last, the other may be shutting down
    return [program.seconds_between(*pair) for pair in itertools.pairwise(ends)]


if __name__ == "__main__":
    main()
