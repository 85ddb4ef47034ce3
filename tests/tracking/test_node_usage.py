"""From a stand-in for nvidia-smi, through a node's agent and the supervisor, to the tracker."""

import os
from unittest import mock

import pytest

from rayft.launch.cluster import node_agent
from rayft.launch.policy.orders import AgentSeen, ClusterSeen, NodeSeen
from rayft.launch.policy.sizing import Supply
from rayft.launch.supervisor import Supervisor
from rayft.packages import environment
from rayft.process import Signals
from tests.support.clusters import wait_until
from tests.support.tiny import tiny_config

NVIDIA_SMI = """#!/bin/sh
[ "$1" = --query-gpu=index,uuid,utilization.gpu,memory.used,memory.total ] || exit 2
echo '0, GPU-aa, 93, 1000, 4000'
echo '1, GPU-bb, 7, [N/A], [N/A]'
"""


def test_each_gpus_use_and_memory_reach_the_tracker_under_the_nodes_name(llama, tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text(NVIDIA_SMI)
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # as Ray sets it for an actor that asks for no GPU
    monkeypatch.setattr(node_agent, "_USAGE_INTERVAL_S", 0.05)
    config, agent = tiny_config(llama, tmp_path), node_agent.NodeAgent(None, "fsdp", "id", "usage-test")
    try:
        agent.prepare(config, "10.0.0.1", "GPU", environment(), None, has_images=False, joins=False)
        wait_until(lambda: "gpu_0_utilization_percentage" in agent.report(None).usage, "a sample")
    finally:
        agent.leave()

    attempt, cluster = mock.MagicMock(config=config, last_step=1), mock.Mock()
    attempt.has_arrived.return_value = False
    attempt.tracker.node_usage.side_effect = StopIteration
    node = NodeSeen("id", "10.0.0.1", 1, 2, 2, agent=AgentSeen(report=agent.report(None)))
    cluster.look.return_value = ClusterSeen([node])
    with pytest.raises(StopIteration):
        Supervisor(attempt, Signals(), cluster, Supply("GPU", None, None, False), mock.Mock()).run()
    name, usage = attempt.tracker.node_usage.call_args.args
    assert name == "10.0.0.1"
    assert usage["system_memory_usage_megabytes"] > 1
    assert {key: value for key, value in usage.items() if key.startswith("gpu")} == {
        "gpu_0_utilization_percentage": 93,
        "gpu_0_memory_usage_megabytes": 1048.576,
        "gpu_0_memory_usage_percentage": 25,
        "gpu_1_utilization_percentage": 7,
    }
