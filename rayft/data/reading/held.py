"""Rows that only the driver holds: a dataset from the Hugging Face hub, and data given from Python."""

import base64
import contextlib
import datetime
import decimal
import functools
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import PIL.Image
import pyarrow as pa

from rayft.config.data import FromPython, Source, dataset_library
from rayft.data.reading.arrow_files import arrow_rows
from rayft.data.reading.image_files import ImageFolder
from rayft.data.reading.rows import BadRow, plain_data
from rayft.data.reading.source_file import Held, Reading, SourceFile
from rayft.data.reading.splits import choose_split, split_and_slice
from rayft.errors import ConfigError, DataError, RayftError
from rayft.text import in_one_line

_BATCH_ROWS, _BATCH_BYTES = 1024, 2**28
_SAMPLE_ROWS = 100
_UNKNOWN_BYTES = 2**26  # large enough to be given to the cluster


def hub_file(source: Source, reading: Reading, key: str) -> SourceFile:
    from huggingface_hub.constants import HF_HOME

    dataset = hub_dataset(source, key)
    table = dataset.with_format("arrow")[:]  # mapped from the datasets cache
    times = [Path(file["filename"]).stat().st_mtime_ns for file in dataset.cache_files]
    stamp = (max(times), *times) if times else ()
    held = Held(ImageFolder(HF_HOME, (HF_HOME,)), lambda: iter(table.to_batches()))
    return SourceFile(source.path, table.nbytes, stamp, reading, held)


@functools.cache
def hub_dataset(source: Source, key: str) -> Any:
    """The split, downloaded to the datasets cache if need be."""
    import datasets

    try:
        loaded = datasets.load_dataset(
            source.path, source.config, split=source.split, revision=source.revision
        )
        if isinstance(loaded, datasets.DatasetDict):
            loaded = loaded[choose_split([str(name) for name in loaded], source, key)]
    except RayftError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:400] or type(error).__name__
        raise DataError(
            f"{key}: {source.path} is no file or folder here, and cannot be loaded from the hub: {cause}\n"
            f"Check the path or id. A private dataset needs HF_TOKEN. To choose a part, write "
            f"{key}={{path: {source.path}, config: NAME, split: NAME}}"
        ) from None
    return loaded


def python_file(source: Source, given: FromPython, reading: Reading, key: str) -> SourceFile:
    """It has no stamp, so it is read again at each start."""
    data, library, here = given.value, dataset_library(given.value), ImageFolder(str(Path.cwd()))
    if isinstance(data, Mapping):
        data = data[choose_split([str(name) for name in data], source, key)]
    elif split_and_slice(source, key)[0] not in (None, "train"):
        raise ConfigError(f"{key}: {given} has no splits. Remove split, or give only a slice such as [:20%].")
    if library == "ray":
        size, held = _UNKNOWN_BYTES, Held(here, records=_RayRows(data, key).records, is_lazy=True)
    elif library and data.format["type"] != "custom":  # which applies a function as rows are read
        size, held = data.data.nbytes, Held(here, batches=functools.partial(_dataset_batches, data))
    else:
        sample = [len(_as_json(data[row])) for row in range(min(len(data), _SAMPLE_ROWS))]
        size, held = (
            sum(sample) * len(data) // max(len(sample), 1),
            Held(here, records=lambda: map(_as_json, data)),
        )
    return SourceFile(str(given), size, (), reading, held)


def _dataset_batches(dataset: Any) -> Iterator[pa.RecordBatch]:
    rows = min(_BATCH_ROWS, _BATCH_BYTES * dataset.data.num_rows // (dataset.data.nbytes + 1) + 1)
    for table in dataset.with_format("arrow").iter(rows):
        yield from table.combine_chunks().to_batches()


class _RayRows:
    """Executed once and in order, so that the rows that are hashed are those that are tokenized."""

    def __init__(self, dataset: Any, key: str) -> None:
        self._dataset, self._key = dataset, key

    def records(self) -> Iterator[str | BadRow]:
        for table in self._tables():
            for _, row in arrow_rows(table, 1):
                yield row if isinstance(row, BadRow) else _as_json(row)

    def _tables(self) -> Iterable[pa.Table]:
        return self._materialized.iter_batches(batch_size=None, batch_format="pyarrow")

    @functools.cached_property
    def _materialized(self) -> Any:
        try:
            with _in_order_and_quiet(self._dataset.context):
                return self._dataset.materialize()
        except Exception as error:
            raise DataError(
                f"{self._key}: the Ray dataset fails: {in_one_line(error)}. Correct it."
            ) from error


@contextlib.contextmanager
def _in_order_and_quiet(context: Any) -> Iterator[None]:
    """The context is the user's, so it is put back."""
    options = context.execution_options
    before = options.preserve_order, context.enable_progress_bars, context.print_on_execution_start
    options.preserve_order, context.enable_progress_bars, context.print_on_execution_start = (
        True,
        False,
        False,
    )
    try:
        yield
    finally:
        options.preserve_order, context.enable_progress_bars, context.print_on_execution_start = before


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
