"""What doctor runs on one machine: here, or in a Ray actor on each node."""

import importlib
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from rayft.doctor.checks import ALL_REDUCE_TIMEOUT_S, check_space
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


def examine(settings: CheckSettings, use_devices: bool) -> list[Finding]:
    isolated = _import_checks(with_deepspeed=_strategy(settings) == "zero3")
    if not settings.packages_only:
        isolated += (_device_checks(settings.precision) if use_devices else []) + _access_checks(settings)
    findings = run_isolated(isolated)
    if not any(finding.check == "imports" for finding in findings):
        findings.insert(0, Finding("imports", "ok", "Every package that a run uses can be imported."))
    return [*check_versions(settings), *findings, *([] if settings.packages_only else check_space())]


def _device_checks(precision: str) -> list[IsolatedCheck]:
    return [
        IsolatedCheck(
            "accelerator",
            "Looking for an accelerator",
            "rayft.doctor.checks:check_accelerator",
            remedy="Check that `nvidia-smi` works here. If it does not, restart or replace the node.",
            needs=_importing("torch"),
        ),
        IsolatedCheck(
            "step",
            "A forward and backward pass",
            "rayft.doctor.checks:check_step",
            {"precision": precision},
            "Try another model.precision, or a build of torch that supports this device.",
            needs=(*_importing("transformers"), "Looking for an accelerator"),
        ),
    ]


def _access_checks(settings: CheckSettings) -> list[IsolatedCheck]:
    model = IsolatedCheck(
        "model",
        f"Looking for {settings.model}",
        "rayft.doctor.checks:check_model",
        {"name": settings.model, "revision": settings.revision, "pretrained": settings.pretrained},
        "Check model.name and its files.",
        needs=_importing("huggingface-hub"),
    )
    mlflow = IsolatedCheck(
        "mlflow",
        f"Asking {settings.mlflow_uri}",
        "rayft.doctor.checks:check_mlflow",
        {"uri": settings.mlflow_uri},
        "Start the server, or correct mlflow.uri or MLFLOW_TRACKING_URI and its credentials.",
        needs=_importing("mlflow"),
    )
    return [check for check, is_given in ((model, settings.model), (mlflow, settings.mlflow_uri)) if is_given]


def use_storage(verb: str, function: str, **arguments: object) -> list[Finding]:
    """Call one of the functions in `checks` that leave, read and remove marks."""
    action, function = f"{verb} {arguments['storage']}", f"rayft.doctor.checks:{function}"
    return run_isolated(
        [IsolatedCheck("storage", action, function, arguments, _STORAGE_REMEDY, timeout_s=60)]
    )


def free_port() -> int:
    with socket.socket() as unused:
        unused.bind(("", 0))
        return int(unused.getsockname()[1])


def join_all_reduce(address: str, first_rank: int, ranks: int, gpus: int, nodes: int) -> list[Finding]:
    """Take part with one rank for each GPU, or with one on the CPU."""

    def join(index: int) -> list[Finding]:
        group = {"address": address, "ranks": ranks, "nodes": nodes}
        check = IsolatedCheck(
            "all-reduce",
            "The all-reduce",
            "rayft.doctor.checks:all_reduce",
            group | {"rank": first_rank + index, "device_index": index if gpus else None},
            "Open all ports between the nodes. With several network interfaces, name the right one in "
            "NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME.",
            timeout_s=ALL_REDUCE_TIMEOUT_S + 60,
        )
        return run_isolated([check])

    with ThreadPoolExecutor(gpus or 1) as pool:
        return [finding for found in pool.map(join, range(gpus or 1)) for finding in found]


def _importing(*packages: str) -> tuple[str, ...]:
    """Return the actions to name in the `needs` of a check that uses these packages."""
    return tuple(f"import {package}" for package in packages)


def _import_checks(with_deepspeed: bool) -> list[IsolatedCheck]:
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
                "imports", _importing(name)[0], function, {"modules": modules}, remedy, _importing(*uses)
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
