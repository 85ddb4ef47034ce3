"""What a release put into MLflow for a stored run. It is kept as JSON, since MLflow's own schema changes.

python -m tests.release.tracked CHECKOUT_OF_THE_RELEASE 0.1/storage/fsdp tests/release/stored/0.1-mlflow.json
"""

import getpass
import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param

from tests.release.folders import ROOT, placed


def client_beside(run):
    return MlflowClient(f"sqlite:///{run.parent}/mlflow.db")


def held_in_mlflow(run):
    """The one run in the store, as plain values."""
    client = client_beside(run)
    (found,) = client.search_runs([client.get_experiment_by_name("rayft").experiment_id])
    found, artifacts = (
        client.get_run(found.info.run_id),
        Path(found.info.artifact_uri.removeprefix("file://")),
    )
    return {
        "run_id": found.info.run_id,
        "status": found.info.status,
        "params": found.data.params,
        "tags": found.data.tags,
        "metrics": {
            key: sorted([one.step, one.value] for one in client.get_metric_history(found.info.run_id, key))
            for key in found.data.metrics
            if not key.startswith("system/")
        },
        "datasets": [one.to_dictionary() for one in found.inputs.dataset_inputs],
        "files": {
            path.relative_to(artifacts).as_posix(): path.read_text()
            for path in sorted(artifacts.rglob("*"))
            if path.is_file()
        },
    }


def put_into_mlflow(run, record):
    client, held = client_beside(run), json.loads(record.read_text().replace(ROOT, str(run.parents[1])))
    experiment = client.create_experiment("rayft", (run.parent / "mlflow.db.artifacts").as_uri())
    run_id = client.create_run(experiment, tags=held["tags"]).info.run_id
    metrics = [
        Metric(key, value, 0, step) for key, points in held["metrics"].items() for step, value in points
    ]
    client.log_batch(run_id, metrics, [Param(*pair) for pair in held["params"].items()])
    for one in held["datasets"]:
        tags = [InputTag(*pair) for pair in one["tags"].items()]
        client.log_inputs(run_id, [DatasetInput(Dataset(**one["dataset"]), tags)])
    for name, text in held["files"].items():
        client.log_text(run_id, text, name)
    client.set_terminated(run_id, held["status"])


def main(checkout, name, target):
    """The release finds the run paused already, and so only brings MLflow up to date."""
    with tempfile.TemporaryDirectory() as temporary:
        run, _ = placed(name, Path(temporary))
        command = [Path(sys.executable).with_name("rayft"), "train", run / "config.yaml"]
        subprocess.run(command, cwd=checkout, env={**os.environ, "PYTHONPATH": str(checkout)}, check=True)
        text = json.dumps(held_in_mlflow(run), indent=1).replace(str(run.parents[1]), ROOT)
    text = text.replace(f'"{socket.gethostname()}\\"', '"host\\"').replace(f'"{getpass.getuser()}"', '"user"')
    target.write_text(text + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), sys.argv[2], Path(sys.argv[3]))
