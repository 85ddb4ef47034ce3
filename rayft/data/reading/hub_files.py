"""The Parquet files of a hub dataset that holds images. Whichever node reads one downloads it.

`datasets` would download them all to the driver, whose disk is often the smallest, and then copy them.
"""

import contextlib
import functools
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from rayft.config.data import Columns
from rayft.data.reading.row_format import folded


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

    def rows(self) -> int:
        with _footer(f"hf://datasets/{self.repository}@{self.commit}/{self.path}") as footer:
            return int(footer.metadata.num_rows)


@functools.cache
def has_image_files(builder: Any, columns: Columns) -> bool:
    """Whether a `datasets` builder would give its own Parquet files as they are, with images inside."""
    uris = [uri for split in (builder.config.data_files or {}).values() for uri in split]
    are_own = all(uri.startswith(f"{builder.base_path}/") and uri.endswith(".parquet") for uri in uris)
    if not (uris and are_own) or builder.config.columns or builder.config.filters:
        return False
    if builder.info.features:
        schema = builder.info.features.arrow_schema
    else:
        with _footer(uris[0]) as footer:
            schema = footer.schema_arrow
    names = {"image", "images", folded(columns.images or "image")} - set(map(folded, columns.unused))
    return any(folded(field.name) in names and _has_bytes(field.type) for field in schema)


@functools.cache
def files_of(builder: Any, split: str) -> list[HubFile]:
    """In the order of `datasets`, and all of the commit that the builder found."""
    from huggingface_hub import HfApi

    repository, commit = builder.repo_id, builder.base_path.rpartition("@")[2]
    paths = [uri.removeprefix(f"{builder.base_path}/") for uri in builder.config.data_files[split]]
    folder = posixpath.commonpath(list(map(posixpath.dirname, paths)))
    tree = HfApi().list_repo_tree(repository, folder, recursive=True, revision=commit, repo_type="dataset")
    listed: dict[str, Any] = {entry.path: entry for entry in tree}
    return [
        HubFile(repository, commit, one.path, one.size, one.lfs.sha256 if one.lfs else one.blob_id)
        for one in map(listed.__getitem__, paths)
    ]


@contextlib.contextmanager
def _footer(uri: str) -> Iterator[Any]:
    """Only the file's end is fetched."""
    from huggingface_hub import HfFileSystem
    from pyarrow import parquet

    with HfFileSystem().open(uri, cache_type="none") as file:
        yield parquet.ParquetFile(file)


def _has_bytes(kind: pa.DataType) -> bool:
    inner = (kind.field(index).type for index in range(kind.num_fields))
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or any(map(_has_bytes, inner))
