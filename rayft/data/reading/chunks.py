"""A file of any kind as chunks of rows, which can be parsed and tokenized anywhere."""

import contextlib
import dataclasses
import itertools
import lzma
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from rayft.data.reading import text_files
from rayft.data.reading.json_files import json_records
from rayft.data.reading.row_format import LINES, PASSAGES, RowFormat, detect, why_nothing_fits
from rayft.data.reading.rows import (
    MAX_ROW_SIZE,
    NOT_UTF8,
    TOO_LARGE,
    BadRow,
    RawRow,
    parse_json,
    place,
    shown,
)
from rayft.data.reading.sources import KINDS, SourceFile
from rayft.data.reading.streams import as_text, decompressed, encoding_of
from rayft.errors import DataError

CHUNK_BYTES = 2**18
_HEAD_BYTES = 2**16
_ARROW_BATCH_ROWS = 128
_ROWS_TO_DETECT = 100
_FOREIGN = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save the sheet as CSV UTF-8",
    b"\xd0\xcf\x11\xe0": "an Excel or Word file. Save it as CSV UTF-8 or plain text",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run git lfs pull",
    b"{\\rtf": "rich text. Save it as plain text",
}
_READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, pa.ArrowException)


@dataclass(frozen=True)
class Chunk:
    file: int  # the file's number among those that are read together
    row_format: RowFormat
    table: pa.Table
    first_row: int  # from 1, if the table has the file's own columns; 0 if it holds records
    progress: float  # how much of the file is read, roughly

    def rows(self) -> Iterator[tuple[int, dict[str, Any] | BadRow]]:
        return _arrow_rows(self.table, self.first_row) if self.first_row else _record_rows(self.table)


def read_chunks(file: SourceFile, number: int, join_text: bool, size: int = CHUNK_BYTES) -> Iterator[Chunk]:
    try:
        if file.table is not None:
            batches = file.table.to_batches(_ARROW_BATCH_ROWS)
            for chunk in _arrow_chunks(file, number, batches, size, lambda: 0.0):
                yield dataclasses.replace(chunk, progress=chunk.first_row / file.table.num_rows)
            return
        with file.open() as raw:
            head = decompressed(raw).read(_HEAD_BYTES)
        with file.open() as raw:
            yield from _file_chunks(file, number, raw, head, join_text, size)
    except UnicodeError:
        raise DataError(f"{file.name}: {NOT_UTF8}.") from None
    except _READ_ERRORS as error:
        cause = getattr(error, "strerror", None) or str(error).strip().rstrip(".")
        raise DataError(
            f"{file.name}: cannot read it: {cause}. Check that it is whole and readable."
        ) from None


def _file_chunks(
    file: SourceFile, number: int, raw: Any, head: bytes, join_text: bool, size: int
) -> Iterator[Chunk]:
    def progress() -> float:
        return 1.0 if raw.closed else raw.tell() / max(file.size, 1)

    for magic, what in _FOREIGN.items():
        if head.startswith(magic):
            raise DataError(f"{file.name}: it is {what}.")
    content = decompressed(raw)
    if head.startswith((b"PAR1\x15", b"ARROW1\0", b"\xff\xff\xff\xff")) or KINDS.get(file.suffix) == "arrow":
        with contextlib.ExitStack() as stack:
            if content is not raw:  # these formats are read from their end
                spool = stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(content, spool)
                spool.seek(0)
                content = spool
            yield from _arrow_chunks(file, number, _arrow_batches(content, head, file), size, progress)
        return
    text = as_text(content, head)
    records, row_format = _records(file, text, _head_text(head), join_text)
    tables = _record_tables(records, size)
    first = list(itertools.islice(tables, 1))
    if first:
        row_format = row_format or _detect_from_rows(file, first[0])
        for table in itertools.chain(first, tables):
            yield Chunk(number, row_format, table, 0, progress())


def _head_text(head: bytes) -> str:
    return head.decode(encoding_of(head), errors="replace").replace("\r\n", "\n").replace("\r", "\n")


def _records(
    file: SourceFile, text: Any, head: str, join_text: bool
) -> tuple[Iterator[RawRow], RowFormat | None]:
    def fits(names: list[str]) -> bool:
        return detect(names, file.columns) is not None

    kind, start = KINDS.get(file.suffix), head.lstrip("\ufeff \t\n")
    if kind == "json" or (kind is None and start.startswith(("{", "["))) or start.startswith(('{"', '[{"')):
        return json_records(text, head.lstrip("\ufeff"), file.name, fits), None
    header = text_files.find_header(head, fits)
    # Excel's "Unicode text" is a table in a .txt file.
    if header and (kind == "table" or (header.fits and header.line == 1 and _is_table(header, kind))):
        if not header.fits:
            cause = NOT_UTF8 + "." if "\0" in head else why_nothing_fits(header.names, file.columns)
            raise DataError(f"{place(file.name, header.line)}: {cause}")
        return text_files.table_records(text, header, file.name), None
    if kind is None and start:
        raise DataError(
            f"{file.name}: cannot tell what kind of file it is. End its name in {', '.join(KINDS)}."
        )
    if join_text:
        return text_files.passage_records(text), PASSAGES
    return text_files.line_records(text), LINES


def _is_table(header: text_files.Header, kind: str | None) -> bool:
    return kind is None or (
        len(header.names) > 1 and (header.delimiter == "\t" or "text" not in header.names)
    )


def _record_tables(records: Iterator[RawRow], size: int) -> Iterator[pa.Table]:
    while True:
        positions, texts, faults, total = [], [], [], 0
        for position, record in records:
            bad = isinstance(record, BadRow)
            positions.append(position)
            faults.append(bad)
            texts.append(str(record).encode(errors="surrogatepass"))
            total += len(texts[-1])
            # An overlong row may go on for gigabytes: it is handed over before the rest is skipped.
            if total >= size or (bad and str(record) == TOO_LARGE):
                break
        if not positions:
            return
        yield pa.table({"position": positions, "text": pa.array(texts, pa.binary()), "bad": faults})


def _record_rows(table: pa.Table) -> Iterator[tuple[int, dict[str, Any] | BadRow]]:
    for position, content, bad in zip(*(column.to_pylist() for column in table.columns), strict=True):
        try:
            text = content.decode()
            row = BadRow(text) if bad else BadRow(TOO_LARGE) if len(text) > MAX_ROW_SIZE else parse_json(text)
        except UnicodeDecodeError:
            row = BadRow(NOT_UTF8)
        except BadRow as fault:
            row = fault
        if not isinstance(row, dict | BadRow):
            row = BadRow(f'it is {shown(row)}, not a JSON object. Write each row as {{"column": ...}}')
        yield position, row


def _detect_from_rows(file: SourceFile, table: pa.Table) -> RowFormat:
    rows = list(_record_rows(table.slice(0, _ROWS_TO_DETECT)))
    readable = [(position, row) for position, row in rows if isinstance(row, dict)]
    for _, row in readable:
        if row_format := detect(row, file.columns):
            return row_format
    if not readable:
        raise DataError(f"{place(file.name, rows[0][0])}: {rows[0][1]}.")
    position, row = readable[0]
    raise DataError(f"{place(file.name, position)}: {why_nothing_fits(list(row), file.columns)}")


def _arrow_batches(content: Any, head: bytes, file: SourceFile) -> Iterator[pa.RecordBatch]:
    if head.startswith(b"PAR1") or file.suffix in (".parquet", ".pq"):
        from pyarrow import parquet

        # With a buffer, a row group is read a page at a time rather than whole.
        reader = parquet.ParquetFile(content, buffer_size=CHUNK_BYTES, pre_buffer=False)
        yield from reader.iter_batches(_ARROW_BATCH_ROWS, use_threads=False)
        return
    if head.startswith(b"ARROW1"):
        indexed = pa.ipc.open_file(content)
        batches = (indexed.get_batch(index) for index in range(indexed.num_record_batches))
    else:
        batches = pa.ipc.open_stream(content)
    for batch in batches:
        batch.validate(full=True)  # Arrow trusts a file's offsets
        for start in range(0, batch.num_rows, _ARROW_BATCH_ROWS):
            yield batch.slice(start, _ARROW_BATCH_ROWS)


def _arrow_chunks(
    file: SourceFile, number: int, batches: Iterable[pa.RecordBatch], size: int, progress: Callable[[], float]
) -> Iterator[Chunk]:
    batches = (batch for batch in batches if batch.num_rows)
    if (first := next(batches, None)) is None:
        return
    row_format = detect(first.schema.names, file.columns)
    if row_format is None:
        raise DataError(f"{file.name}: {why_nothing_fits(first.schema.names, file.columns)}")
    used = [first.schema.names.index(name) for name in first.schema.names if name not in row_format.unused]
    group, total, row = [], 0, 1
    for batch in itertools.chain([first], batches, [None]):
        if batch is not None:
            group.append(batch.select(used))
            total += group[-1].nbytes
        if group and (batch is None or total >= size):
            table = pa.Table.from_batches(group)
            yield Chunk(number, row_format, table, row, progress())
            group, total, row = [], 0, row + table.num_rows


def _arrow_rows(table: pa.Table, first_row: int) -> Iterator[tuple[int, dict[str, Any] | BadRow]]:
    try:
        rows = table.to_pylist() if table.nbytes <= MAX_ROW_SIZE else None
    except (ValueError, OverflowError):
        rows = None
    structured = [field.name for field in table.schema if "struct<" in str(field.type)]
    for index in range(table.num_rows):
        row = rows[index] if rows else _arrow_row(table.slice(index, 1))
        if isinstance(row, dict):
            row.update({name: _without_nulls(row[name]) for name in structured})
        yield -(first_row + index), row


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object the fields of all the others, as nulls: a tool call would gain arguments."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _arrow_row(table: pa.Table) -> dict[str, Any] | BadRow:
    try:
        return BadRow(TOO_LARGE) if table.nbytes > 4 * MAX_ROW_SIZE else table.to_pylist()[0]
    except (ValueError, OverflowError) as error:
        return BadRow(f"it holds a value that cannot be read ({error}). Write the file again")
