"""How preparing and streaming data scale, on generated question/answer rows in one JSONL file.

    python benchmarks/data.py [--rows 100000 1000000] [--steps 200]

Each size runs in a new process with its own local Ray cluster. Prints a Markdown table.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

from rayft.models.opened import OpenedModel

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORKERS = 2
BATCH_SIZE = 512
STEP_S = 0.1  # a sleep stands in for an accelerator's step
LATE_STEP = 10_000_000
CORES = len(os.sched_getaffinity(0))


def generate(path, rows):
    generator = random.Random(0)
    things = ["apples", "tickets", "books", "coins", "chairs", "stamps"]
    with path.open("w") as file:
        for _ in range(rows):
            a, b, thing = generator.randrange(1000), generator.randrange(1000), generator.choice(things)
            row = {"question": f"How many are {a} and {b} {thing}?", "answer": f"That makes {a + b} {thing}."}
            file.write(json.dumps(row) + "\n")


class PeakMemory:
    """The most private memory, in MB, of this process and of any one Ray Data task, while in the block."""

    def __enter__(self):
        self.own = self.task = 0
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        self._thread.join()

    def _watch(self):
        while not self._done.wait(1):
            self.own = max(self.own, private_mb(psutil.Process()))
            for child in psutil.Process().children(recursive=True):
                try:
                    if "MapBatches" in "".join(child.cmdline()[:1]):
                        self.task = max(self.task, private_mb(child))
                except psutil.Error:
                    continue


def private_mb(process):
    memory = process.memory_info()
    return (memory.rss - memory.shared) / 1e6


def train_worker(prepared, config, rank, steps):
    from rayft.data.feeding.stream import RayFeed

    feed = RayFeed(prepared, config, rank, WORKERS)

    def first_batch_s(step):
        started = time.perf_counter()
        stream = feed.train_shares(step, step + 10**6)
        next(stream)
        elapsed = time.perf_counter() - started
        stream.close()
        return elapsed

    first_batch_s(1)  # starts the task process, which a real run does while the model loads
    early, late = zip(*((first_batch_s(1), first_batch_s(LATE_STEP)) for _ in range(3)), strict=True)
    stream = feed.train_shares(1, 10**6)
    next(stream)
    waited, peak, started = 0.0, 0.0, time.perf_counter()
    for _ in range(steps):
        time.sleep(STEP_S)
        asked = time.perf_counter()
        next(stream)
        waited += time.perf_counter() - asked
        peak = max(peak, private_mb(psutil.Process()))
    waiting = waited / (time.perf_counter() - started)
    stream.close()
    return sorted(early)[1], sorted(late)[1], waiting, peak


def measure_rayft(data, folder, steps):
    import ray

    from rayft.config.loading import load_config
    from rayft.data.preparing.prepare import prepare
    from rayft.launch.cluster.connection import connected
    from rayft.run.vocabulary import vocabulary_for

    settings = [f"model.name={MODEL}", f"data.train={data}", f"storage={folder}"]
    config = load_config(None, [*settings, f"train.batch_size={BATCH_SIZE}"])
    vocabulary = vocabulary_for(OpenedModel(config.model))
    started = time.perf_counter()
    with connected(config):
        cluster_s = time.perf_counter() - started
        with PeakMemory() as memory:
            started = time.perf_counter()
            prepared = prepare(config, vocabulary, on_cluster=True, notice=lambda _: None)
            prepare_s = time.perf_counter() - started
        worker = ray.remote(num_cpus=CORES / WORKERS)(train_worker)
        results = ray.get([worker.remote(prepared, config, rank, steps) for rank in range(WORKERS)])
    early, late, waiting, worker_mb = map(max, zip(*results, strict=True))
    return {
        "Tokens": f"{prepared.train_tokens:,}",
        "Starting the local cluster": f"{cluster_s:.1f} s",
        "Preparing on it": f"{prepare_s:.1f} s",
        "Peak memory of the driver": f"{memory.own:.0f} MB",
        "Peak memory of a tokenizing task": f"{memory.task:.0f} MB",
        "Peak memory of a worker that only streams": f"{worker_mb:.0f} MB",
        "First batch at step 1": f"{early:.2f} s",
        f"First batch at step {LATE_STEP:,}": f"{late:.2f} s",
        "Time spent waiting for data": f"{waiting:.2%}",
    }


def measure_datasets(data, folder, _steps):
    """The same ids and labels, as a batched `datasets.map` usually makes them."""
    import datasets
    from transformers import AutoTokenizer

    datasets.disable_progress_bars()
    tokenizer = AutoTokenizer.from_pretrained(MODEL)

    def encode(batch):
        prompts = [[{"role": "user", "content": text}] for text in batch["question"]]
        answers = [[{"role": "assistant", "content": text}] for text in batch["answer"]]
        whole = tokenizer.apply_chat_template(list(map(list.__add__, prompts, answers)), return_dict=False)
        heads = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, return_dict=False)
        labels = [
            [-100] * len(head) + ids[len(head) : -1] + [-100] for ids, head in zip(whole, heads, strict=True)
        ]
        return {"input_ids": whole, "labels": labels}

    started = time.perf_counter()
    rows = datasets.Dataset.from_json(str(data), cache_dir=str(folder / "datasets"))
    rows.map(encode, batched=True, num_proc=CORES, remove_columns=rows.column_names)
    return {f"`datasets.map` with {CORES} processes": f"{time.perf_counter() - started:.1f} s"}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--steps", type=int, default=200, help="steps over which waiting is measured")
    parser.add_argument("--measure", nargs=2, metavar=("WHAT", "FOLDER"), help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        measure = {"rayft": measure_rayft, "datasets": measure_datasets}[arguments.measure[0]]
        folder = Path(arguments.measure[1])
        (folder / "result.json").write_text(
            json.dumps(measure(folder / "rows.jsonl", folder, arguments.steps))
        )
        return
    columns = []
    for rows in arguments.rows:
        with tempfile.TemporaryDirectory() as name:
            data = Path(name, "rows.jsonl")
            generate(data, rows)
            column = {"Input file": f"{data.stat().st_size / 1e6:.0f} MB"}
            for what in ("rayft", "datasets"):
                command = [sys.executable, __file__, f"--steps={arguments.steps}", "--measure", what, name]
                subprocess.run(command, check=True, env={**os.environ, "TOKENIZERS_PARALLELISM": "false"})
                column |= json.loads(Path(name, "result.json").read_text())
        print(f"{rows:,} rows: {column}", file=sys.stderr)
        columns.append(column)
    print(f"| {CORES} cores | " + " | ".join(f"{rows:,} rows" for rows in arguments.rows) + " |")
    print("| --- |" + " ---: |" * len(columns))
    for label in columns[0]:
        print(f"| {label} | " + " | ".join(column[label] for column in columns) + " |")


if __name__ == "__main__":
    main()
