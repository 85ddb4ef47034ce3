"""A run's base model and starting adapter, known by their content and not by their paths.

The record has a hash of each of their files, and `inputs/` a copy of all but the base's weights.
"""

import dataclasses
import hashlib
import json
import re
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import cast

from rayft.config.sections import Config, ModelConfig
from rayft.errors import ModelError, storage_errors
from rayft.models.hub import (
    ADAPTER_CONFIG,
    CONFIG,
    Place,
    adapter_files,
    is_folder,
    small_files,
    weight_files,
)
from rayft.models.opened import OpenedModel
from rayft.models.tensor_files import prior_files
from rayft.run.record import RECORD, RunRecord
from rayft.run.results import results_of
from rayft.storage.checkpoint_paths import RESULTS, storage_of
from rayft.storage.folder import Folder
from rayft.storage.hashing import hash_cache, sha256_of, stamp_of
from rayft.storage.location import LocalFolder, open_folder

MODEL, ADAPTER = "model.name", "lora.init_from"
Hashes = dict[str, str]  # by file name. For weights in S3, the object's URI and ETag stand in

# Small files that a base may change, since training does not read them.
_NOT_READ = re.compile(r".*\.py|(?!(tokenizer_)?config\.json).*config\.json")
_HASHED_AT_ONCE = 8
INPUTS = "inputs"
_RESULT = re.compile(r"(.+)/(final|results/step-\d+)")


def adapter_of(config: Config) -> str | None:
    return config.lora.init_from if config.lora else None


def fingerprints_of(config: Config) -> dict[str, str | None]:
    """Digests that read only the ends of each tensor. A hub model needs none: its commit identifies it."""
    adapter = adapter_of(config)
    return {
        MODEL: model_fingerprint(config.model) if is_folder(config.model) else None,
        ADAPTER: prior_files(adapter).fingerprint() if adapter else None,
    }


def model_fingerprint(model: ModelConfig) -> str:
    files = OpenedModel(model, download=False).files
    return json_digest(
        [_architecture(small_files(model)[CONFIG].read_bytes()), files and files.fingerprint()]
    )[:16]


def hashes_of(config: Config) -> dict[str, Hashes]:
    found = {MODEL: model_hashes(config.model, config.storage)} if is_folder(config.model) else {}
    if adapter := adapter_of(config):
        found[ADAPTER] = adapter_hashes(adapter, config.storage)
    return found


def model_hashes(model: ModelConfig, storage: str, *, read_s3: bool = False) -> Hashes:
    small = small_files(model)
    read = [name for name in small if not _NOT_READ.fullmatch(name)]
    hashes = _hashes({name: small[name] for name in read}, storage)
    hashes[CONFIG] = config_hash(small[CONFIG].read_bytes())
    weights = {folder_and_name(place)[1]: place for place in weight_files(model)} if model.pretrained else {}
    if model.name.startswith("s3://") and not read_s3:
        return hashes | {name: str(stamp_of(*folder_and_name(place))[1]) for name, place in weights.items()}
    return hashes | _hashes(weights, storage)


def adapter_hashes(source: str, storage: str) -> Hashes:
    return _hashes(adapter_places(source), storage)


def adapter_places(source: str) -> dict[str, Place]:
    settings, weights = adapter_files(source)
    return {ADAPTER_CONFIG: settings, folder_and_name(weights)[1]: weights}


def folder_and_name(place: Place) -> tuple[Folder, str]:
    if isinstance(place, Path):
        return LocalFolder(place.parent), place.name
    return cast(Folder, place[0]), place[1]


def _hashes(places: dict[str, Place], storage: str) -> Hashes:
    cache = hash_cache(storage)
    with ThreadPoolExecutor(_HASHED_AT_ONCE) as threads, storage_errors("read a model's files"):
        hashes = threads.map(lambda place: sha256_of(*folder_and_name(place), cache), places.values())
        return dict(zip(places, hashes, strict=True))


def config_hash(config: bytes) -> str:
    return json_digest(_architecture(config))


def _architecture(config: bytes) -> dict[str, object]:
    """A model's config without the one key that changes when it is saved again."""
    return {key: value for key, value in json.loads(config).items() if key != "transformers_version"}


def json_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def with_inputs(config: Config, model: str, adapter: str | None) -> Config:
    lora = config.lora and dataclasses.replace(config.lora, init_from=adapter)
    return dataclasses.replace(config, model=dataclasses.replace(config.model, name=model), lora=lora)


def run_that_holds(source: str) -> Folder | None:
    """The run of which that folder is a result."""
    match = _RESULT.fullmatch(source.rstrip("/"))
    return open_folder(match[1]) if match and source.startswith(("/", "s3://")) else None


class Inputs:
    """The inputs of the run in that folder. Hashes of large files are remembered in its storage."""

    def __init__(self, run: Folder, record: RunRecord) -> None:
        self._run, self._config, self._resolved = run, record.config, record.resolved
        self._storage = storage_of(run)

    @property
    def _own_adapter(self) -> str | None:
        """The run's copy of `lora.init_from`."""
        return self._copy(ADAPTER).uri if ADAPTER in self._resolved.files else None

    def with_own_adapter(self, config: Config) -> Config:
        return with_inputs(config, config.model.name, self._own_adapter or adapter_of(config))

    def opened_model(self, model: ModelConfig) -> OpenedModel:
        """The base, with the tokenizer and template that the run trained with, whatever became of its own."""
        has_copy = MODEL in self._resolved.files and self._copy(MODEL).exists(CONFIG)
        return OpenedModel(model, small=self._copy(MODEL).uri if has_copy else None)

    def keep(self, config: Config) -> None:
        """Copy from the folders that `config` names what the run does not hold yet."""
        for key in self._resolved.files:
            copy, marker = self._copy(key), CONFIG if key == MODEL else ADAPTER_CONFIG
            source = config.model.name if key == MODEL else str(adapter_of(config))
            if copy.exists(marker) and not self._difference_in_copy(key):
                continue
            places = small_files(config.model) if key == MODEL else adapter_places(source)
            with storage_errors(f"copy {source} to {copy}"):
                for name in sorted(places, key=marker.__eq__):
                    folder, file = folder_and_name(places[name])
                    with folder.open_read(file) as original, copy.open_write(name) as written:
                        shutil.copyfileobj(original, written, 2**24)
            if self._difference_in_copy(key):
                raise ModelError(f"{key}: {source} changed while it was read. Run again once it is complete.")

    def model(self, given: str, *, with_tokenizer: bool) -> str:
        """Where the base is now, starting from the name that it is given."""
        if self._resolved.contents.get(MODEL) is None:  # a hub model, which its commit identifies
            return given
        return self._located(MODEL, given, self._config.model.name, with_tokenizer)

    def adapter(self, given: str) -> str:
        """Where to read the adapter. Under the name that it began with, that is the run's own copy."""
        began_with = adapter_of(self._config) or ""
        if (own := self._own_adapter) and given == began_with and not self.difference(ADAPTER, own):
            return own
        return self._located(ADAPTER, given, began_with, with_tokenizer=False)

    def check(self, config: Config) -> None:
        """Refuses changed inputs on a worker, which reads the tokenizer only for added or trained tokens."""
        reads_tokenizer = bool(config.model.add_tokens or (config.lora and config.lora.train_tokens))
        for key, source in ((MODEL, config.model.name), (ADAPTER, adapter_of(config))):
            is_known = source and self._resolved.contents.get(key)
            if source and is_known and (difference := self.difference(key, source, reads_tokenizer)):
                raise self._changed(key, source, difference)

    def difference(self, key: str, source: str, with_tokenizer: bool = False) -> str | None:
        """How `source` differs from what the run began with, if it does."""
        recorded = self._resolved.files.get(key, {})
        versions = [mark for mark in recorded.values() if mark.startswith("s3://")]
        model = dataclasses.replace(self._config.model, name=source)
        try:
            if not recorded or not all(mark.startswith(f"{open_folder(source)}/") for mark in versions):
                # The record has no hashes, or the model has left the objects whose ETags it has.
                fingerprint = model_fingerprint(model) if key == MODEL else prior_files(source).fingerprint()
                return (
                    None
                    if fingerprint == self._resolved.contents.get(key)
                    else "its config or weights differ"
                )
            if key == MODEL:
                now = model_hashes(model, self._storage, read_s3=not versions)
            else:
                now = adapter_hashes(source, self._storage)
        except ModelError as error:
            return str(error).removeprefix(f"{key}: ").splitlines()[0].partition(". ")[0].rstrip(".")
        for name in sorted({*recorded, *now}):
            counts = with_tokenizer or name.endswith(".safetensors") or name in (CONFIG, ADAPTER_CONFIG)
            if counts and recorded.get(name) != now.get(name):
                change = "is gone" if name not in now else "differs" if name in recorded else "is new"
                return f"{name} {change}"
        return None

    def _located(self, key: str, given: str, began_with: str, with_tokenizer: bool) -> str:
        first = None
        for source in _candidates(given, began_with, open_folder(self._storage)):
            if (difference := self.difference(key, source, with_tokenizer)) is None:
                return source
            first = first or self._changed(key, source, difference)
        raise cast(ModelError, first)

    def _changed(self, key: str, source: str, difference: str) -> ModelError:
        remedy = f"Put those files back, or set {key} to where they are now, here or in the run's {RECORD}."
        if key == MODEL and MODEL in self._resolved.files and ".safetensors" not in difference:
            remedy += f" The run has a copy of all but the weights, in {self._copy(MODEL)}."
        return ModelError(f"{key}: {source} is not what {self._run} began with: {difference}. {remedy}")

    def _copy(self, key: str) -> Folder:
        """The folder of a copy. It is named for its content, since inputs may change before step 1."""
        kind = "model" if key == MODEL else "adapter"
        return self._run / INPUTS / f"{kind}-{json_digest(self._copied(key))[:8]}"

    def _copied(self, key: str) -> Hashes:
        hashes = self._resolved.files[key].items()
        return {name: one for name, one in hashes if key == ADAPTER or not name.endswith(".safetensors")}

    def _difference_in_copy(self, key: str) -> bool:
        if key == ADAPTER:
            return bool(self.difference(key, self._copy(key).uri))
        copy = ModelConfig(name=self._copy(key).uri, pretrained=False)
        return model_hashes(copy, self._storage) != self._copied(key)


def _candidates(given: str, began_with: str, storage: Folder) -> Iterator[str]:
    """Where an input may be: a `final/` may show a later result by now, and a run may have been moved."""
    if (run := run_that_holds(given)) is None:
        yield given
        return
    if given.endswith("/final"):
        yield from (result.uri for result in results_of(run))
    yield given
    if given == began_with and not given.endswith("/final"):
        moved = (storage / name / RESULTS / given.rpartition("/")[2] for name in storage.children())
        yield from (folder.uri for folder in moved if folder.children())
