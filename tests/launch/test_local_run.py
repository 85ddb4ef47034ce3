"""`rayft train` with no cluster given: interrupted, paused, damaged, continued at another size, finished."""

import contextlib
import os
import shutil
import signal
import sys
from types import SimpleNamespace

import peft
import psutil
import pytest

import rayft
from rayft.data.preparing.prepare import prepare
from rayft.models.opened import OpenedModel
from rayft.run.inputs.vocabulary import vocabulary_for
from tests.launch.conftest import mlflow_runs, undisturbed_steps
from tests.support.clusters import BIN, Driver, is_alive, rayft_train, read_lines, wait_until
from tests.support.plain_loop import assert_same_steps, load_model, mean_loss
from tests.support.runs import contents
from tests.support.tiny import tiny_settings, write_rows

pytestmark = pytest.mark.cluster


def survey(process):
    """The command lines of its descendants, and every address that they listen on or talk to."""
    commands, hosts = [], set()
    for child in [process, *process.children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            commands.append(" ".join(child.cmdline()))
            hosts |= {
                (item.raddr or item.laddr).ip.removeprefix("::ffff:") for item in child.net_connections("tcp")
            }
    return commands, hosts


@pytest.fixture(scope="module")
def story(inputs, tmp_path_factory):
    storage = tmp_path_factory.mktemp("local")
    run = storage / "tiny"
    settings = [
        *tiny_settings(inputs.model, storage, inputs.train),
        f"data.eval={inputs.eval}",
        "train.epochs=3",
    ]
    settings += ["optimizer.warmup_steps=4", "checkpoint.every_steps=4"]
    with rayft_train(run, [*settings, "parallel.workers=1", "train.stop_after_step=10"]) as driver:
        paused = driver.exit_code(), len(driver.steps()), driver.output()
    [shard] = run.glob("checkpoints/step-000010/*.safetensors")
    content = bytearray(shard.read_bytes())
    content[-100] ^= 1
    shard.write_bytes(content)
    with rayft_train(run, [*settings, "parallel.workers=3"]) as driver:
        assert driver.exit_code() == 0, driver.output()
        found = {"steps": driver.steps(), "events": driver.events(), "output": driver.output()}
    return SimpleNamespace(run=run, settings=settings, paused=paused, **found)


@pytest.mark.slow
def test_paused_on_one_worker_and_resumed_on_three_it_equals_an_unbroken_run_on_two(story, inputs, tmp_path):
    assert story.paused[:2] == (0, 10)
    expected = undisturbed_steps(story.settings, inputs, tmp_path, 2)
    assert_same_steps(story.steps, expected)
    assert [step["batch_digest"] for step in story.steps] == [step["batch_digest"] for step in expected]
    assert len({step["batch_digest"] for step in story.steps}) == 18  # each epoch is shuffled anew


@pytest.mark.slow
def test_a_changed_byte_sends_the_run_back_to_the_last_good_checkpoint_with_a_warning(story):
    assert "warning: The checkpoint of step 10 is damaged" in story.output
    assert [step["workers"] for step in story.steps] == [1] * 8 + [3] * 10


@pytest.mark.slow
def test_stock_peft_loads_the_result_and_reproduces_the_evaluation_loss(story, inputs):
    model = peft.PeftModel.from_pretrained(load_model(inputs.model), story.run / "final")
    assert mean_loss(model, inputs.eval_rows) == pytest.approx(story.steps[-1]["eval_loss"], rel=1e-5)
    assert mean_loss(load_model(inputs.model), inputs.eval_rows) != pytest.approx(
        story.steps[-1]["eval_loss"], rel=1e-3
    )


@pytest.mark.slow
def test_mlflow_has_one_finished_run_with_one_value_per_step(story):
    client, [run] = mlflow_runs(story.run.parent)
    history = sorted(client.get_metric_history(run.info.run_id, "loss"), key=lambda metric: metric.step)
    assert [metric.step for metric in history] == list(range(1, 19))
    assert [metric.value for metric in history] == pytest.approx(
        [step["loss"] for step in story.steps], rel=1e-4
    )
    assert run.info.status == "FINISHED"


@pytest.mark.slow
def test_the_console_has_none_of_the_libraries_noise(story):
    for noise in ("INFO", "WARNING", "pid=", "Traceback", "it/s"):
        assert noise not in story.output + story.paused[2]


@pytest.mark.slow
def test_a_second_ctrl_c_leaves_nothing_behind_and_the_cluster_stayed_on_loopback(inputs, tmp_path):
    settings = [
        *tiny_settings(inputs.model, tmp_path, inputs.train),
        "train.max_steps=1000000",
        "parallel.workers=2",
    ]
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}\n")  # so that a regression contacts nobody
    with rayft_train(
        tmp_path / "tiny", settings, {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1", "HOME": str(tmp_path)}
    ) as driver:
        driver.wait_until(driver.steps, "a step")
        commands, hosts = survey(driver.process)
        family = driver.process.children(recursive=True)
        [worker, _] = [
            child for child in family if is_alive(child) and "RayTrainWorker" in " ".join(child.cmdline())
        ]
        worker.suspend()  # so the first Ctrl-C cannot be obeyed
        driver.process.send_signal(signal.SIGINT)
        driver.wait_until(lambda: "Ctrl-C again" in driver.output(), "the first answer")
        driver.process.send_signal(signal.SIGINT)
        assert driver.exit_code() == 130
        assert not driver.events("failure")  # it did not wait to find the frozen worker
    wait_until(lambda: not any(map(is_alive, family)), "every process to end", patience_s=20)
    assert hosts <= {"127.0.0.1", "::1"}
    assert not any("dashboard.py" in command for command in commands)  # it is what asks who hosts it


def test_with_no_output_and_an_odd_temporary_folder_it_survives_a_kill_and_saves_on_a_hangup(
    inputs, tmp_path
):
    settings = [*tiny_settings(inputs.model, tmp_path, inputs.train), "train.max_steps=1000000"]
    (odd := tmp_path / ("é" + "x" * 135)).mkdir()
    terminal = ["setsid", "env", "--default-signal=HUP"]  # even if the tests run under nohup
    command = [*terminal, "sh", "-c", 'exec "$@" >&-', "sh", BIN / "rayft", "train", *settings]
    with Driver(tmp_path / "tiny", command, {"TMPDIR": str(odd), "RAY_TMPDIR": ""}) as driver:
        driver.wait_until(driver.steps, "a step")
        for child in driver.process.children(recursive=True):
            if is_alive(child) and "RayTrainWorker" in " ".join(child.cmdline()):
                child.kill()
        driver.wait_until(lambda: driver.events("recovered"), "the recovery")
        os.killpg(driver.process.pid, signal.SIGHUP)  # as a terminal does, to Ray's processes too
        assert driver.exit_code() == 129, driver.output()
        [failure] = driver.events("failure")
    assert (failure["ranks"], "killed" in failure["cause"]) == ([0], True)
    assert driver.events("save")[-1]["step"] == driver.steps()[-1]["step"]
    assert any("takes CPUs" in notice["cause"] for notice in driver.events("notice"))


TWO_THREADS = """
import threading, ray, rayft
from rayft.launch.cluster.connection import Connection

config = rayft.load_config(None, ["model.name=m", "data.train=d"])
opened, joined = threading.Event(), threading.Event()

def first():
    with Connection(config) as cluster:
        cluster.open()
        opened.set()
        joined.wait()

(thread := threading.Thread(target=first)).start()
opened.wait()
with Connection(config) as cluster:
    cluster.open()
    joined.set()
    thread.join()
    assert ray.get(ray.remote(lambda: 7).remote(), timeout=60) == 7
assert not ray.is_initialized()
"""


@pytest.mark.slow
def test_a_local_cluster_lasts_until_the_last_thread_that_uses_it_is_done(tmp_path):
    with Driver(tmp_path, [sys.executable, "-c", TWO_THREADS], {"RAYFT_FORK_WORKERS": "0"}) as driver:
        assert driver.exit_code() == 0, driver.output()


@pytest.mark.slow
def test_a_half_copied_run_is_refused_and_left_as_it_is(story, tmp_path):
    lacking = shutil.ignore_patterns("final", "results", "shard-00001-*")
    run = shutil.copytree(story.run.parent, tmp_path / "runs", ignore=lacking) / "tiny"
    before = contents(run)
    with pytest.raises(rayft.InputError, match=r"(?s)step 18: .*is missing.*To start again"):
        rayft.train(rayft.load_config(None, [*story.settings, f"storage={run.parent}"]))
    assert contents(run) == before


@pytest.mark.slow
def test_the_same_command_on_a_finished_run_trains_nothing_and_says_so(story, capsys):
    before = (story.run / "metrics.jsonl").read_text()
    result = rayft.train(rayft.load_config(None, story.settings))
    assert "already finished" in capsys.readouterr().out
    assert (result.state, result.step, result.final) == ("finished", 18, str(story.run / "final"))
    assert (story.run / "metrics.jsonl").read_text() == before
    assert (rayft.status(story.run).state, rayft.status(story.run).step) == ("finished", 18)


@pytest.mark.slow
def test_another_rank_exits_2_and_shows_the_difference(story):
    with rayft_train(story.run, [*story.settings, "lora.r=8"]) as driver:
        assert driver.exit_code() == 2
    assert "lora.r: 16 -> 8" in driver.output()
    assert "Traceback" not in driver.output()


@pytest.mark.slow
def test_changed_data_is_refused_even_on_a_finished_run(story, inputs, tmp_path):
    changed = write_rows(tmp_path / "train.jsonl", [*inputs.rows[:-1], inputs.eval_rows[0]])
    config = rayft.load_config(None, [*story.settings, f"data.train={changed}"])
    prepare(
        config, vocabulary_for(OpenedModel(config.model)), on_cluster=False, notice=print
    )  # spares this test a cluster
    with pytest.raises(rayft.InputError, match=r"data\.train: its content has changed") as caught:
        rayft.train(config)
    assert caught.value.exit_code == 2


@pytest.mark.slow
def test_a_finished_run_without_its_checkpoints_cannot_grow(story, tmp_path):
    shutil.copytree(story.run.parent, tmp_path / "runs", ignore=shutil.ignore_patterns("checkpoints"))
    settings = [*story.settings, f"storage={tmp_path / 'runs'}", "train.epochs=4"]
    with pytest.raises(rayft.InputError, match="its checkpoints are gone"):
        rayft.train(rayft.load_config(None, settings))
    assert len(read_lines(tmp_path / "runs" / "tiny" / "metrics.jsonl")) == 18
