"""The SHA-256 of files. It is found while a file is written, or else read once and remembered."""

import contextlib
import hashlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, cast

from rayft.errors import RayftError
from rayft.storage.folder import Folder
from rayft.storage.location import open_folder

if TYPE_CHECKING:
    from rayft.storage.s3 import S3Folder

_REMEMBERED_FROM_BYTES = 2**24
_TICK_NS = 2 * 10**9  # a file that changes again within one tick of its disk's clock keeps its times


@dataclass(frozen=True)
class FileHash:
    size: int
    sha256: str

    @staticmethod
    def of(content: bytes) -> "FileHash":
        return FileHash(len(content), hashlib.sha256(content).hexdigest())


def write_hashed(folder: Folder, name: str, write: Callable[[BinaryIO], object]) -> FileHash:
    """Write a file through `write`, which gets a stream that cannot seek."""
    with folder.open_write(name) as file:
        stream = _HashingStream(file)
        write(cast(BinaryIO, stream))
        return FileHash(file.tell(), stream.digest.hexdigest())


class _HashingStream:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self.digest = file, hashlib.sha256()

    def write(self, content: bytes) -> int:
        self.digest.update(content)
        return self._file.write(content)


def hash_cache(storage: str) -> Folder:
    """Return where that storage remembers the hashes of large files."""
    return open_folder(storage) / ".hashes"


def sha256_of(folder: Folder, name: str, cache: Folder) -> str:
    """Hash a file. A large one is read once, and then known by its size and times or its version."""
    size, stamp = stamp_of(folder, name)
    if size < _REMEMBERED_FROM_BYTES or stamp is None:
        return _read_through(folder, name)
    entry = hashlib.sha256(stamp.encode(errors="surrogateescape")).hexdigest()[:32]
    with contextlib.suppress(OSError):
        if len(known := cache.read(entry)) == hashlib.sha256().digest_size:
            return known.hex()
    digest = _read_through(folder, name)
    if stamp_of(folder, name) == (size, stamp):
        with contextlib.suppress(OSError, RayftError):  # a storage that is only read still serves
            cache.write(entry, bytes.fromhex(digest))
    return digest


def stamp_of(folder: Folder, name: str) -> tuple[int, str | None]:
    """Return the file's size, and a text that changes when it does: its place, with its times or ETag."""
    if folder.local_path is None:
        size, etag = cast("S3Folder", folder).size_and_etag(name)
        return size, f"{folder}/{name} {etag}"
    path = Path(folder.local_path, name).resolve()
    stat = path.stat()
    is_settled = abs(time.time_ns() - stat.st_ctime_ns) > _TICK_NS
    return (
        stat.st_size,
        f"{path} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}" if is_settled else None,
    )


def _read_through(folder: Folder, name: str) -> str:
    digest = hashlib.sha256()
    with folder.open_read(name) as file:
        while piece := file.read(2**24):
            digest.update(piece)
    return digest.hexdigest()
