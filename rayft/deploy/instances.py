"""EC2's GPU machines, and how many of them a worker count takes."""

import dataclasses
import difflib
import math
from dataclasses import dataclass

from rayft.config.sections import Config
from rayft.errors import ConfigError


@dataclass(frozen=True)
class Instance:
    gpus: int
    gpu_gb: int  # of each
    cpus: int
    memory_gib: int
    efa_devices: int


SPARES = 1  # a faulty node still counts towards a limit, so its replacement needs room beside it

INSTANCES = {
    "g5.2xlarge": Instance(gpus=1, gpu_gb=24, cpus=8, memory_gib=32, efa_devices=0),
    "g5.12xlarge": Instance(gpus=4, gpu_gb=24, cpus=48, memory_gib=192, efa_devices=1),
    "g5.48xlarge": Instance(gpus=8, gpu_gb=24, cpus=192, memory_gib=768, efa_devices=1),
    "g6.2xlarge": Instance(gpus=1, gpu_gb=24, cpus=8, memory_gib=32, efa_devices=0),
    "g6.12xlarge": Instance(gpus=4, gpu_gb=24, cpus=48, memory_gib=192, efa_devices=1),
    "g6.48xlarge": Instance(gpus=8, gpu_gb=24, cpus=192, memory_gib=768, efa_devices=1),
    "g6e.2xlarge": Instance(gpus=1, gpu_gb=48, cpus=8, memory_gib=64, efa_devices=0),
    "g6e.12xlarge": Instance(gpus=4, gpu_gb=48, cpus=48, memory_gib=384, efa_devices=1),
    "g6e.48xlarge": Instance(gpus=8, gpu_gb=48, cpus=192, memory_gib=1536, efa_devices=4),
    "p4d.24xlarge": Instance(gpus=8, gpu_gb=40, cpus=96, memory_gib=1152, efa_devices=4),
    "p4de.24xlarge": Instance(gpus=8, gpu_gb=80, cpus=96, memory_gib=1152, efa_devices=4),
    "p5.4xlarge": Instance(gpus=1, gpu_gb=80, cpus=16, memory_gib=256, efa_devices=1),
    "p5.48xlarge": Instance(gpus=8, gpu_gb=80, cpus=192, memory_gib=2048, efa_devices=32),
    "p5e.48xlarge": Instance(gpus=8, gpu_gb=141, cpus=192, memory_gib=2048, efa_devices=32),
    "p5en.48xlarge": Instance(gpus=8, gpu_gb=141, cpus=192, memory_gib=2048, efa_devices=16),
    "p6-b200.48xlarge": Instance(gpus=8, gpu_gb=180, cpus=192, memory_gib=2048, efa_devices=8),
}


@dataclass(frozen=True)
class WorkerPods:
    """Alike pods, each with a node or a share of one."""

    each: Instance
    fewest: int
    most: int


def worker_pods(config: Config) -> WorkerPods:
    """Pods whose GPUs reach the minimum of `parallel.workers` and can grow towards its maximum."""
    node = _instance(config.k8s.instance_type)
    if not config.k8s.efa:
        node = dataclasses.replace(node, efa_devices=0)
    workers = config.parallel.workers
    if workers == "auto":
        return WorkerPods(node, 1, 1)
    low, high = workers if isinstance(workers, tuple) else (workers, workers)
    # Workers are used in whole pods. So where no count of whole nodes lies in the range, a pod takes
    # the largest share of a node that does fit, and reserves no idle GPU.
    gpus = next(size for size in range(node.gpus, 0, -1) if math.ceil(low / size) <= high // size)
    share = Instance(
        gpus=gpus,
        gpu_gb=node.gpu_gb,
        cpus=node.cpus * gpus // node.gpus,
        memory_gib=node.memory_gib * gpus // node.gpus,
        efa_devices=node.efa_devices * gpus // node.gpus,
    )
    return WorkerPods(share, math.ceil(low / gpus), high // gpus)


def _instance(name: str) -> Instance:
    if name not in INSTANCES:
        near = difflib.get_close_matches(name, INSTANCES, n=1, cutoff=0.85)
        raise ConfigError(
            f"k8s.instance_type is {name!r}, which rayft does not know. "
            + (f"Did you mean {near[0]}? " if near else "")
            + f"It knows {', '.join(INSTANCES)}. For another, take the nearest and edit the manifest's "
            "nodeSelector and resources."
        )
    return INSTANCES[name]
