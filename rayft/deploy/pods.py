"""The pods of a Ray cluster on Kubernetes."""

from typing import Any

from rayft.config.k8s import K8sConfig
from rayft.deploy.instances import Instance

SHARED_FOLDER = "/mnt/shared"
CONFIG_FOLDER = "/etc/rayft"
GPU = "nvidia.com/gpu"
EFA = "vpc.amazonaws.com/efa"
SPOT_TAINT = "spot"

_MODEL_CACHE = "/var/cache/huggingface"
_GRACE_PERIOD_S = 110  # EC2 gives a spot node two minutes
_VARIABLES = {
    "HF_HOME": _MODEL_CACHE,
    # On SIGTERM Ray announces a drain, on which rayft saves. A preStop `ray stop` would prevent it.
    "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": str(_GRACE_PERIOD_S - 10),
    "RAY_JOB_STOP_WAIT_TIME_S": str(_GRACE_PERIOD_S),
}
_NODE_SHARE = 0.85  # the kubelet and the daemon sets need the rest
_WORKER_TAINTS = (GPU, "aws.amazon.com/efa")
_SPOT_LABELS = {"eks.amazonaws.com/capacityType": "SPOT", "karpenter.sh/capacity-type": "spot"}


def head_pod(k8s: K8sConfig, config_map: str | None) -> dict[str, Any]:
    """Holds the driver, so it stays off spot nodes and no autoscaler may move it."""
    resources = {"requests": {"cpu": "4", "memory": "24Gi"}, "limits": {"memory": "24Gi"}}
    volumes = {CONFIG_FOLDER: {"name": "config", "configMap": {"name": config_map}}} if config_map else {}
    # A CUDA image would otherwise be shown every GPU of a node that it happens to land on.
    spec = _ray_pod(k8s, "ray-head", resources, {"NVIDIA_VISIBLE_DEVICES": "void"}, volumes)
    return {"metadata": _not_evicted(), "spec": {**spec, "affinity": _on_demand()}}


def worker_pod(k8s: K8sConfig, share: Instance) -> dict[str, Any]:
    limits = {"memory": f"{int(share.memory_gib * _NODE_SHARE)}Gi", GPU: str(share.gpus)}
    variables = {}
    if share.efa_devices:
        limits[EFA] = str(share.efa_devices)
        variables["FI_EFA_USE_HUGE_PAGE"] = "0"  # the pod has none, and a fork would run out of them
    else:
        variables["NCCL_NET_PLUGIN"] = "none"  # the image names EFA's
    resources = {"requests": {"cpu": str(int(share.cpus * _NODE_SHARE)), **limits}, "limits": limits}
    taints = [*_WORKER_TAINTS, SPOT_TAINT] if k8s.spot else _WORKER_TAINTS
    spec = {
        **_ray_pod(k8s, "ray-worker", resources, variables, {}),
        "nodeSelector": {"node.kubernetes.io/instance-type": k8s.instance_type},
        "tolerations": [{"key": key, "operator": "Exists", "effect": "NoSchedule"} for key in taints],
    }
    return {"metadata": _not_evicted(), "spec": spec if k8s.spot else {**spec, "affinity": _on_demand()}}


def submitter_pod(k8s: K8sConfig) -> dict[str, Any]:
    """Follows the job's log. KubeRay fails the job if this pod is lost three times."""
    resources = {"requests": {"cpu": "500m", "memory": "512Mi"}, "limits": {"memory": "1Gi"}}
    spec = {
        "restartPolicy": "Never",
        "serviceAccountName": k8s.service_account,  # for its image pull secrets
        "containers": [{"name": "ray-job-submitter", "image": k8s.image, "resources": resources}],
        "affinity": _on_demand(),
    }
    return {"metadata": _not_evicted(), "spec": spec}


def _ray_pod(
    k8s: K8sConfig,
    name: str,
    resources: dict[str, Any],
    variables: dict[str, str],
    volumes_by_path: dict[str, Any],
) -> dict[str, Any]:
    volumes_by_path = {
        "/dev/shm": {"name": "shared-memory", "emptyDir": {"medium": "Memory"}},
        _MODEL_CACHE: {"name": "model-cache", "emptyDir": {}},
        **volumes_by_path,
    }
    spec: dict[str, Any] = {
        "serviceAccountName": k8s.service_account,
        "terminationGracePeriodSeconds": _GRACE_PERIOD_S,
    }
    if k8s.volume_claim:
        claim = {"claimName": k8s.volume_claim}
        volumes_by_path[SHARED_FOLDER] = {"name": "shared", "persistentVolumeClaim": claim}
        spec["securityContext"] = {"fsGroup": 1000, "fsGroupChangePolicy": "OnRootMismatch"}
    container = {
        "name": name,
        "image": k8s.image,
        "resources": resources,
        # Kubernetes would expand $(NAME) in a value, and reads $$ as one dollar.
        "env": [
            {"name": key, "value": value.replace("$", "$$")}
            for key, value in {**_VARIABLES, **variables, **k8s.env}.items()
        ],
        "envFrom": [{"secretRef": {"name": k8s.secret, "optional": True}}],
        "volumeMounts": [
            {"name": volume["name"], "mountPath": path} for path, volume in volumes_by_path.items()
        ],
    }
    return {**spec, "containers": [container], "volumes": list(volumes_by_path.values())}


def _on_demand() -> dict[str, Any]:
    # NotIn also admits a node without the label, so this holds on clusters other than EKS.
    rules = [{"key": key, "operator": "NotIn", "values": [value]} for key, value in _SPOT_LABELS.items()]
    terms = {"nodeSelectorTerms": [{"matchExpressions": rules}]}
    return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}}


def _not_evicted() -> dict[str, Any]:
    annotations = {
        "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
        "karpenter.sh/do-not-disrupt": "true",
    }
    return {"annotations": annotations}
