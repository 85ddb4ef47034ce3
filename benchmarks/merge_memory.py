"""Peak memory of `rayft export --merge` as the model grows tenfold. Linux only.

The models are bf16 Llamas with generated weights and a rank-16 adapter on every linear layer. Each merge runs
in a new process, after a tiny one has loaded the code; the figure is its peak resident memory above that.
Output files are smaller than the product's 2 GiB, so that the run needs only 6 GB of disk.

Run from the repository's root: python -m benchmarks.merge_memory [--file-mib 256] [--layers 6 72]
"""

import argparse
import json
import math
import multiprocessing
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from rayft.checkpoint.manifest import CheckpointManifest, Progress, StoredParameter
from rayft.checkpoint.shards import write_shard
from rayft.checkpoint.store import CheckpointStore
from rayft.export import full_model
from rayft.export.exporting import export_run
from rayft.models.opened import OpenedModel
from rayft.models.skeleton import build_skeleton
from rayft.run.inputs.content import fingerprints_of
from rayft.run.record import Resolved, RunRecord
from rayft.storage.location import open_folder
from tests.support.tiny import SIZES, byte_tokenizer, tiny_config

WIDTH = {"vocab_size": 8192, "hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 16}
MIB = 1 << 20


def make_run(folder, sizes):
    """Writes a model and a checkpoint a tensor at a time. Returns the run and the parameter count."""
    model = folder / "model"
    transformers.LlamaConfig(**sizes).save_pretrained(model)
    byte_tokenizer().save_pretrained(model)
    config = tiny_config(model, folder)
    skeleton = build_skeleton(OpenedModel(config.model), config.lora)
    frozen = {name: shape for name, shape in skeleton.shapes.items() if name not in skeleton.trainable}
    drawn = (torch.randn(max(map(math.prod, frozen.values()))) * 0.02).bfloat16()
    for name, shape in frozen.items():
        save_file({name: drawn[: math.prod(shape)].view(shape)}, model / f"{name}.safetensors")
    index = {"weight_map": {name: f"{name}.safetensors" for name in frozen}}
    (model / "model.safetensors.index.json").write_text(json.dumps(index))

    run = open_folder(config.storage) / config.name
    resolved = Resolved("generated", {}, fingerprints_of(config), 1, 1, "pre-tokenized", [])
    RunRecord(config, resolved).write(run)
    store, shapes = CheckpointStore(run), {name: skeleton.shapes[name] for name in skeleton.trainable}
    values = {f"{name}/value": torch.randn(math.prod(shape)) * 0.01 for name, shape in shapes.items()}
    layout = {name: StoredParameter(shape, math.prod(shape)) for name, shape in shapes.items()}
    store.commit(
        CheckpointManifest(Progress(1), layout, [write_shard(store.folder(1), "shard.safetensors", values)])
    )
    return run.uri, sum(map(math.prod, frozen.values()))


def memory(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def measure(tiny, run, folder, file_bytes):
    full_model.FILE_BYTES = file_bytes
    export_run(tiny, folder / "tiny-out", merge=True)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before, began = memory("VmRSS"), time.monotonic()
    export_run(run, folder / "out", merge=True)
    return before, memory("VmHWM") - before, time.monotonic() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--file-mib", type=int, default=256)
    parser.add_argument("--layers", type=int, nargs="+", default=[6, 72])
    arguments = parser.parse_args()
    print("| Parameters | Output, MiB | Largest file, MiB | Peak growth, MiB | Baseline, MiB | Seconds |")
    print("| --- " * 6 + "|")
    for layers in arguments.layers:
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            tiny, _ = make_run(folder / "small", SIZES)
            run, parameters = make_run(folder / "large", {**WIDTH, "num_hidden_layers": layers})
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                before, peak, seconds = process.submit(
                    measure, tiny, run, folder, arguments.file_mib * MIB
                ).result()
            files = [path.stat().st_size for path in (folder / "out").glob("*.safetensors")]
        sizes = " | ".join(f"{size / MIB:,.0f}" for size in (sum(files), max(files), peak, before))
        print(f"| {parameters / 1e6:,.0f}M | {sizes} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
