"""A run is where its folder is."""

import shutil
from pathlib import Path

import pytest
import yaml

import rayft
from tests.support.bare_driver import train_without_ray, without_services
from tests.support.runs import contents
from tests.support.tiny import save_model


def run_id(folder):
    return yaml.safe_load((folder / "config.yaml").read_text())["resolved"]["run_id"]


def extended(folder, epochs):
    result, steps = train_without_ray(f"train.epochs={epochs}", file=folder / "config.yaml")
    assert (result.run, [step["step"] for step in steps]) == (str(folder), [*range(1, 3 * epochs + 1)])
    return run_id(folder)


@pytest.mark.slow
def test_a_copy_is_a_run_of_its_own_and_a_moved_folder_is_the_same_run(shop):
    shop.train("a")
    before, first = contents(shop.runs / "a"), run_id(shop.runs / "a")
    late_copy = shutil.copytree(shop.runs / "a", shop.runs / "b")
    assert extended(shutil.copytree(shop.runs / "a", shop.folder / "scratch" / "a"), 2) != first
    assert contents(shop.runs / "a") == before
    assert extended((shop.runs / "a").rename(shop.runs / "renamed"), 2) == first
    assert extended(late_copy, 2) != first
    (shop.folder / "link").symlink_to(shop.runs)
    assert extended(shop.folder / "link" / "renamed", 3) == first


@pytest.mark.slow
def test_a_copy_leaves_the_id_to_an_original_that_went_on_and_was_then_renamed(shop):
    shop.train("a")
    copy, first = shutil.copytree(shop.runs / "a", shop.runs / "b"), extended(shop.runs / "a", 2)
    renamed = (shop.runs / "a").rename(shop.runs / "a-long")
    assert extended(copy, 2) != first
    assert extended(renamed, 3) == first


@pytest.mark.parametrize("name", ["a", "a~"])
@pytest.mark.slow
def test_a_moved_run_that_is_declared_finished_keeps_its_record_and_its_examples(shop, name):
    shop.train("a", "data.eval_fraction=0.25", "train.stop_after_step=1")
    (other := shop.folder / "other").mkdir()
    moved = (shop.runs / "a").rename(other / name)
    Path(shop.rows).unlink()
    with without_services():
        rayft.finish(moved)
    assert rayft.status(moved).state == "finished"
    shutil.rmtree(shop.runs)
    record = moved.rename(other / "a") / "config.yaml"
    assert train_without_ray("train.max_steps=4", "train.stop_after_step=null", file=record)[0].step == 4


def test_a_record_on_its_own_is_only_a_config(shop):
    shop.train("a", "train.max_steps=1")
    config = rayft.load_config(shutil.copy(shop.runs / "a" / "config.yaml", shop.folder))
    assert (config.storage, config.name) == (str(shop.runs), "a")


@pytest.mark.slow
def test_a_branch_knows_its_parent_by_content(shop):
    for storage, rate in (("a", 1e-3), ("b", 2e-3)):
        shop.train("default", f"storage={shop.folder / storage}", f"optimizer.lr={rate}", "train.max_steps=2")
    source = f"train.branch_from={shop.folder}/%s/default/checkpoints/step-000002"
    steps = shop.train("branch", source % "a")
    (shop.folder / "a").rename(shop.folder / "moved")
    with pytest.raises(rayft.InputError, match="another checkpoint"):
        shop.train("branch", source % "b")
    assert shop.train("branch", source % "moved") == steps

    (shop.folder / "b").rename(shop.folder / "a")
    with pytest.raises(rayft.InputError, match="another checkpoint"):
        shop.train("branch", source % "a")
    assert train_without_ray("train.epochs=2", file=shop.runs / "branch" / "config.yaml")[0].step == 6


def test_a_branch_of_a_mixture_keeps_its_parents_choice_of_experts(shop):
    sizes = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 12, "num_hidden_layers": 1}
    model = f"model.name={save_model(shop.folder / 'mixture', 'qwen3_moe', **sizes)}"
    shop.train("plain", model, "train.max_steps=1")
    source = f"train.branch_from={shop.runs}/%s/checkpoints/step-000001"
    assert [step["step"] for step in shop.train("a", model, source % "plain")] == [2, 3]
    with pytest.raises(rayft.InputError, match=r"lora\.dropout: the adapters on its routed experts"):
        shop.train("b", model, source % "plain", "lora.dropout=0.1")


@pytest.mark.slow
def test_the_same_command_continues_when_nothing_is_left_at_its_relative_paths(shop, monkeypatch):
    monkeypatch.chdir(shop.folder)
    shop.train("full", "lora=null", "train.max_steps=1")
    shop.train("sft", "model.name=runs/full/final", "train.max_steps=1")
    command = ["model.name=runs/full/final", "lora.init_from=runs/sft/final", "data.train=rows.jsonl"]
    expected = shop.train("unbroken", *command)
    shop.train("child", *command, "train.stop_after_step=1")
    (shop.runs / "full").rename(shop.runs / "renamed")
    shutil.rmtree(shop.runs / "sft")
    Path(shop.rows).unlink()
    assert [step["loss"] for step in shop.train("child", *command)] == [step["loss"] for step in expected]
