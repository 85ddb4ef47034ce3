"""GRPO from files with images, against a plain loop that gives the stock model each sample's pixels."""

import statistics
from pathlib import Path

import pytest
import torch
from pyarrow import parquet

from rayft.checkpoint.store import CheckpointStore
from rayft.images import open_processor
from rayft.storage.location import open_folder
from tests.engine.test_images import stock
from tests.support.bare_driver import train_without_ray
from tests.support.plain_loop import assert_same_steps
from tests.support.stock_vision import asked, stock_logprobs
from tests.support.tiny import tiny_settings, write_rows
from tests.support.tiny_vision import exchange, save_vision_model

SEEDS = [[0], [3], [1, 2], [], [], [], [], [], [4], [], [0], [5]]  # three steps, the second without an image
QUESTION, PER_PROMPT = "What is it?", 4


def evenness(completion_ids, images, **_):
    return [
        statistics.fmean(token % 2 for token in ids) + len(own)
        for ids, own in zip(completion_ids, images, strict=True)
    ]


def reinforce_plainly(model, processor, run):
    weights, steps = [one for one in model.parameters() if one.requires_grad], []
    optimizer = torch.optim.AdamW(weights, 3e-3, eps=1e-4, weight_decay=0)
    for step, file in enumerate(sorted(Path(run, "samples").iterdir()), 1):
        rows = parquet.read_table(file).to_pylist()
        tokens = sum(len(row["completion_ids"]) for row in rows)
        for row in rows:
            seeds = SEEDS[int(row["source"].rpartition(":")[2]) - 1]
            assert row["prompt"] == f"user: {'<image>' * len(seeds)}{QUESTION}"
            rewards = [one["reward"] for one in rows if one["group"] == row["group"]]
            advantage = (row["reward"] - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-4)
            own = stock_logprobs(model, asked(processor, seeds, QUESTION), row["completion_ids"])
            assert row["logprobs"] == pytest.approx(own.tolist(), abs=1e-4)
            (-advantage * own.sum() / tokens).backward()
        steps.append({"step": step, "grad_norm": torch.nn.utils.clip_grad_norm_(weights, 1.0).item()})
        optimizer.step()
        optimizer.zero_grad()
    return steps


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "lora", "trains_tower", "layout"),
    [
        ("qwen3_vl", True, True, ["parallel.reshard=true"]),
        ("gemma3", False, False, ["parallel.strategy=zero3", "sampling.cache_tokens=0"]),
    ],
)
def test_it_equals_the_plain_loop_and_another_layout_replays_it(family, lora, trains_tower, layout, tmp_path):
    base = save_vision_model(tmp_path / "base", family)
    model, tuning = stock(base, tmp_path, lora, trains_tower)
    data = write_rows(tmp_path / "rows.jsonl", [exchange(tmp_path, own, QUESTION) for own in SEEDS])
    settings = [*tiny_settings(base, tmp_path / "runs", data), *tuning, "data.shuffle=false"]
    settings += ["objective.name=grpo", f"rewards=[{__file__}:evenness]", f"sampling.per_prompt={PER_PROMPT}"]
    settings += ["sampling.max_tokens=12", "optimizer.schedule=constant", "checkpoint.every_steps=1"]
    settings += ["train.max_steps=4", "train.stop_after_step=3"]
    result, steps = train_without_ray(*settings, *layout, workers=3)
    processor = open_processor(base)
    assert_same_steps(steps, reinforce_plainly(model, processor, result.run), keys=("grad_norm",))
    assert all(step["sampling/sampling_logp_difference/mean"] < 1e-4 for step in steps)
    if family == "qwen3_vl":  # this one happens to draw a placeholder, which ends that sample
        drawn = parquet.read_table(Path(result.run, "samples"))["completion_ids"].to_pylist()
        assert any(ids[-1] == model.config.image_token_id for ids in drawn)

    CheckpointStore(open_folder(result.run)).remove(3)
    again = train_without_ray(*settings)[1]
    assert again[-1]["replayed"] and again[-1]["batch_digest"] == steps[-1]["batch_digest"]
    assert_same_steps(again, steps, keys=("grad_norm", "reward"))
