"""The `k8s` section, which only `rayft k8s` reads."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class K8sConfig:
    image: str = "rayft:0.1.0"
    """The container image of the head and the workers. `make image` builds the default."""
    instance_type: str = "p5.48xlarge"
    """The EC2 type of the workers' nodes. It decides each pod's GPUs, EFA devices, CPUs and memory."""
    spot: bool = True
    """Let workers run on spot nodes. `false` keeps them on on-demand nodes, where the head always is."""
    efa: bool = True
    """Use EFA, AWS's fast network between nodes, if the type has it. `false` is for nodes without."""
    service_account: str = "rayft"
    """The pods' service account, whose role gives them access to the bucket."""
    secret: str = "rayft"
    """A Secret whose entries, such as `HF_TOKEN`, become variables in every pod. It need not exist."""
    env: dict[str, str] = field(default_factory=dict)
    """More variables for every pod, such as `AWS_ENDPOINT_URL`. They show in the manifest: no secrets."""
    volume_claim: str | None = None
    """A ReadWriteMany claim to mount at `/mnt/shared` in every pod, for storage, data or a model."""
    cluster: str = "rayft"
    """The EKS cluster's name, for `--eksctl`."""
    region: str = "us-east-2"
    """Its AWS region, for `--eksctl`. Keep the bucket in the same one."""
    zones: tuple[str, ...] = ()
    """Two or more of the region's zones, for `--eksctl`. The nodes go in the first. By default a and b."""
