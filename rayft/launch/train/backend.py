"""Ray Train's backend for rayft's workers. The controller imports it, so it imports no torch."""

from dataclasses import dataclass

from ray.train.backend import Backend, BackendConfig


class _SharedDevices(Backend):
    share_cuda_visible_devices = True  # NCCL needs to see a node's other GPUs


@dataclass
class WorkersJoinThemselves(BackendConfig):
    """Ray's own backend forms the process group while the controller waits, deaf, for up to half an hour."""

    backend: str = "chosen by the workers"

    @property
    def backend_cls(self) -> type:
        return _SharedDevices
