"""Against a real `mlflow server` on loopback, and against servers that refuse or never answer."""

import base64
import contextlib
import http.client
import http.server
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import mlflow
import pytest
from mlflow import MlflowClient
from mlflow.artifacts import download_artifacts

from rayft.storage.location import LocalFolder
from rayft.tracking import mirror
from rayft.tracking.backends.protocol import DatasetUsed
from rayft.tracking.log.events import CheckpointRemoved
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


class Lines:
    """A console that keeps what it is told."""

    is_terminal = False

    def __init__(self):
        self.said, self.warnings = [], []
        self.say, self.warn = self.said.append, self.warnings.append
        self.bar = self.close = lambda *_: None


@pytest.fixture
def relay(server):
    """A way to the same server. Its `fault` takes a method and a path, and may give an error code."""

    class Relay(http.server.BaseHTTPRequestHandler):
        def relay(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if code := front.fault(self.command, self.path):
                self.send_error(code)
                return
            with contextlib.closing(http.client.HTTPConnection(server.uri.removeprefix("http://"))) as real:
                real.request(self.command, self.path, body, dict(self.headers))
                reply = real.getresponse()
                self.send_response(reply.status)
                self.end_headers()
                self.wfile.write(reply.read())

        do_GET = do_POST = do_PUT = do_PATCH = relay

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Relay) as front:
        front.uri = f"http://127.0.0.1:{front.server_port}"
        threading.Thread(target=front.serve_forever, daemon=True).start()
        yield front
        front.shutdown()


def registered_weights(uri, name, tmp_path):
    """Of each version, as it downloads."""
    mlflow.set_tracking_uri(uri)
    numbers = sorted(one.version for one in MlflowClient().search_model_versions(f"name = '{name}'"))
    folders = [download_artifacts(f"models:/{name}/{one}", dst_path=tmp_path / one) for one in numbers]
    assert all(Path(folder, "MLmodel").exists() for folder in folders)
    return [Path(folder, "adapter_model.safetensors").read_text() for folder in folders]


@pytest.mark.slow
def test_an_outage_for_steps_2_to_4_costs_one_warning_and_no_metric(server, tmp_path):
    folder, console = LocalFolder(tmp_path / "bot"), Lines()
    tracker = new_tracker(
        tmp_path,
        uri=server.uri,
        register_as="tickets",
        console=console,
        results=lambda: [result_in(folder, 6)],
    )
    client = MlflowClient(server.uri, server.uri)
    start(tracker)
    tracker.step(metrics(1))
    tick_until(
        tracker, lambda: folder.exists("mlflow.json") and "rayft.events_until" in only_run(client).data.tags
    )

    server.kill()
    for step in (2, 3, 4):
        tracker.step(metrics(step))
    save(tracker, folder, 4)
    tick_until(tracker, lambda: console.warnings)
    assert len(folder.read("metrics.jsonl").splitlines()) == 4

    server.start()
    tick_until(tracker, lambda: "MLflow has caught up." in console.said)
    (artifacts,) = server.log.parent.glob(f"mlartifacts/*/{only_run(client).info.run_id}")
    (events,) = artifacts.rglob("events.jsonl")
    assert b'"save"' not in events.read_bytes()  # a save alone does not send the log again
    for step in (5, 6):
        tracker.step(metrics(step))
    save(tracker, folder, 6)
    tracker.event(CheckpointRemoved(step=4, cause="retention"))
    end(tracker, "finished", 6, final=f"{folder}/final")
    tracker.close()

    (warning,) = console.warnings
    assert server.uri in warning
    run = only_run(client)
    assert run.info.status == "FINISHED"
    assert history(client, run, "loss") == [(step, 1 / step) for step in range(1, 7)]
    manifests = artifacts.rglob("manifest.json")
    assert [path.parent.name for path in manifests] == ["step-000006"]
    (version,) = client.search_model_versions("name = 'tickets'")
    assert version.tags["rayft.uri"] == f"{folder}/results/step-000006"
    (output,) = client.get_run(run.info.run_id).outputs.model_outputs
    assert version.source == f"models:/{output.model_id}"
    assert f"{server.uri}/#/experiments/{run.info.experiment_id}/runs/{run.info.run_id}" in console.said[-1]


@pytest.mark.slow
def test_a_server_without_logged_models_gets_the_model_among_the_runs_artifacts(relay, tmp_path):
    console, result = Lines(), result_in(LocalFolder(tmp_path / "old"), 6)
    relay.fault = lambda _, path: (
        404 * any(part in path for part in ("/logged-models", "/outputs", "/log-inputs"))
    )
    datasets = [DatasetUsed("rows", "aaaa", "local", "{}", "{}", "training")]
    settings = {"uri": relay.uri, "register_as": "old-tickets", "datasets": datasets}
    tracker = new_tracker(tmp_path, name="old", console=console, results=lambda: [result], **settings)
    start(tracker)
    end(tracker, "finished", 6, final=f"{tmp_path}/old/final")
    tracker.close()

    (warning,) = console.warnings
    assert warning.startswith("MLflow did not take the run's datasets")
    assert "DOCTYPE" not in warning
    assert registered_weights(relay.uri, "old-tickets", tmp_path) == ["weights of step 6"]
    assert only_run(MlflowClient(relay.uri), "old").info.status == "FINISHED"


@pytest.mark.slow
def test_a_broken_upload_registers_nothing_and_the_same_command_goes_on_however_long_it_takes(
    relay, tmp_path, monkeypatch
):
    console, folder, sent = Lines(), LocalFolder(tmp_path / "slow"), []
    result_in(folder, 6)
    folder.write("results/step-000006/large.safetensors", bytes(20_000_000))
    results = [result_in(folder, 3), result_in(folder, 6)]
    settings = {"uri": relay.uri, "register_as": "slow", "results": lambda: results, "console": console}

    relay.fault = lambda _, path: 503 * path.endswith("large.safetensors")
    tracker = new_tracker(tmp_path, name="slow", **settings)
    tracker.close()
    assert "run the same command again" in console.warnings.pop()
    assert registered_weights(relay.uri, "slow", tmp_path) == []

    def slowly(method, path):
        sent.append(method == "PUT" and path.rpartition("/")[2])
        if sent[-1] == "large.safetensors":
            time.sleep(1)  # for the driver to hear of the upload, and then to see the clock
            clock.ahead += mirror.CLOSE_WAIT_S + 10
            time.sleep(1)

    clock = SimpleNamespace(ahead=0, monotonic=lambda: time.monotonic() + clock.ahead)
    monkeypatch.setattr(mirror, "time", clock)
    relay.fault = slowly
    new_tracker(tmp_path, name="slow", **settings).close()
    assert console.warnings == []
    assert sent.count("MLmodel") == sent.count("large.safetensors") == 1
    assert registered_weights(relay.uri, "slow", tmp_path) == ["weights of step 3", "weights of step 6"]


@pytest.mark.slow
def test_a_run_that_the_store_loses_is_delivered_again_whole(server, tmp_path):
    folder, console, client = LocalFolder(tmp_path / "lost"), Lines(), MlflowClient(server.uri)
    tracker = new_tracker(tmp_path, name="lost", uri=server.uri, console=console)
    start(tracker)
    tracker.step(metrics(1))
    save(tracker, folder, 1)
    tick_until(
        tracker,
        lambda: folder.exists("mlflow.json") and "rayft.events_until" in only_run(client, "lost").data.tags,
    )
    client.delete_run(only_run(client, "lost").info.run_id)
    tracker.step(metrics(2))
    tick_until(tracker, lambda: console.warnings)
    tracker.close()
    run = only_run(client, "lost")
    assert history(client, run, "loss") == [(1, 1.0), (2, 0.5)]
    assert len(client.list_artifacts(run.info.run_id, "checkpoints/step-000001")) == 2


def test_credentials_reach_the_server_and_nothing_else(tmp_path, monkeypatch, capfd):
    received = []

    class Refusing(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            received.append(self.headers["Authorization"])
            self.send_error(401, "wrong password open-sesame")

        def log_message(self, *_):
            pass

    monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", "me")
    monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", "open-sesame")
    with http.server.HTTPServer(("127.0.0.1", 0), Refusing) as refusing:
        threading.Thread(target=refusing.serve_forever, daemon=True).start()
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{refusing.server_port}")
        tracker = new_tracker(tmp_path)
        start(tracker)
        tracker.close()
        refusing.shutdown()
    assert received[0] == "Basic " + base64.b64encode(b"me:open-sesame").decode()
    output = "".join(capfd.readouterr())
    assert "401" in output
    assert "open-sesame" not in output + "".join(path.read_text() for path in tmp_path.rglob("*.json*"))
