"""The throughput benchmark's case `grpo`: samples per second on the sums of jobs/llama_grpo.py.

The learning rate is zero, so that both trainers sample from the same model throughout. A short sweep
picks TRL's samples in a pass, and then its way of sampling.
"""

import dataclasses
import importlib.util
import random
import statistics
import sys

from benchmarks.contenders import public
from benchmarks.contenders.process import all_or_exit
from benchmarks.contenders.trial import Failure, Result, Trial
from benchmarks.workloads import Sizes, batches
from jobs.llama_grpo import MAX_TOKENS, SUMS, right_sum

PER_PROMPT = 8


def never_equal(completions, completion_ids, total, **_):
    """The same reward but for a trifle, so that every sample has a gradient and none is skipped."""
    return [reward + 1e-6 * at for at, reward in enumerate(right_sum(completions, completion_ids, total))]


def compare(model: str, precision: str, sizes: Sizes, overrides: list[str]) -> str:
    if not importlib.util.find_spec("trl"):
        sys.exit("TRL is absent. --help says how to install it.")
    rows = random.Random(0).sample(SUMS, len(SUMS))
    steps = batches(rows, sizes.batch_size, sizes.warmup_steps + sizes.steps)
    trial = Trial(model, precision, True, steps, sizes.warmup_steps, lr=0.0)
    short = dataclasses.replace(trial, steps=steps[: sizes.warmup_steps + sizes.sweep_steps])

    def by_trl(trial: Trial, continuous: bool, *micro_batches: int) -> list[Result]:
        return all_or_exit("benchmarks.contenders.grpo:train", trial, list(micro_batches), continuous)

    def by_rayft(reward: str) -> Result:
        own = f"rewards=[{reward}]", f"sampling.per_prompt={PER_PROMPT}", f"sampling.max_tokens={MAX_TOKENS}"
        outcome = public.train(dataclasses.replace(trial, overrides=(*own, *overrides)))
        return sys.exit(outcome.error) if isinstance(outcome, Failure) else outcome

    swept = zip(sizes.micro_batches, by_trl(short, False, *sizes.micro_batches), strict=True)
    speeds = {(False, size): _speed(one, short) for size, one in swept}
    size = max(speeds, key=speeds.__getitem__)[1]
    speeds[True, size] = _speed(by_trl(short, True, size)[0], short)
    print(f"sweep, samples/s by continuous batching and micro-batch: {speeds}", file=sys.stderr, flush=True)
    best = max(speeds, key=speeds.__getitem__)
    sampler = "continuous batching" if best[0] else "`generate`"
    contenders = {
        f"`GRPOTrainer`, {sampler}, {size} samples a pass": lambda: by_trl(trial, *best)[0],
        "`rayft train`": lambda: by_rayft(f"{__file__}:right_sum"),
        "The same, skipping no sample": lambda: by_rayft(f"{__file__}:never_equal"),
    }
    results: dict[str, list[Result]] = {name: [] for name in contenders}
    for number in range(sizes.rounds):
        for name in list(contenders)[:: -1 if number % 2 else 1]:  # so that a drifting machine favours nobody
            results[name].append(contenders[name]())
            print(
                f"round: {name}: {_speed(results[name][-1], trial):.2f} samples/s",
                file=sys.stderr,
                flush=True,
            )
    return _table(results, trial)


def _speed(result: Result, trial: Trial) -> float:
    return len(trial.timed_rows) * PER_PROMPT / result.timed_s(trial)


def _table(results: dict[str, list[Result]], trial: Trial) -> str:
    speeds = {name: [_speed(one, trial) for one in rounds] for name, rounds in results.items()}
    peer = statistics.median(next(iter(speeds.values())))
    titles = "Samples/s | Range | Against TRL | Peak memory, GiB | Tokens in a sample | Skipped"
    lines = [f"| | {titles} |", "|" + " --- |" * 7]
    for name, each in speeds.items():
        median, memory = statistics.median(each), max(one.peak_memory_bytes for one in results[name]) / 2**30
        steps = [step for one in results[name] for step in one.logged[trial.warmup_steps :]]
        length, skipped = (
            statistics.mean(step.get(key, 0) for step in steps)
            for key in ("completions/mean_length", "frac_skipped")
        )
        speed = f"{median:.2f} | {min(each):.2f}-{max(each):.2f} | {median / peer:.2f}"
        lines.append(f"| {name} | {speed} | {memory:.2f} | {length:.1f} | {skipped:.0%} |")
    return "\n".join(lines)
