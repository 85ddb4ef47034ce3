"""Makes stored/0.1's runs with the real `rayft train`, paused midway, and what they must lead to.

A committed folder is never made again: it stands for users' runs. When a format changes, add one:

    python -m tests.release.make_stored_runs tests/release/stored/NEW_VERSION
"""

import json
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from rayft.config.loading import load_config
from rayft.data.feeding.feed import LocalFeed
from rayft.data.preparing.prepare import prepare
from rayft.models.opened import OpenedModel
from rayft.run.inputs.vocabulary import vocabulary_for
from tests.release.folders import ROOT, replace_in_text_files
from tests.support.plain_loop import load_model, train_plainly, with_adapter
from tests.support.runs import as_rows
from tests.support.tiny import save_model, write_rows

SIZES = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1}
RUNS = {"fsdp": ["lora.r=2", "lora.init_from={root}/adapter"], "zero3": ["lora=null"]}


def settings(root, name):
    shared = ["storage={root}/storage", "model.name={root}/model", "model.precision=fp32"]
    shared += ["data.train={root}/train.jsonl", "data.eval={root}/eval.jsonl"]
    shared += ["train.batch_size=4", "train.max_steps=7", "train.eval_every=3", "train.stop_after_step=3"]
    shared += ["optimizer.lr=1e-2", "optimizer.eps=1e-6", "optimizer.warmup_steps=1", "parallel.workers=2"]
    return [
        one.format(root=root) for one in (*shared, f"name={name}", f"parallel.strategy={name}", *RUNS[name])
    ]


def make_inputs(root):
    model = save_model(root / "model", tie_word_embeddings=True, **SIZES)
    with_adapter(load_model(model), root / "adapter", r=2)
    (root / "adapter/README.md").unlink()
    rows = [{"prompt": f"{a} plus {a * a}?", "completion": f"It is {a + a * a}."} for a in range(11)]
    write_rows(root / "train.jsonl", rows[:8])
    write_rows(root / "eval.jsonl", rows[8:])


def expected(root, name):
    """From the plain loop, on the examples of each step in this version's order."""
    config = load_config(None, settings(root, name))
    data = prepare(config, vocabulary_for(OpenedModel(config.model)), on_cluster=False, notice=print)
    feed, model = LocalFeed(data, config, 0, 1), load_model(root / "model")
    if config.lora:
        model = with_adapter(model, root / "unused", r=2)
    steps = train_plainly(model, as_rows(feed.train_batches(1, config.train.max_steps)), config)
    return {"steps": steps, "eval_rows": as_rows(feed.eval_batches())}


def main(target):
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        make_inputs(root)
        for name in RUNS:
            subprocess.run(
                [Path(sys.executable).with_name("rayft"), "train", *settings(root, name)], check=True
            )
            (root / f"expected-{name}.json").write_text(json.dumps(expected(root, name)) + "\n")
        shutil.copytree(
            root, target, ignore=shutil.ignore_patterns(".*", "mlflow.db*", "ml*artifacts", "unused")
        )
    replace_in_text_files(target, {temporary: ROOT, f'"{socket.gethostname()}"': '"host"'})


if __name__ == "__main__":
    main(Path(sys.argv[1]))
