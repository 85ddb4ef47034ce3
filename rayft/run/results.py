"""A run's results, and which files in a folder are its model, so that replacing it touches no others.

Each result is written once, to `results/step-NNNNNN/`, and `final/` is a copy of the latest.
"""

import dataclasses
import json
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Literal

from rayft.errors import refuse_a_later_format
from rayft.storage.checkpoint_paths import RESULTS, result_name, steps_named, storage_of
from rayft.storage.folder import Folder
from rayft.storage.hashing import FileHash, hash_cache, sha256_of
from rayft.storage.location import open_folder

FINAL = "final"
RESULT_MANIFEST = "rayft-result.json"
FORMAT_VERSION = 1

# Written last and removed first, so a folder that has one of these is whole.
CONFIGS = ("adapter_config.json", "config.json")
FILE_LIST = ".rayft-files.json"
_FILE_LIST_VERSION = 1

_WEIGHTS = ("adapter_model.safetensors", "model.safetensors", "adapter_model.bin", "pytorch_model.bin")
_INDEXES = ("model.safetensors.index.json", "pytorch_model.bin.index.json")
# What `save_pretrained` may leave beside the weights, and a loader would pick up.
_SMALL_FILES = (
    *("README.md", "generation_config.json", "chat_template.jinja", "chat_template.json"),
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json"),
    *("added_tokens.json", "vocab.json", "merges.txt", "spiece.model", "tekken.json"),
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
)


@dataclass(frozen=True, kw_only=True)
class Result:
    """What `rayft.train` returns."""

    state: Literal["finished", "paused"]
    step: int
    run: str
    """The run's folder or URI."""
    final: str | None
    """The adapter's or model's folder or URI, once the run is finished. A later finish replaces it."""
    result: str | None = None
    """The folder or URI in `results/` that `final` is a copy of. It never changes."""
    result_step: int | None = None
    """The step whose weights those two hold: the best one if the patience ran out, else `step`."""
    metrics: dict[str, Any]
    """The last line of `metrics.jsonl`."""


@dataclass(frozen=True, kw_only=True)
class StoredResult:
    """A result's manifest, and where it is. The result exists once the manifest does."""

    uri: str  # not stored, since a run may move
    run_id: str
    step: int
    eval_loss: float | None
    eval_data: str  # as in Progress
    checkpoint: str | None  # a digest of the one that it was made from, if that is known
    files: dict[str, FileHash]

    def write(self, folder: Folder) -> None:
        content = {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}
        del content["uri"]
        folder.write(RESULT_MANIFEST, json.dumps(content, indent=2, sort_keys=True).encode() + b"\n")


def read_result(folder: Folder) -> StoredResult | None:
    """The result in that folder, if it holds one and every file is there at its size."""
    try:
        content = json.loads(folder.read(RESULT_MANIFEST))
        refuse_a_later_format(folder, "result", content.pop("format_version"), FORMAT_VERSION)
        files = {name: FileHash(**file) for name, file in content.pop("files").items()}
        result = StoredResult(uri=folder.uri, files=files, **content)
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError, AttributeError):
        return None
    sizes = folder.files()
    return result if all(sizes.get(name) == file.size for name, file in files.items()) else None


def result_at(run: Folder, step: int) -> StoredResult | None:
    result = read_result(run / result_name(step))
    return result if result and result.step == step else None


def results_of(run: Folder) -> list[StoredResult]:
    """The run's whole results, in the order of their steps."""
    return [result for step in steps_named((run / RESULTS).children()) if (result := result_at(run, step))]


def resolve_final(location: str) -> str:
    """For a run's `final/`, the URI of the result that it shows. Any other location is returned as it is.

    So is a `final/` whose files were edited: whoever names it means the edits too.
    """
    given = open_folder(location)
    for uri in (given.uri, str(given.local_path.resolve()) if given.local_path else ""):
        run, _, name = uri.rpartition("/")
        listed = read_file_list(given) if name == FINAL else None
        if listed and (result := result_at(open_folder(run), listed.step)):
            cache = hash_cache(storage_of(open_folder(run)))
            return result.uri if _is_copy(given, result, cache) else location
    return location


def _is_copy(folder: Folder, result: StoredResult, cache: Folder) -> bool:
    """Whether the folder has the result's files, and no other that a loader would read."""
    sizes = folder.files()
    templates = (name for name in sizes if name.startswith("additional_chat_templates/"))
    if {*standard_files(sizes, folder.read), *templates} - {*result.files, "README.md"}:
        return False
    return all(
        sizes.get(name) == file.size and sha256_of(folder, name, cache) == file.sha256
        for name, file in result.files.items()
    )


@dataclass(frozen=True)
class FileList:
    """What rayft put in an export or in `final/`. It is written before those files."""

    step: int
    files: list[str]

    def write(self, folder: Folder) -> None:
        content = {"format_version": _FILE_LIST_VERSION, **dataclasses.asdict(self)}
        folder.write(FILE_LIST, json.dumps(content, indent=2).encode() + b"\n")


def read_file_list(folder: Folder) -> FileList | None:
    """The folder's list of files, or None if that is missing or unreadable."""
    try:
        content = json.loads(folder.read(FILE_LIST))
        refuse_a_later_format(folder, "file list", content["format_version"], _FILE_LIST_VERSION)
        return FileList(content["step"], content["files"])
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        return None


def is_whole(folder: Folder) -> bool:
    return any(folder.exists(name) for name in CONFIGS)


def standard_files(names: Collection[str], read: Callable[[str], bytes]) -> list[str]:
    """Those of the names that transformers and PEFT give a model's files, with the configs first."""
    small = [name for name in (*CONFIGS, *_SMALL_FILES, *_INDEXES) if name in names]
    return [*small, *weight_files(names, read)]


def weight_files(names: Collection[str], read: Callable[[str], bytes]) -> list[str]:
    """Those of the names that a loader takes weights from: by their exact name, or as an index's shards."""
    shards = (shard for index in _INDEXES if index in names for shard in _shards(read(index)))
    return [name for name in (*_WEIGHTS, *shards) if name in names]


def _shards(index: bytes) -> list[str]:
    try:
        return sorted(set(json.loads(index)["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError):
        return []
