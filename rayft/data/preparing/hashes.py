"""The hash of each file's content, remembered by its name, size and times so that it is read only once."""

import contextlib
import hashlib
import json
import time

import pyarrow as pa

from rayft.data.preparing.corpus import surveyed
from rayft.data.preparing.workers import SMALL_BYTES, Here
from rayft.data.reading.source_file import SourceFile
from rayft.errors import DataError
from rayft.storage.folder import Folder

# A file that changes again within one tick of its file system's clock keeps its times.
_TICK_NS, _COARSE_TICK_NS = 2 * 10**7, 2 * 10**9
_NOTED_ALONE_FROM_BYTES = 2**28  # by the first release


def json_hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


class Hashes:
    """One note for each source holds those of all its files: an object store charges by the request."""

    def __init__(self, root: Folder, files: list[SourceFile]) -> None:
        self._root, self._files = root, files
        self._notes = {source: self._note(source) for source in {file.reading.source for file in files}}
        self.known = [self._remembered(file) for file in files]

    @property
    def unread(self) -> list[SourceFile]:
        return [file for file, digest in zip(self._files, self.known, strict=True) if digest is None]

    def complete(self, workers: Here, *, remember: bool) -> list[str]:
        unread = self.unread
        if remember:
            longest = _COARSE_TICK_NS if sum(file.size for file in unread) > SMALL_BYTES else _TICK_NS
            waits = (_unsettled_ns(file) for file in unread if file.stamp)
            time.sleep(max((wait for wait in waits if 0 < wait <= longest), default=0) / 1e9)
        lasting = [bool(file.stamp) and _unsettled_ns(file) <= 0 for file in self._files]
        fresh = iter(surveyed(_content_hash, unread, workers))
        digests = [digest or next(fresh) for digest in self.known]
        notes: dict[str, dict[str, list[object]]] = {source: {} for source in self._notes}
        for file, digest, lasts in zip(self._files, digests, lasting, strict=True):
            if lasts:
                notes[file.reading.source][file.name] = [file.size, *file.stamp, digest]
        for source, note in notes.items():
            if remember and note and note != self._notes[source]:
                with contextlib.suppress(OSError):  # a cache that is only read still serves
                    self._root.write(_note_name(source), json.dumps(note).encode())
        return digests

    def _note(self, source: str) -> dict[str, list[object]]:
        with contextlib.suppress(OSError, ValueError):
            if isinstance(note := json.loads(self._root.read(_note_name(source))), dict):
                return note
        return {}

    def _remembered(self, file: SourceFile) -> str | None:
        entry = self._notes[file.reading.source].get(file.name)
        if isinstance(entry, list) and entry[:-1] == [file.size, *file.stamp]:
            return str(entry[-1])
        if not file.held and file.size >= _NOTED_ALONE_FROM_BYTES:
            with contextlib.suppress(OSError):
                return self._root.read(f"hashes/{json_hash([file.name, file.size, file.stamp])}").hex()
        return None


def _note_name(source: str) -> str:
    return f"hashes/{json_hash(source)[:32]}.json"


def _unsettled_ns(file: SourceFile) -> int:
    changed = file.stamp[0]
    return changed + (_TICK_NS if changed % 10**9 else _COARSE_TICK_NS) - time.time_ns()


def _content_hash(file: SourceFile) -> str:
    digest = hashlib.sha256()
    if file.held and file.held.batches:
        for number, batch in enumerate(file.held.batches()):
            digest.update(b"" if number else batch.schema.serialize())
            digest.update(batch.serialize())
    elif file.held and file.held.records:
        for record in file.held.records():
            digest.update(str(record).encode(errors="surrogatepass") + b"\n")
    else:
        try:
            with file.open() as stream:
                while piece := stream.read(2**22):
                    digest.update(piece)
        except (OSError, pa.ArrowException) as error:
            raise DataError(f"{file.name}: cannot read it: {error}. Check your access to it.") from None
    return digest.hexdigest()
