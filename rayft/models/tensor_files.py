"""The tensors in some safetensors files, by the names in those files."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import torch

from rayft.errors import ModelError
from rayft.storage.folder import Folder
from rayft.storage.local import LocalFolder
from rayft.storage.tensor_file import TensorEntry, as_bytes, read_elements, read_header
from rayft.storage.weight_source import WeightSource

_SAMPLED_ELEMENTS = 4096


class TensorFiles(WeightSource):
    def __init__(self, files: Iterable[Path | tuple[Folder, str]]) -> None:
        self._places: dict[str, tuple[Folder, str]] = {}
        self.entries: dict[str, TensorEntry] = {}
        for file in files:
            folder, name = (LocalFolder(file.parent), file.name) if isinstance(file, Path) else file
            try:
                with folder.open_read(name) as stream:
                    header = read_header(stream)
                    if stream.seek(0, 2) < header.file_size:
                        raise ValueError("it ends early")
            except ValueError as error:
                raise ModelError(
                    f"Cannot read {folder}/{name}: {error}. Download or save it again."
                ) from None
            self.entries |= header.entries
            self._places |= dict.fromkeys(header.entries, (folder, name))
        self.shapes = {key: entry.shape for key, entry in self.entries.items()}

    def read(self, name: str, start: int, stop: int) -> torch.Tensor:
        folder, file = self._places[name]
        with folder.open_read(file) as stream:
            return read_elements(stream, self.entries[name], start, stop)

    def fingerprint(self) -> str:
        """A hash of every tensor's name, shape, start and end: it tells models apart without reading all."""
        digest = hashlib.sha256()
        for key, entry in sorted(self.entries.items()):
            digest.update(f"{key}{entry.shape}{entry.dtype}".encode())
            count = min(_SAMPLED_ELEMENTS, entry.numel)
            for start in (0, entry.numel - count):
                digest.update(as_bytes(self.read(key, start, start + count)))
        return digest.hexdigest()[:16]
