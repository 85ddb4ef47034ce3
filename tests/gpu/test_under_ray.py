"""The whole of `rayft train` on this machine's GPU, where Ray and MLflow are installed."""

import os
import sys
from importlib.util import find_spec

import pytest

from tests.gpu.test_on_a_gpu import REHEARSAL, WORKERS
from tests.support.plain_loop import assert_same_steps, load_model, train_plainly
from tests.support.tiny import save_model, tiny_config, tiny_settings, token_rows, write_rows

MISSING = [name for name in ("ray", "mlflow", "datasets", "pydantic", "typer") if not find_spec(name)]
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.cluster,
    pytest.mark.skipif(not WORKERS, reason="this machine has no accelerator"),
    pytest.mark.skipif(bool(MISSING), reason=f"it needs {', '.join(MISSING)}"),
]


def test_a_worker_under_ray_equals_the_plain_loop(tmp_path, monkeypatch):
    from tests.support.clusters import Driver

    # Without this file in HOME, a Ray head asks cloud metadata addresses who hosts it.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}\n")
    for name in ("RAY_ADDRESS", "MLFLOW_TRACKING_URI"):
        monkeypatch.delenv(name, raising=False)
    environment = {"HOME": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    environment |= {"RAY_USAGE_STATS_ENABLED": "0", "MLFLOW_DISABLE_TELEMETRY": "true"}
    model, rows = save_model(tmp_path / "model"), token_rows(12)
    more = [
        "lora=null",
        "data.shuffle=false",
        "parallel.workers=1",
        f"parallel.device={'cpu' if REHEARSAL else 'gpu'}",
    ]
    settings = [*tiny_settings(model, tmp_path, write_rows(tmp_path / "rows.jsonl", rows)), *more]
    command = [sys.executable, "-c", "from rayft.cli.app import main; main()", "train", *settings]
    with Driver(tmp_path / "tiny", command, environment) as driver:
        assert driver.exit_code() == 0, driver.output()
    assert_same_steps(
        driver.steps(), train_plainly(load_model(model), rows, tiny_config(model, tmp_path, *more))
    )
