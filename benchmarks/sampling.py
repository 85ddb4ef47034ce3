"""The sampler's speed beside a padded `generate`, and the memory of `rayft generate --data` as a file grows.

  python -m benchmarks.sampling speed gsm8k.jsonl [--prompts 16] [--max-tokens 256] [--batches 1 4 16]
  python -m benchmarks.sampling memory [--rows 1000 10000]

Speed: both draw 8 samples for each question at temperature 1, from the same loaded model. `generate` gets the
prompts sorted by length. It runs with a static cache at each batch size, and with a dynamic one at the best
of those, and its best counts. Padding does not count as tokens. Neither is compiled. Each is warmed up on a
short prompt, which is when the sampler makes its one trial of the model.

Memory (Linux only): a tiny model answers generated rows, each with 10 kB in another column, on a local
cluster. The figures are peaks of proportional set size.
"""

import argparse
import contextlib
import itertools
import json
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import psutil
import torch
import transformers

from benchmarks.machine import DTYPES, describe, now, take_device
from benchmarks.merge_memory import MIB, make_run
from rayft.sampling.request import Request
from rayft.sampling.sampler import Sampler
from tests.support.hub_models import SMOLLM
from tests.support.tiny import SIZES

SAMPLES = 8


def by_the_sampler(sampler, prompts, max_tokens):
    requests = [
        Request(prompt, tuple(range(at * SAMPLES, (at + 1) * SAMPLES)), max_tokens)
        for at, prompt in enumerate(prompts)
    ]
    return sum(len(one.token_ids) for _, samples in sampler.sample(requests) for one in samples)


def by_generate(model, tokenizer, batch, cache, prompts, max_tokens):
    prompts, tokens, end = sorted(prompts, key=len), 0, tokenizer.eos_token_id
    torch.manual_seed(0)
    for start in range(0, len(prompts), batch):
        inputs = tokenizer.pad({"input_ids": prompts[start : start + batch]}, return_tensors="pt")
        output = model.generate(
            **inputs.to(model.device),
            do_sample=True,
            top_k=0,
            num_return_sequences=SAMPLES,
            max_new_tokens=max_tokens,
            eos_token_id=end,
            cache_implementation=cache,
            disable_compile=True,
        )
        for row in output[:, inputs["input_ids"].shape[1] :].tolist():
            tokens += row.index(end) + 1 if end in row else len(row)
    return tokens


def speed(arguments):
    machine = next(describe(arguments.precision))
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=DTYPES[machine["precision"]])
    model.to(take_device())
    with arguments.data.open() as file:
        questions = [json.loads(line)["question"] for line in itertools.islice(file, arguments.prompts)]
    chats = [[{"role": "user", "content": question}] for question in questions]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    print(f"{machine['name']}, {machine['precision']}\n| | Tokens | Seconds | Tokens/s |\n{'| --- ' * 4}|")

    def rate(name, function):
        function([prompts[0][-8:]], 2)  # to warm up
        began = now()
        tokens = function(prompts, arguments.max_tokens)
        seconds = now() - began
        print(f"| {name} | {tokens:,} | {seconds:.1f} | {tokens / seconds:.0f} |", flush=True)
        return tokens / seconds

    def rate_of_generate(batch, cache):
        name = f"`generate`, {batch * SAMPLES} at once, {cache} cache"
        return rate(name, partial(by_generate, model, tokenizer, batch, cache))

    sampler = Sampler(model, [tokenizer.eos_token_id], temperature=1.0)
    own = rate("rayft's sampler", partial(by_the_sampler, sampler))
    best, batch = max((rate_of_generate(batch, "static"), batch) for batch in arguments.batches)
    best = max(best, rate_of_generate(batch, "dynamic"))
    print(f"The sampler is {own / best:.2f} times as fast as the best `generate`.")


def peaks_of(command):
    """The most memory of the command itself, of its largest worker, and of all its processes together."""
    driver, peaks = psutil.Popen(command), [0, 0, 0]
    while driver.poll() is None:
        sizes, workers = {}, [0]
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in (driver, *driver.children(recursive=True)):
                with contextlib.suppress(psutil.Error):
                    sizes[process] = process.memory_full_info().pss
                    workers += [sizes[process]] * ("MapWorker" in " ".join(process.cmdline()))
        peaks = list(map(max, peaks, (sizes.get(driver, 0), max(workers), sum(sizes.values()))))
        time.sleep(0.5)
    if driver.returncode:
        sys.exit("rayft generate failed.")
    return peaks


def memory(arguments):
    lines = ["| Rows | Command, MiB | Worker, MiB | With Ray's processes, MiB |", "| --- " * 4 + "|"]
    with tempfile.TemporaryDirectory() as temporary:
        run, _ = make_run(Path(temporary), SIZES)
        for rows in arguments.rows:
            data, out = Path(temporary, f"{rows}.jsonl"), Path(temporary, f"{rows}-answers.jsonl")
            with data.open("w") as file:
                for row in range(rows):
                    print(json.dumps({"prompt": f"Row {row}", "notes": f"{row:010d}" * 1000}), file=file)
            rayft = [sys.executable, "-c", "from rayft.cli.app import main; main()"]
            peaks = peaks_of([*rayft, "generate", run, "--data", data, "--out", out, "sampling.max_tokens=4"])
            lines.append(f"| {rows:,} | {' | '.join(f'{peak / MIB:,.0f}' for peak in peaks)} |")
    print("\n".join(lines))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    cases = parser.add_subparsers(required=True)
    case = cases.add_parser("speed")
    case.add_argument("data", type=Path, help="GSM8K as JSON lines")
    case.add_argument("--prompts", type=int, default=16)
    case.add_argument("--max-tokens", type=int, default=256)
    case.add_argument("--batches", type=int, nargs="+", default=[1, 4, 16], help="prompts in a `generate`")
    case.add_argument("--precision", choices=DTYPES)
    case.set_defaults(run=speed)
    case = cases.add_parser("memory")
    case.add_argument("--rows", type=int, nargs="+", default=[1000, 10000])
    case.set_defaults(run=memory)
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
