"""One run on a real multi-node cluster, through every fault in turn, must equal an undisturbed one.

Each kind of effect is met once here. The decisions are tested in `simulation/`.
"""

import os
import shutil
import signal
import time
from types import SimpleNamespace

import pytest

import rayft
from rayft.storage.location import LocalFolder
from rayft.tracking.backends.mlflow.address import read_link
from rayft.tracking.log.events import Stopping
from tests.launch.conftest import mlflow_runs, undisturbed_steps
from tests.support.clusters import Nodes, is_alive, kill_all, rayft_train, wait_until
from tests.support.plain_loop import assert_same_steps
from tests.support.tiny import tiny_settings, token_rows, write_rows
from tests.tracking import drivers

pytestmark = [pytest.mark.cluster, pytest.mark.slow]


def after(driver, fault, kind):
    """Cause a fault some unsaved steps on, and return the event that tells of the recovery."""
    began = time.time()
    driver.wait_until(lambda: sum(step["time"] > began for step in driver.steps()) > 3, "some steps")
    began = time.time()
    fault()
    return driver.wait_for_event(kind, began)


@pytest.fixture(scope="module")
def inputs(inputs, tmp_path_factory):
    """Too many rows to learn by heart: that would amplify rounding differences, faults or none."""
    rows = token_rows(8000)
    return SimpleNamespace(
        model=inputs.model, rows=rows, train=write_rows(tmp_path_factory.mktemp("rows") / "train.jsonl", rows)
    )


@pytest.fixture(scope="module")
def story(inputs, tmp_path_factory):
    storage = tmp_path_factory.mktemp("faults")
    run, seen = storage / "tiny", {}
    settings = [*tiny_settings(inputs.model, storage, inputs.train), "train.max_steps=1000000"]
    settings += ["optimizer.lr=2e-4", "optimizer.warmup_steps=10", "parallel.workers=[1,3]"]
    settings += ["checkpoint.every_steps=1000000"]
    with Nodes(1) as nodes:
        nodes.add(cpus=2)
        with rayft_train(run, settings, nodes.environment) as driver:
            seen["killed"] = after(driver, lambda: nodes.workers()[0].kill(), "recovered")
            seen["parents"] = [" ".join(worker.parent().cmdline()) for worker in nodes.workers()]
            kinds = ("Mailbox", "TrainController", "NodeAgent", "RayTrainWorker")
            seen["niceness"] = {
                kind: {one.nice() - os.nice(0) for one in nodes.actors(kind)} for kind in kinds
            }
            seen["removed"] = after(driver, nodes.lose, "resize")
            seen["added"] = after(driver, nodes.add, "resize")
            helpers = [
                *nodes.actors("Mailbox"),
                *nodes.actors("TrainController"),
                nodes.actors("NodeAgent")[-1],
            ]
            seen["control"] = after(driver, lambda: kill_all(helpers), "recovered")
            orphans = nodes.workers()
            driver.process.kill()
            wait_until(lambda: not any(map(is_alive, orphans)), "the dead driver's workers to end", 30)
        with rayft_train(run, [*settings, "parallel.strategy=zero3"], nodes.environment) as driver:
            seen["frozen"] = after(driver, lambda: nodes.workers()[-1].suspend(), "recovered")
            seen["drained"] = after(driver, nodes.drain, "resize")
            driver.process.send_signal(signal.SIGTERM)
            return SimpleNamespace(
                **seen,
                exit_code=driver.exit_code(),
                run=run,
                settings=settings,
                steps=driver.steps(),
                events=driver.events(),
                output=driver.output(),
            )


def test_losses_and_batches_are_those_of_an_undisturbed_run(story, inputs, tmp_path):
    expected = undisturbed_steps(story.settings, inputs, tmp_path, 1, last_step=len(story.steps))
    assert_same_steps(story.steps, expected)
    assert [step["batch_digest"] for step in story.steps] == [step["batch_digest"] for step in expected]
    assert {step["workers"] for step in story.steps} == {1, 2, 3}


def test_each_failure_is_recorded_once_with_its_true_cause(story):
    failures = [event for event in story.events if event["event"] == "failure"]
    expected = [
        ("killed", [0], story.killed),
        ("node was lost", [1, 2], story.removed),
        ("message relay", [], story.control),
        ("a signal had stopped its process", [1], story.frozen),
    ]
    assert len(failures) == len(expected)
    for failure, (words, ranks, recovery) in zip(failures, expected, strict=True):
        assert words in failure["cause"]
        assert words in recovery["cause"]
        assert (len(failure["ranks"]), len(failure["nodes"])) == (len(ranks), min(len(ranks), 1))
        assert failure["steps_redone"] == recovery["steps_redone"]
        assert recovery["seconds"] == pytest.approx(sum(recovery["phases"].values()))
        assert recovery["seconds"] > 0


def test_under_lora_a_killed_worker_a_lost_node_and_a_frozen_worker_cost_no_step(story):
    assert [event["steps_redone"] for event in (story.killed, story.removed, story.frozen)] == [0, 0, 0]


def test_the_run_shrinks_and_grows_and_loses_no_step_when_it_has_notice(story):
    resizes = [story.removed, story.added, story.drained]
    assert [(event["from_workers"], event["to_workers"]) for event in resizes] == [(3, 1), (1, 2), (2, 1)]
    assert story.added["steps_redone"] == story.drained["steps_redone"] == 0
    assert "drained" in story.drained["cause"]


def test_a_restart_forks_its_workers(story):
    assert ["fork_server" in parent for parent in story.parents] == [True] * 3


def test_those_that_listen_for_the_workers_run_at_a_higher_priority_than_they(story):
    assert min(story.niceness.pop("RayTrainWorker")) > 0
    assert list(story.niceness.values()) == [{0}] * 3


def test_sigterm_saves_the_last_step_and_exits_143(story):
    assert story.exit_code == 143
    assert (story.run / "checkpoints" / f"step-{len(story.steps):06d}" / "manifest.json").exists()
    assert story.events[-1]["state"] == "interrupted"
    assert 0 < story.events[-1]["goodput"] < 1
    assert "Goodput" in story.output
    assert story.output.count("Stopped by SIGTERM") == 1
    assert "(raylet)" not in story.output


def test_a_driver_that_is_killed_while_it_obeys_sigterm_reads_as_interrupted(story, tmp_path):
    run = shutil.copytree(story.run, tmp_path / "run")
    write_rows(run / "events.jsonl", story.events[:-1])
    assert (rayft.status(run).state, rayft.status(run).cause) == ("interrupted", "Stopped by SIGTERM.")


def test_mlflow_hears_of_a_signal_without_waiting_for_the_end(story, tmp_path):
    shutil.copy(story.run.parent / "mlflow.db", tmp_path)  # a new one takes seconds to make
    tracker, (client, _) = drivers.new_tracker(tmp_path), mlflow_runs(tmp_path)
    drivers.start(tracker)
    drivers.tick_until(tracker, lambda: read_link(LocalFolder(tmp_path / "bot")))
    run_id = read_link(LocalFolder(tmp_path / "bot")).run_id
    assert client.get_run(run_id).info.status == "RUNNING"
    tracker.event(Stopping(step=0, cause="Stopped by SIGTERM."))
    drivers.tick_until(tracker, lambda: client.get_run(run_id).info.status == "KILLED")
    tracker.abandon()


def test_mlflow_has_one_run_with_each_step_once(story):
    client, [run] = mlflow_runs(story.run.parent)
    logged = sorted(metric.step for metric in client.get_metric_history(run.info.run_id, "loss"))
    assert logged == list(range(1, len(logged) + 1))
    assert len(logged) >= len(story.steps)
    assert run.info.status == "KILLED"
