import json
import os
import socket
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from rayft.cli.app import app
from rayft.cli.status import draw_curve
from rayft.config.loading import RECORD_KEY, load_config
from rayft.run.inputs.resolving import with_defaults
from rayft.run.lease import Lease
from rayft.run.record import Resolved, RunRecord
from rayft.run.status import summarise
from rayft.storage.location import LocalFolder, open_folder
from rayft.tracking.backends.mlflow.address import MlflowLink, write_link
from rayft.tracking.log.events import End, Failed, Recovered, Saved, Start, event_from
from rayft.tracking.log.runlog import RunLog
from tests.tracking.drivers import metrics


@pytest.fixture
def folder(tmp_path):
    """Four steps of ten, of 2 s each, around a failure that took 12 s. No end is recorded."""
    folder = LocalFolder(tmp_path / "bot")
    log = RunLog(folder)
    log.add_event(Start(time=90, step=0, total_steps=10))
    log.add_step(metrics(1, time=102))
    log.add_step(metrics(2, time=104, eval_loss=0.75))
    log.add_event(Saved(time=104, step=2, uri=f"{folder}/checkpoints/step-000002", bytes=2_500_000))
    log.add_event(Failed(time=105, step=3, cause="lost\x1b[2J", ranks=[1], nodes=["n1"], steps_redone=0))
    log.add_event(Recovered(time=118, step=3, seconds=13.0, phases={"loading": 12.0, "first_step": 1.0}))
    log.add_step(metrics(3, time=118, workers=1))
    log.add_step(metrics(4, time=120, workers=1))
    folder.write("checkpoints/step-000002/manifest.json", b"{}")
    folder.write("checkpoints/step-000004/uncommitted.safetensors", b"")
    write_link(folder, MlflowLink("https://me:secret@mlflow.internal", "7", "abc"))
    return folder


def summary_of(folder, driver):
    return summarise(folder, RunLog(folder).digest(), driver=driver, now=132)


def status(*arguments):
    return CliRunner().invoke(app, ["status", *map(str, arguments)])


def test_json_tells_all_of_a_run_whose_driver_died(folder):
    assert json.loads(status(folder, "--json").stdout) == {
        "run": folder.uri,
        "state": "dead",
        "cause": "its driver is gone and recorded no end",
        "driver": None,
        "updated": 120,
        "step": 4,
        "total_steps": 10,
        "seconds_left": None,
        "loss": 0.25,
        "eval_loss": 0.75,
        "reward": None,
        "eval_reward": None,
        "tokens_per_s": 50,
        "goodput": 8 / 20,
        "workers": [
            {"first_step": 1, "last_step": 2, "workers": 2},
            {"first_step": 3, "last_step": 4, "workers": 1},
        ],
        "failures": [
            {
                "time": 105,
                "step": 3,
                "cause": "lost\x1b[2J",
                "ranks": [1],
                "nodes": ["n1"],
                "steps_redone": 0,
                "seconds": 13,
                "phases": {"loading": 12, "first_step": 1},
            }
        ],
        "checkpoints": [{"step": 2, "uri": f"{folder}/checkpoints/step-000002", "bytes": 2_500_000}],
        "final": None,
        "result": None,
        "mlflow": "https://mlflow.internal/#/experiments/7/runs/abc?workflowType=machine_learning",
    }
    assert b"secret" not in folder.read("mlflow.json")


def test_a_live_run_has_time_left_and_a_stall_lowers_its_goodput(folder):
    summary = summary_of(folder, "head:7")
    assert (summary.state, summary.seconds_left, summary.goodput) == ("running", 12, 8 / 32)


@pytest.mark.parametrize(
    ("events", "driver", "state"),
    [
        (["failure"], "head:7", "recovering"),
        (["failure", "waiting"], "head:7", "waiting"),
        (["waiting", "workers"], "head:7", "running"),
        (["end"], None, "paused"),
        (["end", "start"], "head:7", "starting"),
        (["end", "start"], None, "dead"),
    ],
)
def test_the_state_follows_the_latest_events_and_the_driver(folder, events, driver, state):
    for kind in events:
        RunLog(folder).add_event(
            event_from(
                {
                    "event": kind,
                    "time": 125,
                    "step": 4,
                    "state": "paused",
                    "total_steps": 10,
                    "workers": 1,
                    "seconds": 1.0,
                }
            )
        )
    assert summary_of(folder, driver).state == state


def test_the_report_needs_no_heavy_library_and_changes_nothing(folder):
    script = "from rayft.cli.app import main; main()"
    before = folder.files()
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-c", script, "status", folder.uri],
        env={**os.environ, "PYTHONIOENCODING": "ascii"},
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert imported & {"typer", "ray", "torch", "mlflow", "transformers"} == {"typer"}
    for part in (
        "dead",
        "step 4 of 10",
        "1 for steps 3 to 4",
        "lost\\x1b[2J",
        "loading 12s, first step 1.0s",
        "40%",
        "step 2 (2.5 MB)",
        "|*",
    ):
        assert part in result.stdout
    assert folder.files() == before


def test_a_run_is_live_while_a_driver_holds_its_lease(folder, tmp_path):
    with Lease(folder), Lease(LocalFolder(tmp_path / "new")):
        report = json.loads(status(folder, "--json").stdout)
        assert (report["state"], report["driver"]) == ("running", f"{socket.gethostname()}:{os.getpid()}")
        assert "starting" in status(tmp_path / "new").stdout


def test_a_run_in_s3_is_read_while_it_is_live_and_after_it_has_ended(s3):
    uri = f"{s3.new_uri()}/bot"
    folder = open_folder(uri)
    log = RunLog(folder)
    with Lease(folder):
        log.add_event(Start(step=0, total_steps=10))
        log.add_step(metrics(1))
        log.add_step(metrics(2))
        folder.write("checkpoints/step-000001/manifest.json", b"{}")
        folder.write("checkpoints/step-000002/uncommitted.safetensors", b"x")
        log.flush()
        assert not folder.exists("metrics.jsonl")  # the steps are in segments only
        report = json.loads(status(uri, "--json").stdout)
        log.add_event(End(state="paused", step=2))
        log.close()
    assert (report["run"], report["state"], report["step"], report["loss"]) == (uri, "running", 2, 0.5)
    assert report["checkpoints"] == [{"step": 1, "uri": f"{uri}/checkpoints/step-000001", "bytes": None}]
    text = status(uri).stdout
    assert "paused" in text
    assert "step 2 of 10 (20%)" in text


def test_a_run_in_a_newer_format_is_refused(folder):
    folder.write("config.yaml", f"{RECORD_KEY}: {{format_version: 999}}".encode())
    result = status(folder)
    assert result.exit_code == 2
    assert "Upgrade rayft" in result.stderr


def test_what_is_not_a_run_is_refused(folder):
    for place, remedy in (
        (folder.path / "checkpoints", "RUN is"),
        (folder.path / "missing", "RUN is"),
        (folder.path / "events.jsonl", "RUN is"),
    ):
        result = status(place)
        assert result.exit_code == 2
        assert remedy in result.stderr


def test_a_storage_is_a_table_of_its_runs_and_of_what_sets_them_apart(tmp_path):
    resolved = Resolved("id", {}, {}, 1, 10, "text", [])
    for name, settings, losses in [
        ("slow", ["optimizer.lr=1e-5"], [0.9, 0.8]),
        ("fast", ["lora.r=8"], [0.5, 0.7]),
        ("full", ["lora=null"], []),
    ]:
        run = LocalFolder(tmp_path / name)
        config = load_config(None, [f"name={name}", "model.name=m", "data.train=d", *settings])
        RunRecord(with_defaults(config), resolved).write(run)  # as a new run is recorded
        log = RunLog(run)
        log.add_event(Start(step=0, total_steps=10))
        for step, loss in enumerate(losses, start=1):
            log.add_step(metrics(step, eval_loss=loss))
        log.add_event(End(state="paused", step=len(losses)))
    LocalFolder(tmp_path).write("broken/config.yaml", b"[")
    LocalFolder(tmp_path).write("mlflow.db", b"")
    assert status(tmp_path).stdout.splitlines() == [
        "run     state       step  loss    best eval_loss  lora.r  optimizer.lr  lora",
        "fast    paused      2/10  0.5000  0.5000 at 1     8       0.0002        true",
        "slow    paused      2/10  0.5000  0.8000 at 2     16      1e-05         true",
        "broken  unreadable  0/?   -       -               -       -             -",
        "full    paused      0/10  -       -               -       2e-05         false",
    ]
    best = json.loads(status(tmp_path, "--json").stdout)["runs"][0]
    assert (best["run"], best["best_step"], best["settings"]["lora.r"]) == (str(tmp_path / "fast"), 1, 8)


def test_a_falling_line_runs_from_top_left_to_bottom_right():
    assert draw_curve([(1, 3.0), (9, 1.0)], width=20, height=2, ascii_only=True) == [
        "       3 |*****",
        "       1 |     *****",
        "          step 1   9",
    ]


def test_a_flat_line_is_drawn():
    assert draw_curve([(1, 2.0), (2, 2.0)], width=20, height=1, ascii_only=False)[0].endswith("⠉" * 10)
