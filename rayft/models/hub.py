"""Finding the files of a model or an adapter: in a folder, in S3 or on the hub."""

import contextlib
import fnmatch
import functools
import hashlib
import json
import shlex
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol

from rayft.config.sections import Config, ModelConfig
from rayft.errors import ConfigError, HubOutageError, ModelError, RayftError
from rayft.storage.folder import Readable
from rayft.storage.hub import HubRanges, HubSnapshot
from rayft.storage.location import LocalFolder

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
_WEIGHTS = "model.safetensors"
_WEIGHT_INDEX = "model.safetensors.index.json"
_ADAPTER_WEIGHTS = "adapter_model.safetensors"
_TEMPLATES = "additional_chat_templates"
_SMALL_FILES = (
    *("*config.json", "*.py", "chat_template.*", f"{_TEMPLATES}/*.jinja"),
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "*vocab*", "merges.txt", "tekken.json"),
    *("*.model", "*.tiktoken", "*.spm", "bpe.codes"),
)
# What transformers asks the hub for by name, so that a cache which it filled knows of each.
_USUAL_FILES = (
    *("tokenizer_config.json", "tokenizer.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "generation_config.json"),
)

Place = Path | tuple[Readable, str]  # of a file that may be read in ranges, without a local copy


class Repository(Protocol):
    def small_folder(self) -> Path:
        """A folder on this machine that holds at least the small files."""

    def file(self, name: str) -> Path | None:
        """A file in that folder, or None if the repository has none of that name."""

    def first_of(self, *names: str) -> str | None:
        """The first of these files that the repository has."""

    def places(self, names: list[str]) -> list[Place | None]: ...


def open_repository(source: str, revision: str | None = None) -> Repository:
    if source.startswith("s3://"):
        return _InS3(source)
    return _OnDisk(Path(source)) if Path(source).is_dir() else OnHub(source, revision)


def small_files_in(folder: Path) -> dict[str, Path]:
    paths = (*folder.iterdir(), *folder.glob(f"{_TEMPLATES}/*"))
    found = {path.relative_to(folder).as_posix(): path for path in paths if path.is_file()}
    return {name: found[name] for name in _small(found)}


def _small(names: Iterable[str]) -> list[str]:
    return sorted(
        name
        for name in names
        if not name.startswith(".")
        and any(fnmatch.fnmatchcase(name, one) and name.count("/") == one.count("/") for one in _SMALL_FILES)
    )


class _OnDisk:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def small_folder(self) -> Path:
        return self._folder

    def file(self, name: str) -> Path | None:
        return path if (path := self._folder / name).is_file() else None

    def first_of(self, *names: str) -> str | None:
        return next(filter(self.file, names), None)

    def places(self, names: list[str]) -> list[Place | None]:
        return [self.file(name) for name in names]


class _InS3:
    def __init__(self, uri: str) -> None:
        from huggingface_hub import cached_assets_path

        from rayft.storage.s3 import S3Folder

        self._remote = S3Folder(uri)
        self._versions = self._remote.versions()
        if not self._versions:
            raise FileNotFoundError("there are no files there")
        # Named after the objects' versions, a copy is never out of date.
        digest = hashlib.sha256(json.dumps([uri, self._versions], sort_keys=True).encode()).hexdigest()
        self._copy = LocalFolder(cached_assets_path("rayft", "s3", digest[:24]))

    def small_folder(self) -> Path:
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(self.file, _small(self._versions)))
        return self._copy.path

    def file(self, name: str) -> Path | None:
        if name not in self._versions:
            return None
        if not self._copy.exists(name):
            self._copy.write(name, self._remote.read(name))
        return self._copy.path / name

    def first_of(self, *names: str) -> str | None:
        return next((name for name in names if name in self._versions), None)

    def places(self, names: list[str]) -> list[Place | None]:
        return [(self._remote, name) if name in self._versions else None for name in names]


class OnHub:
    def __init__(self, name: str, revision: str | None) -> None:
        self.snapshot = HubSnapshot(name, revision, markers=(CONFIG, ADAPTER_CONFIG, "tokenizer_config.json"))

    def small_folder(self) -> Path:
        from huggingface_hub import is_offline_mode

        if not is_offline_mode():
            self.snapshot.files(_small(self.snapshot.names() or _USUAL_FILES))
        return self.snapshot.folder

    def listing(self) -> list[str]:
        """Its files, or none if that cannot be known."""
        from huggingface_hub import is_offline_mode

        return [] if is_offline_mode() else self.snapshot.names() or []

    def file(self, name: str) -> Path | None:
        return self.snapshot.file(name)

    def first_of(self, *names: str) -> str | None:
        return (
            next(filter(self.snapshot.cached, names), None)
            or next(filter(self.listing().__contains__, names), None)
            or next(filter(self.file, names), None)
        )

    def places(self, names: list[str]) -> list[Place | None]:
        return [*self.snapshot.files(names)]


def model_errors(model: ModelConfig, part: str) -> contextlib.AbstractContextManager[None]:
    """Turn the libraries' many ways of not finding a model into one message."""
    return _source_errors("model.name", model.name, part)


@contextlib.contextmanager
def _source_errors(key: str, name: str, part: str) -> Iterator[None]:
    if not _is_folder(name) and (name.startswith(("/", ".", "~")) or name.count("/") > 1):
        raise ModelError(f"{key}: there is no folder {name}. Give a folder, an s3:// URI or a hub id.")
    try:
        yield
    except RayftError:
        raise
    except Exception as error:
        cause, advice = _explained(error, name)
        kind = HubOutageError if not _is_folder(name) and _is_outage(error) else ModelError
        raise kind(f"{key}: cannot load the {part} of {name}: {cause}\n{advice}") from error


def _is_outage(error: BaseException) -> bool:
    from huggingface_hub import errors, is_offline_mode

    is_unanswered = isinstance(error, errors.LocalEntryNotFoundError)
    cause = (is_unanswered and error.__cause__) or error
    if status := getattr(getattr(cause, "response", None), "status_code", None):
        return bool(status >= 500 or status in (408, 429))
    is_cut_off = isinstance(error, ConnectionError | TimeoutError) or type(error).__module__.startswith(
        "httpx"
    )
    return not is_offline_mode() and (is_unanswered or is_cut_off or type(error).__name__.startswith("Xet"))


def _explained(error: BaseException, name: str) -> tuple[str, str]:
    from huggingface_hub import errors, is_offline_mode

    if _is_folder(name):
        advice = "The folder must hold the files as save_pretrained writes them."
    elif isinstance(error, errors.LocalEntryNotFoundError) and is_offline_mode():
        return "it is not in the cache, and HF_HUB_OFFLINE is set.", "Check the hub id, or unset that."
    elif isinstance(error, errors.LocalEntryNotFoundError) or _is_outage(error):
        error = error.__cause__ or error
        advice = "The hub gave no answer. Try again, or set HF_HUB_OFFLINE=1 to use only what is cached."
    elif "gated" in str(error).lower():
        advice = f"Accept its terms at https://huggingface.co/{name} and set HF_TOKEN on every node."
    else:
        advice = "It is not a folder here. Check the hub id and the network; a private model needs HF_TOKEN."
    return (str(error).strip().splitlines() or [type(error).__name__])[0], advice


def local_source(name: str, revision: str | None = None) -> str:
    """A folder from which `from_pretrained` opens a config, a tokenizer or an adapter, with no request.

    A model's weights need not be in it. Raises OSError or ValueError if the files cannot be had.
    """
    repository = open_repository(name, revision)
    folder = repository.small_folder()
    if (folder / ADAPTER_CONFIG).is_file():
        repository.file(_ADAPTER_WEIGHTS)
    return str(folder)


def small_files(model: ModelConfig) -> dict[str, Path]:
    """The model's configs, tokenizer, chat templates, processor files and code, by name."""
    with model_errors(model, "files"):
        files = small_files_in(_model_folder(model))
    return {name: path for name, path in files.items() if name != ADAPTER_CONFIG}


def _model_folder(model: ModelConfig) -> Path:
    folder = open_repository(model.name, model.revision).small_folder()
    if not (folder / CONFIG).is_file():
        _refuse_adapter(model, folder)
    return folder


def is_adapter(model: ModelConfig) -> bool:
    with model_errors(model, "config"):
        folder = open_repository(model.name, model.revision).small_folder()
    return (folder / ADAPTER_CONFIG).is_file() and not (folder / CONFIG).is_file()


def _refuse_adapter(model: ModelConfig, folder: Path) -> None:
    if (settings := folder / ADAPTER_CONFIG).is_file():
        base = json.loads(settings.read_bytes()).get("base_model_name_or_path") or "<its base model>"
        raise ModelError(
            f"model.name: {model.name} is an adapter, not a whole model. "
            f"To train it further, set {shlex.join([f'model.name={base}', f'lora.init_from={model.name}'])}."
        )


def stored_tokenizer(model: ModelConfig) -> Any:
    from transformers import AutoConfig, AutoTokenizer

    with model_errors(model, "tokenizer"):
        folder, options = _model_folder(model), {}
        with contextlib.suppress(ValueError, OSError):  # a tokenizer loads without one too
            options["config"] = AutoConfig.from_pretrained(folder, trust_remote_code=False)
            options["config"].name_or_path = model.name  # transformers corrects some tokenizers by hub id
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, **options)
    tokenizer.name_or_path = model.name
    return tokenizer


def load_architecture(model: ModelConfig) -> Any:
    """The model's transformers config, with `model.overrides` applied."""
    from transformers import AutoConfig

    with model_errors(model, "config"):
        folder = _model_folder(model)
        architecture = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        architecture.name_or_path = model.name
        if not model.overrides:
            return architecture
        stored, _ = architecture.get_config_dict(folder)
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
        return OnHub(model.name, model.revision).snapshot.commit


def check_hub_has_weights(model: ModelConfig) -> None:
    """Refuses a repository whose list of files has no weights. Without a list, the nodes find out."""
    with model_errors(model, "weights"):
        repository = OnHub(model.name, model.revision)
        if repository.listing():
            _weights_or_index(model, repository)


def _weights_or_index(model: ModelConfig, repository: Repository) -> str:
    if found := repository.first_of(_WEIGHTS, _WEIGHT_INDEX):
        return found
    _refuse_adapter(model, repository.small_folder())
    raise ModelError(
        f"model.name: found no {_WEIGHTS} for {model.name}. rayft loads no pickled (.bin) weights: "
        "save the model again with save_pretrained."
    )


def weight_files(model: ModelConfig, *, download: bool = True) -> list[Place]:
    """The model's safetensors files. Those in S3 stay there, and without `download` so do the hub's."""
    with model_errors(model, "weights"):
        repository = open_repository(model.name, model.revision)
        found = _weights_or_index(model, repository)
        index = repository.file(found) if found == _WEIGHT_INDEX else None
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values())) if index else [found]
        if not download and isinstance(repository, OnHub) and set(names) <= set(repository.listing()):
            remote = HubRanges(repository.snapshot, functools.partial(model_errors, model, "weights"))
            return [repository.snapshot.cached(name) or (remote, name) for name in names]
        return _places(repository, names)


def adapter_files(source: str) -> tuple[Path, Place]:
    """The settings and the weights of the adapter that `lora.init_from` names."""
    with _source_errors("lora.init_from", source, "adapter"):
        repository = open_repository(source)
        settings = repository.file(ADAPTER_CONFIG)
        weights = repository.places([_ADAPTER_WEIGHTS])[0] if settings else None
    if not (settings and weights):
        raise ModelError(
            f"lora.init_from: found no {_ADAPTER_WEIGHTS if settings else ADAPTER_CONFIG} in {source}. "
            "Give a PEFT adapter saved as safetensors, such as a run's final folder."
        )
    return settings, weights


def _places(repository: Repository, names: list[str]) -> list[Place]:
    places = repository.places(names)
    if None in places:
        raise FileNotFoundError(f"it has no {names[places.index(None)]}")
    return [place for place in places if place]


def fetch_model(config: Config) -> None:
    """Bring what a worker will read into this node's cache."""
    small_files(config.model)
    if config.lora and config.lora.init_from:
        adapter_files(config.lora.init_from)
    if config.model.pretrained:
        weight_files(config.model)


def repository_file(source: str, name: str, revision: str | None = None) -> Path:
    """A file of a folder or of a hub repository. Raises OSError or ValueError if it cannot be had."""
    if path := open_repository(source, revision).file(name):
        return path
    raise FileNotFoundError(f"{source} has no {name}")


def is_folder(model: ModelConfig) -> bool:
    """Whether the model is on a disk or in S3. It then has no commit, so only its contents identify it."""
    return _is_folder(model.name)


def _is_folder(name: str) -> bool:
    return name.startswith("s3://") or Path(name).is_dir()
