"""Runs under Ray's own autoscaler, with stand-in nodes on this machine: `make autoscaling`."""

import json
import signal
import subprocess
import time

import pytest
import ray
from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID, FakeMultiNodeProvider

from tests.support.clusters import BIN, Driver, rayft_train, wait_until
from tests.support.services import free_ports
from tests.support.tiny import tiny_settings

pytestmark = pytest.mark.cluster
MOST_NODES = 4


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Ray's own AutoscalingCluster would stop every Ray process on this machine."""
    folder, address = tmp_path_factory.mktemp("autoscaler"), f"127.0.0.1:{free_ports(1)[0]}"
    sizes = {"object_store_memory": 200_000_000}
    unused = ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray")
    config = {
        "cluster_name": "local",
        "max_workers": MOST_NODES,
        "idle_timeout_minutes": 0.3,
        "upscaling_speed": 1.0,
        "provider": {
            "type": "external",  # by its own name it needs a file that Ray's wheel leaves out
            "module": f"{FakeMultiNodeProvider.__module__}.{FakeMultiNodeProvider.__name__}",
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
            "launch_multiple": True,
            "head_node_id": FAKE_HEAD_NODE_ID,
            "gcs_address": address,
        },
        "head_node_type": "ray.head.default",  # the provider tags its head so
        "available_node_types": {
            "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
            "worker": {
                "resources": {"CPU": 1, **sizes},
                "node_config": {},
                "min_workers": 0,
                "max_workers": MOST_NODES,
            },
        },
        **{f"{name}_commands": [] for name in unused},
        "auth": {},
        "file_mounts": {},
        "cluster_synced_files": [],
    }
    (folder / "config.yaml").write_text(json.dumps(config))
    command = [BIN / "ray", "start", "--head", "--block", "--num-cpus=0", "--include-dashboard=false"]
    command += [f"--port={address.partition(':')[2]}", f"--autoscaling-config={folder}/config.yaml"]
    command += ["--object-store-memory=200000000", "--disable-usage-stats"]
    settings = {
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        "RAY_FAKE_CLUSTER": "1",
        "RAY_enable_autoscaler_v2": "1",
        "RAY_CLOUD_INSTANCE_ID": FAKE_HEAD_NODE_ID,
        "RAY_OVERRIDE_NODE_ID_FOR_TESTING": FAKE_HEAD_NODE_ID,
        "PYTHONUNBUFFERED": "1",
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_AUTH_MODE", "token")
        subprocess.run([BIN / "ray", "get-auth-token", "--generate"], check=True, capture_output=True)
        with Driver(folder, command, settings) as head:
            head.wait_until(lambda: "Ray runtime started" in head.output(), "the head")
            ray.init(address, log_to_driver=False)
            yield {"RAY_ADDRESS": address}
            ray.shutdown()


def workers_nodes(alive=True):
    return sum(node["NodeID"] != FAKE_HEAD_NODE_ID and (node["Alive"] or not alive) for node in ray.nodes())


def test_a_wrong_data_path_ends_the_job_before_any_node_is_started(cluster, inputs, tmp_path):
    settings = [*tiny_settings(inputs.model, tmp_path, tmp_path / "absent.jsonl"), "parallel.workers=[1,8]"]
    with rayft_train(tmp_path / "tiny", settings, cluster) as driver:
        assert (driver.exit_code(), "absent.jsonl" in driver.output()) == (2, True)
    time.sleep(3)
    assert workers_nodes(alive=False) == 0


def test_more_workers_than_the_autoscaler_may_bring_are_refused_without_a_node(cluster, inputs, tmp_path):
    settings = [*tiny_settings(inputs.model, tmp_path, inputs.train), f"parallel.workers={MOST_NODES + 1}"]
    with rayft_train(tmp_path / "tiny", settings, cluster) as driver:
        assert (driver.exit_code(), f"will not bring {MOST_NODES + 1} CPUs" in driver.output()) == (2, True)
    assert workers_nodes(alive=False) == 0


def test_a_run_grows_to_what_can_be_had_beside_other_jobs_and_lets_its_nodes_go(cluster, inputs, tmp_path):
    def train(name, workers):
        settings = [*tiny_settings(inputs.model, tmp_path, inputs.train), "train.max_steps=10000000"]
        settings += [f"name={name}", "train.batch_size=8", f"parallel.workers={workers}"]
        return rayft_train(tmp_path / name, settings, cluster)

    def reaches(driver, workers):
        driver.wait_until(
            lambda: any(one["workers"] == workers for one in driver.events("workers")), f"{workers} workers"
        )

    @ray.remote(num_cpus=1)
    class OtherKindOfJob:
        def start(self):
            pass

    ray.get((other := OtherKindOfJob.remote()).start.remote(), timeout=120)
    with train("first", "[1,2]") as first:
        reaches(first, 2)
        with train("second", "[1,8]") as second:
            reaches(second, 1)
            assert workers_nodes() == MOST_NODES
            first.process.send_signal(signal.SIGTERM)
            assert first.exit_code() == 143
            reaches(second, 3)
            second.process.send_signal(signal.SIGTERM)
            assert second.exit_code() == 143
    wait_until(lambda: workers_nodes() == 1, "the nodes to go", patience_s=60)
    ray.kill(other)
