"""Against a real `mlflow server` on loopback, and against servers that refuse or never answer."""

import base64
import contextlib
import http.client
import http.server
import socket
import sys
import threading
import urllib.request

import pytest
from mlflow import MlflowClient

from rayft.storage.local import LocalFolder
from rayft.tracking.log.events import CheckpointRemoved
from rayft.tracking.mlflow import mirror as mlflow_mirror
from tests.support.services import Server, free_ports
from tests.tracking.drivers import end, history, metrics, new_tracker, only_run, save, start, tick_until


class Lines:
    """A console that keeps what it is told."""

    is_terminal = False

    def __init__(self):
        self.said, self.warnings = [], []
        self.say, self.warn = self.said.append, self.warnings.append
        self.bar = self.close = lambda *_: None


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Able to start again on the same port."""
    (port,) = free_ports(1)
    uri = f"http://127.0.0.1:{port}"
    options = f"--backend-store-uri sqlite:///server.db --host 127.0.0.1 --port {port} --workers 1"
    server = Server(
        [sys.executable, "-m", "mlflow", "server", *options.split()],
        tmp_path_factory.mktemp("server") / "server.log",
        lambda: urllib.request.urlopen(f"{uri}/health", timeout=5).read(),
        {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_MODEL_CATALOG_URI": ""},
    )
    server.uri = uri
    with server:
        yield server


@pytest.fixture
def old_server(server):
    """The address of the same server without logged models, as in MLflow 2, and without dataset inputs."""

    class Older(http.server.BaseHTTPRequestHandler):
        def relay(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if any(part in self.path for part in ("/logged-models", "/runs/outputs", "/runs/log-inputs")):
                self.send_error(404)
                return
            with contextlib.closing(http.client.HTTPConnection(server.uri.removeprefix("http://"))) as real:
                real.request(self.command, self.path, body, dict(self.headers))
                reply = real.getresponse()
                self.send_response(reply.status)
                self.end_headers()
                self.wfile.write(reply.read())

        do_GET = do_POST = do_PUT = relay

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Older) as older:
        threading.Thread(target=older.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{older.server_port}"
        older.shutdown()


def test_an_outage_for_steps_2_to_4_costs_one_warning_and_no_metric(server, tmp_path):
    folder, console = LocalFolder(tmp_path / "bot"), Lines()
    tracker = new_tracker(tmp_path, uri=server.uri, register_as="tickets", console=console)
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
    (events,) = server.log.parent.glob("mlartifacts/**/events.jsonl")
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
    manifests = server.log.parent.glob("mlartifacts/**/manifest.json")
    assert [path.parent.name for path in manifests] == ["step-000006"]
    (version,) = client.search_model_versions("name = 'tickets'")
    assert version.tags["rayft.uri"] == f"{folder}/final"
    (output,) = client.get_run(run.info.run_id).outputs.model_outputs
    assert version.source == f"models:/{output.model_id}"
    assert f"{server.uri}/#/experiments/{run.info.experiment_id}/runs/{run.info.run_id}" in console.said[-1]


def test_a_server_without_logged_models_gets_the_whole_run_and_its_registered_version(old_server, tmp_path):
    console, final = Lines(), f"{tmp_path}/old/final"
    settings = {"uri": old_server, "register_as": "old-tickets"}
    parameters = {"resolved.contents.data.train": "aaaa"}
    tracker = new_tracker(tmp_path, name="old", parameters=parameters, console=console, **settings)
    start(tracker)
    end(tracker, "finished", 6, final=final)
    tracker.close()

    assert [warning.partition(":")[0] for warning in console.warnings] == [
        "MLflow did not take the run's datasets",
        "MLflow did not take the link to the final model",
    ]
    assert "DOCTYPE" not in str(console.warnings)
    client = MlflowClient(old_server, old_server)
    run = only_run(client, "old")
    (version,) = client.search_model_versions("name = 'old-tickets'")
    assert (version.source, version.tags["rayft.uri"]) == (f"runs:/{run.info.run_id}", final)
    assert run.info.status == "FINISHED"


def test_a_server_that_never_answers_holds_up_only_the_close_and_not_for_ever(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(mlflow_mirror, "CLOSE_WAIT_S", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        tracker = new_tracker(tmp_path, uri=f"http://127.0.0.1:{silent.getsockname()[1]}")
        for step in range(1, 2001):  # more than a pipe holds
            tracker.step(metrics(step))
        tracker.close()
    assert "run the same command again to deliver the rest" in capsys.readouterr().err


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
