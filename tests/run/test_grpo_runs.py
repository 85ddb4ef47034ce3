"""What works for any run also works for one that trains on its own samples."""

import dataclasses
import runpy
import shutil

import pytest
from pyarrow import parquet

import rayft
from rayft.errors import ConfigError, RewardError
from tests.run.conftest import Workshop
from tests.support.plain_loop import assert_same_steps
from tests.support.runs import T5, command
from tests.support.tiny import save_model, tiny_settings, write_rows

REWARDS = """
def low(completion_ids, limit, **_):
    return [sum(token < most for token in ids) / len(ids) for ids, most in zip(completion_ids, limit)]

def high(completion_ids, limit, **_):
    return [1 - one for one in low(completion_ids, limit)]

def picky(completion_ids, limit, prompts):
    assert prompts[0] != "9?"
    return low(completion_ids, limit)

def needy(completions, solution):
    return [0] * len(completions)
"""


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    shop = Workshop(tmp_path_factory.mktemp("shop"))
    shop.file = shop.folder / "rewards.py"
    shop.file.write_text(REWARDS)
    rows = [{"prompt": f"{number}?", "limit": 130} for number in range(40)]
    shop.grpo = ["objective.name=grpo", f"rewards=[{shop.file}:low]", "sampling.max_tokens=4"]
    shop.grpo += [f"data.train={write_rows(shop.folder / 'prompts.jsonl', rows[:32])}", "data.shuffle=false"]
    shop.grpo += ["objective.beta=0.01", "train.max_steps=6", "optimizer.schedule=constant"]
    shop.held_out = f"data.eval={write_rows(shop.folder / 'held-out.jsonl', rows[32:])}"
    shop.steps = shop.train(
        "grpo", *shop.grpo, shop.held_out, "checkpoint.every_steps=2", "checkpoint.keep_samples=1"
    )
    return shop


def test_the_last_step_is_scored_by_its_reward_and_status_shows_that(shop):
    last, summary = shop.steps[-1], rayft.status(shop.runs / "grpo")
    assert "eval_loss" not in last and last["best_metric"] == "eval_reward"
    assert [row["set"] for row in last["samples"]] == ["train/best", "train/worst", *[None] * 8]
    assert (summary.reward, summary.eval_reward) == (last["reward"], last["eval_reward"])
    shown = command("status", shop.runs / "grpo").output
    assert f"{last['reward']:.3f}, eval_reward {last['eval_reward']:.3f}" in shown and "Loss" not in shown


def test_only_the_samples_after_the_older_kept_checkpoint_are_left(shop):
    rows = parquet.read_table(shop.runs / "grpo" / "samples").to_pylist()
    assert {row["step"] for row in rows} == {5, 6}
    assert rows[0]["source"].endswith("prompts.jsonl:17") and rows[0]["prompt"] == "16?"


def test_eval_gives_the_reward_that_training_logged(shop):
    scores = rayft.evaluate(shop.runs / "grpo", ["parallel.in_process=true"])
    assert scores.trained.metrics["reward"] == shop.steps[-1]["eval_reward"]
    assert scores.trained.loss is None and "reward" in scores.base.metrics


@pytest.mark.slow
def test_eval_says_how_to_name_a_reward_that_was_a_python_object(shop):
    settings = [*tiny_settings(shop.base, shop.runs), *shop.grpo, shop.held_out, "name=objects"]
    config = rayft.load_config(None, [*settings, "train.max_steps=1", here := "parallel.in_process=true"])
    run = rayft.train(
        dataclasses.replace(config, rewards=["valid_json", runpy.run_path(shop.file)["low"]])
    ).run
    with pytest.raises(ConfigError, match="low was given as a Python object") as refusal:
        rayft.evaluate(run, [here])
    setting = str(refusal.value).split("'")[1].replace("FILE.py", str(shop.file))
    assert {"reward/valid_json", "reward/low"} < rayft.evaluate(run, [here, setting]).trained.metrics.keys()


def test_a_branch_samples_as_its_parent_did_and_may_have_other_rewards(shop):
    branch = [*shop.grpo, f"train.branch_from={shop.runs / 'grpo' / 'checkpoints' / 'step-000004'}"]
    first = shop.train("other", *branch, f"rewards=[{shop.file}:high]")[0]
    assert (first["replayed"], first["batch_digest"]) == (0, shop.steps[4]["batch_digest"])
    assert first["reward"] == pytest.approx(1 - shop.steps[4]["reward"])
    assert first["kl"] == pytest.approx(shop.steps[4]["kl"], rel=1e-4)


@pytest.mark.slow
def test_a_run_whose_reward_raised_goes_on_from_the_step_before_once_it_is_mended(shop):
    settings = [*tiny_settings(shop.base, shop.runs), *shop.grpo, "name=mended", "parallel.in_process=true"]
    with pytest.raises(RewardError, match=r"picky, for .*prompts.jsonl:10, raised AssertionError"):
        rayft.train(rayft.load_config(None, [*settings, f"rewards=[{shop.file}:picky]"]))
    assert [one.step for one in rayft.status(shop.runs / "mended").checkpoints][-1] == 2
    assert_same_steps(shop.train("mended", *shop.grpo), shop.steps, keys=("grad_norm", "reward"))


def test_a_sampled_step_fixes_the_settings_even_if_it_was_never_logged(shop):
    run = shutil.copytree(shop.runs / "grpo", shop.runs / "killed")
    for name in ("checkpoints", "results", "final"):
        shutil.rmtree(run / name)
    (run / "metrics.jsonl").unlink()
    (run / "events.jsonl").unlink()
    with pytest.raises(ConfigError, match=r"sampling\.max_tokens: 4 -> 5"):
        shop.train("killed", *shop.grpo, "sampling.max_tokens=5")


def test_a_missing_column_and_an_encoder_decoder_are_refused_before_any_weights_load(shop):
    with pytest.raises(RewardError, match="needs 'solution'"):
        shop.train("refused", *shop.grpo, f"rewards=[{shop.file}:needy]")
    with pytest.raises(ConfigError, match="encoder-decoder"):
        shop.train("refused", *shop.grpo, f"model.name={save_model(shop.folder / 't5', 't5', T5)}")
    assert not (shop.runs / "refused" / "events.jsonl").exists()
