"""Rows of Parquet and Arrow files, as the JSON that they were made from would give them."""

import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa

from rayft.data.reading.rows import MAX_ROW_SIZE, TOO_LARGE, BadRow, LessNulls, parse_json, plain_data, shown
from rayft.errors import DataError

BATCH_ROWS = 128
_PAGE_BYTES = 2**18
_PICKLED = "ray.data.arrow_pickled_object"
_NULL_IS_A_VALUE = {"default", "const"}  # in a tool's schema

_Decoder = Callable[[Any], Any]


def arrow_batches(content: Any, head: bytes, suffix: str) -> Iterator[pa.RecordBatch]:
    if head.startswith(b"PAR1") or suffix in (".parquet", ".pq"):
        from pyarrow import parquet

        # With a buffer, a row group is read a page at a time rather than whole.
        reader = parquet.ParquetFile(content, buffer_size=_PAGE_BYTES, pre_buffer=False)
        yield from reader.iter_batches(BATCH_ROWS, use_threads=False)
        return
    if head.startswith(b"ARROW1"):
        indexed = pa.ipc.open_file(content)
        batches = (indexed.get_batch(index) for index in range(indexed.num_record_batches))
    else:
        batches = pa.ipc.open_stream(content)
    for batch in batches:
        batch.validate(full=True)  # Arrow trusts a file's offsets
        yield batch


def check_types(schema: pa.Schema, file_name: str) -> None:
    """An extension type is read by the code that is registered for it, and a task has Ray Data's."""
    for field in schema:
        extensions = set(_extensions(field))
        if _PICKLED in extensions:
            raise DataError(
                f"{file_name}: the column {shown(field.name)} holds pickled Python objects, and loading "
                "those can run any code. Write it again as text, numbers, lists and objects, or remove it."
            )
        if any(name.startswith("ray.data.") for name in extensions):
            importlib.import_module("ray.data")  # so that this process reads tensors as a task does
            pa.ipc.read_schema(pa.schema([field]).serialize())  # fails if Ray cannot read the type


def _extensions(field: pa.Field) -> Iterator[str]:
    """At any depth. The name of one that this process does not know is in the metadata."""
    if name := (field.metadata or {}).get(b"ARROW:extension:name"):
        yield name.decode(errors="replace")
    kind = field.type
    if isinstance(kind, pa.BaseExtensionType):
        yield kind.extension_name
        inner = [pa.field("", kind.storage_type)]
    elif pa.types.is_dictionary(kind):
        inner = [pa.field("", kind.value_type)]
    else:
        inner = [kind.field(index) for index in range(kind.num_fields)]
    for one in inner:
        yield from _extensions(one)


def arrow_rows(table: pa.Table, first_row: int) -> Iterator[tuple[int, dict[str, Any] | BadRow]]:
    try:
        rows = table.to_pylist() if table.nbytes <= MAX_ROW_SIZE else None
    except (ValueError, OverflowError):
        rows = None
    decoders = {field.name: decoder for field in table.schema if (decoder := _decoder(field.type))}
    for index in range(table.num_rows):
        row: dict[str, Any] | BadRow
        try:
            cells = rows[index] if rows else _one_row(table.slice(index, 1))
            row = cells | {name: _applied(decoder, cells[name]) for name, decoder in decoders.items()}
        except BadRow as fault:
            row = fault
        yield -(first_row + index), row


def _one_row(table: pa.Table) -> dict[str, Any]:
    if table.nbytes > 4 * MAX_ROW_SIZE:
        raise BadRow(TOO_LARGE)
    try:
        return table.to_pylist()[0]
    except (ValueError, OverflowError) as error:
        raise BadRow(f"it holds a value that cannot be read ({error}). Write the file again") from None


def _decoder(kind: pa.DataType) -> _Decoder | None:
    """None where Arrow's own value is right."""
    if isinstance(kind, pa.JsonType):  # what `datasets` makes of values that differ in type
        return parse_json
    if isinstance(kind, pa.BaseExtensionType):  # a tensor comes as an array
        return plain_data
    if pa.types.is_struct(kind):
        written = {field.name for field in kind if pa.types.is_null(field.type)}
        return functools.partial(_object, {field.name: _decoder(field.type) for field in kind}, written)
    if pa.types.is_map(kind):
        of_item = _decoder(kind.item_type)
        return lambda pairs: {str(key): _applied(of_item, item) for key, item in pairs}
    if pa.types.is_nested(kind) and hasattr(kind, "value_type") and (inner := _decoder(kind.value_type)):
        return lambda items: [_applied(inner, item) for item in items]
    return None


def _object(
    decoders: dict[str, _Decoder | None], written: set[str], fields: dict[str, Any]
) -> dict[str, Any]:
    """Arrow gives each object the fields of all the others, as nulls: a tool call would gain arguments.

    A field that is null in every row is there only because it was `written` so. It stays in an object that
    shows no other sign of padding.
    """
    nulls = {key for key, item in fields.items() if item is None}
    padding = set() if nulls <= written else nulls
    kept = {key: _applied(decoders[key], item) for key, item in fields.items() if key not in padding}
    return LessNulls(kept) if padding & (written | _NULL_IS_A_VALUE) else kept


def _applied(decoder: _Decoder | None, value: Any) -> Any:
    return value if decoder is None or value is None else decoder(value)
