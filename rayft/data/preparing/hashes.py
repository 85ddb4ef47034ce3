"""What a corpus is known by: its files' content, and the rows that its transforms give.

A file's hash is remembered by its name, size and times, so that it is read only once.
"""

import contextlib
import hashlib
import json
import time

import pyarrow as pa

from rayft.data.preparing.corpus import Corpus, map_files, with_windows
from rayft.data.preparing.executors import SMALL_BYTES, Executor
from rayft.data.preparing.parts import Bundle, each_bundle
from rayft.data.reading.rows import BadRow
from rayft.data.reading.source_file import SourceFile
from rayft.errors import DataError
from rayft.storage.folder import Folder

# A file that changes again within one tick of its file system's clock keeps its times.
_TICK_NS, _COARSE_TICK_NS = 2 * 10**7, 2 * 10**9


def json_hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=vars).encode()).hexdigest()


def transformed_digest(corpus: Corpus, executor: Executor) -> str | None:
    """Calls the corpus's transforms on every row. None if it has none."""
    if not corpus.has_transform:
        return None
    corpus = with_windows(corpus, executor)
    files = [(number, file) for number, file in enumerate(corpus.files) if file.options.transform]
    # A sum does not depend on how the rows were bundled.
    return json_hash(sum(each_bundle(_sum_of_rows, corpus, files, executor)))[:32]


class FileHashes:
    """One note for each source holds those of all its files: an object store charges by the request."""

    def __init__(self, root: Folder, files: list[SourceFile]) -> None:
        self._root, self._files = root, files
        self._notes = {source: self._note(source) for source in {file.options.source for file in files}}
        self._known = [self._remembered(file) for file in files]
        self._unread = [file for file, digest in zip(files, self._known, strict=True) if digest is None]
        self.unread_bytes = sum(max(file.size, 1) for file in self._unread)

    def digest(self, executor: Executor, *, remember: bool) -> str:
        """One digest for the content of all the files."""
        unread = self._unread
        if remember:
            longest = _COARSE_TICK_NS if self.unread_bytes > SMALL_BYTES else _TICK_NS
            waits = (_unsettled_ns(file) for file in unread if file.stamp)
            time.sleep(max((wait for wait in waits if 0 < wait <= longest), default=0) / 1e9)
        lasting = [bool(file.stamp) and _unsettled_ns(file) <= 0 for file in self._files]
        fresh = iter(map_files(_content_hash, unread, executor))
        digests = [digest or next(fresh) for digest in self._known]
        notes: dict[str, dict[str, list[object]]] = {source: {} for source in self._notes}
        for file, digest, lasts in zip(self._files, digests, lasting, strict=True):
            if lasts:
                notes[file.options.source][file.name] = [file.size, *file.stamp, digest]
        for source, note in notes.items():
            if remember and note and note != self._notes[source]:
                with contextlib.suppress(OSError):  # a cache that is only read still serves
                    self._root.write(_note_name(source), json.dumps(note).encode())
        return json_hash(digests)[:32]

    def _note(self, source: str) -> dict[str, list[object]]:
        with contextlib.suppress(OSError, ValueError):
            if isinstance(note := json.loads(self._root.read(_note_name(source))), dict):
                return note
        return {}

    def _remembered(self, file: SourceFile) -> str | None:
        if file.on_hub:
            return file.on_hub.digest
        entry = self._notes[file.options.source].get(file.name)
        return str(entry[-1]) if isinstance(entry, list) and entry[:-1] == [file.size, *file.stamp] else None


def _note_name(source: str) -> str:
    return f"hashes/{json_hash(source)[:32]}.json"


def _unsettled_ns(file: SourceFile) -> int:
    changed = file.stamp[0]
    return changed + (_TICK_NS if changed % 10**9 else _COARSE_TICK_NS) - time.time_ns()


def _sum_of_rows(bundle: Bundle) -> int:
    total = 0
    for chunk in bundle.chunks:
        assert chunk.options.transform
        transform = chunk.options.transform.second_copy()  # tokenizing must find it as it was loaded
        for position, row in chunk.rows():
            try:
                given: object = row if isinstance(row, BadRow) else transform.rows(row)
            except BadRow:  # tokenizing reports it
                given = None
            total += int.from_bytes(hashlib.sha256(ascii((chunk.file, position, given)).encode()).digest())
    return total


def _content_hash(file: SourceFile) -> str:
    digest = hashlib.sha256()
    if file.in_memory and file.in_memory.batches:
        for number, batch in enumerate(file.in_memory.batches()):
            digest.update(b"" if number else batch.schema.serialize())
            digest.update(batch.serialize())
    elif file.in_memory and file.in_memory.records:
        for record in file.in_memory.records():
            digest.update(str(record).encode(errors="surrogatepass") + b"\n")
    else:
        try:
            with file.open() as stream:
                while piece := stream.read(2**22):
                    digest.update(piece)
        except (OSError, pa.ArrowException) as error:
            raise DataError(f"{file.name}: cannot read it: {error}. Check your access to it.") from None
    return digest.hexdigest()
