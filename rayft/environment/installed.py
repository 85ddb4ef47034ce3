"""What is installed and what rayft asks for, read from metadata: no package is imported."""

import contextlib
import re
import shlex
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

# Built for one torch, and imported by rayft's libraries whenever they are there, needed or not.
COMPANIONS = ("torchvision", "torchaudio", "torchao", "flash-attn", "bitsandbytes")
# The packages that decide what a run computes, or whose objects travel between nodes.
STACK = (
    "torch",
    "transformers",
    "peft",
    "accelerate",
    "deepspeed",
    "ray",
    "tokenizers",
    "safetensors",
    "huggingface-hub",
    "datasets",
    "pyarrow",
    "numpy",
    "mlflow",
)


def companion_remedy(name: str) -> str:
    """For a companion that is broken, or does not fit the other packages."""
    rayft = rayft_itself()
    for requirement in rayft.requirements if rayft else ():
        if requirement.name == name:
            return f"pip install --force-reinstall --no-deps {shlex.quote(str(requirement))}"
    if name == "bitsandbytes":
        return f"Only lora.quantize_base needs it: pip install --upgrade {name}, or pip uninstall {name}"
    return f"rayft does not need it: pip uninstall {name}"


@dataclass(frozen=True)
class Package:
    name: str
    version: str
    requirements: tuple[Requirement, ...]

    @property
    def release(self) -> Version | None:
        """The version without its build or pre-release tag: vendors ship torch 2.13 as 2.13.0a0+abc."""
        try:
            return Version(Version(self.version).base_version)
        except InvalidVersion:
            return None


def installed(name: str) -> Package | None:
    """The copy that `import` would find first."""
    for distribution in metadata.distributions(name=name):
        if package := _package(distribution):
            return package
    return None


def all_installed() -> list[Package]:
    packages: dict[str, Package] = {}
    for distribution in metadata.distributions():
        if package := _package(distribution):
            packages.setdefault(package.name, package)
    return list(packages.values())


def rayft_itself() -> Package | None:
    """The running rayft. In a checkout or a job's working directory, pyproject.toml describes the code
    that runs; metadata may be missing there, or belong to another copy."""
    with contextlib.suppress(OSError, ValueError, KeyError):
        project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))["project"]
        if project["name"] == "rayft":
            return Package("rayft", project["version"], _applicable(project["dependencies"]))
    return installed("rayft")


def build_of(package: Package) -> str:
    """Such as `cpu` or `cu130`, or empty if unknown. PyPI's wheels state it in version.py only."""
    if "+" in package.version:
        return package.version.partition("+")[2]
    with contextlib.suppress(OSError, ValueError, metadata.PackageNotFoundError):
        source = metadata.distribution(package.name).locate_file(f"{package.name}/version.py").read_text()
        if match := re.search(r"""__version__ = ['"][^+'"]+\+([\w.]+)""", source):
            return match[1]
    return ""


def _package(distribution: metadata.Distribution) -> Package | None:
    """None for what an interrupted install leaves behind."""
    try:
        text = distribution.read_text("METADATA") or distribution.read_text("PKG-INFO") or ""
    except (OSError, ValueError):
        return None
    # The email parser behind `distribution.metadata` is several times slower, and this runs on every start.
    fields = re.findall(r"^(Name|Version|Requires-Dist): *(.+)$", text.partition("\n\n")[0], re.MULTILINE)
    single = dict(fields)
    if "Name" not in single or "Version" not in single:
        return None
    lines = [value for key, value in fields if key == "Requires-Dist"] or distribution.requires or []
    return Package(canonicalize_name(single["Name"]), single["Version"].strip(), _applicable(lines))


def _applicable(lines: Iterable[str]) -> tuple[Requirement, ...]:
    requirements = []
    for line in lines:
        if re.search(r";.*\bextra\b", line):
            continue
        with contextlib.suppress(InvalidRequirement):
            requirement = Requirement(line)
            requirement.name = canonicalize_name(requirement.name)
            if requirement.marker is None or requirement.marker.evaluate():
                requirements.append(requirement)
    return tuple(requirements)
