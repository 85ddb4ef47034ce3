"""Rows of Parquet and Arrow files, as the JSON that they were made from would give them."""

import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import pyarrow as pa

from rayft.data.reading.row_format import RowFormat
from rayft.data.reading.rows import MAX_ROW_SIZE, BadFile, BadRow, LessNulls, parse_json, plain_data, shown
from rayft.data.reading.source_file import SourceFile, refuse_other_files

MAX_UNPACKED_BYTES = 2**28  # of what can only be unpacked whole
_LIMIT = f"{MAX_UNPACKED_BYTES >> 20} MiB"
_MOST_STORED_BYTES = 2**30  # of what hardly unpacks: the hub keeps a hundred photographs in a row group
_USUAL_EXPANSION = 100  # text unpacks to several times its size
_USUAL_ROW_BYTES = 2**20
_BATCH_ROWS = 512
_PAGE_BYTES = 2**18
_PICKLED = "ray.data.arrow_pickled_object"
_NULL_IS_A_VALUE = {"default", "const"}  # in a tool's schema

_Decoder = Callable[[Any], Any]
_Batches = Iterator[tuple[RowFormat | None, pa.RecordBatch]]


def arrow_batches(file: SourceFile, raw: BinaryIO) -> _Batches:
    """The columns that are used, each batch with their format."""
    if file.in_memory and file.in_memory.batches:
        return _of_used_columns(file, file.in_memory.batches())
    start = raw.read(2**6)
    raw.seek(0)
    # pandas' manual calls a file .parquet.gzip if only its pages are compressed.
    if not start.startswith(b"PAR1") and (content := file.unpacked(raw)) is not raw:
        whole = content.read(MAX_UNPACKED_BYTES + 1)  # these formats are read from their end
        if len(whole) > MAX_UNPACKED_BYTES:
            raise BadFile(f"it unpacks to more than {_LIMIT}. Unpack it first")
        raw, start = pa.BufferReader(whole), whole
    refuse_other_files(start)
    if file.is_parquet:
        return _parquet_batches(file, raw)
    return _of_used_columns(file, _ipc_batches(raw, is_indexed=start.startswith(b"ARROW1")))


def arrow_row_count(file: SourceFile, raw: BinaryIO) -> int:
    from pyarrow import parquet

    if file.is_parquet and raw.read(4) == b"PAR1":
        return int(parquet.read_metadata(raw).num_rows)
    raw.seek(0)
    return sum(len(batch) for _, batch in arrow_batches(file, raw))


def as_stream(batch: pa.RecordBatch) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return sink.getvalue().to_pybytes()


def _ipc_batches(raw: BinaryIO, is_indexed: bool) -> Iterator[pa.RecordBatch]:
    reader = pa.ipc.open_file(raw) if is_indexed else pa.ipc.open_stream(raw)
    for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_indexed else reader:
        batch.validate(full=True)  # Arrow trusts a file's offsets
        yield batch


def _parquet_batches(file: SourceFile, raw: BinaryIO) -> _Batches:
    from pyarrow import parquet

    # With a buffer, a row group is read a page at a time rather than whole.
    reader = parquet.ParquetFile(raw, buffer_size=_PAGE_BYTES, pre_buffer=False)
    row_format, used = _used_columns(file, reader.schema_arrow)
    prefixes = tuple(f"{name}." for name in used)
    leaves = [index for index, leaf in enumerate(reader.schema) if f"{leaf.path}.".startswith(prefixes)]
    for number in range(reader.num_row_groups):
        if (group := reader.metadata.row_group(number)).num_rows:
            row_bytes = sum(_row_bytes(group.column(index), group.num_rows) for index in leaves)
            rows = min(max(MAX_UNPACKED_BYTES // (row_bytes + 1), 1), _BATCH_ROWS)
            for batch in reader.iter_batches(rows, [number], used, use_threads=False):
                yield row_format, batch


def _row_bytes(column: Any, rows: int) -> int:
    """How large a row may be in one column of a row group, from the file's metadata alone."""
    unpacked, expansion = column.total_uncompressed_size, 1.0
    if column.total_compressed_size:
        expansion = unpacked / column.total_compressed_size
    usual = (unpacked + 8 * column.num_values) // rows  # a list of equal values is stored as one
    # A page is unpacked whole, and one of large or repeated values may be the whole column.
    is_unusual = usual > _USUAL_ROW_BYTES or expansion > _USUAL_EXPANSION
    limit = _MOST_STORED_BYTES if expansion < 2 and usual <= MAX_UNPACKED_BYTES else MAX_UNPACKED_BYTES
    if usual > MAX_UNPACKED_BYTES or (unpacked > limit and is_unusual):
        raise BadFile(
            f"the column {shown(column.path_in_schema)} unpacks to more than {limit >> 20:,} MiB in a row "
            f"group of {rows:,} rows. Write the file again with a smaller row_group_size, or split its rows"
        )
    # Each row may repeat the largest value of the dictionary.
    dictionary = column.data_page_offset - column.dictionary_page_offset if column.has_dictionary_page else 0
    return int(usual + max(dictionary, 0) * expansion)


def _of_used_columns(file: SourceFile, batches: Iterator[pa.RecordBatch]) -> _Batches:
    row_format, used = None, list[str]()
    for batch in batches:
        if not used:
            row_format, used = _used_columns(file, batch.schema)
        yield row_format, batch.select(used)


def _used_columns(file: SourceFile, schema: pa.Schema) -> tuple[RowFormat | None, list[str]]:
    row_format = None if file.options.transform else file.options.row_format(schema.names)
    if not row_format and not file.options.transform:
        raise BadFile(file.options.why_nothing_fits(schema.names))
    unused = set(row_format.unused if row_format and not file.options.as_prompts else ())
    used = [field for field in schema if field.name not in unused]
    for field in used:
        if len(schema.get_all_field_indices(field.name)) > 1:
            raise BadFile(f"two columns are named {shown(field.name)}. Rename one")
        _check_type(field)
    return row_format, [field.name for field in used]


def _check_type(field: pa.Field) -> None:
    """An extension type is read by the code that is registered for it, and a task has Ray Data's."""
    extensions = set(_extensions(field))
    if _PICKLED in extensions:
        raise BadFile(
            f"the column {shown(field.name)} holds pickled Python objects, and loading those can run any "
            "code. Write it again as text, numbers, lists and objects, or remove it"
        )
    if any(name.startswith("ray.data.") for name in extensions):
        importlib.import_module("ray.data")  # so that this process reads tensors as a task does
        pa.ipc.read_schema(pa.schema([field]).serialize())  # fails if Ray cannot read the type


def _extensions(field: pa.Field) -> Iterator[str]:
    """The names of a field's extension types, at any depth. One that is unknown here is in the metadata."""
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
        raise BadRow(f"it is larger than {4 * MAX_ROW_SIZE >> 20} MiB. Split it into several rows")
    try:
        return table.to_pylist()[0]
    except (ValueError, OverflowError) as error:
        raise BadRow(f"it holds a value that cannot be read ({error}). Write the file again") from None


def _decoder(kind: pa.DataType) -> _Decoder | None:
    """What turns a value of that type into JSON's, or None where Arrow's own value is right."""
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
