"""From a source as the config names it to the files that it stands for."""

import dataclasses
import glob
import io
import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rayft.batch import ExampleKind
from rayft.config.data import STORED_PREFIX, Columns, DataConfig, FromPython, Source, Sources
from rayft.data.reading.held import hub_file, python_file
from rayft.data.reading.source_file import (
    KINDS,
    Reading,
    SourceFile,
    local_state,
    s3_filesystem,
    s3_state,
    suffix_of,
)
from rayft.data.reading.splits import choose_split, files_of_split, split_and_slice
from rayft.data.reading.transforms import transform_from
from rayft.errors import ConfigError, DataError
from rayft.storage.location import open_folder
from rayft.user_code import with_located_file

_NOT_DATA = re.compile(r"[._]|~\$|(readme|licen[cs]e|dataset_infos?)(\.|$)", re.IGNORECASE)
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_WILDCARD = re.compile(r"[*?[]")


_Found = dict[str, SourceFile]  # by the name within the folder; a file that was named directly has the key ''


def with_absolute_sources(data: DataConfig, locate: Callable[[str], str]) -> DataConfig:
    """The section with `locate` applied to every local path and glob."""

    def located(item: Any) -> Any:
        if isinstance(item, Source):
            transform = with_located_file(item.transform, locate)
            paths = {"path": located(item.path), "image_folder": located(item.image_folder)}
            return dataclasses.replace(item, transform=transform, **paths)
        if isinstance(item, str):
            return item if "://" in item or not item.strip() else locate(item)
        return tuple(map(located, item)) if isinstance(item, tuple | list) else item

    train: Sources = located(data.train)
    return dataclasses.replace(data, train=train, eval=located(data.eval))


def find_files(
    source: Source, columns: Columns, key: str, kind: ExampleKind
) -> tuple[list[SourceFile], str | None]:
    """The source's files in reading order, and the slice to take of their rows. `key` names the setting."""
    reading = _reading(source, columns, key, kind)
    if isinstance(source.path, FromPython):
        _check_no_hub_settings(source, key)
        return [python_file(source, source.path, reading, key)], split_and_slice(source, key)[1]
    path = source.path.removeprefix("file://")
    if not path.strip():
        raise ConfigError(f"{key} is empty. Give a file, folder, glob, s3:// URI or hub dataset.")
    if path.startswith(STORED_PREFIX):
        raise DataError(
            f"{key} was given from Python ({path}), and a run does not keep such data. "
            f"Run that program again, or give the same rows in {key}."
        )
    if "://" in path and not path.startswith("s3://"):
        raise DataError(
            f"{key}: cannot read {path}. Download it, or give an s3:// URI or a hub dataset's id."
        )
    try:
        files = _s3_files(path, reading) if path.startswith("s3://") else _local_files(path, reading)
        if files is None and _HUB_ID.fullmatch(path) and suffix_of(path) not in KINDS:
            return [hub_file(source, reading, key)], None
        if files is None:
            where = "" if path.startswith(("s3://", "/", "~")) else f" (looked in {Path.cwd()})"
            raise DataError(f"{key}: nothing is at {path}{where}. Check the path.")
        _check_no_hub_settings(source, key)
        return _data_files(files, source, key), split_and_slice(source, key)[1]
    except (OSError, ValueError) as error:
        raise DataError(
            f"{key}: cannot read {path}: {error}. Check the path and your access to it."
        ) from None


def _reading(source: Source, columns: Columns, key: str, kind: ExampleKind) -> Reading:
    try:
        io.TextIOWrapper(io.BytesIO(), source.encoding or "utf-8")
    except (LookupError, ValueError):
        raise ConfigError(
            f"{key}: encoding is {source.encoding!r}, which Python does not know. Give one such as cp1252."
        ) from None
    transform = None if source.transform is None else transform_from(source.transform, key)
    name = json.dumps([str(source.path), source.config, source.split, source.revision, key])
    columns = source.columns or columns
    folder = source.image_folder
    if folder and "://" in folder and not folder.startswith(("s3://", "file://")):
        raise ConfigError(f"{key}: image_folder must be a folder or an s3:// URI. Download the images first.")
    folder = folder and open_folder(folder).uri
    return Reading(
        name, columns, source.encoding, transform, kind, source.template, kind == "prompts", folder
    )


def _check_no_hub_settings(source: Source, key: str) -> None:
    if source.config or source.revision:
        raise ConfigError(f"{key}: config and revision are for hub datasets, which {source.path} is not.")


def _data_files(files: _Found, source: Source, key: str) -> list[SourceFile]:
    folder = ""
    if "dataset_dict.json" in files:
        folder = choose_split(_saved_list(files["dataset_dict.json"], "splits"), source, key) + "/"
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
    return [files[name] for name in (names if folder else files_of_split(names, source, key))]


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


def _local_files(text: str, reading: Reading) -> _Found | None:
    """Paths are strings here: with many small files, making Path objects would take longer than reading."""
    path = Path(os.path.expanduser(text))  # noqa: PTH111 - unlike Path's, it leaves an unknown ~name alone
    if path.is_dir():
        found = dict(_walk(str(path), "", frozenset()))
    elif path.is_file():
        found = {"": str(path)}
    elif path.exists():
        raise ValueError("it is a pipe or a device, and data is read more than once")
    else:
        matches = glob.glob(str(path), recursive=True)  # noqa: PTH207 - the pattern may be absolute
        found = {f"/{match}": match for match in matches if not os.path.isdir(match)}  # noqa: PTH112
        if not found:
            return None
    return {
        name: SourceFile(item, *local_state(os.stat(item)), reading)  # noqa: PTH116
        for name, item in found.items()
        if os.path.isfile(item) or _is_data(name)  # noqa: PTH113
    }


def _walk(folder: str, prefix: str, above: frozenset[str]) -> Iterator[tuple[str, str]]:
    """Follows links, but not in circles. Unlike os.walk, it fails on a folder that it may not read."""
    if (real := os.path.realpath(folder)) not in above:
        with os.scandir(folder) as entries:
            for item in entries:
                if not item.is_dir():
                    yield prefix + item.name, item.path
                elif not _NOT_DATA.match(item.name):
                    yield from _walk(item.path, f"{prefix}{item.name}/", above | {real})


def _s3_files(uri: str, reading: Reading) -> _Found | None:
    from fsspec.utils import glob_translate
    from pyarrow.fs import FileSelector

    path = uri.removeprefix("s3://").rstrip("/")
    if (info := s3_filesystem(uri).get_file_info(path)).is_file:
        found = {"": info}
    else:
        wildcard = _WILDCARD.search(path)
        base = path[: wildcard.start()].rpartition("/")[0] if wildcard else path
        listing = s3_filesystem(uri).get_file_info(FileSelector(base, allow_not_found=True, recursive=True))
        pattern = re.compile(glob_translate(path) if wildcard else "")
        found = {
            f"/{item.path}" if wildcard else item.path[len(base) + 1 :]: item
            for item in listing
            if item.is_file and pattern.match(item.path)
        }
    return {
        name: SourceFile(f"s3://{item.path}", *s3_state(item), reading) for name, item in found.items()
    } or None
