"""`train.branch_from`."""

import shutil
from types import SimpleNamespace

import pytest

import rayft
from tests.objectives.plain import pair_rows, prefer_plainly
from tests.support.bare_driver import train_without_ray
from tests.support.plain_loop import assert_same_steps, load_model, train_plainly, with_adapter
from tests.support.tiny import tiny_settings, token_rows, write_rows

KEEP_ALL = ["checkpoint.every_steps=2", "checkpoint.keep=9", "data.shuffle=false"]


@pytest.fixture(scope="module")
def parent(llama, tmp_path_factory):
    """Two epochs of three steps, on all weights."""
    folder, rows = tmp_path_factory.mktemp("parent"), token_rows(12)
    settings = [*tiny_settings(llama, folder, write_rows(folder / "a.jsonl", rows)), *KEEP_ALL, "lora=null"]
    settings += ["train.epochs=2", "optimizer.schedule=constant"]
    steps = train_without_ray(*settings, workers=2)[1]
    branch = [*settings, f"train.branch_from={folder}/tiny/checkpoints/step-000002"]
    return SimpleNamespace(folder=folder, rows=rows, steps=steps, branch=branch)


def test_with_unchanged_settings_it_equals_its_parent_and_goes_on_without_it(parent, tmp_path):
    moved = shutil.copytree(parent.folder / "tiny", tmp_path / "elsewhere" / "tiny")
    settings = [*parent.branch, "name=same", f"train.branch_from={moved}/checkpoints/step-000002"]
    assert train_without_ray(*settings, "train.stop_after_step=3")[0].state == "paused"
    shutil.rmtree(moved)
    result, steps = train_without_ray(*settings)
    assert_same_steps(steps, parent.steps[2:])
    assert [step["batch_digest"] for step in steps] == [step["batch_digest"] for step in parent.steps[2:]]
    assert (result.state, rayft.status(result.run).step) == ("finished", 6)


def test_on_other_data_under_another_schedule_it_begins_at_the_first_row(parent, llama, tmp_path):
    rows = token_rows(12, seed=5)
    changes = [f"data.train={write_rows(tmp_path / 'b.jsonl', rows)}", "train.epochs=1"]
    changes += ["optimizer.schedule=step", "optimizer.step_decay=0.5"]  # which the first epoch does not reach
    steps = train_without_ray(*parent.branch, "name=other", *changes)[1]
    plain = rayft.load_config(None, [*parent.branch, "train.epochs=1"])
    assert_same_steps(steps, train_plainly(load_model(llama), parent.rows[:8] + rows, plain)[2:])
    assert [step["epoch"] for step in steps] == [1, 1, 1]


def test_a_preference_branch_keeps_the_reference_of_step_0(llama, tmp_path):
    model, rows = with_adapter(load_model(llama), tmp_path / "prior"), pair_rows(12)
    settings = [*tiny_settings(llama, tmp_path, write_rows(tmp_path / "pairs.jsonl", rows)), *KEEP_ALL]
    settings += ["objective.name=dpo", "optimizer.schedule=constant", "train.max_steps=5"]
    settings += [f"lora.init_from={tmp_path / 'prior'}"]
    train_without_ray(*settings, "train.stop_after_step=2")
    branch = ["name=branch", f"train.branch_from={tmp_path}/tiny/checkpoints/step-000002"]
    steps = train_without_ray(*settings, *branch, workers=2)[1]
    assert_same_steps(steps, prefer_plainly(model, rows, rayft.load_config(None, settings))[2:])
    stored = sorted(path.stem for path in tmp_path.glob("branch/reference/*/*"))
    assert stored == ["000000000-000000000", "000000003-000000005"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("seed=1", "seed: 0 -> 1"),
        ("lora.r=8", "lora: null -> on"),
        ("objective.name=dpo", '"sft" -> "dpo"'),
        ("train.max_steps=2", "would end at step 2.*raise train.max_steps"),
        ("train.branch_from={}/tiny", "(?s)is not a checkpoint.*step-000004"),
        ("train.branch_from={}/absent/checkpoints/step-000002", "there is no run at"),
        ("name=tiny", "train.branch_from: null -> "),
    ],
)
def test_what_cannot_be_a_branch_is_refused(parent, change, message):
    with pytest.raises(rayft.InputError, match=message):
        train_without_ray(*parent.branch, "name=refused", change.format(parent.folder))
