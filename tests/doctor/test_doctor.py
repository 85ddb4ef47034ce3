"""The command, as a user runs it."""

import json
import os
import socket
import subprocess
import sys

import pytest

from tests.support.stand_ins import install, rayft

BROKEN = "raise OSError('libcudnn.so.9: cannot open shared object file')"


def assert_short_refusal(result):
    output = result.stdout + result.stderr
    assert result.returncode == 2, output
    assert len(output.splitlines()) < 30 and "Traceback" not in output


def without_numpy(site):
    """Everything heavy needs numpy, so doctor skips it all and answers quickly."""
    return install(site, "numpy", "2.4.0", code=BROKEN)


@pytest.mark.slow
def test_a_torchvision_for_another_torch_is_found_in_its_metadata_and_on_import(tmp_path):
    code = "raise RuntimeError('operator torchvision::nms does not exist')"
    site = install(tmp_path / "site", "torchvision", "0.23.0", "torch==2.8.0", code=code)
    for name, version in {"ray": "2.61.0", "mlflow": "3.18.0", "datasets": "5.2.0"}.items():
        install(site, name, version, code="import os; os.abort()")
    result = rayft("doctor", "--packages", cwd=tmp_path, PYTHONPATH=site)
    assert_short_refusal(result)
    assert "torchvision 0.23.0 was built for torch 2.8.0" in result.stdout
    assert (
        "import torchvision failed: RuntimeError: operator torchvision::nms does not exist" in result.stdout
    )
    assert "pip uninstall torchvision" in result.stdout
    assert "import ray crashed the process (Aborted)" in result.stdout
    assert "import transformers" not in result.stdout and "/dev/shm" not in result.stdout


def test_without_a_config_it_works_with_an_unusable_torch_and_writes_and_contacts_nothing(tmp_path):
    site = install(without_numpy(tmp_path / "site"), "torch", "2.0.1", code=BROKEN)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        variables = {"MLFLOW_TRACKING_URI": address, "HF_ENDPOINT": address, "HF_HUB_OFFLINE": 0}
        result = rayft("doctor", cwd=tmp_path, PYTHONPATH=site, **variables)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert_short_refusal(result)
    assert "torch 2.0.1 is too old" in result.stdout and "libcudnn.so.9" in result.stdout
    assert "/dev/shm" in result.stdout
    assert not any(line.split()[1] in ("mlflow", "model", "storage") for line in result.stdout.splitlines())
    assert os.listdir(tmp_path) == ["site"]  # noqa: PTH208


def test_json_holds_no_secrets_and_a_config_needs_neither_model_nor_data(tmp_path):
    secret = "hf_made_up_for_this_test"
    site = install(
        tmp_path / "site", "numpy", "2.4.0", code=f"raise OSError('{secret} https://me:hunter2@host')"
    )
    (tmp_path / "file").touch()
    result = rayft("doctor", "storage=file/runs", "--json", cwd=tmp_path, PYTHONPATH=site, HF_TOKEN=secret)
    report = json.loads(result.stdout)
    assert (result.returncode, report["ok"], report["environments"]["driver"]["numpy"]) == (2, False, "2.4.0")
    assert [item["check"] for item in report["findings"] if item["level"] == "error"] == [
        "imports",
        "storage",
    ]
    assert secret not in result.stdout and "hunter2" not in result.stdout


@pytest.mark.parametrize(
    ("scheme", "words"), [("", "Cannot reach a Ray cluster"), ("http://", "ray job submit")]
)
def test_an_unusable_ray_address_is_a_finding(tmp_path, scheme, words):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"{scheme}127.0.0.1:{closed.getsockname()[1]}"
        site = without_numpy(tmp_path / "site")
        result = rayft("doctor", "--packages", cwd=tmp_path, PYTHONPATH=site, RAY_ADDRESS=address)
    assert_short_refusal(result)
    assert words in result.stdout


@pytest.mark.cluster
@pytest.mark.slow
def test_on_a_cluster_every_node_is_checked_and_one_with_another_version_is_named(tmp_path, monkeypatch):
    from ray.cluster_utils import Cluster

    monkeypatch.setenv("RAY_AUTH_MODE", "disabled")
    size = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 80 * 2**20}
    cluster = Cluster(initialize_head=True, head_node_args={"include_dashboard": False, **size})
    try:
        with monkeypatch.context() as patch:
            patch.setenv("PYTHONPATH", str(install(tmp_path / "site", "peft", "0.22.99")))
            odd = cluster.add_node(**size)
        result = rayft(
            "doctor", "storage=new/runs", "model.precision=bf16", cwd=tmp_path, RAY_ADDRESS=cluster.address
        )
        monkeypatch.setenv("RAY_ADDRESS", cluster.address)
        code = "from rayft.plan.hardware import *; found = at_hand(); print(found.count, found.device)"
        planned_for = subprocess.check_output([sys.executable, "-c", code], text=True)
    finally:
        cluster.shutdown()
    assert planned_for.splitlines()[-1] == "2 CPU"
    assert_short_refusal(result)
    lines = result.stdout.splitlines()
    assert lines[-1] == "1 error.", result.stdout
    assert odd.node_id[:6] in lines[-4] and lines[-3].split()[::2] == ["peft", "0.22.99"]
    passed = {line.split()[1]: line for line in lines if line.startswith("ok")}
    assert all("[2 nodes]" in passed[check] for check in ("imports", "step", "storage"))
    assert "2 nodes and 0 GPUs at" in passed["cluster"] and "[the driver and 2 nodes]" in passed["versions"]
    assert "in bf16" in passed["step"]
    assert "2 ranks on 2 nodes over gloo" in passed["all-reduce"]
    assert not (tmp_path / "new").exists()
