"""Whether this machine can get the model's files. Nothing is downloaded. It runs isolated."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path

from rayft.doctor.checks.space import free_bytes
from rayft.environment.findings import Finding, Level, shown_size
from rayft.errors import RayftError
from rayft.storage.location import open_folder
from rayft.words import in_one_line

_WEIGHTS = "model.safetensors"
_WEIGHT_INDEX = "model.safetensors.index.json"
_TIMEOUT_S = 15


def check_model(name: str, revision: str | None, pretrained: bool) -> Iterator[Finding]:
    if name.startswith("s3://") or Path(name).is_dir():
        yield _in_folder(name, pretrained)
    elif name.startswith(("/", ".", "~")) or name.count("/") > 1:
        yield _finding("error", f"There is no folder {name}.", "Mount it on every node, or give a hub id.")
    else:
        yield _on_hub(name, revision, pretrained)


def _finding(level: Level, message: str, remedy: str = "") -> Finding:
    return Finding("model", level, message, remedy)


def _missing_file(has: Callable[[str], object], read: Callable[[str], bytes], pretrained: bool) -> str | None:
    needed = ["config.json"]
    if pretrained and not has(_WEIGHTS):
        index = json.loads(read(_WEIGHT_INDEX)) if has(_WEIGHT_INDEX) else None
        needed += sorted(set(index["weight_map"].values())) if index else [_WEIGHTS]
    return next((name for name in needed if not has(name)), None)


def _in_folder(name: str, pretrained: bool) -> Finding:
    try:
        folder = open_folder(name)
        missing = _missing_file(folder.exists, folder.read, pretrained)
    except RayftError as error:
        cause, _, remedy = str(error).partition("\n")
        return _finding("error", cause, remedy)
    if missing and folder.exists("adapter_config.json"):
        return _finding(
            "error", f"{folder} is an adapter.", "It goes in lora.init_from; name its base model."
        )
    if missing:
        remedy = "The folder must hold a model as save_pretrained writes it, with safetensors weights."
        return _finding("error", f"{folder} has no {missing}.", remedy)
    return _finding("ok", f"{folder} holds a model.")


def _on_hub(name: str, revision: str | None, pretrained: bool) -> Finding:
    import huggingface_hub as hub
    from huggingface_hub import errors

    def cached(file: str) -> str:
        path = hub.try_to_load_from_cache(name, file, revision=revision)
        return path if isinstance(path, str) else ""

    try:
        in_cache = not _missing_file(cached, lambda file: Path(cached(file)).read_bytes(), pretrained)
        if in_cache and hub.is_offline_mode():
            return _finding("ok", f"{name} is in the cache, and the hub is switched off.")
        # A gated model's description is public: only asking for a file shows whether access was granted.
        hub.get_hf_file_metadata(hub.hf_hub_url(name, "config.json", revision=revision), timeout=_TIMEOUT_S)
        if in_cache:
            return _finding("ok", f"{name} is reachable, and in the cache.")
        files = hub.model_info(name, revision=revision, files_metadata=True, timeout=_TIMEOUT_S).siblings
    except errors.HFValidationError:
        return _finding("error", f"{name} is neither a folder nor a hub id.", "Correct model.name.")
    except errors.OfflineModeIsEnabled:
        remedy = f"Unset HF_HUB_OFFLINE, or first run: hf download {name}"
        return _finding("error", f"{name} is not in the cache, and HF_HUB_OFFLINE is set.", remedy)
    except Exception as error:
        cause, remedy = _refusal(error, name, revision)
        if in_cache:
            return _finding(
                "warning", f"{cause} This machine has it in its cache; a new node will not.", remedy
            )
        return _finding("error", cause, remedy)
    sizes = {file.rfilename: file.size or 0 for file in files or []}
    return (
        _download(name, sizes, Path(hub.constants.HF_HUB_CACHE))
        if pretrained
        else _finding("ok", f"{name} is reachable.")
    )


def _refusal(error: Exception, name: str, revision: str | None) -> tuple[str, str]:
    from huggingface_hub import errors, get_token

    set_token = "Set HF_TOKEN on every node."
    if isinstance(error, errors.GatedRepoError):
        terms = f"Accept its terms at https://huggingface.co/{name}."
        if get_token():
            return f"{name} is gated, and the token that is set has no access to it.", terms
        return f"{name} is gated, and no token is set.", f"{terms} {set_token}"
    if isinstance(error, errors.RepositoryNotFoundError):
        if get_token():
            return f"The hub has no {name} that this token may read.", "Check model.name and HF_TOKEN."
        return (
            f"The hub has no public {name}, and no token is set.",
            f"Check model.name. If it is private: {set_token}",
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{name} has no revision {revision}.", "Set model.revision to a branch, tag or commit."
    if isinstance(error, errors.EntryNotFoundError):
        return f"{name} has no config.json.", "Name a transformers model; an adapter goes in lora.init_from."
    remedy = "Check the network, HF_ENDPOINT and any proxy, or give model.name a folder."
    return f"Cannot reach the hub for {name}: {in_one_line(error)}", remedy


def _download(name: str, sizes: dict[str, int], cache: Path) -> Finding:
    if _WEIGHTS not in sizes and _WEIGHT_INDEX not in sizes:
        remedy = "rayft loads no pickled (.bin) weights. Save the model again with save_pretrained."
        return _finding("error", f"{name} has no safetensors weights.", remedy)
    shards = (
        size for file, size in sizes.items() if file.startswith("model") and file.endswith(".safetensors")
    )
    needed, free = sizes.get(_WEIGHTS) or sum(shards), free_bytes(cache)
    if needed > free:
        message = f"{name} is {shown_size(needed)}, but {cache} has {shown_size(free)} free."
        return _finding("error", message, "Free some space, or point HF_HOME at a larger disk.")
    return _finding("ok", f"{name} is reachable: {shown_size(needed)} to download.")
