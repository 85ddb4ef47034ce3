"""One file of a source, or rows that only the driver holds."""

import bz2
import contextlib
import gzip
import io
import lzma
import os
import posixpath
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO, cast

import pyarrow as pa

from rayft.batch import ExampleKind
from rayft.config.data import Columns
from rayft.data.reading.hub_files import HubFile
from rayft.data.reading.image_files import ImageFolder, hub_image_folder
from rayft.data.reading.row_format import RowFormat, detect, why_nothing_fits
from rayft.data.reading.rows import BadFile, BadRow
from rayft.data.reading.transforms import Transform
from rayft.errors import DataError
from rayft.storage.location import open_folder
from rayft.text import in_one_line

KINDS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonlines", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv", ".tab"), "table"),
    **dict.fromkeys((".parquet", ".pq", ".arrow", ".feather"), "arrow"),
    **dict.fromkeys((".txt", ".text"), "lines"),
    ".md": "document",
}
_DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".gzip": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda raw: pa.input_stream(raw, "zstd"),
    ".zstd": lambda raw: pa.input_stream(raw, "zstd"),
    ".lz4": lambda raw: pa.input_stream(raw, "lz4"),
}
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save the sheet as CSV UTF-8",
    b"\xd0\xcf\x11\xe0": "an Excel or Word file. Save it as CSV UTF-8 or plain text",
    b"\x1f\x8b": "compressed with gzip. Add .gz to its name",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run git lfs pull",
    b"{\\rtf": "rich text. Save it as plain text",
}
_READ_BYTES = 2**20


class NotAsListed(DataError):
    """The file has changed since the driver listed it, or this node does not see what the driver does."""


@dataclass(frozen=True)
class InMemory:
    """A hub dataset, or data from Python. It has batches or records."""

    image_folder: ImageFolder
    batches: Callable[[], Iterator[pa.RecordBatch]] | None = None
    records: Callable[[], Iterator[str | BadRow]] | None = None  # each row as JSON
    is_lazy: bool = False


@dataclass(frozen=True)
class ReadOptions:
    """What a source's settings say of all its files."""

    source: str  # its path, and for a hub dataset the part that is chosen
    columns: Columns
    encoding: str | None = None
    transform: Transform | None = None
    kind: ExampleKind = "sequences"
    template: bool = True
    as_prompts: bool = False  # rows need no answers, and keep all their columns
    image_folder: str | None = None
    join_text: bool = False  # a text file is one document

    def row_format(self, names: Iterable[str]) -> RowFormat | None:
        """Prompts are found where training would find them, if it could read such rows."""
        found = detect(names, self.columns, self.kind)
        if self.as_prompts and (found is None or found.name == "text"):
            return detect(names, self.columns, "prompts")
        return found

    def why_nothing_fits(self, names: list[str]) -> str:
        return why_nothing_fits(names, self.columns, "prompts" if self.as_prompts else self.kind)


@dataclass(frozen=True)
class SourceFile:
    name: str  # a path, an s3:// or hf:// URI, or what rows in memory are called
    size: int
    stamp: tuple[int, ...]  # changes with the content, and begins with the time of that in ns. Or empty
    options: ReadOptions
    in_memory: InMemory | None = None
    window: tuple[int, int] | None = None  # the rows that a slice takes
    share: float = 1.0  # of its rows, which those are
    on_hub: HubFile | None = None

    @property
    def suffix(self) -> str:
        return suffix_of(self.name)

    @property
    def kind(self) -> str | None:
        if self.in_memory:
            return "arrow" if self.in_memory.batches else "json"
        return KINDS.get(self.suffix)

    @property
    def is_parquet(self) -> bool:
        return self.suffix in (".parquet", ".pq")

    @property
    def image_folder(self) -> ImageFolder:
        if self.in_memory:
            own = self.in_memory.image_folder
        elif self.on_hub:
            own = hub_image_folder()
        elif self.name.startswith("s3://"):
            own = ImageFolder(posixpath.dirname(self.name), ("/".join(self.name.split("/")[:3]),))
        else:
            own = ImageFolder(posixpath.dirname(posixpath.abspath(self.name)))
        given = self.options.image_folder
        return ImageFolder(given, own.bounds and (given, *own.bounds)) if given else own

    @property
    def is_at_hand(self) -> bool:
        """Whether its first rows can be had without working out or downloading all of them."""
        return not (self.on_hub or (self.in_memory and self.in_memory.is_lazy))

    def open(self) -> BinaryIO:
        if self.name.startswith("s3://"):
            prefix, _, name = self.name.rpartition("/")
            file: Any = open_folder(prefix).open_read(name)
        elif self.on_hub:
            with hub_errors(self):
                file = io.FileIO(self.on_hub.downloaded())
        else:
            file = io.FileIO(self.name)
        if self.size > _READ_BYTES:
            return cast(BinaryIO, io.BufferedReader(file, _READ_BYTES))
        with file:
            return io.BytesIO(file.read())

    def unpacked(self, raw: BinaryIO) -> Any:
        decompressor = _DECOMPRESSORS.get(f".{self.name.lower().rpartition('.')[2]}")
        return decompressor(raw) if decompressor else raw

    def check_as_listed(self) -> None:
        if self.in_memory or self.on_hub:  # a commit does not change
            return
        try:
            if self._is_as_listed():
                return
        except OSError as error:
            cause = error.strerror or str(error).strip().rstrip(".")
            raise NotAsListed(
                f"{self.name}: cannot read it: {cause}. Check that it is there, and your access to it."
            ) from None
        raise NotAsListed(f"{self.name} changed while it was being read. Run again once it is complete.")

    def _is_as_listed(self) -> bool:
        if not self.name.startswith("s3://"):
            return local_state(os.stat(self.name)) == (self.size, self.stamp)  # noqa: PTH116 - quicker
        info = s3_filesystem(self.name).get_file_info(self.name.removeprefix("s3://"))
        if not info.is_file:
            raise FileNotFoundError("there is no such object")
        size, (time,) = s3_state(info)
        # A listing may give milliseconds, but an object's own header has whole seconds.
        return size == self.size and time // 10**9 == self.stamp[0] // 10**9


@contextlib.contextmanager
def hub_errors(file: SourceFile) -> Iterator[None]:
    """If a node lacks the network or the token, the driver may have them."""
    try:
        yield
    except Exception as error:
        raise NotAsListed(
            f"{file.name}: cannot download it: {in_one_line(error)}\n"
            "Check the network, HF_TOKEN and the free space in HF_HOME, and run the same command again."
        ) from None


def refuse_other_files(start: bytes) -> None:
    for magic, what in _NOT_TEXT.items():
        if start.startswith(magic):
            raise BadFile(f"it is {what}")


def local_state(stat: Any) -> tuple[int, tuple[int, ...]]:
    return stat.st_size, (stat.st_ctime_ns, stat.st_mtime_ns)


def s3_state(info: Any) -> tuple[int, tuple[int, ...]]:
    return info.size, (info.mtime_ns or 0,)


def s3_filesystem(uri: str) -> Any:
    from rayft.storage.s3 import S3Folder

    return S3Folder(uri).arrow_filesystem()


def suffix_of(name: str) -> str:
    stem, _, last = name.lower().rpartition("/")[2].rpartition(".")
    if f".{last}" in _DECOMPRESSORS:
        stem, _, last = stem.rpartition(".")
    return f".{last}" if stem and last else ""
