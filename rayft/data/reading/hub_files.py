"""The Parquet files of a hub dataset that holds images. Whichever node reads one downloads it.

`datasets` would download them all to the driver, one after another, and then copy them.
"""

import contextlib
import functools
import hashlib
import json
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from rayft.config.data import Columns
from rayft.data.reading.row_format import folded
from rayft.storage.folder import Folder
from rayft.storage.location import open_folder

_VERSION = 1  # of the hub's answers, as they are kept for working offline


@dataclass(frozen=True)
class HubFile:
    repository: str
    commit: str
    path: str
    size: int
    digest: str  # of its content, as the hub lists it

    def downloaded(self) -> str:
        """Its path in this node's cache."""
        from huggingface_hub import hf_hub_download

        return hf_hub_download(self.repository, self.path, repo_type="dataset", revision=self.commit)


@functools.cache
def hub_builder(path: str, config: str | None, revision: str | None) -> Any:
    """It knows the dataset's files. One process finds them once, and so keeps to one commit."""
    import datasets

    return datasets.load_dataset_builder(path, config, revision=revision)


@functools.cache
def files_with_images(
    path: str, config: str | None, revision: str | None, columns: Columns
) -> dict[str, list[HubFile]]:
    """Each split's files, or none if it is another kind of dataset. Offline, those that were last listed."""
    import datasets

    names = {"image", "images", folded(columns.images or "image")} - set(map(folded, columns.unused))
    key = hashlib.sha256(json.dumps([path, config, revision, sorted(names)]).encode()).hexdigest()
    name = f"files-{key[:32]}.json"
    # Without the hub, `datasets` gives a builder of no files: its latest copy, of whatever revision.
    if _kept().exists(name) and (
        datasets.config.HF_HUB_OFFLINE or not hub_builder(path, config, revision).config.data_files
    ):
        listed = json.loads(_kept().read(name))
        return {split: [HubFile(**one) for one in own] for split, own in listed.items()}
    builder = hub_builder(path, config, revision)
    splits = _listed(builder) if _has_images(builder, names) else {}
    if splits or _kept().exists(name):
        _keep(name, splits)
    return splits


def rows_in(file: HubFile) -> int:
    from huggingface_hub import try_to_load_from_cache
    from pyarrow import parquet

    cached = try_to_load_from_cache(file.repository, file.path, revision=file.commit, repo_type="dataset")
    if isinstance(cached, str):
        return int(parquet.read_metadata(cached).num_rows)
    if _kept().exists(name := f"rows-{file.digest}.json"):
        return int(_kept().read(name))
    with _footer(f"hf://datasets/{file.repository}@{file.commit}/{file.path}", file.size) as footer:
        _keep(name, rows := int(footer.metadata.num_rows))
    return rows


def _kept() -> Folder:
    from huggingface_hub.constants import HF_ASSETS_CACHE

    return open_folder(HF_ASSETS_CACHE) / f"rayft/v{_VERSION}"


def _keep(name: str, answer: object) -> None:
    with contextlib.suppress(OSError):  # a cache that is only read still serves
        _kept().write(name, json.dumps(answer, default=vars).encode())


def _has_images(builder: Any, names: set[str]) -> bool:
    """Whether the builder would give its own Parquet files as they are, with bytes in such a column."""
    uris = [uri for split in (builder.config.data_files or {}).values() for uri in split]
    are_own = all(uri.startswith(f"{builder.base_path}/") and uri.endswith(".parquet") for uri in uris)
    if not (uris and are_own) or builder.config.columns or builder.config.filters:
        return False
    if builder.info.features:
        schema = builder.info.features.arrow_schema
    else:
        with _footer(uris[0]) as footer:
            schema = footer.schema_arrow
    return any(folded(field.name) in names and _has_bytes(field.type) for field in schema)


def _listed(builder: Any) -> dict[str, list[HubFile]]:
    """In the order of `datasets`, and all of the commit that the builder found."""
    from huggingface_hub import HfApi, RepoFile

    repository, commit = builder.repo_id, builder.base_path.rpartition("@")[2]
    splits = {
        str(split): [uri.removeprefix(f"{builder.base_path}/") for uri in uris]
        for split, uris in builder.config.data_files.items()
    }
    folder = posixpath.commonpath([posixpath.dirname(path) for paths in splits.values() for path in paths])
    tree = HfApi().list_repo_tree(repository, folder, recursive=True, revision=commit, repo_type="dataset")
    files = {
        one.path: HubFile(repository, commit, one.path, one.size, one.lfs.sha256 if one.lfs else one.blob_id)
        for one in tree
        if isinstance(one, RepoFile)
    }
    return {split: [files[path] for path in paths] for split, paths in splits.items()}


@contextlib.contextmanager
def _footer(uri: str, size: int | None = None) -> Iterator[Any]:
    """Only the file's end is fetched."""
    from huggingface_hub import HfFileSystem
    from pyarrow import parquet

    with HfFileSystem().open(uri, cache_type="none", size=size) as file:
        yield parquet.ParquetFile(file)


def _has_bytes(kind: pa.DataType) -> bool:
    inner = (kind.field(index).type for index in range(kind.num_fields))
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or any(map(_has_bytes, inner))
