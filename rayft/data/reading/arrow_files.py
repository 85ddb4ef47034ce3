"""Rows of Parquet and Arrow files, as the JSON that they were made from would give them."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa

from rayft.data.reading.rows import MAX_ROW_SIZE, TOO_LARGE, BadRow, parse_json

BATCH_ROWS = 128
_PAGE_BYTES = 2**18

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
    if pa.types.is_struct(kind):
        return functools.partial(_object, {field.name: _decoder(field.type) for field in kind})
    if pa.types.is_map(kind):
        of_item = _decoder(kind.item_type)
        return lambda pairs: {str(key): _applied(of_item, item) for key, item in pairs}
    if pa.types.is_nested(kind) and hasattr(kind, "value_type") and (inner := _decoder(kind.value_type)):
        return lambda items: [_applied(inner, item) for item in items]
    return None


def _object(decoders: dict[str, _Decoder | None], fields: dict[str, Any]) -> dict[str, Any]:
    """Arrow gives each object the fields of all the others, as nulls: a tool call would gain arguments."""
    return {key: _applied(decoders[key], item) for key, item in fields.items() if item is not None}


def _applied(decoder: _Decoder | None, value: Any) -> Any:
    return value if decoder is None or value is None else decoder(value)
