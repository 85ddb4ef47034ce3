"""What `rayft k8s` prints, and above all what a Kubernetes API server would let through."""

import dataclasses
import re
import runpy
import subprocess
import sys
import tomllib
from importlib.metadata import version

import pytest
import yaml
from hypothesis import example, given
from hypothesis import strategies as st
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from typer.testing import CliRunner

from rayft.cli.app import app
from rayft.config.loading import as_yaml, load_config, parse_yaml
from rayft.config.sections import K8sConfig
from rayft.config.validation import validated
from rayft.deploy.manifests import kubernetes_name, ray_job
from rayft.deploy.pods import INSTANCES
from tests.support.services import REPOSITORY

BASE = (
    "name=bot",
    "model.name=org/model",
    "data.train=s3://bucket/data/train.jsonl",
    "storage=s3://bucket/runs",
    "mlflow.uri=http://mlflow:5000",
    "k8s.image=registry.example/rayft:1",
)


def k8s(*overrides):
    return CliRunner().invoke(app, ["k8s", *BASE, *overrides])


def job(*overrides):
    return list(yaml.safe_load_all(as_yaml(ray_job(load_config(None, [*BASE, *overrides])))))[1]


def cluster(*overrides):
    return job(*overrides)["spec"]["rayClusterSpec"]


def pods(*overrides):
    spec = cluster(*overrides)
    return spec["headGroupSpec"]["template"]["spec"], spec["workerGroupSpecs"][0]["template"]["spec"]


def variables(pod):
    return {entry["name"]: entry["value"] for entry in pod["containers"][0]["env"]}


@pytest.mark.parametrize(
    ("workers", "instance", "gpus", "efa", "most"),
    [
        ("[16,64]", "p5.48xlarge", "8", "32", 8),
        ("[4,30]", "p5en.48xlarge", "8", "16", 3),
        ("auto", "p6-b200.48xlarge", "8", "8", 1),
        ("24", "p4d.24xlarge", "8", "4", 3),
        ("[2,4]", "p5.48xlarge", "4", "16", 1),
        ("12", "p5.48xlarge", "6", "24", 2),
        ("[1,3]", "g5.2xlarge", "1", None, 3),
    ],
)
def test_the_group_follows_the_workers_and_the_instance(workers, instance, gpus, efa, most):
    spec = cluster(f"parallel.workers={workers}", f"k8s.instance_type={instance}")
    (group,) = spec["workerGroupSpecs"]
    limits = group["template"]["spec"]["containers"][0]["resources"]["limits"]
    assert (limits["nvidia.com/gpu"], limits.get("vpc.amazonaws.com/efa")) == (gpus, efa)
    assert (group["replicas"], group["minReplicas"], group["maxReplicas"]) == (0, 0, most + 1)
    assert spec["enableInTreeAutoscaling"]


@given(st.integers(1, 100), st.integers(0, 100), st.sampled_from(sorted(INSTANCES)))
def test_the_pods_gpus_always_lie_within_the_range_but_for_one_spare(low, spread, instance):
    spec = cluster(f"parallel.workers=[{low},{low + spread}]", f"k8s.instance_type={instance}")
    (group,) = spec["workerGroupSpecs"]
    gpus = int(group["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"])
    assert low + spread - gpus < (group["maxReplicas"] - 1) * gpus <= low + spread
    assert low <= (group["maxReplicas"] - 1) * gpus


def test_rays_own_autoscaler_reads_the_resources_and_the_range():
    from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr

    resource = {"metadata": {"name": "a", "namespace": "b"}, "spec": cluster("parallel.workers=[16,64]")}
    kinds = _derive_autoscaling_config_from_ray_cr(resource)["available_node_types"]
    assert (kinds["gpu"]["min_workers"], kinds["gpu"]["max_workers"]) == (0, 9)
    assert kinds["gpu"]["resources"]["GPU"] == 8
    assert kinds["gpu"]["resources"]["CPU"] > 8
    assert (kinds["headgroup"]["resources"]["CPU"], kinds["headgroup"]["resources"].get("GPU")) == (0, None)


@pytest.mark.parametrize(
    ("overrides", "device", "wait_s"),
    [
        ("parallel.workers=[8,32]", "gpu", 604_800),
        ("parallel.workers=[16,32]", "gpu", 14_400),
        ("parallel.device=cpu parallel.max_wait_s=60", "cpu", 60),
    ],
)
def test_the_job_waits_for_gpus_unless_told_otherwise(overrides, device, wait_s):
    config_map, _ = yaml.safe_load_all(k8s(*overrides.split()).stdout)
    parallel = validated(parse_yaml(config_map["data"]["config.yaml"], "the ConfigMap")).parallel
    assert (parallel.device, parallel.max_wait_s) == (device, wait_s)


def test_nodes_without_efa_are_not_asked_for_it():
    _, worker = pods("k8s.efa=false")
    assert "vpc.amazonaws.com/efa" not in worker["containers"][0]["resources"]["limits"]
    assert variables(worker)["NCCL_NET_PLUGIN"] == "none"


def test_a_pod_has_time_to_save_within_ec2s_two_minutes():
    for pod in pods():
        drain_s = int(variables(pod)["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"])
        assert 90 <= drain_s < pod["terminationGracePeriodSeconds"] < 120
        assert int(variables(pod)["RAY_JOB_STOP_WAIT_TIME_S"]) >= drain_s
        assert "lifecycle" not in pod["containers"][0]


@pytest.mark.parametrize("workers", ["8", "[8,16]"])
def test_the_job_meets_the_operators_own_validation(workers):
    """The rules of KubeRay 1.7.0's utils/validation.go that bear on the fields in use."""
    spec = job(f"parallel.workers={workers}")["spec"]
    ray = spec["rayClusterSpec"]
    assert spec["backoffLimit"] > 0 and spec["shutdownAfterJobFinishes"]
    assert not {"clusterSelector", "submissionMode", "deletionStrategy"} & set(spec)  # these forbid retries
    assert ray["authOptions"] == {"mode": "token"}
    assert ray["rayVersion"].split(".")[:2] == version("ray").split(".")[:2]
    assert not {"networkPolicy", "tlsOptions", "upgradeStrategy"} & set(ray)
    for group in (ray["headGroupSpec"], *ray["workerGroupSpecs"]):
        assert not {"resources", "suspend"} & set(group)
        assert "labels" not in group["rayStartParams"]
        assert "restartPolicy" not in group["template"]["spec"]
        assert "RAY_enable_autoscaler_v2" not in variables(group["template"]["spec"])


@given(st.text(min_size=1, max_size=100))
@example("a" * 48)
@example("a" * 39 + "-" + "b" * 20)
@example("7b")
def test_any_run_gets_a_name_that_kuberay_takes(name):
    assert re.fullmatch(r"[a-z]([-a-z0-9]{0,45}[a-z0-9])?", kubernetes_name(name))


def test_runs_with_like_names_get_different_jobs():
    names = ["a-b", "a_b", "A-B", "a b", "模型", "模", "x" * 60 + "1", "x" * 60 + "2"]
    assert len({kubernetes_name(name) for name in names}) == len(names)
    assert kubernetes_name("a-b") == "a-b"


@given(st.text(max_size=40), st.sampled_from(["lora=null", "lora.r=16", "lora.targets=[q,v]"]))
@example("None", "lora=null")
@example("a: |\n b \n\tc\t\n", "lora=null")
@example("x  \ny\n\n", "lora=null")
@example("$(HOME) `id` '\"", "lora=null")
def test_the_carried_config_is_the_config(text, lora):
    sources = "data.train=[a/b, {path: c/d, weight: 2, columns: {}}]"
    config = load_config(
        None,
        [
            *BASE,
            lora,
            sources,
            "model.overrides.num_hidden_layers=2",
            "name=007",
            "parallel.device=gpu",
            "parallel.max_wait_s=5",
        ],
    )
    config = dataclasses.replace(config, data=dataclasses.replace(config.data, prefix=text))
    config_map, _ = yaml.safe_load_all(as_yaml(ray_job(config)))
    carried = validated(parse_yaml(config_map["data"]["config.yaml"], "the ConfigMap"))
    assert carried == dataclasses.replace(config, k8s=K8sConfig())


def test_every_pod_gets_the_variables_the_secret_and_the_volumes():
    for pod in pods("k8s.env.A=$(B)", "k8s.secret=keys", "k8s.service_account=me", "k8s.volume_claim=fsx"):
        (container,) = pod["containers"]
        volumes = {volume.pop("name"): volume for volume in pod["volumes"]}
        mounted = {mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]}
        assert variables(pod)["A"] == "$$(B)"
        assert container["envFrom"] == [{"secretRef": {"name": "keys", "optional": True}}]
        assert (container["image"], pod["serviceAccountName"]) == ("registry.example/rayft:1", "me")
        assert mounted["/dev/shm"] == {"emptyDir": {"medium": "Memory"}}
        assert mounted["/mnt/shared"] == {"persistentVolumeClaim": {"claimName": "fsx"}}
        assert variables(pod)["HF_HOME"] in mounted


def test_the_manifest_takes_nothing_from_this_machine(monkeypatch):
    before = k8s()
    for name in ("HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_URI"):
        monkeypatch.setenv(name, "hunter2hunter2")
    assert (before.exit_code, before.stderr) == (0, "")
    assert k8s().stdout == before.stdout


def test_printing_opens_no_socket_and_loads_no_heavy_library():
    script = (
        "import sys\n"
        "def refuse(event, _): assert event not in ('socket.connect', 'socket.getaddrinfo'), event\n"
        "sys.addaudithook(refuse)\n"
        "from rayft.cli.app import k8s_command\n"
        "k8s_command(sys.argv[1:])\n"
        "assert not {'torch', 'ray', 'mlflow', 'pyarrow', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, *BASE], check=True, stdout=subprocess.DEVNULL)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("storage=runs", "would vanish with the pod"),
        ("storage=/mnt/shared/runs", "would vanish with the pod"),
        ("storage=/mnt/shared/../runs k8s.volume_claim=fsx", "would vanish with the pod"),
        ("storage=/mnt/shared-not k8s.volume_claim=fsx", "would vanish with the pod"),
        ("storage=s3://", "names no bucket"),
        ("mlflow.uri=null", "mlflow.uri is not set"),
        ("mlflow.uri=sqlite:///mlflow.db", "would vanish with the pod"),
        ("mlflow.uri=./mlruns", "would vanish with the pod"),
        ("mlflow.uri=https://me:hunter2@mlflow.example", "MLFLOW_TRACKING_PASSWORD"),
        ("storage=s3://me:hunter2@bucket", "storage holds a credential"),
        ("k8s.env.HF_TOKEN=hunter2", "looks like a secret"),
        ("k8s.env.HTTPS_PROXY=http://me:hunter2@proxy.example", "holds a credential"),
        ("k8s.env.PGPASSWORD=hunter2", "looks like a secret"),
        ("k8s.env.DSN=Server=db;PWD=hunter2", "looks like a secret"),
        ("mlflow.uri=postgresql://me:a/hunter2@db/mlflow", "holds a credential"),
        ("mlflow.uri=mssql://db/mlflow?PWD=hunter2", "holds a credential"),
        ("mlflow.uri=https://me:12/hunter2@mlflow.example", "ends it early"),
        ("k8s.env.A-B=1", "cannot name a variable"),
        ("k8s.env.RAY_enable_autoscaler_v2=1", "KubeRay's to set"),
        ("k8s.instance_type=p5.48xlarg", "Did you mean p5.48xlarge?"),
        ("mlflow.uri=databricks", "mlflow.experiment=/Shared/rayft"),
        (
            "mlflow.uri=databricks mlflow.experiment=/Shared/a mlflow.register_as=a",
            "register_as does not work",
        ),
        ("--eksctl storage=/mnt/shared/runs k8s.volume_claim=fsx", "has no shared disk"),
        ("--eksctl k8s.region=Ohio", "not an AWS region"),
        ("--eksctl k8s.zones=[us-east-2a]", "two or more different zones"),
        ("--eksctl k8s.region=eu-west-1 k8s.zones=[us-east-2a,us-east-2b]", "eu-west-1a"),
        ("--eksctl k8s.cluster=My_Cluster", "k8s.cluster is"),
        ("k8s.image=", "not an image"),
        ("parallel.in_process=true", "head pod alone"),
        ("k8s.secret=My_Secret", "not a Kubernetes name"),
        (f"k8s.service_account={'a' * 51}", "KubeRay would alter"),
        ("mlflow.uri=http://localhost:5000", "the pod itself"),
        ("mlflow.uri=null k8s.env.MLFLOW_TRACKING_URI=http://127.0.0.1:5000", "the pod itself"),
    ],
)
def test_what_cannot_work_is_refused(overrides, message):
    result = k8s(*overrides.split())
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
    assert "hunter2" not in result.stderr


@pytest.mark.parametrize(
    "overrides",
    [
        "storage=/mnt/shared/runs mlflow.uri=null data.train=/mnt/shared/a.jsonl k8s.volume_claim=fsx",
        "mlflow.uri=sqlite:////mnt/shared/mlflow.db k8s.volume_claim=fsx",
        "mlflow.uri=null k8s.env.MLFLOW_TRACKING_URI=https://mlflow.example",
        "data.train=org/dataset k8s.env.TOKENIZERS_PARALLELISM=false",
    ],
)
def test_what_outlives_the_pod_is_accepted_in_silence(overrides):
    result = k8s(*overrides.split())
    assert (result.exit_code, result.stderr) == (0, "")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.train=data/train.jsonl", "data.train is data/train.jsonl"),
        ("data.train={path: a/b, transform: 'mine.py:fix'}", "The transform mine.py:fix"),
        ("model.name=./model", "model.name is ./model"),
        ("model.chat_template=chat.jinja", "model.chat_template is chat.jinja"),
        ("k8s.env.HF_ENDPOINT=http://localhost:8080", "the pod itself"),
        (f"k8s.image={K8sConfig.image}", "names no registry"),
        ("parallel.workers=2", "2 of 8 GPUs"),
    ],
)
def test_a_likely_mistake_gets_a_warning_beside_the_manifest(override, message):
    result = k8s(override)
    assert message in result.stderr
    assert [document["kind"] for document in yaml.safe_load_all(result.stdout)] == ["ConfigMap", "RayJob"]


def test_the_committed_manifests_are_the_generators():
    for name, text in runpy.run_path(str(REPOSITORY / "cluster/generate.py"))["generated"]().items():
        assert (REPOSITORY / "cluster" / name).read_text() == text, "run `python cluster/generate.py`"


def test_the_default_image_is_this_release_everywhere():
    assert K8sConfig.image == f"rayft:{version('rayft')}"
    for name in ("cluster/mlflow.yaml", "docs/guides/kubernetes.md"):
        assert set(re.findall(r"rayft:[\d.]+\d", (REPOSITORY / name).read_text())) == {K8sConfig.image}


def test_the_image_is_given_every_file_that_it_copies():
    lines = (REPOSITORY / "cluster/Dockerfile").read_text().splitlines()
    copied = {
        word
        for line in lines
        if re.match("COPY (?!--from)", line)
        for word in line.split()[1:-1]
        if word[0] != "-"
    }
    allowed = {line[1:] for line in (REPOSITORY / ".dockerignore").read_text().splitlines() if line[0] == "!"}
    assert copied == allowed
    assert [name for name in copied if not (REPOSITORY / name).exists()] == []


def test_all_that_the_image_installs_is_in_the_lock():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    wanted = {
        canonicalize_name(Requirement(one).name)
        for one in (
            *project["dependencies"],
            *extras["qlora"],
            *extras["aws"],
            *extras["wandb"],
            *extras["tensorboard"],
        )
    }
    locked = {
        canonicalize_name(line.partition("==")[0])
        for line in (REPOSITORY / "constraints.txt").read_text().splitlines()[1:]
    }
    assert wanted <= locked
