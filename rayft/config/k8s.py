"""The `k8s` section, which only `rayft k8s` reads."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class K8sConfig:
    image: str = "rayft:0.1.0"
    """The container image of the head and the workers."""
