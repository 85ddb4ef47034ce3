"""A file of any kind as chunks of rows, which can be parsed and tokenized anywhere."""

import contextlib
import dataclasses
import itertools
import lzma
import shutil
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from rayft.data.reading import text_files
from rayft.data.reading.arrow_files import BATCH_ROWS, arrow_batches, arrow_rows, check_types
from rayft.data.reading.json_files import json_records
from rayft.data.reading.row_format import LINES, PASSAGES, RowFormat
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
from rayft.data.reading.source_file import KINDS, Held, Reading, SourceFile
from rayft.data.reading.streams import as_text, decompressed, encoding_of
from rayft.errors import DataError

CHUNK_BYTES = 2**18
_HEAD_BYTES = 2**16
_ROWS_TO_DETECT = 100
_FOREIGN = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save the sheet as CSV UTF-8",
    b"\xd0\xcf\x11\xe0": "an Excel or Word file. Save it as CSV UTF-8 or plain text",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run git lfs pull",
    b"{\\rtf": "rich text. Save it as plain text",
}
_READ_ERRORS = (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError, pa.ArrowException)


_Row = tuple[int, dict[str, Any] | BadRow]  # and its position


@dataclass(frozen=True)
class Chunk:
    file: int  # the file's number among those that are read together
    name: str
    reading: Reading
    row_format: RowFormat | None  # None under a transform, whose rows are each judged on their own
    content: list[RawRow] | bytes  # records, or a table in Arrow's stream format
    first_row: int  # of a table, from 1
    progress: float  # how much of the file is read, roughly

    @property
    def size(self) -> int:
        return len(self.content) if isinstance(self.content, bytes) else sum(map(_size, self.content))

    def rows(self) -> Iterator[_Row]:
        if isinstance(self.content, bytes):
            return arrow_rows(pa.ipc.open_stream(self.content).read_all(), self.first_row)
        return map(_parsed, self.content)


@dataclass(frozen=True)
class _Content:
    """An open file's rows, of one kind or the other."""

    progress: Callable[[], float]
    records: Iterator[RawRow] | None = None
    batches: Iterator[pa.RecordBatch] | None = None
    row_format: RowFormat | None = None  # where the kind of file decides it
    beside: list[str] = dataclasses.field(default_factory=list)


def read_chunks(file: SourceFile, number: int, join_text: bool, size: int = CHUNK_BYTES) -> Iterator[Chunk]:
    with _opened(file, join_text) as content:
        chunks = _record_chunks if content.records else _arrow_chunks
        for row_format, rows, first_row in chunks(file, content, size):
            yield Chunk(number, file.name, file.reading, row_format, rows, first_row, content.progress())


def count_rows(file: SourceFile, join_text: bool) -> int:
    with _opened(dataclasses.replace(file, window=(0, sys.maxsize)), join_text) as content:
        return sum(1 for _ in content.records or ()) + sum(map(len, content.batches or ()))


@contextlib.contextmanager
def _opened(file: SourceFile, join_text: bool) -> Iterator[_Content]:
    try:
        if file.held:
            yield _held_content(file, file.held)
            return
        with contextlib.ExitStack() as stack:
            raw = stack.enter_context(file.open())
            head = decompressed(raw).read(_HEAD_BYTES)
            if raw.closed:  # by Arrow's decompressor
                raw = stack.enter_context(file.open())
            raw.seek(0)
            yield _file_content(file, raw, head, join_text, stack)
    except UnicodeError:
        raise DataError(f"{file.name}: {NOT_UTF8}.") from None
    except _READ_ERRORS as error:
        cause = getattr(error, "strerror", None) or str(error).strip().rstrip(".")
        raise DataError(
            f"{file.name}: cannot read it: {cause}. Check that it is whole and readable."
        ) from None


def _held_content(file: SourceFile, held: Held) -> _Content:
    done = 0

    def counted(items: Iterator[Any], size: Callable[[Any], int]) -> Iterator[Any]:
        nonlocal done
        for item in items:
            done += size(item)
            yield item

    def progress() -> float:
        return min(done / max(file.size, 1), 1.0)

    if held.batches:
        return _Content(progress, batches=counted(_small(held.batches()), lambda batch: batch.nbytes))
    assert held.records
    return _Content(
        progress, zip(itertools.count(-1, -1), counted(held.records(), lambda row: len(str(row))))
    )


def _file_content(
    file: SourceFile, raw: Any, head: bytes, join_text: bool, stack: contextlib.ExitStack
) -> _Content:
    def progress() -> float:
        return 1.0 if raw.closed else raw.tell() / max(file.size, 1)

    for magic, what in _FOREIGN.items():
        if head.startswith(magic):
            raise DataError(f"{file.name}: it is {what}.")
    content = decompressed(raw)
    if head.startswith((b"PAR1\x15", b"ARROW1\0", b"\xff\xff\xff\xff")) or KINDS.get(file.suffix) == "arrow":
        if content is not raw:  # these formats are read from their end
            spool = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115 - the stack closes it
            shutil.copyfileobj(content, spool)
            spool.seek(0)
            content = spool
        return _Content(progress, batches=_small(arrow_batches(content, head, file.suffix)))
    encoding, beside = file.reading.encoding or encoding_of(head), list[str]()
    start = head.decode(encoding, errors="replace").replace("\r\n", "\n").replace("\r", "\n")
    records, row_format = _records(file, as_text(content, encoding), start, join_text, beside)
    return _Content(progress, records, None, row_format, beside)


def _records(
    file: SourceFile, text: Any, head: str, join_text: bool, beside: list[str]
) -> tuple[Iterator[RawRow], RowFormat | None]:
    def fits(names: list[str]) -> bool:
        return file.reading.row_format(names) is not None

    kind, start = KINDS.get(file.suffix), head.lstrip("\ufeff \t\n")
    if kind == "json" or (kind is None and start.startswith(("{", "["))) or start.startswith(('{"', '[{"')):
        return json_records(text, head.lstrip("\ufeff"), file, fits, beside), None
    header = text_files.find_header(head, fits)
    # Excel's "Unicode text" is a table in a .txt file.
    if header and (kind == "table" or (header.fits and header.line == 1 and _is_table(header, kind))):
        if not header.fits and not file.reading.transform:
            cause = NOT_UTF8 + "." if "\0" in head else file.reading.why_nothing_fits(header.names)
            raise DataError(f"{place(file.name, header.line)}: {cause}")
        return text_files.table_records(text, header, file.name), None
    if kind is None and start:
        raise DataError(
            f"{file.name}: cannot tell what kind of file it is. End its name in {', '.join(KINDS)}."
        )
    if join_text and (file.window or file.reading.transform):
        raise DataError(
            f"{file.name}: with data.join_text a text file is one document, which a slice or a transform "
            "cannot take apart. Save its documents as JSON lines."
        )
    if join_text:
        return text_files.passage_records(text), PASSAGES
    return text_files.line_records(text), LINES


def _is_table(header: text_files.Header, kind: str | None) -> bool:
    return kind is None or (
        len(header.names) > 1 and (header.delimiter == "\t" or "text" not in header.names)
    )


def _record_chunks(
    file: SourceFile, content: _Content, size: int
) -> Iterator[tuple[RowFormat | None, list[RawRow] | bytes, int]]:
    records, row_format = itertools.islice(content.records or (), *file.window or (None,)), content.row_format
    while group := list(_up_to(records, size)):
        if row_format is None and not file.reading.transform:
            row_format = _detect_from_rows(file, group)
            if content.beside:
                row_format = dataclasses.replace(row_format, unused=row_format.unused + content.beside)
        yield None if file.reading.transform else row_format, group, 0


def _up_to(records: Iterator[RawRow], size: int) -> Iterator[RawRow]:
    for record in records:
        yield record
        size -= _size(record)
        # An overlong row may go on for gigabytes: it is handed over before the rest is skipped.
        if size <= 0 or (isinstance(record[1], BadRow) and str(record[1]) == TOO_LARGE):
            return


def _size(record: RawRow) -> int:
    return len(str(record[1]))


def _parsed(record: RawRow) -> _Row:
    position, text = record
    if isinstance(text, BadRow):
        return position, text
    try:
        text.encode()  # bytes that did not decode have become surrogates
        row = BadRow(TOO_LARGE) if len(text) > MAX_ROW_SIZE else parse_json(text)
    except UnicodeError:
        row = BadRow(NOT_UTF8)
    except BadRow as fault:
        row = fault
    if not isinstance(row, dict | BadRow):
        row = BadRow(f'it is {shown(row)}, not a JSON object. Write each row as {{"column": ...}}')
    return position, row


def _detect_from_rows(file: SourceFile, records: list[RawRow]) -> RowFormat:
    first = None
    for position, row in map(_parsed, records[:_ROWS_TO_DETECT]):
        if isinstance(row, dict):
            if row_format := file.reading.row_format(row):
                return row_format
            first = first or (position, row)
    if first is None:
        raise DataError(f"{place(file.name, records[0][0])}: {_parsed(records[0])[1]}.")
    raise DataError(f"{place(file.name, first[0])}: {file.reading.why_nothing_fits(list(first[1]))}")


def _small(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    return (batch.slice(start, BATCH_ROWS) for batch in batches for start in range(0, len(batch), BATCH_ROWS))


def _arrow_chunks(
    file: SourceFile, content: _Content, size: int
) -> Iterator[tuple[RowFormat | None, list[RawRow] | bytes, int]]:
    start, stop = file.window or (0, sys.maxsize)
    group: list[pa.RecordBatch] = []
    row_format, seen, total, row = None, 0, 0, start + 1
    for whole in content.batches or ():
        batch = whole[max(start - seen, 0) : min(stop - seen, len(whole))]
        seen += len(whole)
        if len(batch):
            names = batch.schema.names
            if not file.reading.transform:
                if (row_format := row_format or file.reading.row_format(names)) is None:
                    raise DataError(f"{file.name}: {file.reading.why_nothing_fits(names)}")
                batch = batch.select([i for i, name in enumerate(names) if name not in row_format.unused])
            if not group:
                check_types(batch.schema, file.name)
            group.append(batch)
            total += batch.nbytes
        if total >= size:
            yield row_format, _as_stream(group), row
            group, total, row = [], 0, row + sum(map(len, group))
        if seen >= stop:
            break
    if group:
        yield row_format, _as_stream(group), row


def _as_stream(batches: list[pa.RecordBatch]) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batches[0].schema) as writer:
        for batch in batches:
            writer.write_batch(batch)
    return sink.getvalue().to_pybytes()
