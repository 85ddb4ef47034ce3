"""One rank's file of a checkpoint, and reading any range of a parameter back from such files.

A file holds `<parameter>/<kind>` as flat fp32 tensors. Its header has a CRC-32 for each chunk of each
tensor, so a reader verifies what it reads without reading the rest.
"""

import contextlib
import hashlib
import math
import threading
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import BinaryIO

import torch

from rayft.checkpoint.manifest import CheckpointManifest, ShardFile
from rayft.errors import DamagedCheckpointError
from rayft.storage.folder import Folder
from rayft.storage.tensors import (
    Header,
    TensorEntry,
    WeightSource,
    as_bytes,
    read_elements,
    read_header,
    write_tensors,
)

_CHUNK_ELEMENTS = 1 << 18
_CRC_DIGITS = 8
_READERS = 8
_ELEMENTS_IN_ONE_READ = 1 << 22


def write_shard(folder: Folder, name: str, tensors: Mapping[str, torch.Tensor]) -> ShardFile:
    checksums = {key: _checksums(tensor) for key, tensor in tensors.items()}
    with folder.open_write(name) as file:
        header = write_tensors(file, tensors, checksums)
    size = len(header) + sum(tensor.nbytes for tensor in tensors.values())
    return ShardFile(name, size, hashlib.sha256(header).hexdigest())


def _checksums(tensor: torch.Tensor) -> str:
    content, size = as_bytes(tensor), _CHUNK_ELEMENTS * tensor.itemsize
    return "".join(f"{zlib.crc32(content[at : at + size]):08x}" for at in range(0, len(content) or 1, size))


@dataclass(frozen=True)
class _ShardRange:
    """The elements of one file's tensor that belong in `target`."""

    index: int
    key: str
    offset: int
    target: torch.Tensor

    def span(self, header: Header) -> range:
        """Return where its chunks lie, in elements from the start of the file."""
        entry = header.entries[self.key]
        start = self.offset - self.offset % _CHUNK_ELEMENTS
        stop = min(
            math.ceil((self.offset + len(self.target)) / _CHUNK_ELEMENTS) * _CHUNK_ELEMENTS, entry.numel
        )
        before = entry.offset // torch.float32.itemsize
        return range(before + start, before + stop)


class CheckpointReader(WeightSource, contextlib.ExitStack):
    """Reads a checkpoint's tensors, and opens only the files that hold what is asked for."""

    def __init__(self, folder: Folder, manifest: CheckpointManifest) -> None:
        super().__init__()
        self._folder = folder
        self._manifest = manifest
        self.shapes = {name: parameter.shape for name, parameter in manifest.parameters.items()}
        self._open: dict[tuple[int, int], BinaryIO] = {}  # by thread and file
        self._headers: dict[int, Header] = {}
        self._header_locks = [threading.Lock() for _ in manifest.files]

    def fill(self, targets: Iterable[tuple[str, str, int, torch.Tensor]]) -> None:
        """Read into flat tensors, several at a time. Each comes after its name, kind and first element."""
        by_file = defaultdict(list)
        for name, kind, start, target in targets:
            for at in range(0, len(target), _ELEMENTS_IN_ONE_READ):
                for part in self._parts(name, kind, start + at, target[at : at + _ELEMENTS_IN_ONE_READ]):
                    by_file[part.index].append(part)
        readers = ThreadPoolExecutor(_READERS, "checkpoint")
        try:
            runs = [run for of_file in readers.map(self._neighbours, by_file.values()) for run in of_file]
            list(readers.map(self._read_together, runs))
        finally:
            readers.shutdown(cancel_futures=True)

    def read(self, name: str, start: int, stop: int, kind: str = "value") -> torch.Tensor:
        target = torch.empty(stop - start, dtype=torch.float32)
        for part in self._parts(name, kind, start, target):
            self._read_together([part])
        return target

    def verify(self, index: int, key: str, offset: int, count: int) -> None:
        self._read_together([_ShardRange(index, key, offset, torch.empty(count, dtype=torch.float32))])

    def _parts(self, name: str, kind: str, start: int, target: torch.Tensor) -> Iterator[_ShardRange]:
        stride, at = self._manifest.parameters[name].stride, 0
        while at < len(target):
            index, offset = divmod(start + at, stride)
            yield _ShardRange(index, f"{name}/{kind}", offset, target[at : at + stride - offset])
            at += stride - offset

    def _neighbours(self, parts: list[_ShardRange]) -> list[list[_ShardRange]]:
        """Group one file's parts into reads. Adapters have thousands, and in S3 each read is a round trip."""
        with self._blaming(parts[0]):
            header = self._file(parts[0].index)[1]
        runs: list[list[_ShardRange]] = []
        begin = end = 0
        for span, part in sorted(((part.span(header), part) for part in parts), key=lambda one: one[0].start):
            if not runs or span.start - end > _CHUNK_ELEMENTS or span.stop - begin > _ELEMENTS_IN_ONE_READ:
                runs.append([])
                begin = span.start
            runs[-1].append(part)
            end = span.stop
        return runs

    def _read_together(self, parts: list[_ShardRange]) -> None:
        with self._blaming(parts[-1]):
            file, header = self._file(parts[0].index)
            spans = [part.span(header) for part in parts]
            begin, end = spans[0].start, max(span.stop for span in spans)
            values = read_elements(file, TensorEntry(torch.float32, (end,), 0), begin, end)
        for part, span in zip(parts, spans, strict=True):
            chunks = values[span.start - begin : span.stop - begin]
            first, skipped = divmod(part.offset, _CHUNK_ELEMENTS)
            if not header.metadata[part.key].startswith(_checksums(chunks), first * _CRC_DIGITS):
                raise self._damage(part, f"is altered: {part.key} fails its checksum")
            part.target.copy_(chunks[skipped : skipped + len(part.target)])

    @contextlib.contextmanager
    def _blaming(self, part: _ShardRange) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise self._damage(part, "is missing") from None
        except ValueError:
            raise self._damage(part, "is truncated or altered") from None

    def _damage(self, part: _ShardRange, fault: str) -> DamagedCheckpointError:
        piece = part.index, part.key, part.offset, len(part.target)
        return DamagedCheckpointError(
            f"{self._folder}/{self._manifest.files[part.index].name} {fault}", piece
        )

    def _file(self, index: int) -> tuple[BinaryIO, Header]:
        shard, key = self._manifest.files[index], (threading.get_ident(), index)
        if key not in self._open:
            self._open[key] = self.enter_context(self._folder.open_read(shard.name))
        with self._header_locks[index]:
            if index not in self._headers:
                self._open[key].seek(0)
                header = read_header(self._open[key])
                if hashlib.sha256(header.raw).hexdigest() != shard.header_sha256:
                    raise ValueError("the header has changed")
                self._headers[index] = header
        return self._open[key], self._headers[index]
