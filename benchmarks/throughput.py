"""Tokens per second and peak memory of rayft, transformers' Trainer and TRL, on one device.

    python -m benchmarks.throughput --data gsm8k.jsonl [--case long] [--json results.jsonl]

Each contender trains the same weights on the same tokens in the same steps, in a process of its own. A short
sweep picks each peer's setting, and then they take turns. Only real tokens count, over the wall time after
the warm-up. rayft saves checkpoints as it does by default, and the peers save none.

TRL is no dependency of rayft. To include it:

    pip install --no-deps --target /tmp/peers trl
    export PYTHONPATH=/tmp/peers

On a machine that has only torch, transformers and PEFT, and no network:

    python -m benchmarks.throughput --data gsm8k.jsonl --save-examples examples.jsonl  # elsewhere
    python -m benchmarks.throughput --bare --random-weights --examples examples.jsonl
    python -m benchmarks.throughput --bare --case llama-8b

The cases `long` and `llama-8b` train on random ids, all of them targets, and need no data. The case `dpo`
takes preference pairs, counts the tokens of both sides, and includes the reference's passes in the time.
The cases `grpo` and `images` need TRL and no data, and count samples and examples.
"""

import argparse
import dataclasses
import importlib.util
import json
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks import workloads
from benchmarks.architectures import SMOLLM, SMOLLM_NAME, Architecture, architecture_of, flops_per_token
from benchmarks.contenders import public
from benchmarks.contenders.overrides import config_from
from benchmarks.contenders.process import all_or_exit, in_own_process
from benchmarks.contenders.settings import FLAGS, Setting, candidates
from benchmarks.contenders.trial import Failure, Result, Row, Trial, sequences, token_count
from benchmarks.throughput_table import PEERS, Record, summary
from benchmarks.workloads import CASES, Sizes

CONTENDERS = ("trainer", "rayft", "rayft-bare", "trl")  # those that are compared most run side by side
_SAVED_EXAMPLES = 1024


class Journal:
    """Keeps each record, and shows and stores it at once."""

    def __init__(self, path: Path | None) -> None:
        self.records: list[Record] = []
        self._path = path

    def add(self, record: Record) -> None:
        self.records.append(record)
        if self._path:
            with self._path.open("a") as file:
                file.write(json.dumps(record) + "\n")

    def note(self, kind: str, contender: str, outcome: Result | Failure, trial: Trial, **more: float) -> None:
        if isinstance(outcome, Result):
            more["tokens_per_s"] = outcome.tokens_per_s(trial)
        text = outcome.error if isinstance(outcome, Failure) else f"{more['tokens_per_s']:,.1f} tokens/s"
        print(f"{kind}: {contender} [{outcome.setting}]: {text}", file=sys.stderr, flush=True)
        self.add({"kind": kind, "contender": contender} | dataclasses.asdict(outcome) | more)


def main() -> None:
    options = _options()
    if options.save_examples:
        rows = workloads.tokenized(
            options.data, options.model, _SAVED_EXAMPLES, CASES[options.case].objective
        )
        workloads.write_examples(options.save_examples, rows)
        return
    case, journal = CASES[options.case], Journal(options.json)
    [machine] = all_or_exit("benchmarks.machine:describe", options.precision)
    on_cpu = machine["device"] == "cpu"
    sizes = _sizes(options, on_cpu)
    if case.objective == "grpo":
        from benchmarks import sums  # it needs more than PyTorch

        print(sums.compare(options.model, machine["precision"], sizes, options.set))
        return
    if case.objective == "images":
        from benchmarks import captions

        model = captions.SMOLVLM if options.model == SMOLLM_NAME else options.model
        print(captions.compare(model, machine["precision"], sizes, options.set))
        return
    absent = [name for name in options.contenders if name == "trl" and not importlib.util.find_spec("trl")]
    if absent:
        print("TRL is absent. --help says how to install it.", file=sys.stderr)
    with tempfile.TemporaryDirectory() as scratch:
        model = options.model
        if options.random_weights:
            model = _random_model(case.architecture, options.model_folder or Path(scratch))
        architecture = architecture_of(model)
        rows = _examples(options, sizes, architecture)
        steps = workloads.timed_steps(rows, sizes)
        trial = Trial(
            model, machine["precision"], case.lora, steps, sizes.warmup_steps, overrides=tuple(options.set)
        )
        if case.lora:
            trial = dataclasses.replace(trial, init_from=f"{scratch}/adapter")
            all_or_exit("benchmarks.contenders.peers:save_adapter", trial)
        journal.add(
            {
                "kind": "run",
                "case": options.case,
                "model": model,
                "machine": machine,
                "sizes": dataclasses.asdict(sizes),
                "overrides": options.set,
                "contenders": options.contenders,
                "absent": absent,
                "tokens": token_count(trial.timed_rows),
                "flops_per_token": flops_per_token(architecture, sequences(trial.timed_rows), case.lora),
            }
        )
        present = [name for name in options.contenders if name not in absent]
        short = dataclasses.replace(trial, steps=workloads.sweep_steps(rows, sizes))
        settings = {
            peer: options.peer_setting.get(peer)
            or _sweep(peer, short, sizes, on_cpu, options.compile, journal)
            for peer in PEERS
            if peer in present
        }
        running = [name for name in present if name not in PEERS or settings[name]]
        for number in range(sizes.rounds):
            for name in running[:: -1 if number % 2 else 1]:  # so that a drifting machine favours nobody
                _round(name, settings.get(name), trial, journal)
    print(summary(journal.records))
    succeeded = [one for one in journal.records if one["kind"] == "round" and "error" not in one]
    if len(succeeded) < sizes.rounds * len(present):
        sys.exit("Some rounds have no result: see the errors above.")


def _sweep(
    peer: str, trial: Trial, sizes: Sizes, on_cpu: bool, compiles: bool, journal: Journal
) -> Setting | None:
    lengths_vary = len({len(row["input_ids"]) for row in sequences(trial.timed_rows)}) > 1
    dividing = [n for n in sizes.micro_batches if sizes.batch_size % n == len(trial.steps[0]) % n == 0]
    settings = candidates(peer, dividing or [1], lengths_vary, on_cpu)
    if trial.is_dpo:  # DPOTrainer always pads
        settings = [one for one in settings if not (one.padding_free or one.packing)]
    if len(settings) == 1 and on_cpu and not compiles:
        return settings[0]
    speeds = {}
    for outcome in in_own_process("benchmarks.contenders.peers:sweep", peer, settings, trial, compiles):
        journal.note("sweep", peer, outcome, trial)
        if isinstance(outcome, Result):
            speeds[outcome.setting] = outcome.tokens_per_s(trial)
    return Setting.parse(max(speeds, key=speeds.__getitem__)) if speeds else None


def _round(name: str, setting: Setting | None, trial: Trial, journal: Journal) -> None:
    launched = time.time()
    if name == "rayft":
        outcome = public.train(trial)
    elif name == "rayft-bare":
        outcome, *_ = in_own_process("benchmarks.contenders.bare:train", trial)
    else:
        outcome, *_ = in_own_process("benchmarks.contenders.peers:train", name, setting, trial)
    startup = {"startup_s": outcome.began - launched} if isinstance(outcome, Result) else {}
    journal.note("round", name, outcome, trial, **startup)


def _random_model(architecture: Architecture, folder: Path) -> str:
    folder = folder.resolve()
    if not (folder / "config.json").exists():
        all_or_exit("benchmarks.random_weights:write_model", architecture, folder)
    elif architecture_of(str(folder)) != architecture:
        sys.exit(f"{folder} holds another model. Give --model-folder a new folder.")
    return str(folder)


def _examples(options: argparse.Namespace, sizes: Sizes, architecture: Architecture) -> list[Row]:
    count = sizes.batch_size * (sizes.warmup_steps + max(sizes.steps, sizes.sweep_steps))
    if sizes.length:
        return workloads.random_examples(count, sizes.length, architecture["vocab_size"])
    if options.examples:
        return workloads.read_examples(options.examples)
    return workloads.tokenized(options.data, options.model, count, CASES[options.case].objective)


def _sizes(options: argparse.Namespace, on_cpu: bool) -> Sizes:
    defaults = CASES[options.case].on_cpu if on_cpu else CASES[options.case].on_gpu
    if defaults is None:
        sys.exit(f"The case {options.case} needs a GPU.")
    given = {field.name: getattr(options, field.name) for field in dataclasses.fields(Sizes)}
    sizes = dataclasses.replace(defaults, **{key: value for key, value in given.items() if value is not None})
    for setting in options.peer_setting.values():
        if sizes.batch_size % setting.micro_batch:
            sys.exit(f"--peer-setting {setting} does not divide a batch of {sizes.batch_size}.")
    return sizes


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--case", choices=CASES, default="lora")
    add("--data", type=Path, help="rows to tokenize, such as GSM8K's question and answer")
    add("--examples", type=Path, help="what --save-examples wrote, in place of --data")
    add("--save-examples", type=Path, help=f"write the first {_SAVED_EXAMPLES} of --data tokenized, and exit")
    add("--model", default=SMOLLM_NAME, help="a hub id or folder of a Llama")
    add("--random-weights", action="store_true", help="build the case's model; llama-8b always does")
    add("--model-folder", type=Path, help="keep the random model here, or use the one that is here")
    add("--precision", choices=("fp32", "bf16"), help="by default what rayft's auto takes")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="a setting for rayft; may repeat")
    add("--contenders", type=lambda text: text.split(","), default=CONTENDERS, help=",".join(CONTENDERS))
    add("--bare", action="store_true", help="leave out the public command, which needs Ray and MLflow")
    add(
        "--peer-setting",
        action="append",
        default=[],
        metavar="[PEER:]micro-batch=N[,FLAG...]",
        help=f"skip the sweep, for one peer or both. Flags: {', '.join(FLAGS)}",
    )
    add("--compile", action="store_true", help="the sweep also tries each peer's best with torch_compile")
    add("--json", type=Path, help="append each result to this file as it comes, a JSON object a line")
    add = parser.add_argument_group("sizes, whose defaults depend on the case and the device").add_argument
    count = _at_least(1)
    add("--batch-size", type=count)
    add("--steps", type=count, help="timed steps in a round")
    add("--rounds", type=count)
    add("--warmup-steps", type=_at_least(0))
    add("--warmup-tokens", type=_at_least(0), help="cut the sweep's warm-up to this; 0 leaves it whole")
    add("--micro-batches", type=lambda text: tuple(map(count, text.split(","))), help="to sweep, as 1,2,4")
    add("--sweep-examples", type=count, help="examples in a step of the sweep")
    add("--sweep-steps", type=count)
    add("--length", type=_at_least(2), help="train on random ids, this many in an example")
    options = parser.parse_args()
    try:
        _settle(options)
    except ValueError as error:
        parser.error(str(error))
    return options


def _settle(options: argparse.Namespace) -> None:
    case = CASES[options.case]
    if unknown := set(options.contenders) - set(CONTENDERS):
        raise ValueError(f"--contenders: {min(unknown)} is none of {','.join(CONTENDERS)}")
    if options.save_examples and not options.data:
        raise ValueError("--save-examples needs --data")
    has_own_data = case.on_gpu.length or case.objective in ("grpo", "images")
    if not (options.data or options.examples or options.length or has_own_data):
        raise ValueError(f"the case {options.case} needs --data or --examples")
    for path in (options.data, options.examples):
        if path and not path.exists():
            raise ValueError(f"there is no {path}")
    config_from(options.set)
    options.contenders = [name for name in options.contenders if not (options.bare and name == "rayft")]
    if case.objective == "dpo":
        options.contenders = [name for name in options.contenders if name in ("rayft", "trl")]
    options.random_weights |= bool(options.model_folder) or case.architecture != SMOLLM
    chosen: dict[str, Setting] = {}
    for text in options.peer_setting:
        peer, _, rest = text.rpartition(":")
        if peer and peer not in PEERS:
            raise ValueError(f"--peer-setting: {peer} is none of {','.join(PEERS)}")
        chosen |= dict.fromkeys([peer] if peer else PEERS, Setting.parse(rest))
    if "trainer" in chosen and chosen["trainer"].packing:
        raise ValueError("--peer-setting: only TRL packs. Write trl: before that setting.")
    options.peer_setting = chosen


def _at_least(least: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"{text} is below {least}")
        return int(text)

    return number


if __name__ == "__main__":
    main()
