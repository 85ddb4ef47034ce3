"""Really importing what a run imports. Metadata can look right over a broken binary."""

import importlib

from rayft.doctor.isolation import IsolatedCheck
from rayft.environment.findings import Finding
from rayft.environment.installed import COMPANIONS, companion_remedy, installed

# Each package, in the order of import: the modules that exercise it, and the packages that it imports.
_PACKAGES: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "numpy": (("numpy",), ()),
    "torch": (("torch", "torch.distributed.fsdp"), ("numpy",)),
    **{name: ((name.replace("-", "_"),), ("torch",)) for name in COMPANIONS},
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


def importing(*packages: str) -> tuple[str, ...]:
    """The actions to name in the `needs` of a check that uses these packages."""
    return tuple(f"import {package}" for package in packages)


def import_checks(with_deepspeed: bool) -> list[IsolatedCheck]:
    checks = []
    for name, (modules, uses) in _PACKAGES.items():
        package = installed(name)
        if (name in COMPANIONS and not package) or (name == "deepspeed" and not with_deepspeed):
            continue
        if name in COMPANIONS:
            remedy = companion_remedy(name)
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
            from rayft.models.packed import quantizer

            quantizer()  # as a run imports it, which needs no network
        else:
            importlib.import_module(module)
    return []
