"""A remote file as a seekable stream."""

import io
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO, cast

_READ_AHEAD_BYTES = 64 << 10
_RANGE_BYTES = 8 << 20
_RANGES_AT_ONCE = 8  # S3 limits each connection, not the machine


def read_in_ranges(size: int, fetch: Callable[[int, int], bytes]) -> BinaryIO:
    """`fetch` takes a count of bytes and an offset."""
    return cast(BinaryIO, io.BufferedReader(_RangeReader(size, fetch), _READ_AHEAD_BYTES))


class _RangeReader(io.RawIOBase):
    """A seekable file that is read by ranged requests, side by side where the read is long."""

    def __init__(self, size: int, fetch: Callable[[int, int], bytes]) -> None:
        self._size = size
        self._fetch = fetch
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}[whence]
        if position < 0:
            raise OSError(f"Cannot seek to {position}, before the start of the file.")
        self._position = position
        return position

    def readall(self) -> bytes:
        return self._next(self._size)

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer)[: max(self._size - self._position, 0)]
        if len(target) <= _RANGE_BYTES:
            content = self._next(len(target))
            target[: len(content)] = content
            return len(content)

        def fill(offset: int) -> None:
            part = target[offset : offset + _RANGE_BYTES]
            content = self._fetch(len(part), self._position + offset)
            if len(content) < len(part):
                raise OSError("The object was replaced by a shorter one while it was read.")
            part[:] = content

        with ThreadPoolExecutor(_RANGES_AT_ONCE) as threads:
            list(threads.map(fill, range(0, len(target), _RANGE_BYTES)))
        self._position += len(target)
        return len(target)

    def _next(self, count: int) -> bytes:
        count = min(count, self._size - self._position)
        content = self._fetch(count, self._position) if count > 0 else b""
        self._position += len(content)
        return content
