"""The throughput benchmark's case `images`: examples per second on generated pictures and their captions.

Each picture is another, and is one tile for both trainers. Both tune the same adapter, on the language
model alone, with the same targets. So their losses must agree, or the benchmark fails. TRL can neither pack
images nor leave out their padding, so it sorts them by length.
"""

import dataclasses
import importlib.util
import random
import statistics
import sys
import tempfile
from pathlib import Path

from PIL import Image, ImageDraw

from benchmarks.contenders import public
from benchmarks.contenders.process import all_or_exit
from benchmarks.contenders.trial import Failure, Result, Row, Trial
from benchmarks.workloads import Sizes, batches

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SIDE = 512
_COLOURS = ("red", "green", "blue", "yellow", "purple", "black")
_SHAPES = {"triangle": 3, "square": 4, "hexagon": 6}
_TOLERANCES = {"fp32": 1e-4, "bf16": 2e-2}  # of a step's loss, relative


def captioned(path: Path, draw: random.Random) -> Row:
    """A sentence for each shape. Their number is log-normal, with a median of 12."""
    picture, sentences = Image.new("RGB", (SIDE, SIDE), "white"), []
    for _ in range(round(12 * draw.lognormvariate(0, 0.5)) + 1):
        colour, shape = draw.choice(_COLOURS), draw.choice(list(_SHAPES))
        x, y = draw.randrange(SIDE), draw.randrange(SIDE)
        ImageDraw.Draw(picture).regular_polygon((x, y, 30), _SHAPES[shape], fill=colour)
        corner = f"{'upper' if y < SIDE / 2 else 'lower'} {'left' if x < SIDE / 2 else 'right'}"
        sentences.append(f"There is a {colour} {shape} in the {corner}.")
    picture.save(path)
    question = [{"type": "image"}, {"type": "text", "text": "Describe the picture."}]
    answer = [{"type": "text", "text": " ".join(sentences)}]
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return {"images": [str(path)], "messages": messages}


def compare(model: str, precision: str, sizes: Sizes, overrides: list[str]) -> str:
    if not importlib.util.find_spec("trl"):
        sys.exit("TRL is absent. --help says how to install it.")
    count, draw = sizes.warmup_steps + sizes.steps, random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        rows = [captioned(Path(folder, f"{at}.jpg"), draw) for at in range(sizes.batch_size * count)]
        own = f"model.max_image_pixels={SIDE**2}", *overrides
        steps = batches(rows, sizes.batch_size, count)
        trial = Trial(
            model, precision, True, steps, sizes.warmup_steps, init_from=f"{folder}/adapter", overrides=own
        )
        all_or_exit("benchmarks.contenders.images:save_adapter", trial)
        results = _rounds(trial, sizes)
    theirs, ours = (rounds[-1].losses for rounds in results.values())
    apart = max(abs(one / other - 1) for one, other in zip(ours, theirs, strict=True))
    table = f"{_table(results, trial)}\n\nThe steps' losses differ by at most {apart:.1e}, relative."
    if apart > _TOLERANCES[precision]:
        sys.exit(f"{table} So the two did other work: {theirs} against {ours}.")
    return table


def _rounds(trial: Trial, sizes: Sizes) -> dict[str, list[Result]]:
    def by_trl(trial: Trial, *micro_batches: int) -> list[Result]:
        return all_or_exit("benchmarks.contenders.images:train", trial, list(micro_batches))

    def by_rayft() -> Result:
        outcome = public.train(trial)
        return sys.exit(outcome.error) if isinstance(outcome, Failure) else outcome

    best, *others = sizes.micro_batches
    if others:
        short = dataclasses.replace(trial, steps=trial.steps[: sizes.warmup_steps + sizes.sweep_steps])
        swept = zip(sizes.micro_batches, by_trl(short, *sizes.micro_batches), strict=True)
        speeds = {size: _speed(one, short) for size, one in swept}
        print(f"sweep, examples/s by micro-batch: {speeds}", file=sys.stderr, flush=True)
        best = max(speeds, key=speeds.__getitem__)
    contenders = {f"`SFTTrainer`, {best} a pass": lambda: by_trl(trial, best)[0], "`rayft train`": by_rayft}
    results: dict[str, list[Result]] = {name: [] for name in contenders}
    for number in range(sizes.rounds):
        for name in list(contenders)[:: -1 if number % 2 else 1]:  # so that a drifting machine favours nobody
            results[name].append(result := contenders[name]())
            print(f"round: {name}: {_speed(result, trial):.3f} examples/s", file=sys.stderr, flush=True)
    return results


def _speed(result: Result, trial: Trial) -> float:
    return len(trial.timed_rows) / result.timed_s(trial)


def _table(results: dict[str, list[Result]], trial: Trial) -> str:
    """The last two columns show that both did the same work."""
    speeds = {name: [_speed(one, trial) for one in rounds] for name, rounds in results.items()}
    peer = statistics.median(next(iter(speeds.values())))
    titles = "Examples/s | Range | Against TRL | Peak memory, GiB | Tokens in an example | Last loss"
    lines = [f"| | {titles} |", "|" + " --- |" * 7]
    for name, each in speeds.items():
        median, last = statistics.median(each), results[name][-1]
        memory = max(one.peak_memory_bytes for one in results[name]) / 2**30
        tokens = sum(step["tokens"] for step in last.logged[trial.warmup_steps :]) / len(trial.timed_rows)
        speed = f"{median:.3f} | {min(each):.3f}-{max(each):.3f} | {median / peer:.2f}"
        lines.append(f"| {name} | {speed} | {memory:.2f} | {tokens:.1f} | {last.losses[-1]:.4f} |")
    return "\n".join(lines)
