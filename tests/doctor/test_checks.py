"""Single checks, against mock servers and folders that the tests set up."""

import http.server
import json
import socket
import threading

import pytest

from rayft.doctor import checks as storage_access
from rayft.doctor.checks import (
    check_model,
    efa_devices,
    efa_use,
    scratch_disk,
    shared_memory,
    without_accelerator,
)
from rayft.doctor.isolation import IsolatedCheck, run_isolated
from rayft.host import Gpu, nvidia_gpus

GIB = 2**30
REPOSITORIES = {
    "org/small": {"model.safetensors": 3 * 2**20, "onnx/model.onnx": GIB},
    "org/huge": {
        "model.safetensors.index.json": 1,
        "model-1.safetensors": 2**59,
        "model-2.safetensors": 2**59,
    },
    "org/pickled": {"pytorch_model.bin": 1},
}


class Server(http.server.BaseHTTPRequestHandler):
    """As much of the hub and of MLflow as doctor asks for."""

    def do_HEAD(self):
        name = "/".join(self.path.split("/")[1:3])
        if name in REPOSITORIES:
            self.answer(200, {}, {"ETag": '"a"', "X-Repo-Commit": "0" * 40})
        else:
            self.answer(401, {}, {"X-Error-Code": "GatedRepo" if name == "org/gated" else "RepoNotFound"})

    def do_GET(self):
        name = "/".join(self.path.partition("?")[0].split("/")[3:5])
        files = [{"rfilename": file, "size": size} for file, size in REPOSITORIES.get(name, {}).items()]
        self.answer(200, {"id": name, "siblings": files}, {})

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.answer(200, {"experiments": []}, {})

    def answer(self, status, body, headers):
        content = json.dumps(body).encode()
        self.send_response(status)
        for key, value in {**headers, "Content-Length": len(content)}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Server) as running:
        threading.Thread(target=running.serve_forever, args=(0.05,), daemon=True).start()
        address = f"http://127.0.0.1:{running.server_port}"
        for name, value in {"HF_ENDPOINT": address, "HF_HOME": tmp_path, "HF_HUB_OFFLINE": 0}.items():
            monkeypatch.setenv(name, str(value))
        for name in ("HF_TOKEN", "HF_HUB_CACHE"):
            monkeypatch.delenv(name, raising=False)
        yield address
        running.shutdown()


def ask_hub(*names):
    function = "rayft.doctor.checks:check_model"
    checks = [
        IsolatedCheck("model", "", function, {"name": name, "revision": None, "pretrained": True})
        for name in names
    ]
    return run_isolated(checks)


def test_each_way_that_a_hub_model_is_out_of_reach_has_its_own_message(server):
    small, huge, pickled, gated, absent = ask_hub(*REPOSITORIES, "org/gated", "org/absent")
    assert (small.level, small.message) == ("ok", "org/small is reachable: 3 MiB to download.")
    assert {item.level for item in (huge, pickled, gated, absent)} == {"error"}
    assert "1,073,741,824.0 GiB" in huge.message and "HF_HOME" in huge.remedy
    assert "no safetensors" in pickled.message
    assert gated.message == "org/gated is gated, and no token is set." and "HF_TOKEN" in gated.remedy
    assert "no public org/absent" in absent.message


def test_a_token_without_access_is_told_from_a_missing_one(server, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_made_up_for_this_test")
    assert "the token that is set has no access" in ask_hub("org/gated")[0].message


def test_offline_a_model_must_be_in_the_cache(server, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    cached = tmp_path / "hub" / "models--org--small"
    for name, content in {
        "refs/main": "abc",
        "snapshots/abc/config.json": "{}",
        "snapshots/abc/model.safetensors": "",
    }.items():
        (cached / name).parent.mkdir(parents=True, exist_ok=True)
        (cached / name).write_text(content)
    present, absent = ask_hub("org/small", "org/huge")
    assert (present.level, absent.level) == ("ok", "error")
    assert "hf download org/huge" in absent.remedy


def test_a_folder_that_lacks_a_shard_is_an_error_unless_no_weights_are_needed(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "a.safetensors").touch()
    index = {"weight_map": {"x": "a.safetensors", "y": "b.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert next(check_model(str(tmp_path), None, True)).message == f"{tmp_path} has no b.safetensors."
    assert next(check_model(str(tmp_path), None, False)).level == "ok"


def test_mlflow_is_asked_for_real_and_a_database_is_not_created(server, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        uris = [server, f"sqlite:///{tmp_path}/mlflow.db", f"http://127.0.0.1:{closed.getsockname()[1]}"]
        function = "rayft.doctor.checks:check_mlflow"
        findings = run_isolated([IsolatedCheck("mlflow", "Asking", function, {"uri": uri}) for uri in uris])
    assert [item.level for item in findings] == ["ok", "skipped", "error"]
    assert not (tmp_path / "mlflow.db").exists()


def test_storage_that_each_node_has_for_itself_is_not_shared(tmp_path, monkeypatch):
    monkeypatch.setattr(storage_access, "_NETWORK_DISK_LAG_S", 0)
    for machine, disk in enumerate(["one", "one", "other"]):
        storage_access.leave_mark(str(tmp_path / disk), "marks", machine)
    assert next(storage_access.read_marks(str(tmp_path / "one"), "marks", [0, 1])).level == "ok"
    assert (
        "is not shared" in next(storage_access.read_marks(str(tmp_path / "one"), "marks", [0, 1, 2])).message
    )


def test_an_efa_device_that_nccl_leaves_idle_is_a_warning(tmp_path):
    for device, driver in {"rdmap0": "efa", "rdmap1": "efa", "mlx5_0": "mlx5_core"}.items():
        (tmp_path / device / "device").mkdir(parents=True)
        (tmp_path / "drivers" / driver).mkdir(parents=True, exist_ok=True)
        (tmp_path / device / "device" / "driver").symlink_to(f"../../drivers/{driver}")
    assert efa_devices(tmp_path) == 2
    [idle] = efa_use(2, "node:1:1 [0] NCCL INFO Using network Socket\n")
    assert idle.level == "warning"
    assert idle.message == "NCCL does not use EFA. It uses Socket, though this node has 2 EFA devices."
    assert next(efa_use(2, "NCCL INFO NET/OFI Selected provider is efa, fabric is efa-direct")).level == "ok"
    assert not list(efa_use(0, "NCCL INFO Using network Socket"))


def test_gpus_are_read_from_nvidia_smi_within_the_visible_ones(tmp_path, monkeypatch):
    tool = tmp_path / "nvidia-smi"
    tool.write_text(
        "#!/bin/sh\necho '0, GPU-aa, NVIDIA L4, 535.1, 23034'\necho '1, GPU-bb, GB10, 535.1, [N/A]'\n"
    )
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    both = [Gpu("NVIDIA L4", "535.1", 23034 * 2**20), Gpu("GB10", "535.1", None)]
    for visible, expected in {"0,1": both, "GPU-bb": both[1:], "": [], "-1": []}.items():
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        assert nvidia_gpus() == expected


def test_a_gpu_that_torch_cannot_use_is_blamed_on_the_build_or_the_driver():
    assert without_accelerator("2.13.0", "13.0", None).level == "ok"
    assert "built without CUDA" in without_accelerator("2.13.0+cpu", None, "535.1").message
    assert (
        "CUDA 13.0 and cannot use the GPU with driver 535.1"
        in without_accelerator("2.13.0", "13.0", "535.1").message
    )


def test_dockers_default_shared_memory_and_a_nearly_full_disk_are_warnings():
    assert [shared_memory(size).level for size in (64 * 2**20, 8 * GIB)] == ["warning", "ok"]
    assert [scratch_disk("/tmp", free * GIB, 1000 * GIB).level for free in (40, 60)] == ["warning", "ok"]
