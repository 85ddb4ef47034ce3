"""Keeping on the node's disk the weights that were slow to convert or quantize, for the next group.

A file holds one range of one tensor. A group of another size reads the ranges that overlap its own, and makes
only the rest. The folder lasts for one attempt, in which the settings do not change.
"""

import contextlib
import hashlib
import os
import time
import zlib
from collections import defaultdict
from pathlib import Path

import torch

from rayft.config.sections import ModelConfig
from rayft.models.hub import small_files, weight_files
from rayft.storage.node_cache import cache_folder, room_bytes
from rayft.storage.tensors import WeightSource, as_bytes, read_elements, read_header, write_tensors

# Slow is what takes more of a processor's time than reading it back would. Waiting for a disk is not.
_READING_S, _READING_BYTES_PER_S = 0.001, 250e6


def files_stamp(model: ModelConfig) -> str:
    """It changes with the node's copy of the model, so nothing made from a wrong copy outlives its repair."""
    places = [*small_files(model).values(), *(weight_files(model) if model.pretrained else ())]
    # For a model in S3, the small files' folder is named after the versions of all its objects.
    stats = {path: path.stat() for path in places if isinstance(path, Path)}
    return repr([(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats.items()])


def cached(source: WeightSource, model: ModelConfig, name: str | None, ranks_on_node: int) -> WeightSource:
    if name is not None:
        with contextlib.suppress(OSError):
            folder = cache_folder(name)
            return CachedWeights(source, files_stamp(model), folder, room_bytes(folder) // ranks_on_node)
    return source


class CachedWeights(WeightSource):
    """Whatever goes wrong with a file, the weights are made anew."""

    def __init__(self, source: WeightSource, stamp: str, folder: Path, room: int) -> None:
        self.shapes = source.shapes
        self._source, self._stamp, self._folder, self._room = source, stamp, folder, room
        self._ranges: dict[str, list[tuple[int, int]]] = defaultdict(list)
        for file in folder.glob("*.safetensors"):
            key, start, stop = file.stem.split("-")
            self._ranges[key].append((int(start), int(stop)))

    def read(self, name: str, start: int, stop: int) -> torch.Tensor:
        key, pieces, at = hashlib.sha256((self._stamp + name).encode()).hexdigest()[:32], [], start
        for first, end in sorted(self._ranges[key]):
            if max(at, first) < min(end, stop) and (kept := self._load(key, first, end)) is not None:
                if at < first:
                    pieces.append(self._make(name, key, at, first))
                pieces.append(kept[max(at, first) - first : stop - first])
                at = min(end, stop)
        if at < stop or not pieces:
            pieces.append(self._make(name, key, at, stop))
        return pieces[0] if len(pieces) == 1 else torch.cat([piece.cpu() for piece in pieces])

    def _make(self, name: str, key: str, start: int, stop: int) -> torch.Tensor:
        began = time.thread_time()
        made = self._source.read(name, start, stop)
        was_slow = time.thread_time() - began > _READING_S + made.nbytes / _READING_BYTES_PER_S
        if was_slow and 0 < made.nbytes <= self._room:
            self._room -= made.nbytes
            self._store(self._file(key, start, stop), made.cpu().contiguous())
        return made

    def _store(self, file: Path, tensor: torch.Tensor) -> None:
        partial = file.with_suffix(f".{os.getpid()}")
        with contextlib.suppress(OSError):
            try:
                with partial.open("wb") as stream:
                    write_tensors(stream, {"part": tensor}, {"crc": str(zlib.crc32(as_bytes(tensor)))})
                partial.replace(file)
            finally:
                partial.unlink(missing_ok=True)

    def _load(self, key: str, start: int, stop: int) -> torch.Tensor | None:
        with (
            contextlib.suppress(OSError, ValueError, KeyError),
            self._file(key, start, stop).open("rb") as file,
        ):
            header = read_header(file)
            tensor = read_elements(file, header.entries["part"], 0, stop - start)
            if str(zlib.crc32(as_bytes(tensor))) == header.metadata["crc"]:
                return tensor
        return None

    def _file(self, key: str, start: int, stop: int) -> Path:
        return self._folder / f"{key}-{start}-{stop}.safetensors"
