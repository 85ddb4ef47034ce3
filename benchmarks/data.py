"""How preparing and streaming data scale, on generated rows.

    python -m benchmarks.data [one-file] [small-files] [two-nodes] [images] [--rows N] [--against CHECKOUT]

one-file     prepares and streams one JSONL file on a local cluster, beside `datasets.map`.
small-files  prepares 10,000 files of one row each, and one file of the same rows.
two-nodes    prepares text on two nodes, counts the bytes that pass through the driver, and starts again.
images       prepares 1,000 and then 10,000 image files for a tiny processor, and compares the memory.
--against    times `rayft data prepare` on that one file, here and in another checkout.

Each measurement runs in a new process. Prints a Markdown table.
"""

import argparse
import contextlib
import functools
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
from rayft.tracking.console.quiet import quiet_libraries

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
THIS_CHECKOUT = Path(__file__).parents[1]
WORKERS = 2
BATCH_SIZE = 512
STEP_S = 0.1  # a sleep stands in for an accelerator's step
LATE_STEP = 10_000_000
SMALL_FILES = 10_000
TEXT_FILES, TEXT_ROWS = 20, 900
IMAGES = (1_000, 10_000)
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
        stream = feed.train_batches(step, step + 10**6)
        next(stream)
        elapsed = time.perf_counter() - started
        stream.close()
        return elapsed

    first_batch_s(1)  # starts the task process, which a real run does while the model loads
    early, late = zip(*((first_batch_s(1), first_batch_s(LATE_STEP)) for _ in range(3)), strict=True)
    stream = feed.train_batches(1, 10**6)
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


def inputs(data, storage, *more):
    from rayft.config.loading import load_config
    from rayft.run.inputs.vocabulary import vocabulary_for

    settings = [f"model.name={MODEL}", f"data.train={data}", f"storage={storage}", *more]
    config = load_config(None, [*settings, f"train.batch_size={BATCH_SIZE}"])
    return config, vocabulary_for(OpenedModel(config.model))


def timed_prepare(config, vocabulary, checks=True):
    """All that a run's start does for its data."""
    from rayft.data.preparing.prepare import check_sources, is_prepared, prepare

    started = time.perf_counter()
    if checks:
        check_sources(config, vocabulary)
    cached = is_prepared(config, vocabulary)
    prepared = prepare(config, vocabulary, on_cluster=not cached, notice=lambda _: None)
    return prepared, time.perf_counter() - started


@contextlib.contextmanager
def local_cluster(config):
    from rayft.launch.cluster.connection import Connection

    with Connection(config) as connection:
        connection.open()
        yield


def measure_rayft(folder, steps):
    import ray

    config, vocabulary = inputs(folder / "rows.jsonl", folder / f"runs-{os.getpid()}")
    with local_cluster(config):
        with PeakMemory() as memory:
            prepared, prepare_s = timed_prepare(config, vocabulary)
        found = {"Tokens": f"{prepared.train_tokens:,}", "Preparing": f"{prepare_s:.1f} s"}
        worker = ray.remote(num_cpus=CORES / WORKERS)(train_worker)
        results = ray.get([worker.remote(prepared, config, rank, steps) for rank in range(WORKERS)])
    early, late, waiting, worker_mb = map(max, zip(*results, strict=True))
    return found | {
        "Peak memory of the driver": f"{memory.own:.0f} MB",
        "Peak memory of a task that prepares": f"{memory.task:.0f} MB",
        "Peak memory of a worker that only streams": f"{worker_mb:.0f} MB",
        "First batch at step 1": f"{early:.2f} s",
        f"First batch at step {LATE_STEP:,}": f"{late:.2f} s",
        "Time spent waiting for data": f"{waiting:.2%}",
    }


def measure_small_files(folder, _steps):
    """On a cluster that has prepared other rows first, so that neither pays for starting its tasks."""
    generate(folder / "first.jsonl", SMALL_FILES - 1)
    generate(folder / "whole.jsonl", SMALL_FILES)
    (folder / "files").mkdir()
    for number, line in enumerate((folder / "whole.jsonl").read_text().splitlines(keepends=True)):
        (folder / f"files/{number}.jsonl").write_text(line)
    config, vocabulary = inputs(folder / "first.jsonl", folder / "runs")
    with local_cluster(config):
        timed_prepare(config, vocabulary)
        (whole, whole_s), (files, files_s) = (
            timed_prepare(inputs(folder / name, folder / "runs")[0], vocabulary)
            for name in ("whole.jsonl", "files")
        )
    assert whole.train_digest == files.train_digest
    return {
        f"{SMALL_FILES:,} rows in one file": f"{whole_s:.1f} s",
        f"The same in {SMALL_FILES:,} files": f"{files_s:.1f} s ({files_s / whole_s:.2f} times as long)",
    }


def measure_two_nodes(folder, _steps):
    import ray

    from rayft.data import ray_data
    from rayft.data.preparing.prepare import check_sources
    from tests.support.clusters import Nodes

    generate(folder / "first.jsonl", 4000)
    (folder / "text").mkdir()
    lines = [json.loads(line)["question"] for line in (folder / "first.jsonl").read_text().splitlines()]
    for number in range(TEXT_FILES):
        generator = random.Random(number)
        rows = (json.dumps({"text": " ".join(generator.sample(lines, 100))}) for _ in range(TEXT_ROWS))
        (folder / f"text/{number}.jsonl").write_text("\n".join(rows))
    size = sum(file.stat().st_size for file in (folder / "text").iterdir())
    config, vocabulary = inputs(folder / "text", folder / "runs", "data.eval_fraction=0.01")
    passed, opened = [], []

    def through_driver():
        counters = psutil.Process().io_counters()
        return counters.read_chars + counters.write_chars + sum(passed)

    # Items go to tasks and come back through shared memory, which those counters miss.
    packed, unpacked = ray_data.packed, ray_data._unpacked
    ray_data.packed = lambda item: (block := packed(item), passed.append(block.nbytes))[0]
    ray_data._unpacked = lambda block: (passed.append(block.nbytes), unpacked(block))[1]
    with Nodes(2) as nodes:
        ray.init(nodes.environment["RAY_ADDRESS"], log_to_driver=False)
        while ray.cluster_resources().get("CPU", 0) < 2:
            time.sleep(0.1)
        timed_prepare(inputs(folder / "first.jsonl", folder / "runs")[0], vocabulary)  # for the imports
        before = through_driver()
        check_sources(config, vocabulary)
        first_look, before = through_driver() - before, through_driver()
        _, prepare_s = timed_prepare(config, vocabulary, checks=False)
        through = through_driver() - before
        ray.shutdown()
    sys.addaudithook(lambda event, details: event == "open" and opened.append(str(details[0])))
    _, again_s = timed_prepare(config, vocabulary)
    return {
        f"Preparing {size / 1e6:.0f} MB of text on two nodes": f"{prepare_s:.1f} s",
        "Bytes through the driver, its logs included": f"{through / 1e3:.0f} kB ({through / size:.2%})",
        "Read before that, to check the first rows of eight files": f"{first_look / 1e3:.0f} kB",
        "Starting again, with no cluster": f"{again_s:.1f} s",
        "Source files opened then": str(sum(name.startswith(str(folder / "text")) for name in opened)),
    }


def measure_images(count, folder, _steps):
    """Each image is a JPEG of noise, in one of three sizes, and no two are the same."""
    import numpy as np
    import PIL.Image

    from rayft.data.preparing.prepare import check_sources
    from tests.support.tiny_vision import FAMILIES, save_processor

    processor, architecture = FAMILIES["qwen3_vl"]()
    save_processor(processor, folder / "model")
    architecture.save_pretrained(folder / "model")
    (folder / "images").mkdir()
    with (folder / "rows.jsonl").open("w") as file:
        for number in range(count):
            pixels = np.random.default_rng(number).integers(
                256, size=(192, 160 + number % 3 * 32, 3), dtype="u1"
            )
            PIL.Image.fromarray(pixels).save(folder / f"images/{number}.jpg", quality=90)
            row = {"question": "What is it?", "answer": "Noise.", "image": f"images/{number}.jpg"}
            file.write(json.dumps(row) + "\n")
    size = sum(file.stat().st_size for file in (folder / "images").iterdir())
    config, vocabulary = inputs(folder / "rows.jsonl", folder / "runs", f"model.name={folder / 'model'}")
    check_sources(config, vocabulary)
    opened = []
    sys.addaudithook(lambda event, details: event == "open" and opened.append(str(details[0])))
    with local_cluster(config), PeakMemory() as memory:
        prepared, prepare_s = timed_prepare(config, vocabulary, checks=False)
    assert prepared.train_examples == count == len(list((folder / "runs").glob(".shards/images/*/*")))
    return {
        f"Preparing {count:,} images ({size / 1e6:.0f} MB)": f"{prepare_s:.1f} s",
        f"Peak memory of the driver, {count:,} images": f"{memory.own:.0f} MB",
        f"Peak memory of a task, {count:,} images": f"{memory.task:.0f} MB",
        f"Of the {count:,}, opened by the driver after its check of the first rows": str(
            sum("/images/" in name for name in opened)
        ),
    }


def measure_datasets(folder, _steps):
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
    rows = datasets.Dataset.from_json(str(folder / "rows.jsonl"), cache_dir=str(folder / "datasets"))
    rows.map(encode, batched=True, num_proc=CORES, remove_columns=rows.column_names)
    return {f"`datasets.map` with {CORES} processes": f"{time.perf_counter() - started:.1f} s"}


MEASUREMENTS = {
    "rayft": measure_rayft,
    "datasets": measure_datasets,
    "small-files": measure_small_files,
    "two-nodes": measure_two_nodes,
    **{f"images-{count}": functools.partial(measure_images, count) for count in IMAGES},
}


def isolated(folder, checkout):
    """For a process whose cluster stays on loopback and contacts nobody."""
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    environment = {"HF_HOME": str(Path.home() / ".cache/huggingface"), **os.environ, "HOME": str(folder)}
    environment |= {"PYTHONPATH": str(checkout), "TOKENIZERS_PARALLELISM": "false"}
    return environment | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}


def commands_side_by_side(folder, other):
    """The whole command, since that is all that two versions have in common."""
    seconds = {}
    for number, checkout in enumerate((THIS_CHECKOUT, other)):
        command = [sys.executable, "-P", "-c", "from rayft.cli.app import main; main()", "data", "prepare"]
        command += [f"model.name={MODEL}", "data.train=rows.jsonl", f"storage=side-{number}"]
        started = time.perf_counter()
        subprocess.run(command, check=True, env=isolated(folder, checkout), cwd=folder, stdout=sys.stderr)
        seconds[checkout] = time.perf_counter() - started
    ratio = seconds[THIS_CHECKOUT] / seconds[other]
    return {
        f"`rayft data prepare` of {other}": f"{seconds[other]:.1f} s",
        "`rayft data prepare` of this checkout": f"{seconds[THIS_CHECKOUT]:.1f} s ({ratio:.2f} times)",
    }


def measured(what, folder, steps=0):
    command = [sys.executable, "-P", __file__, f"--steps={steps}", "--measure", what, str(folder)]
    subprocess.run(command, check=True, env=isolated(folder, THIS_CHECKOUT), cwd=folder)
    found = json.loads((folder / "result.json").read_text())
    print(found, file=sys.stderr)
    return found


def main():
    parts = ["one-file", "small-files", "two-nodes", "images"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="by default all")
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--steps", type=int, default=200, help="steps over which waiting is measured")
    parser.add_argument("--against", type=Path, metavar="CHECKOUT")
    parser.add_argument("--measure", nargs=2, metavar=("WHAT", "FOLDER"), help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"{', '.join(unknown)} is none of {', '.join(parts)}")
    if arguments.measure:
        what, folder = arguments.measure[0], Path(arguments.measure[1])
        with quiet_libraries():
            (folder / "result.json").write_text(json.dumps(MEASUREMENTS[what](folder, arguments.steps)))
        return
    table = {}
    for part in [*(arguments.parts or parts), *["against"] * bool(arguments.against)]:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            if part == "images":
                for count in IMAGES:
                    (folder / str(count)).mkdir()
                    table |= measured(f"images-{count}", folder / str(count))
                continue
            if part in ("small-files", "two-nodes"):
                table |= measured(part, folder)
                continue
            generate(folder / "rows.jsonl", arguments.rows)
            if part == "against":
                table |= commands_side_by_side(folder, arguments.against.resolve())
                continue
            table[f"One file of {arguments.rows:,} rows"] = (
                f"{(folder / 'rows.jsonl').stat().st_size / 1e6:.0f} MB"
            )
            table |= measured("rayft", folder, arguments.steps) | measured("datasets", folder)
    print(f"| {CORES} cores | |\n| --- | ---: |")
    for label, value in table.items():
        print(f"| {label} | {value} |")


if __name__ == "__main__":
    main()
