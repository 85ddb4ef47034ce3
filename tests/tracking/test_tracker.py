"""The facade and what it prints. On object storage with no server, so that MLflow is off."""

import io
import json
import os
import shlex
import sys
import time

import numpy as np
import pytest

from rayft.config.loading import config_from_arguments
from rayft.errors import ConfigError, SetupError
from rayft.storage.location import LocalFolder
from rayft.tracking.backends.mlflow import address
from rayft.tracking.console.terminal import Console
from rayft.tracking.log.events import Failed
from tests.tracking.drivers import end, metrics, new_tracker, save, start
from tests.tracking.object_store import Store


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def store():
    return Store()


@pytest.fixture
def clock(monkeypatch):
    now = [100.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    return now


@pytest.fixture
def tracker(store):
    return lambda **options: new_tracker("s3://bucket", **{"folder": store.folder(), **options})


def test_object_storage_without_a_server_says_that_mlflow_is_off_and_keeps_the_logs(tracker, store, capsys):
    seen = []
    driver = tracker(on_step=seen.append)
    start(driver)
    driver.step(line := metrics(1))
    driver.close()
    assert "set mlflow.uri" in capsys.readouterr().err
    assert sorted(store.objects) == ["events.jsonl", "metrics.jsonl"]
    assert seen == [line] == [json.loads(store.objects["metrics.jsonl"])]


def test_numbers_that_on_step_returns_are_logged_and_the_rest_gets_one_warning(tracker, store, capsys):
    unusable = {"loss": 0.0, "eval_loss": 0.0, "a[0]": 1, "text": "1"}
    driver = tracker(on_step=lambda line: {**line, "own/score": np.float32(line["step"] / 4), **unusable})
    start(driver)
    for line in (lines := [metrics(1), metrics(2)]):
        driver.step(line)
    driver.close()
    logged = list(map(json.loads, store.objects["metrics.jsonl"].splitlines()))
    assert logged == [lines[0] | {"own/score": 0.25}, lines[1] | {"own/score": 0.5}]
    assert capsys.readouterr().err.count("from on_step is not logged") == len(unusable)


def test_a_number_from_on_step_that_is_not_finite_does_not_end_the_run(tracker, capsys):
    driver = tracker(on_step=lambda _: dict.fromkeys(("eval_reward", "own/rewards/accuracies"), np.nan))
    driver.step(metrics(1))
    end(driver, "paused", 1)
    output = capsys.readouterr().out
    assert "own/rewards/accuracies not finite  eval_reward not finite" in output
    assert "not finite at step 1" in output


@pytest.mark.parametrize("uri", ["mlruns", "file:///mlruns", "localhost:5000"])
def test_an_address_that_mlflow_can_never_use_is_refused_at_once(tracker, uri):
    with pytest.raises(ConfigError, match=r"mlflow\.uri is .* Give a server"):
        tracker(uri=uri)


def test_sagemaker_without_its_plugin_is_refused_with_the_remedy(tracker, monkeypatch):
    monkeypatch.setattr(address, "entry_points", lambda **_: ())
    with pytest.raises(SetupError, match="pip install sagemaker-mlflow"):
        tracker(uri="arn:aws:sagemaker:us-east-2:123456789012:mlflow-tracking-server/a")


def test_a_driver_that_lost_its_lease_writes_no_more(tracker, store):
    driver = tracker()
    driver.step(metrics(1))
    driver.abandon()
    assert store.objects == {}


def test_goodput_counts_neither_redone_steps_nor_the_pause(tracker, clock):
    driver = tracker()
    assert driver.goodput() is None
    for step in (1, 2, 3):
        clock[0] += 2
        driver.step(metrics(step))
    driver.cut_back(1)
    clock[0] += 10
    for step in (2, 3):
        clock[0] += 2
        driver.step(metrics(step))
    assert driver.goodput() == 6 / 20


def test_plain_output_has_the_first_last_and_evaluated_steps_and_others_at_intervals(tracker, clock, capsys):
    driver = tracker()
    for step, pause in ((1, 0), (2, 1), (3, 1), (4, 11), (5, 1), (6, 1)):
        clock[0] += pause
        driver.step(metrics(step, **({"eval_loss": 0.25} if step == 3 else {})))
    assert capsys.readouterr().out.splitlines() == [
        "step 1/6  loss 1.0000  50 tokens/s  10s left",
        "step 3/6  loss 0.3333  eval_loss 0.2500  50 tokens/s  6.0s left",
        "step 4/6  loss 0.2500  50 tokens/s  4.0s left",
        "step 6/6  loss 0.1667  50 tokens/s",
    ]


def test_a_pause_shows_its_last_step_its_checkpoint_and_how_to_go_on(tracker, store, clock, capsys):
    driver = tracker()
    driver.step(metrics(1))
    driver.step(metrics(2))
    save(driver, store.folder(), 2)
    end(driver, "paused", 2)
    output = capsys.readouterr().out
    for part in (
        "step 2/6",
        "Paused at step 2 of 6",
        "75%",
        "run/checkpoints/step-000002",
        "stop_after_step=null",
    ):
        assert part in output


@pytest.mark.parametrize("has_images", [False, True])
def test_the_end_suggests_an_image_only_after_training_on_images(tracker, capsys, has_images):
    end(driver := tracker(has_images=has_images), "finished", 6)
    driver.close()
    hint = capsys.readouterr().out.partition("Next")[2].splitlines()[0]
    assert "rayft generate" in hint and ("--image FILE" in hint) == has_images


@pytest.mark.parametrize("extra", ["name=x", "mlflow.uri=https://me:sesame@host", "data.prefix=a\nb"])
def test_a_pause_prints_the_command_that_goes_on_if_it_can_be_shown(
    tracker, tmp_path, monkeypatch, capsys, extra
):
    (file := tmp_path / "my run.yaml").write_text(
        "model: {name: a}\ndata: {train: b}\ntrain: {stop_after_step: 1}"
    )
    monkeypatch.setattr(sys, "argv", ["/bin/rayft", "train", str(file), "train.stop_after_step=2", extra])
    end(tracker(), "paused", 2)
    hint = capsys.readouterr().out.partition("Next")[2].splitlines()[0].strip()
    if extra.startswith("name="):
        program, command, *arguments = shlex.split(hint)
        config = config_from_arguments(arguments)
        assert (program, command, config.name, config.train.stop_after_step) == ("rayft", "train", "x", None)
    else:
        assert hint == "to continue, run the same training command with train.stop_after_step=null"


def test_the_next_command_can_be_pasted_into_a_shell(tracker, tmp_path, capsys):
    folder = LocalFolder(tmp_path / "it's $HOME [red]")
    end(driver := tracker(folder=folder), "finished", 6, final=f"{folder}/final")
    driver.close()
    (line,) = (line for line in capsys.readouterr().out.splitlines() if "generate" in line)
    assert shlex.split(line)[1:5] == ["rayft", "generate", folder.uri, "--prompt"]


def test_a_failure_is_one_line_that_a_terminal_does_not_obey(tracker, capsys):
    driver = tracker()
    capsys.readouterr()
    driver.event(Failed(step=3, cause="[b]lost\x1b[2J\nTraceback", ranks=[0, 2], nodes=["a"], steps_redone=1))
    assert capsys.readouterr().err == "warning: Failure at step 3 (ranks 0, 2): [b]lost\\x1b[2J.\n"


def test_a_terminal_gets_a_bar_that_is_redrawn_under_each_line(tracker, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    console = Console(terminal := Terminal())
    tracker(console=console).step(metrics(3))
    console.say("a line")
    for part in terminal.getvalue().split("a line\n"):
        assert all(text in part for text in ("step 3/6", "━", "loss 0.3333  50 tokens/s  6.0s left"))


def test_progress_is_an_occasional_line_off_a_terminal(clock, capsys):
    console = Console()
    for fraction in (0.0, 0.25, 0.5, 0.75, 1.0):
        console.progress("Tokenizing", fraction)
        clock[0] += 6
    assert capsys.readouterr().out == "Tokenizing\nTokenizing 50%\n"


def test_a_closed_pipe_does_not_stop_the_run(tracker):
    reader, writer = os.pipe()
    os.close(reader)
    with io.TextIOWrapper(io.FileIO(writer, "w"), write_through=True) as stream:
        driver = tracker(console=Console(stream))
        driver.step(metrics(1))
    assert len(driver.log.steps()) == 1
