"""Run folders as `rayft train` leaves them, but trained on bare ranks; and stock code to load exports."""

import contextlib
import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import peft
import torch
import transformers
from typer.testing import CliRunner

from rayft.cli.app import app
from rayft.config.loading import load_config
from rayft.data.feeding.feed import LocalFeed
from rayft.data.preparing.prepare import prepare
from rayft.execution import ExecutionPlan
from rayft.export.final import write_final, write_result
from rayft.models.opened import OpenedModel
from rayft.run.inputs.vocabulary import vocabulary_for
from rayft.run.live.opening import Opening
from rayft.run.snapshot import checkpoint_snapshot
from rayft.storage.location import open_folder
from rayft.tracking.log.events import End
from rayft.tracking.log.runlog import RunLog
from tests.support.plain_loop import load_model
from tests.support.ranks import on_ranks, train_bare
from tests.support.tiny import tiny_settings, token_rows, write_rows

T5 = {
    "vocab_size": 263,
    "d_model": 32,
    "d_kv": 8,
    "d_ff": 44,
    "num_layers": 2,
    "num_heads": 4,
    "dropout_rate": 0.0,
    "pad_token_id": 0,
    "eos_token_id": 2,
    "decoder_start_token_id": 0,
}


@dataclass(frozen=True)
class Run:
    uri: str
    model: str
    steps: list
    eval_rows: list
    plan: ExecutionPlan | None = None
    notices: list | None = None

    @property
    def path(self):
        return Path(self.uri)

    @property
    def eval_loss(self):
        return self.steps[-1]["eval_loss"]

    def copied(self, folder):
        return Path(shutil.copytree(self.path, folder / "moved" / "copy"))


def make_run(folder, model, *overrides, rows=None, eval_rows=None, workers=1, launch=on_ranks):
    train = write_rows(folder / "train.jsonl", rows or token_rows(8))
    evaluation = write_rows(folder / "eval.jsonl", eval_rows or token_rows(7, seed=1))
    settings = [f"data.eval={evaluation}", "data.shuffle=false", "train.max_steps=3", "lora.r=4", *overrides]
    opening = Opening(load_config(None, [*tiny_settings(model, folder / "runs", train), *settings]))
    config = opening.config
    place = open_folder(config.storage) / config.name
    data = prepare(
        config, vocabulary_for(OpenedModel(config.model)), on_cluster=False, notice=lambda text: None
    )
    record, _ = opening.record(data, {})
    record.write(place)
    feed = LocalFeed(data, config, 0, 1)
    held_out = as_rows(feed.eval_batches())
    run = train_bare(
        config,
        as_rows(feed.train_batches(1, record.resolved.steps_per_epoch)),
        workers,
        held_out,
        launch=launch,
    )
    with contextlib.closing(RunLog(place)) as log:
        for metrics in run.steps:
            log.add_step(metrics)
        if (last := run.steps[-1]["step"]) == record.total_steps:
            snapshot = checkpoint_snapshot(run.store, run.store.checked(last))
            write_final(place, result := write_result(place, record, opening.model, snapshot))
            log.add_event(End(state="finished", step=last, result=result.uri, result_step=last))
    return Run(place.uri, model, run.steps, held_out, run.plan, run.notices)


def as_rows(batches):
    examples = (one for batch in batches for (one,) in batch.examples)
    return [{"input_ids": one.input_ids.tolist(), "labels": one.labels.tolist()} for one in examples]


def load_stock(folder):
    """An export, loaded as its model card says. Every weight must come from the files."""
    if not Path(folder, "adapter_config.json").exists():
        model, report = load_model(folder, output_loading_info=True)
        assert not any(report.values()), report
        return model.eval()
    auto = {
        "SEQ_2_SEQ_LM": peft.AutoPeftModelForSeq2SeqLM,
        "CAUSAL_LM": peft.AutoPeftModelForCausalLM,
        None: peft.AutoPeftModel,
    }[json.loads(Path(folder, "adapter_config.json").read_text())["task_type"]]
    return auto.from_pretrained(str(folder), dtype=torch.float32, attn_implementation="eager").eval()


def stock_answer(model, tokenizer_folder, messages, limit):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_folder)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    output = model.generate(**prompt, do_sample=False, max_new_tokens=limit)
    return tokenizer.decode(output[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)


def command(*words):
    return CliRunner().invoke(app, [str(word) for word in words], catch_exceptions=False)


def contents(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }
