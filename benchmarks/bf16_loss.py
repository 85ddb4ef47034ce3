"""Whether rayft in bf16 reaches the evaluation loss that transformers' Trainer does, within 1%.

    python -m benchmarks.bf16_loss --data gsm8k.jsonl

Both start from one adapter and take the same steps, each in a process of its own. The examples after the
training ones are held out. The exit code is 1 if the losses differ by more than 1%. Trainer in fp32 shows
which of them is nearer the truth.
"""

import argparse
import dataclasses
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from benchmarks import workloads
from benchmarks.architectures import SMOLLM_NAME, Architecture, architecture_of, linear_shapes
from benchmarks.contenders.process import all_or_exit
from benchmarks.contenders.settings import Setting
from benchmarks.contenders.trial import LORA_ALPHA, LORA_R, Failure, Result, Trial

_TOLERANCE = 0.01


def main() -> None:
    options = _options()
    trained = options.steps * options.batch_size
    count = trained + options.eval_examples
    if options.examples:
        rows = workloads.read_examples(options.examples)
    else:
        rows = workloads.tokenized(options.data, options.model, count)
    if len(rows) < count:
        sys.exit(f"That takes {count} examples, and there are {len(rows)}.")
    with tempfile.TemporaryDirectory() as adapter:
        _write_adapter(architecture_of(options.model), Path(adapter))
        after = Trial(
            model=options.model,
            precision="bf16",
            lora=True,
            steps=workloads.batches(rows, options.batch_size, options.steps),
            lr=options.lr,
            init_from=adapter,
            eval_rows=tuple(rows[trained:count]),
            overrides=tuple(options.set),
        )
        # rayft evaluates only after a step, so the loss before training follows one that changes nothing.
        before = dataclasses.replace(after, lr=0.0, steps=[workloads.shortened(rows[:1], 8)])
        results = {}
        for name, precision in (("rayft-bare", "bf16"), ("trainer", "bf16"), ("trainer", "fp32")):
            trials = (dataclasses.replace(trial, precision=precision) for trial in (before, after))
            widened, *results[name, precision] = all_or_exit("benchmarks.bf16_loss:train", name, *trials)
            losses = " ".join(f"{loss:.4f}" for loss in results[name, precision][1].losses)
            print(f"Training losses of {name} in {precision}: {losses}", flush=True)
    if widened:
        print("This CPU has no bf16 instructions, so both widened matrix products to fp32 and rounded once.")
    print(f"\n{options.steps} steps of {options.batch_size} examples at a rate of {options.lr:g}.\n")
    print(f"| Loss on {options.eval_examples} held out | rayft-bare | Trainer | Difference | Trainer, fp32 |")
    print("|" + " --- |" * 5)
    differences = []
    for moment, ours, theirs, exact in zip(("Before", "After"), *results.values(), strict=True):
        differences.append(ours.eval_loss / theirs.eval_loss - 1)
        pair = f"{ours.eval_loss:.4f} | {theirs.eval_loss:.4f} | {differences[-1]:+.2%}"
        print(f"| {moment} | {pair} | {exact.eval_loss:.4f} |")
    if not all(abs(difference) <= _TOLERANCE for difference in differences):
        sys.exit(f"They differ by more than {_TOLERANCE:.0%}.")


def train(name: str, *trials: Trial) -> Iterator[bool | Result | Failure]:
    """Runs in the contender's process. It says first whether products are widened."""
    from benchmarks import machine
    from benchmarks.widened_bf16 import widen_products

    widens = machine.take_device().type == "cpu" and not machine.has_fast_bf16()
    if widens:
        widen_products()
    yield widens
    if name == "trainer":
        from benchmarks.contenders import peers

        yield from peers.train(name, Setting(), *trials)
    else:
        from benchmarks.contenders import bare

        yield from bare.train(*trials)


def _write_adapter(architecture: Architecture, folder: Path) -> None:
    """A is drawn as PEFT draws it. B is not zero, so that the first evaluation sees the adapters too."""
    generator, shapes, tensors = np.random.default_rng(0), linear_shapes(architecture), {}
    for layer in range(architecture["num_hidden_layers"]):
        for name, (outputs, inputs) in shapes.items():
            key, bound = f"base_model.model.model.layers.{layer}.{name}", inputs**-0.5
            tensors[f"{key}.lora_A.weight"] = generator.uniform(-bound, bound, (LORA_R, inputs))
            tensors[f"{key}.lora_B.weight"] = generator.normal(0, 0.002, (outputs, LORA_R))
    narrow = {key: tensor.astype(np.float32) for key, tensor in tensors.items()}
    save_file(narrow, folder / "adapter_model.safetensors", {"format": "pt"})
    settings = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": LORA_R, "lora_alpha": LORA_ALPHA}
    targets = [name.rpartition(".")[2] for name in shapes]
    (folder / "adapter_config.json").write_text(json.dumps(settings | {"target_modules": targets}))


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--data", type=Path, help="rows to tokenize, such as GSM8K's question and answer")
    source.add_argument("--examples", type=Path, help="what benchmarks.throughput --save-examples wrote")
    add = parser.add_argument
    add("--model", default=SMOLLM_NAME, help="a hub id or folder of a Llama")
    add("--steps", type=int, default=8)
    add("--batch-size", type=int, default=4)
    add("--eval-examples", type=int, default=32)
    add("--lr", type=float, default=1e-3)
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="a setting for rayft; may repeat")
    options = parser.parse_args()
    if min(options.steps, options.batch_size, options.eval_examples) < 1:
        parser.error("--steps, --batch-size and --eval-examples must be at least 1")
    return options


if __name__ == "__main__":
    main()
