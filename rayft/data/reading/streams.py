"""From a file's bytes to its lines, whatever the compression, encoding and line ends."""

import bz2
import codecs
import gzip
import io
import lzma
from collections.abc import Iterator
from typing import Any, TextIO

import pyarrow as pa

from rayft.data.reading.rows import MAX_ROW_SIZE, TOO_LARGE, BadRow

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def decompressed(raw: Any) -> Any:
    """The content, judged by its first bytes: names lie. It is `raw` itself if that is not compressed."""
    head = raw.read(10)
    raw.seek(0)
    if head.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=raw)
    if head.startswith(b"BZh") and head[4:] in (b"1AY&SY", b"\x17rE8P\x90"):
        return bz2.BZ2File(raw)
    if head.startswith(b"\xfd7zXZ\x00"):
        return lzma.LZMAFile(raw)
    for magic, codec in ((b"\x28\xb5\x2f\xfd", "zstd"), (b"\x04\x22\x4d\x18", "lz4")):
        if head.startswith(magic):
            return pa.CompressedInputStream(raw, codec)
    return raw


def encoding_of(head: bytes) -> str:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    if len(head) >= 4 and head[1] == head[3] == 0 and head[0] and head[2]:
        return "utf-16-le"
    if len(head) >= 4 and head[0] == head[2] == 0 and head[1] and head[3]:
        return "utf-16-be"
    return "utf-8-sig"


def as_text(content: Any, encoding: str) -> TextIO:
    """Every line ends in \\n. Bytes that do not decode survive as surrogates, to fail in their own row."""
    return io.TextIOWrapper(content, encoding=encoding, errors="surrogateescape")


def numbered_lines(text: TextIO) -> Iterator[tuple[int, str | BadRow]]:
    number = 0
    while line := text.readline(MAX_ROW_SIZE + 1):
        number += 1
        if len(line) > MAX_ROW_SIZE and not line.endswith("\n"):
            yield number, BadRow(TOO_LARGE)
            while line and not line.endswith("\n"):
                line = text.readline(MAX_ROW_SIZE)
        elif line != "\x1a":  # the end-of-file mark of old Windows tools
            yield number, line.lstrip("\ufeff")  # files joined with cat keep a mark each
