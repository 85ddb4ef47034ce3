"""Against real sqlite stores, read back with MLflow's own client."""

import io
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
from mlflow import MlflowClient
from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository

from rayft.storage.location import LocalFolder
from rayft.tracking.backends.mlflow.address import read_link
from rayft.tracking.backends.mlflow.run import MlflowBackend
from rayft.tracking.backends.protocol import Backlog, DatasetUsed, RunInfo
from rayft.tracking.console.terminal import Console
from rayft.tracking.log.events import (
    CheckpointDamaged,
    CheckpointRemoved,
    End,
    Failed,
    Notice,
    Saved,
    Workers,
)
from tests.tracking.drivers import (
    end,
    history,
    metrics,
    new_tracker,
    only_run,
    result_in,
    save,
    start,
    tick_until,
)

DATA = [DatasetUsed("rows", "aaaa", "local", '{"uri": "/rows"}', '{"num_rows": 3}', "training")]
FIRST_DRIVER = """
import sys
from tests.tracking.drivers import *

folder = open_folder(sys.argv[1]) / "bot"
folder.write("config.yaml", b"name: bot")
tracker = new_tracker(sys.argv[1], parameters={"seed": "0", "parallel.workers": "2", "odd[key]": "x" * 7000})
start(tracker)
for step in (1, 2, 3):
    tracker.step(metrics(step, **({"eval_loss": 0.5} if step == 3 else {})))
    if step == 2:
        save(tracker, folder, 2)
assert "mlflow" not in sys.modules
tick_until(tracker, lambda: False)
"""


def client_of(storage):
    return MlflowClient(f"sqlite:///{storage}/mlflow.db".replace("%", "%25"))


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    """Saved at 2, killed at 3, and finished on more workers by a new driver."""
    storage, work = tmp_path_factory.mktemp("storage"), tmp_path_factory.mktemp("work")
    folder = LocalFolder(storage / "bot")
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in (["init"], [*identity, "commit", "--allow-empty", "-m", "Begin"]):
        subprocess.run(["git", *arguments], cwd=work, check=True, capture_output=True)
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[3])}
    (script := storage / "job.py").write_text(FIRST_DRIVER)
    first = subprocess.Popen([sys.executable, script, storage, "--key=sesame"], cwd=work, env=environment)
    try:
        idle = SimpleNamespace(tick=lambda: first.poll() is None or pytest.fail("the driver ended"))
        tick_until(
            idle, lambda: read_link(folder) and "rayft.events_until" in only_run(client_of(storage)).data.tags
        )
        children = psutil.Process(first.pid).children()
    finally:
        first.send_signal(signal.SIGKILL)
        first.wait()
    (folder.path / "mlflow.json").unlink()  # as if it was killed between creating the run and noting it

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(work)
        patch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", '{"metadata": {"job_submission_id": "raysubmit_1"}}')
        tracker = new_tracker(
            storage,
            parameters={"seed": "0", "parallel.workers": "3"},
            register_as="tickets",
            tags={"team": "a", "notes": "https://me:sesame@host"},
            datasets=DATA,
            results=lambda: [result_in(folder, 6)],
            console=Console(said := io.StringIO()),
        )
        start(tracker, 2)
        folder.write("config.yaml", b"precision: bf16")
        tracker.event(Workers(step=2, workers=3, precision="bf16"))
        tracker.event(Failed(step=3, cause="a node was lost", ranks=[1], nodes=["n1"], steps_redone=1))
        for step in (3, 4, 5, 6):
            tracker.node_usage("10.0.0.1/ab12", {"gpu_0_utilization_percentage": 93.0})
            tracker.step(
                metrics(step, 10.0 * step, workers=3, **({"eval_loss": 0.25} if step % 3 == 0 else {}))
            )
            if step % 2 == 0:
                save(tracker, folder, step)
                (folder / f"checkpoints/step-{step - 2:06d}").delete_all()
                tracker.event(CheckpointRemoved(step=step - 2, cause="retention"))
        end(tracker, "finished", 6, final=f"{folder}/final")
        tracker.close()
    client = client_of(storage)
    return SimpleNamespace(
        storage=storage,
        work=work,
        folder=folder,
        children=children,
        client=client,
        run=only_run(client),
        said=said.getvalue(),
    )


def test_a_killed_and_resumed_run_is_one_finished_run_with_each_steps_first_value(resumed):
    assert resumed.run.info.status == "FINISHED"
    losses = [(1, 1.0), (2, 1 / 2), (3, 1 / 3), (4, 40.0), (5, 50.0), (6, 60.0)]
    assert history(resumed.client, resumed.run, "loss") == losses
    assert history(resumed.client, resumed.run, "eval_loss") == [(3, 0.5), (6, 0.25)]
    assert read_link(resumed.folder).run_id == resumed.run.info.run_id


def test_the_summary_names_the_registered_version(resumed):
    summary = resumed.said.partition("Finished at step 6")[2].partition("Next")[0]
    assert "Registry  models:/tickets/1 (step 6)" in summary


def test_a_killed_driver_leaves_no_process(resumed):
    (child,) = resumed.children
    assert not child.is_running() or child.status() == psutil.STATUS_ZOMBIE


def test_a_changed_parameter_keeps_its_first_value_and_shows_the_new_one_in_a_tag(resumed):
    data = resumed.run.data
    assert data.params == {"seed": "0", "parallel.workers": "2", "odd_key_": "x" * 5000}
    assert {key: value for key, value in data.tags.items() if key.startswith("rayft.current.")} == {
        "rayft.current.parallel.workers": "3"
    }


def test_the_commit_failures_goodput_and_system_metrics_are_there(resumed):
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=resumed.work, text=True).strip()
    assert resumed.run.data.tags["mlflow.source.git.commit"] == commit
    assert "a node was lost" in resumed.run.data.tags["rayft.last_failure"]
    assert resumed.run.data.metrics["goodput"] == 0.75
    assert resumed.run.data.metrics["system/system_memory_usage_megabytes"] > 1


def test_the_kept_checkpoints_are_linked_and_deleted_ones_leave_no_artifact(resumed):
    artifacts = LocalFolder(Path(resumed.run.info.artifact_uri.removeprefix("file://")))
    assert (artifacts / "checkpoints").children() == ["step-000006"]
    assert json.loads(artifacts.read("checkpoints/step-000006/manifest.json")) == {"step": 6}
    location = {"step": 6, "uri": f"{resumed.folder}/checkpoints/step-000006", "bytes": 3_000_000}
    assert json.loads(artifacts.read("checkpoints/step-000006/location.json")) == location | {"state": "kept"}
    assert artifacts.read("events.jsonl") == resumed.folder.read("events.jsonl")


def test_the_config_and_the_precision_are_those_that_the_workers_resolved(resumed):
    artifacts = Path(resumed.run.info.artifact_uri.removeprefix("file://"))
    assert (artifacts / "config.yaml").read_text() == "precision: bf16"
    assert resumed.run.data.tags["rayft.precision"] == "bf16"


def test_the_script_the_job_and_the_users_tags_are_there_without_secrets(resumed):
    tags = resumed.run.data.tags
    assert tags["mlflow.source.name"] == str(resumed.storage / "job.py")
    assert (tags["rayft.ray_job_id"], tags["team"], tags["notes"]) == ("raysubmit_1", "a", "https://***@host")
    assert b"sesame" not in (resumed.storage / "mlflow.db").read_bytes()


def test_each_sample_of_a_node_is_a_system_metric_once(resumed):
    key = "system/10.0.0.1-ab12/gpu_0_utilization_percentage"
    assert history(resumed.client, resumed.run, key) == [(0, 93.0)]


def test_the_same_command_again_adds_nothing(resumed, capsys):
    artifacts = resumed.storage / "mlflow.db.artifacts"
    (description,) = artifacts.rglob("MLmodel")
    before, results = description.read_text(), [result_in(resumed.folder, 6)]
    new_tracker(resumed.storage, datasets=DATA, results=lambda: results, register_as="tickets").close()
    output = capsys.readouterr()
    assert (output.err, output.out.splitlines()[-1]) == ("", "Registry: models:/tickets/1 (step 6)")
    (version,) = resumed.client.search_model_versions("name = 'tickets'")
    (model,) = resumed.client.search_logged_models([resumed.run.info.experiment_id])
    assert version.source == f"models:/{model.model_id}"
    assert version.tags["rayft.uri"] == model.tags["rayft.uri"] == f"{resumed.folder}/results/step-000006"
    assert description.read_text() == before
    run = resumed.client.get_run(resumed.run.info.run_id)
    assert [(output.model_id, output.step) for output in run.outputs.model_outputs] == [(model.model_id, 6)]
    assert run.info.end_time == resumed.run.info.end_time
    (used,) = run.inputs.dataset_inputs
    assert (used.dataset.name, used.dataset.profile, used.tags[0].value) == (
        "rows",
        '{"num_rows": 3}',
        "training",
    )


def test_the_experiment_is_marked_as_model_training(resumed):
    tags = resumed.client.get_experiment_by_name("rayft").tags
    assert tags["mlflow.experimentKind"] == "custom_model_development"


def test_nothing_lands_in_the_working_directory(resumed):
    assert [path.name for path in resumed.work.iterdir()] == [".git"]
    assert str(resumed.work) not in resumed.client.get_experiment("0").artifact_location


@pytest.mark.slow
def test_drivers_that_create_one_store_at_once_each_get_their_run_and_state(resumed, tmp_path, capsys):
    storage = tmp_path / "50%20 off"
    shutil.copytree(resumed.folder.path, storage / "bot")  # a finished run meets a store that lacks it
    trackers = [new_tracker(storage, name=name) for name in ("bot", "failed", "interrupted")]
    for tracker, state in zip(trackers[1:], ("failed", "interrupted"), strict=True):
        start(tracker)
        tracker.step(metrics(1))
        end(tracker, state, 1)
    for tracker in trackers:
        tracker.close()
    assert capsys.readouterr().err == ""
    client = client_of(storage)
    statuses = [only_run(client, name).info.status for name in ("bot", "failed", "interrupted")]
    assert statuses == ["FINISHED", "FAILED", "KILLED"]
    assert history(client, only_run(client), "loss") == [(1, 1), (2, 0.5), (3, 30), (4, 40), (5, 50), (6, 60)]
    assert not list(storage.glob(".*"))


@pytest.fixture
def delivered(resumed, request, monkeypatch):
    """A run in that store, fed in this process. Its `tell` takes events."""
    monkeypatch.setattr("mlflow.set_tracking_uri", lambda _: None)
    name, uri = request.node.name, f"sqlite:///{resumed.storage}/mlflow.db"
    info = RunInfo(name, name, name, str(resumed.storage), mlflow_uri=uri, experiment="others")
    run = MlflowBackend(info, lambda reply: "link" in reply or pytest.fail(str(reply)))
    backlog = Backlog()

    def tell(*events):
        backlog.add({"events": [event.as_line() for event in events]})
        run.deliver(backlog)

    place = resumed.client.get_run(run.run_id).info.artifact_uri.removeprefix("file://")
    return SimpleNamespace(tell=tell, artifacts=LocalFolder(Path(place)))


def test_a_checkpoints_folder_that_must_stay_says_what_became_of_it(delivered, monkeypatch):
    delivered.artifacts.write("checkpoints/step-000001/location.json", b"{}")  # as version 0.1 left it
    delivered.tell(*(Saved(step=step, uri="there") for step in range(1, 6)))
    delivered.tell(CheckpointRemoved(step=1), CheckpointRemoved(step=2), CheckpointDamaged(step=5))
    monkeypatch.setattr(LocalArtifactRepository, "delete_artifacts", mock.Mock(side_effect=PermissionError))
    delivered.tell(CheckpointRemoved(step=3))
    folders = delivered.artifacts / "checkpoints"
    places = [json.loads(folders.read(name)) for name in folders.files()]
    assert {one["step"]: one["state"] for one in places} == {
        1: "deleted",
        3: "deleted",
        4: "kept",
        5: "damaged",
    }


def test_a_long_list_of_events_is_sent_when_it_has_grown_and_at_the_end(delivered):
    counts = []
    for count in (1200, 1, 400):
        delivered.tell(*(Notice(cause="news") for _ in range(count)))
        counts.append(delivered.artifacts.read("events.jsonl").count(b"\n"))
    delivered.tell(End(state="paused", step=1))
    assert [*counts, delivered.artifacts.read("events.jsonl").count(b"\n")] == [1200, 1200, 1601, 1602]
