"""A RayJob, or a long-lived RayCluster, for KubeRay."""

import dataclasses
import hashlib
import re
from typing import Any

from rayft.config.k8s import K8sConfig
from rayft.config.sections import Config, ParallelConfig
from rayft.config.validation import plain
from rayft.config.yaml_text import as_yaml
from rayft.deploy.instances import SPARES, worker_pods
from rayft.deploy.pods import CONFIG_FOLDER, head_pod, submitter_pod, worker_pod
from rayft.deploy.portability import check_portable

RAY_VERSION = "2.61.0"

_LONGEST_NAME = 47  # KubeRay's limit for a RayJob
_CONFIG_FILE = "config.yaml"
_CLUSTER_RETRIES = 3
_IDLE_TIMEOUT_S = 60  # counts only once the driver no longer asks for the node
_WAIT_FOR_ONE_POD_S = 7 * 24 * 3600.0  # no GPU is billed, and the driver ends sooner a wait in which one is
_WAIT_FOR_SEVERAL_PODS_S = 4 * 3600.0  # those that have come are billed


def ray_job(config: Config) -> list[dict[str, Any]]:
    """The run's config as a ConfigMap, and the RayJob that trains it."""
    check_portable(config)
    name = kubernetes_name(config.name)
    settings = _changed(_in_the_cluster(config))
    spec = {
        "entrypoint": f"rayft train {CONFIG_FOLDER}/{_CONFIG_FILE}",
        # rayft outlives its workers by itself. These retries are for a lost head: each makes a new
        # cluster, where the same command continues the run.
        "backoffLimit": _CLUSTER_RETRIES,
        "shutdownAfterJobFinishes": True,
        "submitterPodTemplate": submitter_pod(config.k8s),
        "rayClusterSpec": _cluster_spec(config, config_map=name),
    }
    return [
        {**_identity("v1", "ConfigMap", name), "data": {_CONFIG_FILE: as_yaml([settings])}},
        {**_identity("ray.io/v1", "RayJob", name), "spec": spec},
    ]


def ray_cluster(config: Config, name: str) -> dict[str, Any]:
    """The job's cluster without the job, for `ray job submit`."""
    return {**_identity("ray.io/v1", "RayCluster", name), "spec": _cluster_spec(config, config_map=None)}


def kubernetes_name(run_name: str) -> str:
    """A DNS label. An altered name ends in a hash of the run's, so that two runs do not share one."""
    label = re.sub(r"[^a-z0-9]+", "-", run_name.lower()).strip("-")
    if not label[:1].isalpha():
        label = f"run-{label}"
    if label == run_name and len(label) <= _LONGEST_NAME:
        return label
    digest = hashlib.sha256(run_name.encode()).hexdigest()[:6]
    return f"{label[: _LONGEST_NAME - len(digest) - 1].rstrip('-')}-{digest}"


def _in_the_cluster(config: Config) -> Config:
    """The job begins with no GPU node, and a shortage of them should not use up KubeRay's retries."""
    parallel = config.parallel
    if parallel.device == "auto":
        parallel = dataclasses.replace(parallel, device="gpu")
    if parallel.max_wait_s == ParallelConfig.max_wait_s:
        wait_s = _WAIT_FOR_ONE_POD_S if worker_pods(config).fewest == 1 else _WAIT_FOR_SEVERAL_PODS_S
        parallel = dataclasses.replace(parallel, max_wait_s=wait_s)
    return dataclasses.replace(config, parallel=parallel, k8s=K8sConfig())


def _changed(value: Any) -> Any:
    """The settings as plain values, without those that have their default."""
    if not dataclasses.is_dataclass(value):
        return [_changed(item) for item in value] if isinstance(value, tuple) else plain(value)
    settings = {}
    for field in dataclasses.fields(value):
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        if (item := getattr(value, field.name)) != default:
            settings[field.name] = _changed(item)
    return settings


def _identity(api_version: str, kind: str, name: str) -> dict[str, Any]:
    labels = {"app.kubernetes.io/part-of": "rayft"}
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name, "labels": labels}}


def _cluster_spec(config: Config, config_map: str | None) -> dict[str, Any]:
    pods = worker_pods(config)
    workers = {
        "groupName": "gpu",
        "replicas": 0,  # the driver asks for nodes once its checks have passed
        "minReplicas": 0,
        "maxReplicas": pods.most + SPARES,
        "rayStartParams": {},
        "template": worker_pod(config.k8s, pods.each),
    }
    return {
        "rayVersion": RAY_VERSION,
        "authOptions": {"mode": "token"},
        "enableInTreeAutoscaling": True,
        "autoscalerOptions": {"version": "v2", "idleTimeoutSeconds": _IDLE_TIMEOUT_S},
        # No CPUs on offer, so that other tasks keep away from the driver.
        "headGroupSpec": {"rayStartParams": {"num-cpus": "0"}, "template": head_pod(config.k8s, config_map)},
        "workerGroupSpecs": [workers],
    }
