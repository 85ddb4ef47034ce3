"""From a source as the config names it to the files that it stands for."""

import dataclasses
import fnmatch
import glob
import json
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from rayft.config.data import Columns, DataConfig, Source, Sources
from rayft.data.reading.hub import hub_table
from rayft.data.reading.splits import choose_split
from rayft.errors import ConfigError, DataError

KINDS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonlines", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv", ".tab"), "table"),
    **dict.fromkeys((".parquet", ".pq", ".arrow", ".feather"), "arrow"),
    **dict.fromkeys((".txt", ".text", ".md"), "text"),
}
_COMPRESSED = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd", ".lz4")
_NOT_DATA = re.compile(r"[._]|~\$|(readme|licen[cs]e|dataset_infos?)(\.|$)", re.IGNORECASE)
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_WILDCARD = re.compile(r"[*?[]")


@dataclass(frozen=True)
class SourceFile:
    name: str  # a path, an s3:// URI, or a hub dataset's id
    size: int
    stamp: tuple[int, ...]  # changes when the file does; the first number is the time of that, in ns
    columns: Columns
    table: Any = None  # a hub dataset's rows, mapped from the datasets cache

    @property
    def suffix(self) -> str:
        return suffix_of(self.name)

    def open(self) -> BinaryIO:
        if self.name.startswith("s3://"):
            return _s3(self.name).open_input_file(self.name.removeprefix("s3://"))
        return Path(self.name).open("rb")


def suffix_of(name: str) -> str:
    path = PurePosixPath(name.lower())
    return PurePosixPath(path.stem).suffix if path.suffix in _COMPRESSED else path.suffix


def with_absolute_sources(data: DataConfig, locate: Callable[[str], str]) -> DataConfig:
    """The section with `locate` applied to every local path and glob."""

    def located(item: Any) -> Any:
        if isinstance(item, Source):
            return dataclasses.replace(item, path=located(item.path))
        if isinstance(item, str):
            return item if "://" in item or not item.strip() else locate(item)
        return None if item is None else tuple(located(inner) for inner in item)

    train: Sources = located(data.train)
    return dataclasses.replace(data, train=train, eval=located(data.eval))


def find_files(source: Source, columns: Columns, key: str) -> list[SourceFile]:
    """The source's files in reading order. `key` is data.train or data.eval."""
    columns = source.columns or columns
    path = source.path.removeprefix("file://")
    if not path.strip():
        raise ConfigError(f"{key} is empty. Give a file, folder, glob, s3:// URI or hub dataset.")
    if "://" in path and not path.startswith("s3://"):
        raise DataError(
            f"{key}: cannot read {path}. Download it, or give an s3:// URI or a hub dataset's id."
        )
    try:
        files = _s3_files(path, columns) if path.startswith("s3://") else _local_files(path, columns)
        if files is None and _HUB_ID.fullmatch(path) and suffix_of(path) not in KINDS:
            table = hub_table(source, key)
            return [SourceFile(path, table.nbytes, (0,), columns, table)]
        if files is None:
            where = "" if path.startswith(("s3://", "/", "~")) else f" (looked in {Path.cwd()})"
            raise DataError(f"{key}: nothing is at {path}{where}. Check the path.")
        if source.config or source.revision:
            raise ConfigError(f"{key}: config and revision are for hub datasets, which {path} is not.")
        return _data_files(files, source, key)
    except (OSError, ValueError) as error:
        raise DataError(
            f"{key}: cannot read {path}: {error}. Check the path and your access to it."
        ) from None


def _data_files(files: dict[str, SourceFile], source: Source, key: str) -> list[SourceFile]:
    """`files` is keyed by the name within the folder; a file that was named directly has the key ''."""
    folder = ""
    if "dataset_dict.json" in files:
        folder = choose_split(_saved_list(files["dataset_dict.json"], "splits"), source, key) + "/"
    elif source.split:
        raise ConfigError(f"{key}: {source.path} has no splits. Remove split, or name the split's files.")
    if {f"{folder}state.json", f"{folder}dataset_info.json"} <= files.keys():
        names = [
            folder + item["filename"] for item in _saved_list(files[f"{folder}state.json"], "_data_files")
        ]
        if missing := [name for name in names if name not in files]:
            raise DataError(f"{key}: {source.path} lacks its file {missing[0]}. Save the dataset again.")
    else:
        names = sorted((name for name in files if name.startswith(folder) and _is_data(name)), key=_natural)
    if not names:
        raise DataError(f"{key}: {source.path} holds no data files. Those end in {', '.join(KINDS)}.")
    return [files[name] for name in names]


def _saved_list(file: SourceFile, field: str) -> list[Any]:
    with file.open() as stream:
        state = json.loads(stream.read())
    if not isinstance(state, dict) or not isinstance(state.get(field), list):
        raise ValueError(f"{file.name} is not as save_to_disk writes it")
    return state[field]


def _is_data(name: str) -> bool:
    if not name or name.startswith("/"):  # named directly, or matched by a glob
        return not _NOT_DATA.match(name.rpartition("/")[2])
    return suffix_of(name) in KINDS and not any(_NOT_DATA.match(part) for part in name.split("/"))


def _natural(name: str) -> tuple[list[Any], str]:
    """Puts part-2 before part-10."""
    return [int(piece) if i % 2 else piece for i, piece in enumerate(re.split(r"([0-9]+)", name))], name


def _local_files(text: str, columns: Columns) -> dict[str, SourceFile] | None:
    path = Path(os.path.expanduser(text))  # noqa: PTH111 - unlike Path's, it leaves an unknown ~name alone
    if path.is_dir():
        found = {item.relative_to(path).as_posix(): item for item in _walk(path, frozenset())}
    elif path.is_file():
        found = {"": path}
    elif path.exists():
        raise ValueError("it is a pipe or a device, and data is read more than once")
    else:
        matches = glob.glob(str(path), recursive=True)  # noqa: PTH207 - the pattern may be absolute
        found = {f"/{match}": Path(match) for match in matches if not Path(match).is_dir()}
        if not found:
            return None
    stats = {name: item.stat() for name, item in found.items() if _is_data(name) or item.is_file()}
    return {
        name: SourceFile(str(found[name]), stat.st_size, (stat.st_ctime_ns, stat.st_mtime_ns), columns)
        for name, stat in stats.items()
    }


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    """Follows links, but not in circles. Unlike os.walk, it fails on a folder that it may not read."""
    if (real := folder.resolve()) not in above:
        for item in folder.iterdir():
            if not item.is_dir():
                yield item
            elif not _NOT_DATA.match(item.name):
                yield from _walk(item, above | {real})


def _s3_files(uri: str, columns: Columns) -> dict[str, SourceFile] | None:
    from pyarrow.fs import FileSelector

    path = uri.removeprefix("s3://").rstrip("/")
    if (info := _s3(uri).get_file_info(path)).is_file:
        found = {"": info}
    else:
        wildcard = _WILDCARD.search(path)
        base = path[: wildcard.start()].rpartition("/")[0] if wildcard else path
        listing = _s3(uri).get_file_info(FileSelector(base, allow_not_found=True, recursive=True))
        found = {
            f"/{item.path}" if wildcard else item.path[len(base) + 1 :]: item
            for item in listing
            if item.is_file and (not wildcard or _matches(item.path.split("/"), path.split("/")))
        }
    return {
        name: SourceFile(f"s3://{item.path}", item.size, (item.mtime_ns or 0,), columns)
        for name, item in found.items()
    } or None


def _matches(parts: list[str], pattern: list[str]) -> bool:
    """As a shell does it: `*` stays within a folder, `**` crosses any number."""
    if not pattern or not parts:
        return not pattern and not parts
    if pattern[0] == "**":
        return len(pattern) == 1 or any(_matches(parts[skip:], pattern[1:]) for skip in range(len(parts)))
    return fnmatch.fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])


def _s3(uri: str) -> Any:
    from rayft.storage.s3 import S3Folder

    return S3Folder(uri).arrow_filesystem()
