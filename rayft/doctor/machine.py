"""The checks of one machine. Doctor uses this class directly, or as a Ray actor on each node."""

import importlib
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from rayft.doctor.checks import ALL_REDUCE_TIMEOUT_S, check_space, folders_to_create
from rayft.doctor.isolation import IsolatedCheck, run_isolated
from rayft.packages import (
    TORCH_EXTENSIONS,
    Finding,
    environment,
    extension_remedy,
    installed,
    third_party_conflicts,
    version_faults,
)

_STORAGE_REMEDY = "Check that it is mounted and writable; for S3, the bucket, the region and the credentials."

# Each package, in the order of import: the modules that exercise it, and the packages that it imports.
_PACKAGES: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "numpy": (("numpy",), ()),
    "torch": (("torch", "torch.distributed.fsdp"), ("numpy",)),
    **{name: ((name.replace("-", "_"),), ("torch",)) for name in TORCH_EXTENSIONS},
    "huggingface-hub": (("huggingface_hub.file_download",), ()),
    "tokenizers": (("tokenizers",), ()),
    "safetensors": (("safetensors.torch",), ("torch",)),
    # transformers loads lazily: only a model's module pulls in the rest.
    "transformers": (
        ("transformers.models.llama.modeling_llama",),
        ("torch", "torchvision", "torchaudio", "torchao", "huggingface-hub", "tokenizers", "safetensors"),
    ),
    "peft": (("peft",), ("transformers",)),
    "deepspeed": (("deepspeed",), ("transformers",)),
    "pyarrow": (("pyarrow.fs", "pyarrow.parquet"), ("numpy",)),
    "datasets": (("datasets",), ("pyarrow", "huggingface-hub")),
    "ray": (("ray.data", "ray.train.torch"), ("torch", "pyarrow")),
    "mlflow": (("mlflow.tracking",), ("numpy",)),
}


@dataclass(frozen=True, kw_only=True)
class CheckSettings:
    """What doctor knows of the run. What is None is not checked, and not contacted."""

    strategy: str | None = None
    precision: str = "auto"
    model: str | None = None
    revision: str | None = None
    pretrained: bool = True
    storage: str | None = None
    mlflow_uri: str | None = None
    packages_only: bool = False


def check_versions(settings: CheckSettings) -> list[Finding]:
    faults = version_faults(_strategy(settings)) + third_party_conflicts()
    if any(fault.level == "error" for fault in faults):
        return faults
    versions = environment()
    main = [
        f"{name} {versions[name]}" for name in ("python", "torch", "transformers", "ray") if name in versions
    ]
    return [Finding("versions", "ok", f"{', '.join(main)}."), *faults]


def _strategy(settings: CheckSettings) -> str:
    """Without a config, whatever is installed should work."""
    return settings.strategy or ("zero3" if installed("deepspeed") else "fsdp")


class MachineChecks:
    def __init__(self, settings: CheckSettings) -> None:
        self._settings = settings
        self._new_folders = folders_to_create(settings.storage) if settings.storage else []

    def environment(self) -> dict[str, str]:
        return environment()

    def examine(self, use_devices: bool) -> list[Finding]:
        settings = self._settings
        checks = import_checks(with_deepspeed=_strategy(settings) == "zero3")
        if not settings.packages_only:
            checks += (self._device_checks() if use_devices else []) + self._access_checks()
        findings = run_isolated(checks)
        if not any(finding.check == "imports" for finding in findings):
            findings.insert(0, Finding("imports", "ok", "Every package that a run uses can be imported."))
        return [*check_versions(settings), *findings, *([] if settings.packages_only else check_space())]

    def _device_checks(self) -> list[IsolatedCheck]:
        return [
            IsolatedCheck(
                "accelerator",
                "Looking for an accelerator",
                "rayft.doctor.checks:check_accelerator",
                remedy="Check that `nvidia-smi` works here. If it does not, restart or replace the node.",
                needs=importing("torch"),
            ),
            IsolatedCheck(
                "step",
                "A forward and backward pass",
                "rayft.doctor.checks:check_step",
                {"precision": self._settings.precision},
                "Try another model.precision, or a build of torch that supports this device.",
                needs=(*importing("transformers"), "Looking for an accelerator"),
            ),
        ]

    def _access_checks(self) -> list[IsolatedCheck]:
        settings, checks = self._settings, []
        if settings.model:
            arguments = {
                "name": settings.model,
                "revision": settings.revision,
                "pretrained": settings.pretrained,
            }
            function, remedy = (
                "rayft.doctor.checks:check_model",
                "Check model.name and its files.",
            )
            action = f"Looking for {settings.model}"
            checks.append(
                IsolatedCheck("model", action, function, arguments, remedy, importing("huggingface-hub"))
            )
        if uri := settings.mlflow_uri:
            function = "rayft.doctor.checks:check_mlflow"
            remedy = "Start the server, or correct mlflow.uri or MLFLOW_TRACKING_URI and its credentials."
            checks.append(
                IsolatedCheck("mlflow", f"Asking {uri}", function, {"uri": uri}, remedy, importing("mlflow"))
            )
        return checks

    def leave_mark(self, marks: str, machine: int) -> list[Finding]:
        return self._storage_check("Writing to", "leave_mark", marks=marks, machine=machine)

    def read_marks(self, marks: str, machines: list[int]) -> list[Finding]:
        return self._storage_check("Reading from", "read_marks", marks=marks, machines=machines)

    def remove_marks(self, marks: str) -> list[Finding]:
        return self._storage_check(
            "Deleting from", "remove_marks", marks=marks, new_folders=self._new_folders
        )

    def _storage_check(self, verb: str, function: str, **arguments: object) -> list[Finding]:
        storage, function = self._settings.storage, f"rayft.doctor.checks:{function}"
        arguments["storage"] = storage
        action = f"{verb} {storage}"
        check = IsolatedCheck("storage", action, function, arguments, _STORAGE_REMEDY, timeout_s=60)
        return run_isolated([check])

    def free_port(self) -> int:
        with socket.socket() as unused:
            unused.bind(("", 0))
            return int(unused.getsockname()[1])

    def all_reduce(self, address: str, first_rank: int, ranks: int, gpus: int, nodes: int) -> list[Finding]:
        """Take part with one rank for each GPU, or with one on the CPU."""
        checks = [
            IsolatedCheck(
                "all-reduce",
                "The all-reduce",
                "rayft.doctor.checks:all_reduce",
                {
                    "address": address,
                    "rank": first_rank + index,
                    "ranks": ranks,
                    "device_index": index if gpus else None,
                    "nodes": nodes,
                },
                "Open all ports between the nodes. With several network interfaces, name the right one in "
                "NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME.",
                timeout_s=ALL_REDUCE_TIMEOUT_S + 60,
            )
            for index in range(gpus or 1)
        ]
        with ThreadPoolExecutor(len(checks)) as pool:
            return [
                finding
                for found in pool.map(lambda check: run_isolated([check]), checks)
                for finding in found
            ]


def importing(*packages: str) -> tuple[str, ...]:
    """Return the actions to name in the `needs` of a check that uses these packages."""
    return tuple(f"import {package}" for package in packages)


def import_checks(with_deepspeed: bool) -> list[IsolatedCheck]:
    """Return checks that really import each package, since metadata can look right over a broken binary."""
    checks = []
    for name, (modules, uses) in _PACKAGES.items():
        package = installed(name)
        if (name in TORCH_EXTENSIONS and not package) or (name == "deepspeed" and not with_deepspeed):
            continue
        if name in TORCH_EXTENSIONS:
            remedy = extension_remedy(name)
        elif package and package.release:
            remedy = f"pip install --force-reinstall {name}=={package.release}"
        else:
            remedy = f"pip install {name}"
        function = f"{__name__}:import_modules"
        checks.append(
            IsolatedCheck(
                "imports", importing(name)[0], function, {"modules": modules}, remedy, importing(*uses)
            )
        )
    return checks


def import_modules(modules: list[str]) -> list[Finding]:
    for module in modules:
        if module == "bitsandbytes":
            from rayft.models.quantized import quantizer

            quantizer()  # as a run imports it, which needs no network
        else:
            importlib.import_module(module)
    return []
