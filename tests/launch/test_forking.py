"""The fork server and its client, with a script in the place of Ray's worker."""

import json
import os
import pickle
import shlex
import subprocess
import sys

import psutil
import pytest

from rayft.engine.weight_cache import CachedWeights, files_stamp
from rayft.launch.cluster import fork_client
from rayft.launch.cluster.fork_server import ForkServer, WarmUp, leaves_cuda_alone, new_server_name, warm_up
from rayft.models.initial_weights import InitialWeights
from rayft.models.opened import OpenedModel
from rayft.models.skeleton import build_skeleton
from tests.support.clusters import is_alive, wait_until
from tests.support.tiny import SIZES, save_model, tiny_config
from tests.support.tiny_vision import save_vision_model

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks its workers")
SCRIPT = """
import json, os, sys, time
facts = {"warm": "peft" in sys.modules, "pid": os.getpid(), "cwd": os.getcwd(), "arguments": sys.argv[1:]}
facts["environment"] = [os.environ.get(name) for name in ("MARK", "OMP_NUM_THREADS")]
print(json.dumps(facts), flush=True)
time.sleep(60)
"""
LOADING = """
import pickle, sys, torch
from rayft.engine import ahead
from rayft.models.opened import OpenedModel
config, attempt, dtype, *with_tower = pickle.loads(bytes.fromhex(sys.argv[1]))
ahead.build_skeleton = lambda *_, **__: "built anew"
opened, dtype = OpenedModel(config.model), getattr(torch, dtype)
found = [ahead.skeleton_for(config, attempt, opened, dtype, *with_tower) for _ in range(2)]
print([one if one == "built anew" else "inherited" for one in found], flush=True)
"""
ATTEMPT = "a" * 16


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("cache") / f"rayft-weights-{ATTEMPT}").mkdir()
    return folder


@pytest.fixture(scope="module")
def server(cache):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAYFT_WEIGHT_CACHE_DIR", str(cache.parent))
        server = ForkServer(new_server_name(), "fsdp", node_id="first")
    server.import_ray()
    assert server.becomes_ready()
    yield server
    server.close()


@pytest.fixture
def start(server, tmp_path):
    (script := tmp_path / "worker.py").write_text(SCRIPT)
    clients = []

    def start(node_id):
        command = [*shlex.split(server.python), script, f"--node-id={node_id}"]
        clients.append(psutil.Popen(command, stdout=subprocess.PIPE, env={"MARK": "set"}, cwd=tmp_path))
        return clients[-1], json.loads(clients[-1].stdout.readline())

    yield start
    for client in clients:
        with client:
            if client.poll() is None:
                client.kill()


@pytest.mark.parametrize(("node_id", "warm"), [("first", True), ("a-node-without-a-server", False)])
def test_a_worker_gets_what_its_client_was_given_with_or_without_a_server(start, tmp_path, node_id, warm):
    client, facts = start(node_id)
    assert (facts.pop("pid") != client.pid) == warm
    assert facts == {
        "warm": warm,
        "cwd": str(tmp_path),
        "arguments": [f"--node-id={node_id}"],
        "environment": ["set", None],
    }


def test_a_worker_and_its_client_end_together(start):
    client, facts = start("first")
    worker = psutil.Process(facts["pid"])
    client.kill()
    wait_until(lambda: not is_alive(worker), "the worker to end", patience_s=10)
    client, facts = start("first")
    psutil.Process(facts["pid"]).kill()
    client.wait(timeout=10)


def test_a_client_gives_up_on_a_frozen_server_and_no_second_worker_follows(server, tmp_path, monkeypatch):
    (script := tmp_path / "worker.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    monkeypatch.setattr(fork_client, "_PATIENCE_S", 0.2)
    monkeypatch.setattr(
        sys, "argv", ["client", shlex.split(server.python)[-1], str(script), "--node-id=first"]
    )
    monkeypatch.setattr(os, "execv", lambda _, command: replaced_by.extend(command))
    process, replaced_by = psutil.Process(server.pid), []
    process.suspend()
    try:
        fork_client.main()
    finally:
        process.resume()
    assert replaced_by == [sys.executable, str(script), "--node-id=first"]
    with pytest.raises(AssertionError):
        wait_until((tmp_path / "ran").exists, "a late worker", patience_s=1)


@pytest.mark.parametrize(
    ("change", "attempt", "dtype", "first"),
    [
        ("optimizer.lr=1", ATTEMPT, "float32", "inherited"),
        ("lora.r=3", ATTEMPT, "float32", "built anew"),
        ("model.overrides.rms_norm_eps=0.1", ATTEMPT, "float32", "built anew"),
        ("optimizer.lr=1", "another", "float32", "built anew"),
        ("optimizer.lr=1", ATTEMPT, "bfloat16", "built anew"),
    ],
)
def test_a_worker_inherits_the_model_that_was_built_for_it_once_and_no_other(
    server, inputs, tmp_path, change, attempt, dtype, first
):
    warm_up(server.address, WarmUp(tiny_config(inputs.model, tmp_path), ATTEMPT, True, inputs.model, False))
    wanted = tiny_config(inputs.model, tmp_path, change), attempt, dtype
    assert skeletons_of_a_worker(server, tmp_path, wanted) == str([first, "built anew"])


def skeletons_of_a_worker(server, folder, wanted):
    (script := folder / "worker.py").write_text(LOADING)
    command = [*shlex.split(server.python), script, pickle.dumps(wanted).hex(), "--node-id=first"]
    return subprocess.check_output(command, text=True).strip()


def test_a_model_that_was_built_from_a_wrong_copy_is_not_inherited_once_that_is_repaired(server, tmp_path):
    config = tiny_config(model := save_model(tmp_path / "model", rms_norm_eps=0.1), tmp_path)
    warm_up(server.address, WarmUp(config, ATTEMPT, True, model, False))
    assert "inherited" in skeletons_of_a_worker(server, tmp_path, (config, ATTEMPT, "float32"))
    save_model(model)
    assert "inherited" not in skeletons_of_a_worker(server, tmp_path, (config, ATTEMPT, "float32"))


def test_a_run_with_images_inherits_its_model_with_the_frozen_tower_and_no_other_run_does(server, tmp_path):
    config = tiny_config(model := save_vision_model(tmp_path / "model"), tmp_path)
    warm_up(server.address, WarmUp(config, ATTEMPT, True, model, False, has_images=True))
    assert "inherited" in skeletons_of_a_worker(server, tmp_path, (config, ATTEMPT, "float32", True))
    assert "inherited" not in skeletons_of_a_worker(server, tmp_path, (config, ATTEMPT, "float32", False))


def test_a_warm_up_that_fails_leaves_the_server_working(server, start, tmp_path):
    config = tiny_config(tmp_path / "missing", tmp_path)
    assert warm_up(server.address, WarmUp(config, ATTEMPT, True, str(tmp_path), True)) is None
    assert start("first")[1]["warm"]


def test_what_would_open_the_gpu_is_found_out_in_a_child(monkeypatch):
    opened = []
    monkeypatch.setattr("rayft.launch.cluster.fork_server.cuda_is_initialised", lambda: bool(opened))
    works = [lambda: None, lambda: opened.append("cuda"), lambda: 1 / 0]
    assert [leaves_cuda_alone(work) for work in works] == [True, False, False]
    assert not opened


def test_a_joining_node_quantizes_into_its_cache_what_its_workers_will_read(
    server, cache, tmp_path, monkeypatch
):
    sizes = {**SIZES, "hidden_size": 256, "intermediate_size": 2048, "num_hidden_layers": 1}
    model = save_model(tmp_path / "model", sizes=sizes)
    config = tiny_config(model, tmp_path, "lora.quantize_base=nf4")
    with warm_up(server.address, WarmUp(config, ATTEMPT, True, model, converts=True)) as converter:
        assert converter.recv(1) == b""
    initial = InitialWeights(config, build_skeleton(OpenedModel(config.model), config.lora, with_files=True))
    expected = initial.whole(name := "model.layers.0.mlp.up_proj.codes")
    monkeypatch.setattr(initial, "read", lambda *_: pytest.fail("it was made anew"))
    assert CachedWeights(initial, files_stamp(config.model), cache, 0).whole(name).equal(expected)
