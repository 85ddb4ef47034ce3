"""A RayJob or a RayCluster for KubeRay, and the checks that a config will still work inside its pods."""

import dataclasses
import hashlib
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from rayft.config.data import listed
from rayft.config.loading import as_yaml
from rayft.config.sections import Config, K8sConfig, ParallelConfig, as_rewards
from rayft.config.validation import plain
from rayft.deploy.pods import (
    CONFIG_FOLDER,
    INSTANCES,
    SHARED_FOLDER,
    SPARES,
    head_pod,
    submitter_pod,
    worker_pod,
    worker_pods,
)
from rayft.errors import ConfigError
from rayft.models.tokenizer import names_a_file
from rayft.text import is_secret_name, without_secrets
from rayft.tracking.backends.mlflow.address import check_service

RAY_VERSION = "2.61.0"

_LONGEST_NAME = 47  # KubeRay's limit for a RayJob
_CONFIG_FILE = "config.yaml"
_CLUSTER_RETRIES = 3
_IDLE_TIMEOUT_S = 60  # counts only once the driver no longer asks for the node
_WAIT_FOR_ONE_POD_S = 7 * 24 * 3600.0  # no GPU is billed, and the driver ends sooner a wait in which one is
_WAIT_FOR_SEVERAL_PODS_S = 4 * 3600.0  # those that have come are billed

_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_OBJECT_NAME = re.compile(rf"(?=.{{1,253}}$){_LABEL}(\.{_LABEL})*")
_LONGEST_ACCOUNT = 50  # KubeRay cuts a longer name, and then finds no such account
_IMAGE = re.compile(r"[A-Za-z0-9][\w.:/@-]*", re.ASCII)
_VARIABLE = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_KEY_VARIABLE = re.compile(r"(?i)(^|_)KEY(_ID)?$")
_PASSWORD_SETTING = re.compile(r"(?i)(^|[;\s])(password|pwd)\s*=")  # in a database's connection string
_OPERATOR_VARIABLES = (
    "RAY_ADDRESS",
    "RAY_AUTH_MODE",
    "RAY_enable_autoscaler_v2",
    "RAY_REDIS_ADDRESS",
    "REDIS_USERNAME",
)
_THIS_MACHINE = re.compile(r"://(localhost|127\.[\d.]+|0\.0\.0\.0|\[::1\])([:/]|$)")
_REMOTE_STORE = re.compile(r"(?!sqlite|file)[\w+-]+://|databricks$|arn:")
_DATA_FILE = re.compile(r"[*?]|\.(jsonl?|ndjson|csv|tsv|parquet|arrow|txt)(\.\w+)?$")


def ray_job(config: Config) -> list[dict[str, Any]]:
    """Return the run's config as a ConfigMap, and the RayJob that trains it."""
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
    """Return the job's cluster without the job, for `ray job submit`."""
    return {**_identity("ray.io/v1", "RayCluster", name), "spec": _cluster_spec(config, config_map=None)}


def kubernetes_name(run_name: str) -> str:
    """Return a DNS label for the run. An altered name ends in a hash, so that two runs do not share one."""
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
    """Return the settings as plain values, without those that have their default."""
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


def check_portable(config: Config) -> None:
    check_service(config, tracking_address(config))
    if config.parallel.in_process:
        raise ConfigError("parallel.in_process would train on the head pod alone. Set it to false.")
    for fault in (*_secret_faults(config), *_name_faults(config.k8s), *_storage_faults(config)):
        raise ConfigError(fault)


def tracking_address(config: Config) -> str:
    """Return MLflow's address as the pods will see it."""
    return config.mlflow.uri or config.k8s.env.get("MLFLOW_TRACKING_URI", "")


def portability_warnings(config: Config) -> Iterator[str]:
    """Yield likely mistakes that a custom image or cluster could make right."""
    if config.k8s.image == K8sConfig.image:
        yield f"k8s.image is {config.k8s.image}, which names no registry. Push it, and set k8s.image."
    if config.parallel.device not in ("auto", "gpu"):
        yield f"parallel.device is {config.parallel.device}, so the workers' GPUs would be idle."
    gpus, node = worker_pods(config).each.gpus, INSTANCES[config.k8s.instance_type]
    if gpus < node.gpus:
        yield (
            f"parallel.workers does not fill whole {config.k8s.instance_type} nodes, so each pod takes "
            f"{gpus} of {node.gpus} GPUs. Use a multiple of {node.gpus}, or a smaller k8s.instance_type."
        )
    for key, location in locations(config):
        is_path = key == "model.chat_template" or _is_on_this_machine(location)
        if is_path and not _is_shared(config, location):
            remedy = "Give the template's text" if key == "model.chat_template" else "Use s3://, the hub"
            yield (
                f"{key} is {location}, a path that the pods have only if their image does. "
                f"{remedy}, or a path under {SHARED_FOLDER} with k8s.volume_claim."
            )
    for source in (*listed(config.data.train), *listed(config.data.eval)):
        if ".py:" in str(source.transform) and not _is_shared(config, str(source.transform)):
            yield f"The transform {source.transform} is a file that the pods have only if their image does."
    if ".py:" in str(loss := config.objective.loss) and not _is_shared(config, str(loss)):
        yield f"The loss {loss} is a file that the head pod has only if its image does."
    for function in (str(reward.function) for reward in as_rewards(config.rewards)):
        if ".py:" in function and not _is_shared(config, function):
            yield f"The reward function {function} is a file that the head pod has only if its image does."
    for name, value in config.k8s.env.items():
        if _THIS_MACHINE.search(value):
            yield f"k8s.env.{name} is {value}, which in a pod is the pod itself. Use another address."


def _secret_faults(config: Config) -> Iterator[str]:
    remedy = f"and a manifest is no place for one. Put it in the Secret {config.k8s.secret!r} (k8s.secret)"
    for name, value in config.k8s.env.items():
        if is_secret_name(name) or _KEY_VARIABLE.search(name) or _PASSWORD_SETTING.search(value):
            yield f"k8s.env.{name} looks like a secret, {remedy}."
    for key, value in (*_addresses(config), *locations(config), ("storage", config.storage)):
        if "://" in value and without_secrets(value) != value:
            hint = (
                ", as MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD"
                if "mlflow" in key.lower()
                else ""
            )
            yield f"{key} holds a credential, {remedy}{hint}."


def _name_faults(k8s: K8sConfig) -> Iterator[str]:
    if not _IMAGE.fullmatch(k8s.image) or "://" in k8s.image:
        yield f"k8s.image is {k8s.image!r}, which is not an image. Write registry/repository:tag."
    for key in ("service_account", "secret", "volume_claim"):
        name = getattr(k8s, key)
        if name is not None and not _OBJECT_NAME.fullmatch(name):
            yield f"k8s.{key} is {name!r}, which is not a Kubernetes name. Use a-z, 0-9, dashes and dots."
    if len(k8s.service_account) > _LONGEST_ACCOUNT or not k8s.service_account[:1].isalpha():
        yield (
            f"k8s.service_account is {k8s.service_account!r}, which KubeRay would alter. "
            f"Use a name of up to {_LONGEST_ACCOUNT} characters that begins with a letter."
        )
    for name in k8s.env:
        if not _VARIABLE.fullmatch(name):
            yield f"k8s.env has the key {name!r}, which cannot name a variable. Use letters, digits and _."
        if name in _OPERATOR_VARIABLES:
            yield f"k8s.env.{name} is KubeRay's to set. Remove it."


def _storage_faults(config: Config) -> Iterator[str]:
    on_volume = _is_shared(config, config.storage)
    if not (config.storage.startswith("s3://") or on_volume):
        yield (
            f"storage is {config.storage}, which would vanish with the pod, and the checkpoints with it. "
            f"Set storage=s3://bucket/prefix, or set k8s.volume_claim and a folder under {SHARED_FOLDER}."
        )
    if re.match(r"s3://(/|$)", config.storage):
        yield f"storage is {config.storage}, which names no bucket. Write s3://bucket/prefix."
    remedy = "Set mlflow.uri to a tracking server, such as http://mlflow:5000 from cluster/mlflow.yaml."
    uri = tracking_address(config)
    if not uri:
        if not on_volume:
            yield (
                "mlflow.uri is not set, and the default sqlite store cannot live in S3 or outlive a pod. "
                f"{remedy} This machine's MLFLOW_TRACKING_URI does not go into a manifest."
            )
    elif _THIS_MACHINE.search(uri):
        yield f"MLflow is at {uri}, which in a pod is the pod itself, so nothing would arrive. {remedy}"
    elif not _REMOTE_STORE.match(uri) and not _is_shared(config, uri.removeprefix("sqlite:///")):
        yield f"The MLflow store {uri} would vanish with the pod. {remedy}"


def _addresses(config: Config) -> Iterator[tuple[str, str]]:
    yield "mlflow.uri", config.mlflow.uri or ""
    yield from ((f"k8s.env.{name}", value) for name, value in config.k8s.env.items())


def locations(config: Config) -> Iterator[tuple[str, str]]:
    yield "model.name", config.model.name
    template = config.model.chat_template
    if template and names_a_file(template):
        yield "model.chat_template", template
    if config.lora and config.lora.init_from:
        yield "lora.init_from", config.lora.init_from
    if config.objective.teacher:
        yield "objective.teacher", config.objective.teacher
    if config.train.branch_from:
        yield "train.branch_from", config.train.branch_from
    for key, sources in (("data.train", config.data.train), ("data.eval", config.data.eval)):
        yield from ((key, str(source.path)) for source in listed(sources))


def _is_on_this_machine(location: str) -> bool:
    """Say whether the location is a path, and not a URI or a hub id."""
    if "://" in location:
        return location.startswith("file://")
    if location.startswith(("/", ".", "~")) or _DATA_FILE.search(location):
        return True
    try:
        return Path(location).exists()
    except OSError:  # too long for a path
        return False


def _is_shared(config: Config, location: str) -> bool:
    path = PurePosixPath(posixpath.normpath(location.removeprefix("file://")))
    return config.k8s.volume_claim is not None and path.is_relative_to(SHARED_FOLDER)
