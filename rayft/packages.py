"""Checking the installed packages against rayft's ranges, each other, and those of the other nodes.

Every run does this, on the driver and on each node. It reads metadata, and imports none of them.
"""

import contextlib
import platform
import re
import shlex
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Literal

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from rayft.errors import SetupError
from rayft.text import aligned

Level = Literal["ok", "skipped", "warning", "error"]

# Built for one torch, and imported by rayft's libraries whenever they are there, needed or not.
TORCH_EXTENSIONS = ("torchvision", "torchaudio", "torchao", "flash-attn", "bitsandbytes")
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
    "pillow",
    "mlflow",
)

SAME_IMAGE = "Run every node from one image, or install the same versions on each."
_MOST_FAULTS_SHOWN = 6
# A head without GPUs may lack these, and a rayft that was uploaded as a module knows no version.
_MAY_BE_ABSENT = (*TORCH_EXTENSIONS, "deepspeed", "rayft")

_CHECK = "versions"
_TORCHVISION_MINOR_AHEAD = 15  # torchvision 0.23 goes with torch 2.8
_TORCHAUDIO_FITS_LATER_TORCH = Version("2.11")


@dataclass(frozen=True)
class Finding:
    check: str
    level: Level
    message: str
    remedy: str = ""
    nodes: tuple[str, ...] = ()  # empty without a cluster, and for a finding about the whole cluster


def extension_remedy(name: str) -> str:
    """Return the remedy for an extension of torch that is broken, or does not fit the other packages."""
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
    """Return the copy of the package that `import` would find first."""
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
    """Describe the rayft that is running.

    In a checkout or a job's working directory pyproject.toml does that, since metadata may be missing there,
    or belong to another copy.
    """
    with contextlib.suppress(OSError, ValueError, KeyError):
        project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))["project"]
        if project["name"] == "rayft":
            return Package("rayft", project["version"], _applicable(project["dependencies"]))
    return installed("rayft")


def build_of(package: Package) -> str:
    """Return the build, such as `cpu` or `cu130`, if known. PyPI's wheels state it in version.py only."""
    if "+" in package.version:
        return package.version.partition("+")[2]
    with contextlib.suppress(OSError, ValueError, metadata.PackageNotFoundError):
        source = metadata.distribution(package.name).locate_file(f"{package.name}/version.py").read_text()
        if match := re.search(r"""__version__ = ['"][^+'"]+\+([\w.]+)""", source):
            return match[1]
    return ""


def _package(distribution: metadata.Distribution) -> Package | None:
    """Read a package's metadata, or return None for what an interrupted install leaves behind."""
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


def check_this_machine(strategy: str) -> None:
    """Raise SetupError if the installed packages cannot train with this strategy."""
    errors = [fault for fault in version_faults(strategy) if fault.level == "error"]
    if not errors:
        return
    lines = []
    for fault in errors[:_MOST_FAULTS_SHOWN]:
        lines += [fault.message, *(f"  {line}" for line in fault.remedy.splitlines())]
    more = f"lists {len(errors) - _MOST_FAULTS_SHOWN} more" if errors[_MOST_FAULTS_SHOWN:] else "checks again"
    raise SetupError("\n".join([*lines, f"`rayft doctor` {more}."]))


def environment() -> dict[str, str]:
    """Return the versions of Python and of the installed packages that matter."""
    packages = [rayft_itself(), *map(installed, (*STACK, *TORCH_EXTENSIONS))]
    return {"python": platform.python_version(), **{item.name: item.version for item in packages if item}}


def check_same_environment(driver: Mapping[str, str], node: Mapping[str, str], node_name: str) -> None:
    """Raise SetupError if two results of `environment` differ in a way that matters."""
    if table := differences({"driver": driver, node_name: node}):
        raise SetupError(f"Node {node_name} has other versions than the driver:\n{table}\n{SAME_IMAGE}")


def differences(environments: Mapping[str, Mapping[str, str]]) -> str:
    """Return a table with a column for each environment and a row for each difference, if there is any."""
    names = dict.fromkeys(name for versions in environments.values() for name in versions)
    rows = [
        [name, *(versions.get(name, "missing") for versions in environments.values())]
        for name in names
        if _differ(name, [versions.get(name) for versions in environments.values()])
    ]
    return aligned([["", *environments], *rows]) if rows else ""


def _differ(name: str, versions: list[str | None]) -> bool:
    present = [version for version in versions if version is not None]
    if len(present) < len(versions) and name not in _MAY_BE_ABSENT:
        return True
    if name == "python":
        return len({tuple(version.split(".")[:2]) for version in present}) > 1
    releases, _, builds = zip(*(version.partition("+") for version in present), strict=True)
    return len(set(releases)) > 1 or len(set(builds) - {"", "cpu"}) > 1


def version_faults(strategy: str) -> list[Finding]:
    """Return what is wrong among the packages that a run with this strategy imports."""
    rayft = rayft_itself()
    wanted = [item for item in (rayft.requirements if rayft else ()) if _is_used(item.name, strategy)]
    names = {*STACK, *TORCH_EXTENSIONS, *(item.name for item in wanted)}
    packages = {
        name: found for name in sorted(names) if _is_used(name, strategy) and (found := installed(name))
    }
    floors = {item.name: fault for item in wanted if (fault := _against_rayft(item, packages.get(item.name)))}
    # Whatever disagrees with a package that must be replaced anyway is a symptom, not a second cause.
    sound = {
        name: item for name, item in packages.items() if name not in floors or floors[name].level != "error"
    }
    faults = list(floors.values())
    for package in sound.values():
        if (
            package.name in TORCH_EXTENSIONS
            and "torch" in sound
            and (fault := _other_torch(package, sound["torch"]))
        ):
            faults.append(fault)
        else:
            faults += _conflicts(package, sound, "error", wanted)
    if rayft is None:
        message = "rayft is not installed and has no pyproject.toml beside it, so its floors are unknown."
        faults.append(Finding(_CHECK, "warning", message, "Install rayft in the image."))
    return faults


def third_party_conflicts() -> list[Finding]:
    """Warn of other packages that ask for another version of the stack. They may be broken; a run is not."""
    packages = {package.name: package for package in all_installed()}
    rayft = rayft_itself()
    own = {"rayft", *STACK, *TORCH_EXTENSIONS, *(item.name for item in (rayft.requirements if rayft else ()))}
    stack = {name: packages[name] for name in STACK if name in packages}
    return [
        Finding(
            _CHECK, "warning", fault.message, f"If nothing here needs it: pip uninstall {shlex.quote(name)}"
        )
        for name, package in sorted(packages.items())
        if name not in own
        for fault in _conflicts(package, stack, "warning", [])
    ]


def _is_used(name: str, strategy: str) -> bool:
    return name != "deepspeed" or strategy == "zero3"


def _against_rayft(requirement: Requirement, package: Package | None) -> Finding | None:
    name, allowed = requirement.name, _shown(requirement.specifier)
    extras = f"[{','.join(sorted(requirement.extras))}]" if requirement.extras else ""
    remedy = f"pip install {shlex.quote(name + extras + allowed)}"
    if package is None:
        return Finding(_CHECK, "error", f"{name} is not installed, and rayft needs it.", remedy)
    if _satisfies(package, requirement.specifier):
        return None
    floor = SpecifierSet(",".join(str(part) for part in requirement.specifier if part.operator[0] != "<"))
    if _satisfies(package, floor):
        message = f"{name} {package.version} is newer than rayft was tested with ({name}{allowed})."
        return Finding(_CHECK, "warning", message, remedy)
    return Finding(
        _CHECK, "error", f"{name} {package.version} is too old: rayft needs {name}{allowed}.", remedy
    )


def _conflicts(
    package: Package, others: Mapping[str, Package], level: Level, wanted: list[Requirement]
) -> Iterator[Finding]:
    for requirement in package.requirements:
        other = others.get(requirement.name)
        if other is None or _satisfies(other, requirement.specifier):
            continue
        needed = other.name + _shown(requirement.specifier)
        if package.name in TORCH_EXTENSIONS:
            remedy = extension_remedy(package.name)
        else:
            # Given rayft's ranges for both, pip finds a pair that agrees.
            ranges = {item.name: _shown(item.specifier) for item in wanted}
            both = (shlex.quote(name + ranges.get(name, "")) for name in (package.name, other.name))
            remedy = f"pip install --upgrade {' '.join(both)}"
        message = (
            f"{package.name} {package.version} needs {needed}, but {other.name} {other.version} is installed."
        )
        yield Finding(_CHECK, level, message, remedy)


def _other_torch(extension: Package, torch: Package) -> Finding | None:
    built_for = _other_torch_version(extension, torch) or _other_torch_build(extension, torch)
    if not built_for:
        return None
    build = build_of(torch)
    have = f"{torch.version}+{build}" if build and "+" not in torch.version else torch.version
    remedy = extension_remedy(extension.name)
    if extension.name == "torchvision" and torch.release:
        matching = f"0.{torch.release.minor + _TORCHVISION_MINOR_AHEAD}.*"
        remedy += f"\nOr, from the index that torch came from: pip install 'torchvision=={matching}'"
    message = (
        f"{extension.name} {extension.version} was built for {built_for}, but torch {have} is installed."
    )
    return Finding(_CHECK, "error", message, remedy)


def _other_torch_version(extension: Package, torch: Package) -> str | None:
    declared = [item.specifier for item in extension.requirements if item.name == "torch" and item.specifier]
    for specifier in declared:
        if not _satisfies(torch, specifier):
            return f"torch {_shown(specifier).removeprefix('==')}"
    own = extension.release
    if match := re.search(r"torch(\d+)\.(\d+)", extension.version):  # flash-attn: 2.8.3+cu12torch2.8cxx11...
        paired = (int(match[1]), int(match[2]))
    elif declared or own is None:
        return None
    elif extension.name == "torchvision" and own.major == 0:  # conda and source builds declare no version
        minor = own.minor - _TORCHVISION_MINOR_AHEAD
        paired = (2, minor) if minor >= 0 else (1, own.minor - 1)
    elif extension.name == "torchaudio" and own < _TORCHAUDIO_FITS_LATER_TORCH:
        paired = (own.major, own.minor)
    else:
        return None
    if torch.release is None or paired == (torch.release.major, torch.release.minor):
        return None
    return f"torch {paired[0]}.{paired[1]}"


def _other_torch_build(extension: Package, torch: Package) -> str | None:
    """torchvision and torchaudio load their CUDA library on import, and need torch's major CUDA release."""
    if extension.name not in ("torchvision", "torchaudio"):
        return None
    own, theirs = (re.fullmatch(r"cpu|cu(\d\d)\d", build_of(package)) for package in (extension, torch))
    if own and own[1] and theirs and own[1] != theirs[1]:
        return f"a torch with CUDA {own[1]}"
    return None


def _satisfies(package: Package, specifier: SpecifierSet) -> bool:
    """A version that cannot be read gets the benefit of the doubt; the real import still tests it."""
    if package.release is None:
        return True
    with contextlib.suppress(InvalidVersion):
        if specifier.contains(Version(package.version), prereleases=True):
            return True
    return specifier.contains(package.release, prereleases=True)


def _shown(specifier: SpecifierSet) -> str:
    """Write a range of versions with its lower bound first."""
    return ",".join(sorted(map(str, specifier), reverse=True))
