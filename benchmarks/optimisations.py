"""What each optimisation is worth: the engine's speed without it, against its speed with all of them.

    python -m benchmarks.optimisations examples.jsonl

The examples come from `benchmarks.throughput --save-examples`. One process takes turns at every variant,
on the same step, with LoRA on one device.
"""

import argparse
import contextlib
import dataclasses
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np
import torch.distributed as dist

import rayft
from benchmarks import machine
from benchmarks.architectures import SMOLLM_NAME
from benchmarks.workloads import read_examples
from rayft.batch import RankBatch, Sequence
from rayft.engine.job import Job
from rayft.engine.learner import Learner
from rayft.engine.loading import load
from rayft.engine.ranks import Ranks
from rayft.memory.sizes import sizes_of
from rayft.models.forward import attention, cpu
from rayft.models.forward.gpu import compiled, flash

_UNFUSED = {"fused_blocks": False, "reuses_prefixes": False}
_PATHS = {
    "all of them": {},
    "without lanes": {},
    "... and without shared beginnings": {"reuses_prefixes": False},
    "... and without fused blocks": _UNFUSED,
    "... and without the loss on targets only": _UNFUSED | {"fused_head": False},
    "... and without packing": _UNFUSED | {"fused_head": False, "arrangement": "padded"},
}
_HALVED = "with passes half as large"
_SWITCHES = {
    "cpu": {
        "without widening bf16": (cpu, "cpu_is_faster_in_bf16", True),
    },
    "cuda": {
        "without compiling": (compiled, "is_worth_compiling", False),
        "without variable-length attention": (flash, "suits", False),
        "without cuDNN for round lengths": (attention, "_are_fixed_blocks", False),
    },
}


@contextlib.contextmanager
def variant(name: str, learner: Learner, in_lanes: bool) -> Iterator[None]:
    plan, switch = learner.plan, _SWITCHES[learner.placement.device.type].get(name)
    changes = (
        {"micro_batch_tokens": plan.micro_batch_tokens // 2} if name == _HALVED else _PATHS.get(name, {})
    )
    learner.follow(dataclasses.replace(plan, **changes), in_lanes and name not in list(_PATHS)[1:])
    with mock.patch.object(*switch[:2], return_value=switch[2]) if switch else contextlib.nullcontext():
        yield
    learner.follow(plan, in_lanes)


def tokens_per_s(learner: Learner, given: RankBatch) -> float:
    began = machine.now()
    learner.forward_backward(batch := learner.split(given))
    learner.optim_step(0.0, 0.0)
    return batch.tokens / (machine.now() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("examples", type=Path)
    parser.add_argument("--model", default=SMOLLM_NAME)
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    rows = read_examples(options.examples)[: options.batch_size]
    examples = [(Sequence(np.array(row["input_ids"]), np.array(row["labels"])),) for row in rows]
    batch = RankBatch(examples, list(range(len(rows))), len(rows))
    device = machine.take_device()
    backend = dist.get_default_backend_for_device(device)
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    config = rayft.Config(
        model=rayft.ModelConfig(name=options.model, precision=options.precision),
        data=rayft.DataConfig(train="unused"),
    )
    longest, ranks = max(len(row["input_ids"]) for row in rows), Ranks()
    with tempfile.TemporaryDirectory() as folder:
        learner = load(Job(config, folder, 1, longest, False, 0, "bare", (1,)), ranks)[0]
    tokens_per_s(learner, batch)
    speeds: dict[str, list[float]] = {name: [] for name in [*_PATHS, _HALVED, *_SWITCHES[device.type]]}
    for _ in range(options.rounds):
        for name, found in speeds.items():
            with variant(name, learner, sizes_of(learner.skeleton).suits_lanes):
                found.append(tokens_per_s(learner, batch))
    print("| Variant | Tokens/s | Min-max | Ratio |\n| --- | --- | --- | --- |")
    for name, found in speeds.items():
        median = statistics.median(found)
        ratio = median / statistics.median(speeds["all of them"])
        print(f"| {name} | {median:,.0f} | {min(found):,.0f}-{max(found):,.0f} | {ratio:.2f} |")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
