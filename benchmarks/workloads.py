"""The throughput benchmark's cases, and the examples in their steps."""

import dataclasses
import itertools
import json
import random
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks.architectures import LLAMA_8B, SMOLLM, Architecture
from benchmarks.contenders.process import rayft_command
from benchmarks.contenders.trial import Row, token_count
from rayft.batch import IGNORED


@dataclass(frozen=True)
class Sizes:
    """Each field is also an option of the benchmark."""

    batch_size: int
    steps: int
    rounds: int
    warmup_steps: int
    warmup_tokens: int  # in the sweep, a warm-up's examples are cut to this many; 0 leaves them whole
    micro_batches: tuple[int, ...]
    sweep_examples: int
    sweep_steps: int
    length: int = 0  # 0 takes the examples as they are


@dataclass(frozen=True)
class Case:
    architecture: Architecture
    lora: bool
    on_cpu: Sizes | None
    on_gpu: Sizes
    objective: str = "sft"


_CPU = Sizes(
    batch_size=16,
    steps=1,
    rounds=3,
    warmup_steps=1,
    warmup_tokens=8,
    micro_batches=(1, 2, 4, 8),
    sweep_examples=8,
    sweep_steps=1,
)
_GPU = Sizes(
    batch_size=16,
    steps=20,
    rounds=3,
    warmup_steps=3,
    warmup_tokens=0,
    micro_batches=(8, 16),
    sweep_examples=16,
    sweep_steps=4,
)
_changed = dataclasses.replace
CASES = {
    "lora": Case(SMOLLM, True, _changed(_CPU, steps=2), _GPU),
    "full": Case(SMOLLM, False, _changed(_CPU, batch_size=8, rounds=2), _GPU),
    # Without warm-up, since rayft computes the reference for all steps at once.
    "dpo": Case(
        SMOLLM,
        True,
        _changed(_CPU, steps=3, rounds=2, warmup_steps=0, micro_batches=(2, 4, 8)),
        _changed(_GPU, steps=60, warmup_steps=0),
        "dpo",
    ),
    "grpo": Case(
        SMOLLM,
        True,
        _changed(_CPU, batch_size=4, steps=4, rounds=2, micro_batches=(4, 8, 16, 32)),
        _changed(_GPU, micro_batches=(64, 128)),
        "grpo",
    ),
    "images": Case(
        SMOLLM,  # its language model's
        True,
        _changed(_CPU, batch_size=4, steps=2, rounds=2, micro_batches=(1, 2, 4)),
        _changed(_GPU, batch_size=32, micro_batches=(8, 16, 32)),
        "images",
    ),
    "long": Case(
        SMOLLM,
        True,
        _changed(_CPU, length=2048, batch_size=1, rounds=2),
        _changed(_GPU, length=2048, batch_size=8, steps=10, micro_batches=(2, 4, 8)),
    ),
    "llama-8b": Case(
        LLAMA_8B,
        True,
        None,
        _changed(
            _GPU,
            length=4096,
            batch_size=8,
            steps=3,
            rounds=1,
            warmup_steps=1,
            micro_batches=(1, 2),
            sweep_examples=2,
            sweep_steps=1,
        ),
    ),
}


def tokenized(data: Path, model: str, count: int, objective: str = "sft") -> list[Row]:
    """The first examples, with the ids and labels that rayft would train on."""
    settings = [f"model.name={model}", f"data.train={data}", f"objective.name={objective}"]
    command = [rayft_command(), "data", "preview", "--json", "--rows", str(count), *settings]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return _rows(done.stdout)


def read_examples(path: Path) -> list[Row]:
    return _rows(path.read_text())


def write_examples(path: Path, rows: list[Row]) -> None:
    path.write_text("".join(json.dumps(row, separators=(",", ":")) + "\n" for row in rows))


def random_examples(count: int, length: int, vocabulary: int) -> list[Row]:
    generator = random.Random(0)
    documents = (generator.choices(range(vocabulary), k=length) for _ in range(count))
    return [{"input_ids": ids, "labels": ids} for ids in documents]


def chat_like_examples(count: int, longest: int, vocabulary: int) -> list[Row]:
    """Log-normal lengths, whose median is 0.3 of the longest, and a prompt that carries no loss."""
    generator, rows = random.Random(1), []
    for row in random_examples(count, longest, vocabulary):
        ids = row["input_ids"][: max(2, int(0.3 * longest * generator.lognormvariate(0, 0.8)))]
        prompt = generator.randint(1, 2 * len(ids) // 3)
        rows.append({"input_ids": ids, "labels": [IGNORED] * prompt + ids[prompt:]})
    return rows


def batches(rows: list[Row], batch_size: int, count: int) -> list[list[Row]]:
    """In file order, starting over if the rows run out."""
    endless = itertools.cycle(rows)
    return [list(itertools.islice(endless, batch_size)) for _ in range(count)]


def shortened(step: list[Row], tokens: int) -> list[Row]:
    """The examples' ends, since that is where the targets are."""
    return [{key: values[-tokens:] for key, values in row.items()} for row in step]


def timed_steps(rows: list[Row], sizes: Sizes) -> list[list[Row]]:
    """The warm-up and then the timed steps. The timed ones have the file's first examples."""
    steps = batches(rows, sizes.batch_size, sizes.steps + sizes.warmup_steps)
    return steps[sizes.steps :] + steps[: sizes.steps]


def sweep_steps(rows: list[Row], sizes: Sizes) -> list[list[Row]]:
    """Each step's examples of middle length, which need about as much padding as a sorted step's do."""
    count = min(sizes.sweep_examples, sizes.batch_size)
    first = (sizes.batch_size - count) // 2
    steps = [
        sorted(step, key=lambda row: token_count([row]))[first : first + count]
        for step in timed_steps(rows, dataclasses.replace(sizes, steps=sizes.sweep_steps))
    ]
    warmup = sizes.warmup_steps
    return [shortened(step, sizes.warmup_tokens) for step in steps[:warmup]] + steps[warmup:]


def _rows(text: str) -> list[Row]:
    kept = ("input_ids", "labels", "chosen", "rejected")
    return [{key: row[key] for key in kept if key in row} for row in map(json.loads, text.splitlines())]
