"""A file of any kind as chunks of rows, which can be parsed and tokenized anywhere."""

import contextlib
import dataclasses
import io
import itertools
import lzma
import sys
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

import pyarrow as pa

from rayft.data.reading.arrow_files import arrow_batches, arrow_row_count, arrow_rows, as_stream
from rayft.data.reading.hub_files import rows_in
from rayft.data.reading.image_files import ImageFolder
from rayft.data.reading.row_format import LINES, PASSAGES, RowFormat
from rayft.data.reading.rows import NOT_UTF8, TOO_LARGE, BadFile, BadRow, RawRow, parse_row
from rayft.data.reading.source_file import KINDS, ReadOptions, SourceFile, hub_errors
from rayft.data.reading.text_files import (
    as_text,
    document_records,
    json_records,
    line_records,
    passage_records,
    table_records,
)
from rayft.errors import DataError
from rayft.text import place

CHUNK_BYTES = 2**18
_ROWS_TO_DETECT = 100
_READ_ERRORS = (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError, pa.ArrowException)

_Piece = tuple[RowFormat | None, list[RawRow] | bytes, int, int]  # a chunk's fields of those types


@dataclass(frozen=True)
class Chunk:
    file: int  # the file's number among those that are read together
    name: str
    options: ReadOptions
    row_format: RowFormat | None  # None under a transform, whose rows are each judged on their own
    content: list[RawRow] | bytes  # records, or a table in Arrow's stream format
    first_row: int  # of a table, from 1
    size: int
    progress: float  # how much of the file is read, roughly
    image_folder: ImageFolder

    def rows(self) -> Iterator[tuple[int, dict[str, Any] | BadRow]]:
        if isinstance(self.content, bytes):
            return arrow_rows(pa.ipc.open_stream(self.content).read_all(), self.first_row)
        return ((position, parse_row(row)) for position, row in self.content)

    def transformed(self, row: dict[str, Any] | BadRow) -> Iterator[tuple[dict[str, Any], RowFormat]]:
        """Each row that one of its rows gives, with its format."""
        if isinstance(row, BadRow):
            raise row
        options = self.options
        for one in options.transform.rows(row) if options.transform else [row]:
            if (row_format := self.row_format or options.row_format(one)) is None:
                raise BadRow(f"after the transform, {options.why_nothing_fits(list(one)).rstrip('.')}")
            yield one, row_format


def read_chunks(file: SourceFile, number: int, size: int = CHUNK_BYTES) -> Iterator[Chunk]:
    if file.window and not range(*file.window):
        return
    with _opened(file) as raw:
        done = 0
        for piece in _tables(file, raw, size) if file.kind == "arrow" else _groups(file, raw, size):
            done = done + piece[-1] if file.in_memory else file.size if raw.closed else raw.tell()
            progress = min(done / max(file.size, 1), 1.0)
            yield Chunk(number, file.name, file.options, *piece, progress, file.image_folder)


def count_rows(file: SourceFile) -> int:
    if file.on_hub:
        with hub_errors(file):
            return rows_in(file.on_hub)
    with _opened(file) as raw:
        if file.kind == "arrow":
            return arrow_row_count(file, raw)
        return sum(1 for _ in _records(dataclasses.replace(file, window=(0, sys.maxsize)), raw)[0])


@contextlib.contextmanager
def _opened(file: SourceFile) -> Iterator[BinaryIO]:
    """Every failure to read it gets the file's name."""
    try:
        with io.BytesIO() if file.in_memory else file.open() as raw:
            yield raw
    except BadFile as fault:
        where = place(file.name, fault.position) if fault.position else file.name
        raise DataError(f"{where}: {fault.cause.rstrip('.')}.") from None
    except UnicodeError:
        raise DataError(f"{file.name}: {NOT_UTF8}.") from None
    except _READ_ERRORS as error:
        cause = getattr(error, "strerror", None) or str(error).strip().rstrip(".")
        raise DataError(
            f"{file.name}: cannot read it: {cause}. Check that it is whole, and is what its suffix says."
        ) from None


def _records(file: SourceFile, raw: BinaryIO) -> tuple[Iterator[RawRow], RowFormat | None, list[str]]:
    """The rows, their format if the kind of file decides it, and the names of what lies beside them."""
    if file.in_memory and file.in_memory.records:
        return zip(itertools.count(-1, -1), file.in_memory.records()), None, []
    text, head = as_text(file.unpacked(raw), file.options.encoding)
    if file.kind is None:
        raise BadFile(f"cannot tell what kind of file it is. End its name in {', '.join(KINDS)}")
    if file.kind == "json":
        records, beside = json_records(text, head, file)
        return records, None, beside
    # Excel saves a sheet as "Unicode text" in a .txt file of UTF-16, with tabs between the names.
    is_sheet = file.kind == "lines" and text.encoding == "utf-16" and "\t" in head.partition("\n")[0].strip()
    if file.kind == "table" or is_sheet:
        return table_records(text, head, file.options), None, []
    if file.options.join_text and not file.window and not file.options.transform:
        return passage_records(text), PASSAGES, []
    if file.kind == "document":
        return document_records(text), LINES, []
    if file.options.join_text:
        raise BadFile(
            "with data.join_text a text file is one document, which a slice or a transform cannot take "
            "apart. Save its documents as JSON lines"
        )
    return line_records(text), LINES, []


def _groups(file: SourceFile, raw: BinaryIO, size: int) -> Iterator[_Piece]:
    records, row_format, beside = _records(file, raw)
    for group, total in _grouped(itertools.islice(records, *file.window or (None,)), size):
        if row_format is None and not file.options.transform:
            row_format = _detect_from_rows(file, group)
            row_format = dataclasses.replace(row_format, unused=row_format.unused + beside)
        yield None if file.options.transform else row_format, group, 0, total


def _grouped(records: Iterator[RawRow], size: int) -> Iterator[tuple[list[RawRow], int]]:
    group, total = [], 0
    for position, row in records:
        group.append((position, row))
        total += len(str(row))
        # An overlong row may go on for gigabytes: it is handed over before the rest is skipped.
        if total >= size or (isinstance(row, BadRow) and str(row) == TOO_LARGE):
            yield group, total
            group, total = [], 0
    if group:
        yield group, total


def _detect_from_rows(file: SourceFile, records: list[RawRow]) -> RowFormat:
    first = None
    for position, record in records[:_ROWS_TO_DETECT]:
        if isinstance(row := parse_row(record), dict):
            if row_format := file.options.row_format(row):
                return row_format
            first = first or BadFile(file.options.why_nothing_fits(list(row)), position)
    raise first or BadFile(str(parse_row(records[0][1])), records[0][0])


def _tables(file: SourceFile, raw: BinaryIO, size: int) -> Iterator[_Piece]:
    start, stop = file.window or (0, sys.maxsize)
    seen = 0
    for row_format, batch in arrow_batches(file, raw):
        end = min(stop - seen, len(batch))
        step = max(size * len(batch) // max(batch.nbytes, size), 1)
        for first in range(max(start - seen, 0), end, step):
            table = as_stream(batch[first : min(first + step, end)])
            yield row_format, table, seen + first + 1, len(table)
        seen += len(batch)
        if seen >= stop:
            break
