"""Runs that finish before their last step, and what the same command then does."""

import contextlib
import shutil
from unittest import mock

import pytest

import rayft
from tests.support.bare_driver import train_without_ray, without_services
from tests.support.plain_loop import mean_loss
from tests.support.runs import command, load_stock
from tests.support.tiny import tiny_settings, token_rows, write_rows

HELD_OUT = token_rows(3, seed=1)


@pytest.fixture
def settings(llama, tmp_path):
    train, held_out = (
        write_rows(tmp_path / "a.jsonl", token_rows(8)),
        write_rows(tmp_path / "b.jsonl", HELD_OUT),
    )
    return [
        *tiny_settings(llama, tmp_path, train),
        f"data.eval={held_out}",
        "train.max_steps=9",
        "train.eval_every=1",
    ]


@pytest.mark.slow
def test_a_paused_run_is_declared_finished_without_its_data_and_stays_so_until_it_grows(settings, tmp_path):
    paused, steps = train_without_ray(*settings, "train.stop_after_step=2")
    data = (tmp_path / "a.jsonl").rename(tmp_path / "away")
    with without_services():
        assert "Finished at step 2 of 9" in command("finish", paused.run).stdout
    data.rename(tmp_path / "a.jsonl")
    assert rayft.status(paused.run).state == "finished"
    assert mean_loss(load_stock(f"{paused.run}/final"), HELD_OUT) == pytest.approx(
        steps[-1]["eval_loss"], rel=1e-5
    )
    assert train_without_ray(*settings)[0].step == 2
    assert train_without_ray(*settings, "train.max_steps=10")[0].step == 10


def test_a_run_out_of_patience_has_a_final_model_and_goes_on_with_more(settings, capsys):
    settings += ["optimizer.lr=0"]
    result, _ = train_without_ray(*settings, "train.patience=2")
    assert (result.state, result.step, rayft.status(result.run).final) == ("finished", 3, result.final)
    assert "2 evaluations without a new best" in rayft.status(result.run).cause
    assert train_without_ray(*settings, "train.patience=2")[0].step == 3
    assert "To go on, raise train.patience" in capsys.readouterr().out
    assert train_without_ray(*settings, "train.patience=4")[0].step == 5


class Killed(BaseException):
    pass


def stop_at_3(metrics):
    if metrics["step"] == 3:
        raise rayft.Stop("good enough")


def killed_in(function):
    """As by SIGKILL, no end is logged."""
    stack = contextlib.ExitStack()
    stack.enter_context(mock.patch("rayft.run.live.attempt.Attempt.end"))
    stack.enter_context(mock.patch(function, side_effect=Killed))
    stack.enter_context(pytest.raises(Killed))
    return stack


@pytest.mark.parametrize("place", ["rayft.launch.ending.write_final", "rayft.run.live.ledger.Ledger.commit"])
@pytest.mark.slow
def test_a_stop_outlives_a_kill(settings, place):
    settings += ["checkpoint.keep_best=false", "checkpoint.every_steps=3"]
    with killed_in(place):
        train_without_ray(*settings, on_step=stop_at_3)
    if place.endswith("commit"):
        assert train_without_ray(*settings, "train.stop_after_step=2")[0].state == "paused"
    result, steps = train_without_ray(*settings)
    assert (result.state, result.step, len(steps)) == ("finished", 3, 3)
    assert rayft.status(result.run).cause == "good enough"
    shutil.rmtree(result.final)
    assert train_without_ray(*settings)[0].step == 3


def test_rayft_finish_outlives_a_kill_unless_the_run_grows(settings, tmp_path):
    run = train_without_ray(*settings, "train.stop_after_step=2")[0].run
    with without_services(), killed_in("rayft.launch.ending.write_final"):
        rayft.finish(run)
    shutil.copytree(run, tmp_path / "grown")
    assert train_without_ray(*settings)[0].step == 2
    assert train_without_ray(*settings, "name=grown", "train.max_steps=10")[0].step == 10
