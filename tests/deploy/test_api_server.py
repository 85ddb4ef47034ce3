"""A real Kubernetes API server, with KubeRay's schemas, judges every manifest."""

import json

import pytest
import yaml

from rayft.config.loading import load_config
from rayft.deploy.manifests import as_yaml, ray_job
from tests.support.services import REPOSITORY

STRICT = ("create", "--dry-run=server", "--validate=strict", "--filename=-")
VARIANTS = [
    [],
    ["parallel.workers=3", "k8s.instance_type=g5.2xlarge", "k8s.spot=false", "name=7B Überlauf (v2)"],
    ["k8s.volume_claim=fsx", "storage=/mnt/shared/runs", "k8s.env={A: 1e3, B: y, C: off, D: 0o7}", "name=no"],
]


def manifest(overrides):
    return as_yaml(ray_job(load_config(REPOSITORY / "cluster/run.yaml", overrides)))


@pytest.mark.parametrize("name", ["rayjob.yaml", "raycluster.yaml", "mlflow.yaml"])
def test_the_files_in_cluster_are_accepted(kubectl, name):
    result = kubectl(*STRICT, text=(REPOSITORY / "cluster" / name).read_text())
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("overrides", VARIANTS)
def test_a_job_is_accepted_with_nothing_dropped(kubectl, overrides):
    config_map, job = yaml.safe_load_all(text := manifest(overrides))
    result = kubectl(*STRICT, "--output=yaml", text=text)
    assert result.returncode == 0, result.stderr
    stored_map, stored_job = yaml.safe_load_all(result.stdout)
    assert stored_map["data"] == config_map["data"]
    assert contains(stored_job["spec"], job["spec"])


@pytest.mark.parametrize("overrides", VARIANTS)
def test_each_pod_is_accepted_as_a_pod(kubectl, overrides):
    """KubeRay's schema checks only shapes. A pod's own rules catch `nvidia.com/gpu: 0.5` or a lost volume."""
    kubectl("create", "serviceaccount", "rayft")
    spec = list(yaml.safe_load_all(manifest(overrides)))[1]["spec"]
    groups = [spec["rayClusterSpec"]["headGroupSpec"], *spec["rayClusterSpec"]["workerGroupSpecs"]]
    for template in [spec["submitterPodTemplate"], *(group["template"] for group in groups)]:
        template["metadata"]["name"] = "pod"
        result = kubectl(*STRICT, text=json.dumps({"apiVersion": "v1", "kind": "Pod", **template}))
        assert (result.returncode, result.stderr) == (0, "")


def test_the_server_does_refuse_a_misspelt_field(kubectl):
    result = kubectl(*STRICT, text=manifest([]).replace("minReplicas", "minReplica"))
    assert "unknown field" in result.stderr


def contains(stored, sent):
    """Whether the two are equal but for the defaults that the server adds."""
    if isinstance(sent, dict):
        return all(key in stored and contains(stored[key], value) for key, value in sent.items())
    if isinstance(sent, list):
        return len(stored) == len(sent) and all(map(contains, stored, sent))
    return stored == sent
