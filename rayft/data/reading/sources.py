"""From a source as the config names it to the files that it stands for, and the split and slice of them.

Data given from Python stands as one file whose rows only the driver holds. So does a hub dataset, unless it
has images in Parquet files.
"""

import base64
import contextlib
import dataclasses
import datetime
import decimal
import functools
import glob
import io
import json
import os
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import PIL.Image
import pyarrow as pa

from rayft.batch import ExampleKind
from rayft.config.data import STORED_PREFIX, Columns, DataConfig, FromPython, Source, Sources, dataset_library
from rayft.data.reading.arrow_files import arrow_rows
from rayft.data.reading.hub_files import files_with_images, hub_builder
from rayft.data.reading.image_files import ImageFolder, hub_image_folder
from rayft.data.reading.rows import BadRow, plain_data
from rayft.data.reading.source_file import (
    KINDS,
    InMemory,
    ReadOptions,
    SourceFile,
    local_state,
    s3_filesystem,
    s3_state,
    suffix_of,
)
from rayft.data.reading.transforms import transform_from
from rayft.errors import ConfigError, DataError, RayftError
from rayft.storage.location import open_folder
from rayft.text import in_one_line, without_secrets
from rayft.user_code import with_located_file

_NOT_DATA = re.compile(r"[._]|~\$|(readme|licen[cs]e|dataset_infos?)(\.|$)", re.IGNORECASE)
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_WILDCARD = re.compile(r"[*?[]")


_Found = dict[str, SourceFile]  # by the name within the folder; a file that was named directly has the key ''

_SPLIT = re.compile(r"([^\[\]+]*)(\[.*\])?")
# The words by which `datasets` tells a split. It takes a second to import, and needs s3fs to look into S3.
_SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "dev", "val"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_SHARD = re.compile(r"^data/(\w+)-[0-9]{5}-of-[0-9]{5}[^/]*$")

_BATCH_ROWS, _BATCH_BYTES = 1024, 2**28
_SAMPLE_ROWS = 100
_UNKNOWN_BYTES = 2**26  # large enough to be given to the cluster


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
    source: Source, columns: Columns, key: str, kind: ExampleKind, join_text: bool = False
) -> tuple[list[SourceFile], str | None]:
    """The source's files in reading order, and the slice to take of their rows. `key` names the setting."""
    options = _options(source, columns, key, kind, join_text)
    if isinstance(source.path, FromPython):
        _check_no_hub_settings(source, key)
        return [_python_file(source, source.path, options, key)], _split_and_slice(source, key)[1]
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
        files = _s3_files(path, options) if path.startswith("s3://") else _local_files(path, options)
        if files is None and _HUB_ID.fullmatch(path) and suffix_of(path) not in KINDS:
            return _hub_files(source, options, key)
        if files is None:
            where = "" if path.startswith(("s3://", "/", "~")) else f" (looked in {Path.cwd()})"
            raise DataError(f"{key}: nothing is at {path}{where}. Check the path.")
        _check_no_hub_settings(source, key)
        return _data_files(files, source, key), _split_and_slice(source, key)[1]
    except (OSError, ValueError) as error:
        raise DataError(
            f"{key}: cannot read {path}: {error}. Check the path and your access to it."
        ) from None


def _options(source: Source, columns: Columns, key: str, kind: ExampleKind, join_text: bool) -> ReadOptions:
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
    return ReadOptions(
        name, columns, source.encoding, transform, kind, source.template, kind == "prompts", folder, join_text
    )


def _check_no_hub_settings(source: Source, key: str) -> None:
    if source.config or source.revision:
        raise ConfigError(f"{key}: config and revision are for hub datasets, which {source.path} is not.")


def _data_files(files: _Found, source: Source, key: str) -> list[SourceFile]:
    folder = ""
    if "dataset_dict.json" in files:
        folder = _choose_split(_saved_list(files["dataset_dict.json"], "splits"), source, key) + "/"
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
    return [files[name] for name in (names if folder else _files_of_split(names, source, key))]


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


def _local_files(text: str, options: ReadOptions) -> _Found | None:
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
        name: SourceFile(item, *local_state(os.stat(item)), options)  # noqa: PTH116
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


def _s3_files(uri: str, options: ReadOptions) -> _Found | None:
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
        name: SourceFile(f"s3://{item.path}", *s3_state(item), options) for name, item in found.items()
    } or None


def _split_and_slice(source: Source, key: str) -> tuple[str | None, str | None]:
    """`train[:20%]` gives train and [:20%]."""
    match = _SPLIT.fullmatch((source.split or "").strip())
    try:
        if not match or "+" in match[0]:
            raise ValueError
        if match[2]:
            sliced(match[2], 0)
    except ValueError:
        raise ConfigError(
            f"{key}: split is {source.split!r}. Write a name, with a slice such as train[:20%] or "
            "train[100:200]. To join several, list them as sources."
        ) from None
    return match[1] or None, match[2]


def sliced(spelling: str, rows: int) -> range:
    """The rows that a slice such as [:20%] takes, as `datasets` rounds it."""
    from datasets import ReadInstruction

    (chosen,) = ReadInstruction.from_spec(f"all{spelling}").to_absolute({"all": rows})
    return range(chosen.from_, chosen.to)


def _files_of_split(names: list[str], source: Source, key: str) -> list[str]:
    """A folder gives one split. A glob, whose matches begin with a slash, does so only if one is named."""
    named, is_glob = _split_and_slice(source, key)[0], names[0].startswith("/")
    if is_glob and not named:
        return names
    folder = posixpath.commonpath([posixpath.dirname(name).lstrip("/") for name in names]) if is_glob else ""
    splits_of = _splits_of({name: name.lstrip("/").removeprefix(folder).lstrip("/") for name in names})
    splits = sorted(set().union(*splits_of.values()))
    if not splits or (is_glob and splits != [named] and len(splits) == 1):
        if named not in (None, "train"):  # train is what `datasets` calls any files
            raise ConfigError(f"{key}: {source.path} has no splits. Remove split, or name the split's files.")
        return names
    if not any(splits_of[name] and _is_prose(name) for name in names):
        names = [name for name in names if not _is_prose(name) or len(splits) == 1]  # notes on the splits
    if not named and (unclear := [name for name in names if len(splits_of[name]) != 1]):
        raise DataError(
            f"{key}: by its files' names, {source.path} has the splits {', '.join(splits)}, but it is not "
            f"clear which one {unclear[0]} belongs to. Take one split with "
            f"{key}={{path: {source.path}, split: NAME}}, or name the files with a glob or a list."
        )
    chosen = _choose_split(splits, source, key)
    return [name for name in names if chosen in splits_of[name]]


def _is_prose(name: str) -> bool:
    return KINDS.get(suffix_of(name)) in ("lines", "document")


def _splits_of(paths: dict[str, str]) -> dict[str, set[str]]:
    """As `datasets` tells each file's split: by its name as a shard, else its folders, else its own name.

    But the first of those that names several splits goes before, so that `training/test.jsonl` is not
    trained on along with `training/train.jsonl`.
    """
    readings = [
        {name: set(_SHARD.findall(path)) for name, path in paths.items()},
        {name: _splits_named(posixpath.dirname(path)) for name, path in paths.items()},
        {name: _splits_named(posixpath.basename(path)) for name, path in paths.items()},
    ]
    return max(readings, key=lambda splits: min(len(set().union(*splits.values())), 2))


def _splits_named(text: str) -> set[str]:
    words = (word.removesuffix("set").removesuffix("data") for word in re.split("[-._ 0-9/]", text.lower()))
    return {_SPLIT_OF_WORD[word] for word in words if word in _SPLIT_OF_WORD}


def _choose_split(splits: list[str], source: Source, key: str) -> str:
    usual = ["train"] if key == "data.train" else ["validation", "valid", "dev", "eval", "test"]
    named, _ = _split_and_slice(source, key)
    for name in [named] if named else [*usual, *(splits if len(splits) == 1 else [])]:
        if name in splits:
            return name
    raise DataError(
        f"{key}: {source.path} has the splits {', '.join(splits)}. "
        f"Choose one: {key}={{path: {source.path}, split: NAME}}"
    )


def _hub_files(source: Source, options: ReadOptions, key: str) -> tuple[list[SourceFile], str | None]:
    dataset = str(source.path), source.config, source.revision
    joins_splits = re.search(r"\+|^\s*all\b", source.split or "")
    with _not_on_the_hub(source, key):
        if joins_splits or not (splits := files_with_images(*dataset, options.columns)):
            return [_downloaded(hub_builder(*dataset), source, options, key)], None
    files = [
        SourceFile(f"hf://datasets/{one.repository}/{one.path}", one.size, (), options, on_hub=one)
        for one in splits[_choose_split(list(splits), source, key)]
    ]
    return files, _split_and_slice(source, key)[1]


def _downloaded(builder: Any, source: Source, options: ReadOptions, key: str) -> SourceFile:
    dataset = _hub_split(builder, source.split)
    if isinstance(dataset, Mapping):
        dataset = dataset[_choose_split([str(name) for name in dataset], source, key)]
    table = dataset.with_format("arrow")[:]  # mapped from the datasets cache
    times = [Path(file["filename"]).stat().st_mtime_ns for file in dataset.cache_files]
    stamp = (max(times), *times) if times else ()
    in_memory = InMemory(hub_image_folder(), lambda: iter(table.to_batches()))
    return SourceFile(str(source.path), table.nbytes, stamp, options, in_memory)


@functools.cache
def _hub_split(builder: Any, split: str | None) -> Any:
    builder.download_and_prepare()
    return builder.as_dataset(split)


@contextlib.contextmanager
def _not_on_the_hub(source: Source, key: str) -> Iterator[None]:
    try:
        yield
    except RayftError:
        raise
    except Exception as error:
        cause = " ".join(without_secrets(str(error)).split())[:400] or type(error).__name__
        raise DataError(
            f"{key}: {source.path} is no file or folder here, and cannot be loaded from the hub: {cause}\n"
            f"Check the path or id, and the network. A private dataset needs HF_TOKEN. To choose a part, "
            f"write {key}={{path: {source.path}, config: NAME, split: NAME}}"
        ) from None


def _python_file(source: Source, given: FromPython, options: ReadOptions, key: str) -> SourceFile:
    """Data from Python as a file. It has no stamp, so it is read again at each start."""
    data, library, here = given.value, dataset_library(given.value), ImageFolder(str(Path.cwd()))
    if isinstance(data, Mapping):
        data = data[_choose_split([str(name) for name in data], source, key)]
    elif _split_and_slice(source, key)[0] not in (None, "train"):
        raise ConfigError(f"{key}: {given} has no splits. Remove split, or give only a slice such as [:20%].")
    if library == "ray":
        size, in_memory = _UNKNOWN_BYTES, InMemory(here, records=_ray_records(data, key), is_lazy=True)
    elif library and data.format["type"] != "custom":  # which applies a function as rows are read
        size, in_memory = data.data.nbytes, InMemory(here, batches=functools.partial(_dataset_batches, data))
    else:
        sample = [len(_as_json(data[row])) for row in range(min(len(data), _SAMPLE_ROWS))]
        size, in_memory = (
            sum(sample) * len(data) // max(len(sample), 1),
            InMemory(here, records=lambda: map(_as_json, data)),
        )
    return SourceFile(str(given), size, (), options, in_memory)


def _dataset_batches(dataset: Any) -> Iterator[pa.RecordBatch]:
    rows = min(_BATCH_ROWS, _BATCH_BYTES * dataset.data.num_rows // (dataset.data.nbytes + 1) + 1)
    for table in dataset.with_format("arrow").iter(rows):
        yield from table.combine_chunks().to_batches()


def _ray_records(dataset: Any, key: str) -> Callable[[], Iterator[str | BadRow]]:
    """Reads a Ray dataset. It runs once and in order, so the rows that are hashed are those tokenized."""

    @functools.cache
    def materialized() -> Any:
        context = dataset.context
        execution = context.execution_options
        before = execution.preserve_order, context.enable_progress_bars, context.print_on_execution_start
        execution.preserve_order = True
        context.enable_progress_bars = context.print_on_execution_start = False
        try:
            return dataset.materialize()
        except Exception as error:
            raise DataError(f"{key}: the Ray dataset fails: {in_one_line(error)}. Correct it.") from error
        finally:  # the context is the user's
            execution.preserve_order, context.enable_progress_bars, context.print_on_execution_start = before

    def records() -> Iterator[str | BadRow]:
        for table in materialized().iter_batches(batch_size=None, batch_format="pyarrow"):
            for _, row in arrow_rows(table, 1):
                yield row if isinstance(row, BadRow) else _as_json(row)

    return records


def _as_json(row: Any) -> str:
    try:
        return json.dumps(row, ensure_ascii=False, default=_plain)
    except (TypeError, ValueError, RecursionError, BadRow) as error:
        return json.dumps(f"a row that is no plain data: {error}")  # a bad row, as it is no object


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, decimal.Decimal | datetime.date | datetime.time):
        return str(value)
    if isinstance(value, PIL.Image.Image | Path):
        return plain_data(value)
    if isinstance(value, bytes):
        is_text = value.decode(errors="replace").encode() == value
        return value.decode() if is_text else {"base64": base64.b64encode(value).decode()}
    return {"a Python object": type(value).__name__}  # refused wherever it would be learned
