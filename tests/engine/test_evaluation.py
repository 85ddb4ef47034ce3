"""What an evaluation reports, and when there is one."""

import pytest

import rayft
from rayft.engine.job import Job
from tests.support.bare_driver import train_without_ray
from tests.support.plain_loop import load_model, mean_loss, token_accuracy, train_plainly
from tests.support.ranks import train_bare
from tests.support.tiny import save_model, tiny_config, tiny_settings, token_rows, write_rows


@pytest.mark.parametrize(
    ("count", "steps"), [(1, [7, 14, 16]), (3, [3, 5, 7, 10, 12, 14, 16]), (9, range(1, 17))]
)
def test_evaluations_are_spread_over_each_epoch_and_end_it(count, steps):
    config = tiny_config("model", "runs", f"train.evals_per_epoch={count}", "train.max_steps=16")
    job = Job(config, "", 7, 9, True, 0, "", (1,))
    assert list(filter(job.evaluates, range(1, 17))) == list(steps)


@pytest.mark.parametrize(
    ("kind", "layout"), [("llama", "parallel.sequence=2"), ("roberta", "parallel.sequence=1")]
)
def test_token_accuracy_is_the_plain_models(kind, layout, tmp_path):
    """RoBERTa's head is no plain linear layer, so it computes all its logits itself."""
    no_dropout = {"is_decoder": True, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    folder, rows = save_model(tmp_path / "model", kind, **no_dropout), token_rows(4)
    settings = ["lora=null", "optimizer.schedule=constant"]
    steps = train_bare(
        tiny_config(folder, tmp_path, *settings, layout, "train.max_steps=6"), rows, 2, rows[:3]
    ).steps
    model = load_model(folder)
    train_plainly(model, rows, tiny_config(folder, tmp_path, *settings, "train.max_steps=5"))
    assert 0 < steps[-1]["token_accuracy"] == token_accuracy(model, rows) < 1
    train_plainly(
        model := load_model(folder), rows, tiny_config(folder, tmp_path, *settings, "train.max_steps=6")
    )
    assert steps[-1]["eval_token_accuracy"] == token_accuracy(model, rows[:3])


def test_each_named_set_has_its_own_loss_beside_the_pooled_one(llama, tmp_path):
    rows = token_rows(11, seed=1)
    parts = [("chat", rows[:2]), ("code", rows[2:7]), ("chat", rows[7:8]), ("null", rows[8:])]
    sources = [
        f"{{path: {write_rows(tmp_path / f'{at}.jsonl', own)}, name: {name}}}"
        for at, (name, own) in enumerate(parts)
    ]
    settings = [*tiny_settings(llama, tmp_path, tmp_path / "0.jsonl"), f"data.eval=[{', '.join(sources)}]"]
    [step], model = train_without_ray(*settings, "optimizer.lr=0", workers=2)[1], load_model(llama)
    expected = {"eval_loss": rows, "eval_loss/chat": rows[:2] + rows[7:8], "eval_loss/code": rows[2:7]}
    found = {key: value for key, value in step.items() if key.startswith("eval_loss")}
    assert found == pytest.approx({key: mean_loss(model, own) for key, own in expected.items()}, rel=1e-5)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("data.eval={path: a, name: a/b}", "has the name 'a/b'"),
        ("data.train={path: a, name: b}", "only evaluation data"),
        ("train={eval_every: 2, evals_per_epoch: 1}", "both set"),
    ],
)
def test_settings_at_odds_are_refused(setting, message):
    with pytest.raises(rayft.InputError, match=message):
        tiny_config("model", "runs", setting)
