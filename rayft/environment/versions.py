"""Installed versions against rayft's floors, each other, and the torch that they were built for."""

import contextlib
import re
import shlex
from collections.abc import Iterator, Mapping

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from rayft.environment.findings import Finding, Level
from rayft.environment.installed import (
    COMPANIONS,
    STACK,
    Package,
    all_installed,
    build_of,
    companion_remedy,
    installed,
    rayft_itself,
)

_CHECK = "versions"
_TORCHVISION_MINOR_AHEAD = 15  # torchvision 0.23 goes with torch 2.8
_TORCHAUDIO_FITS_LATER_TORCH = Version("2.11")


def version_faults(strategy: str) -> list[Finding]:
    """What is wrong among the packages that a run with this strategy imports."""
    rayft = rayft_itself()
    wanted = [item for item in (rayft.requirements if rayft else ()) if _is_used(item.name, strategy)]
    names = {*STACK, *COMPANIONS, *(item.name for item in wanted)}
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
            package.name in COMPANIONS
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


def bystander_conflicts() -> list[Finding]:
    """Other packages that ask for another version of the stack. They may be broken; a run is not."""
    packages = {package.name: package for package in all_installed()}
    rayft = rayft_itself()
    own = {"rayft", *STACK, *COMPANIONS, *(item.name for item in (rayft.requirements if rayft else ()))}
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
        if package.name in COMPANIONS:
            remedy = companion_remedy(package.name)
        else:
            # Given rayft's ranges for both, pip finds a pair that agrees.
            ranges = {item.name: _shown(item.specifier) for item in wanted}
            both = (shlex.quote(name + ranges.get(name, "")) for name in (package.name, other.name))
            remedy = f"pip install --upgrade {' '.join(both)}"
        message = (
            f"{package.name} {package.version} needs {needed}, but {other.name} {other.version} is installed."
        )
        yield Finding(_CHECK, level, message, remedy)


def _other_torch(companion: Package, torch: Package) -> Finding | None:
    built_for = _other_torch_version(companion, torch) or _other_torch_build(companion, torch)
    if not built_for:
        return None
    build = build_of(torch)
    have = f"{torch.version}+{build}" if build and "+" not in torch.version else torch.version
    remedy = companion_remedy(companion.name)
    if companion.name == "torchvision" and torch.release:
        matching = f"0.{torch.release.minor + _TORCHVISION_MINOR_AHEAD}.*"
        remedy += f"\nOr, from the index that torch came from: pip install 'torchvision=={matching}'"
    message = (
        f"{companion.name} {companion.version} was built for {built_for}, but torch {have} is installed."
    )
    return Finding(_CHECK, "error", message, remedy)


def _other_torch_version(companion: Package, torch: Package) -> str | None:
    declared = [item.specifier for item in companion.requirements if item.name == "torch" and item.specifier]
    for specifier in declared:
        if not _satisfies(torch, specifier):
            return f"torch {_shown(specifier).removeprefix('==')}"
    own = companion.release
    if match := re.search(r"torch(\d+)\.(\d+)", companion.version):  # flash-attn: 2.8.3+cu12torch2.8cxx11...
        paired = (int(match[1]), int(match[2]))
    elif declared or own is None:
        return None
    elif companion.name == "torchvision" and own.major == 0:  # conda and source builds declare no version
        minor = own.minor - _TORCHVISION_MINOR_AHEAD
        paired = (2, minor) if minor >= 0 else (1, own.minor - 1)
    elif companion.name == "torchaudio" and own < _TORCHAUDIO_FITS_LATER_TORCH:
        paired = (own.major, own.minor)
    else:
        return None
    if torch.release is None or paired == (torch.release.major, torch.release.minor):
        return None
    return f"torch {paired[0]}.{paired[1]}"


def _other_torch_build(companion: Package, torch: Package) -> str | None:
    """These two load their CUDA library on import, which needs a torch of the same major CUDA release."""
    if companion.name not in ("torchvision", "torchaudio"):
        return None
    own, theirs = (re.fullmatch(r"cpu|cu(\d\d)\d", build_of(package)) for package in (companion, torch))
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
    """With the floor first."""
    return ",".join(sorted(map(str, specifier), reverse=True))
