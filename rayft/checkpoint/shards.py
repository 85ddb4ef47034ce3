"""One rank's file of a checkpoint, and reading any range of a parameter back from such files.

A file holds `<parameter>/<kind>` as flat fp32 tensors. Its header has a CRC-32 for each chunk of each
tensor, so a reader verifies what it reads without reading the rest.
"""

import contextlib
import hashlib
import zlib
from collections.abc import Mapping
from typing import BinaryIO

import torch

from rayft.checkpoint.manifest import Manifest, ShardFile
from rayft.errors import DamagedCheckpointError
from rayft.storage.folder import Folder
from rayft.storage.tensor_file import Header, as_bytes, read_elements, read_header, write_tensors
from rayft.storage.weight_source import WeightSource

_CHUNK_ELEMENTS = 1 << 18
_CRC_DIGITS = 8


def write_shard(folder: Folder, name: str, tensors: Mapping[str, torch.Tensor]) -> ShardFile:
    checksums = {key: _checksums(tensor) for key, tensor in tensors.items()}
    with folder.open_write(name) as file:
        header = write_tensors(file, tensors, checksums)
    size = len(header) + sum(tensor.nbytes for tensor in tensors.values())
    return ShardFile(name, size, hashlib.sha256(header).hexdigest())


def _checksums(tensor: torch.Tensor) -> str:
    return "".join(f"{zlib.crc32(as_bytes(chunk)):08x}" for chunk in tensor.split(_CHUNK_ELEMENTS))


class CheckpointReader(WeightSource, contextlib.ExitStack):
    """Opens only the files that hold what is asked for."""

    def __init__(self, folder: Folder, manifest: Manifest) -> None:
        super().__init__()
        self._folder = folder
        self._manifest = manifest
        self.shapes = {name: parameter.shape for name, parameter in manifest.parameters.items()}
        self._open: dict[int, tuple[BinaryIO, Header]] = {}

    def read(self, name: str, start: int, stop: int, kind: str = "value") -> torch.Tensor:
        stride = self._manifest.parameters[name].stride
        at, target = start, torch.empty(stop - start, dtype=torch.float32)
        while at < stop:
            index, offset = divmod(at, stride)
            count = min(stop - at, stride - offset)
            target[at - start : at - start + count].copy_(
                self.verified(index, f"{name}/{kind}", offset, count)
            )
            at += count
        return target

    def verified(self, index: int, key: str, offset: int, count: int) -> torch.Tensor:
        first, last = offset // _CHUNK_ELEMENTS, (offset + count - 1) // _CHUNK_ELEMENTS
        piece = (index, key, offset, count)
        place = f"{self._folder}/{self._manifest.files[index].name}"
        try:
            file, header = self._file(index)
            entry = header.entries[key]
            chunks = read_elements(
                file, entry, first * _CHUNK_ELEMENTS, min((last + 1) * _CHUNK_ELEMENTS, entry.numel)
            )
        except FileNotFoundError:
            raise DamagedCheckpointError(f"{place} is missing", piece) from None
        except ValueError:
            raise DamagedCheckpointError(f"{place} is truncated or altered", piece) from None
        if _checksums(chunks) != header.metadata[key][first * _CRC_DIGITS : (last + 1) * _CRC_DIGITS]:
            raise DamagedCheckpointError(f"{place} is altered: {key} fails its checksum", piece)
        return chunks[offset % _CHUNK_ELEMENTS :][:count]

    def _file(self, index: int) -> tuple[BinaryIO, Header]:
        if index not in self._open:
            shard = self._manifest.files[index]
            file = self.enter_context(self._folder.open_read(shard.name))
            header = read_header(file)
            if hashlib.sha256(header.raw).hexdigest() != shard.header_sha256:
                raise ValueError("the header has changed")
            self._open[index] = file, header
        return self._open[index]
