"""Finding a model's files, in a folder or on the hub."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rayft.config.sections import Config, ModelConfig
from rayft.errors import ConfigError, ModelError, RayftError

_WEIGHTS = "model.safetensors"
_WEIGHT_INDEX = "model.safetensors.index.json"


@contextlib.contextmanager
def model_errors(model: ModelConfig, part: str) -> Iterator[None]:
    """Turn the libraries' many ways of not finding a model into one message."""
    name = model.name
    if not Path(name).is_dir() and (name.startswith(("/", ".", "~")) or name.count("/") > 1):
        raise ModelError(f"model.name: there is no folder {name}. Give a model's folder or a hub id.")
    try:
        yield
    except RayftError:
        raise
    except Exception as error:
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
        if Path(name).is_dir():
            advice = "The folder must hold a model and its tokenizer as save_pretrained writes them."
        elif "gated" in str(error).lower():
            advice = f"Accept its terms at https://huggingface.co/{name} and set HF_TOKEN on every node."
        else:
            advice = (
                "It is not a folder here. Check the hub id and the network; a private model needs HF_TOKEN."
            )
        raise ModelError(f"model.name: cannot load the {part} of {name}: {cause}\n{advice}") from error


def load_architecture(model: ModelConfig) -> Any:
    """The model's transformers config, with `model.overrides` applied."""
    from transformers import AutoConfig

    with model_errors(model, "config"):
        architecture = AutoConfig.from_pretrained(
            model.name, revision=model.revision, trust_remote_code=False
        )
        if not model.overrides:
            return architecture
        stored, _ = architecture.get_config_dict(model.name, revision=model.revision)
    overrides = {architecture.attribute_map.get(key, key): value for key, value in model.overrides.items()}
    for key in overrides:
        if not hasattr(architecture, key):
            known = ", ".join(sorted(name for name in architecture.to_diff_dict() if name[0] != "_"))
            raise ConfigError(f"model.overrides.{key} is not a setting of this model. It has: {known}.")
    if "num_hidden_layers" in overrides and (kinds := stored.get("layer_types")):
        stored["layer_types"] = [kinds[i % len(kinds)] for i in range(overrides["num_hidden_layers"])]
    try:
        # Built anew, so that values derived from the overridden ones follow them.
        return type(architecture).from_dict({**stored, **overrides})
    except Exception as error:
        raise ConfigError(
            f"model.overrides do not make a valid model: {' '.join(str(error).split())}"
        ) from None


def hub_commit(model: ModelConfig) -> str | None:
    """The commit that the model's revision stands for now, or None for a folder."""
    if is_folder(model):
        return None
    with model_errors(model, "config"):
        return _model_file(model, "config.json").parent.name


def weight_files(model: ModelConfig) -> list[Path]:
    """The model's safetensors files, downloaded unless they are cached. No other copies are fetched."""
    from huggingface_hub.errors import EntryNotFoundError

    absent = (FileNotFoundError, EntryNotFoundError)
    with model_errors(model, "weights"):
        _model_file(model, "config.json")
        with contextlib.suppress(*absent):
            return [_model_file(model, _WEIGHTS)]
        try:
            index = json.loads(_model_file(model, _WEIGHT_INDEX).read_text())
        except absent:
            raise ModelError(
                f"model.name: found no {_WEIGHTS} for {model.name}. rayft loads no pickled (.bin) weights: "
                "save the model again with save_pretrained, or check the network if the hub has that file."
            ) from None
        return [_model_file(model, name) for name in sorted(set(index["weight_map"].values()))]


def fetch_model(config: Config) -> None:
    """Bring what a worker will read into this node's cache."""
    with model_errors(config.model, "config"):
        _model_file(config.model, "config.json")
        if config.lora and config.lora.init_from:
            repository_file(config.lora.init_from, "adapter_model.safetensors")
    if config.model.pretrained:
        weight_files(config.model)


def _model_file(model: ModelConfig, name: str) -> Path:
    return repository_file(model.name, name, model.revision)


def repository_file(source: str, name: str, revision: str | None = None) -> Path:
    """A file of a folder or of a hub repository. Raises OSError or ValueError if it cannot be had."""
    if Path(source).is_dir():
        Path(source, name).stat()
        return Path(source, name)
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(source, name, revision=revision))


def is_folder(model: ModelConfig) -> bool:
    return Path(model.name).is_dir()
