"""The stored form of tokenized examples.

Shard N is three files. `N.tokens` holds each example's ids and then its labels, as little-endian int32.
`N.index` holds, for each block of rows, the block's byte offset in `N.tokens`, an entry for each row, and a
checksum. Blocks have a fixed size, so any row is two range reads away, and both reads are verified.
`N.prompts` has a number for each row's prompt. Training does not need it.
An example's images follow its labels as their hashes. Each is a file of its own, named for its hash.
"""

import contextlib
import hashlib
import itertools
import struct
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from rayft.batch import Example, Image
from rayft.data.store.examples import (
    ENTRY,
    PROMPT,
    TOKEN,
    Examples,
    as_example,
    checksum,
    image_name,
    sizes,
    with_images,
)
from rayft.data.store.order import BLOCK_ROWS, WINDOW_BLOCKS
from rayft.data.store.prepared import ShardSet
from rayft.errors import DataError
from rayft.framing import Framing
from rayft.images import content_of
from rayft.storage.folder import Folder
from rayft.storage.location import open_folder

MANIFEST = "manifest.json"
SHARD_BLOCKS = 256
SHARD_ROWS = SHARD_BLOCKS * BLOCK_ROWS
_NUMBER = struct.Struct("<Q")
_BLOCK_BYTES = BLOCK_ROWS * ENTRY.itemsize + 2 * _NUMBER.size
# In an object store a request costs about as much as this many bytes, so nearer ranges are read as one.
_REMOTE_GAP_BYTES = 2**18
_REMOTE_READERS = 16

_Range = tuple[str, int, int]  # a file, an offset and a size


@dataclass(frozen=True)
class Written:
    examples: int
    tokens: int
    longest: int
    digest: str
    shard_bytes: list[int]


def _name(shard: int, kind: str) -> str:
    return f"{shard:06d}.{kind}"


def _block_checksum(block: int, content: bytes) -> bytes:
    return _NUMBER.pack(checksum(_NUMBER.pack(block) + content))


def expected_files(written: Written) -> Iterator[tuple[str, int]]:
    for shard, size in enumerate(written.shard_bytes):
        rows = min(SHARD_ROWS, written.examples - shard * SHARD_ROWS)
        yield _name(shard, "tokens"), size
        yield _name(shard, "index"), rows * ENTRY.itemsize + -(-rows // BLOCK_ROWS) * 2 * _NUMBER.size


@dataclass(frozen=True)
class Shard:
    examples: int
    tokens: int
    longest: int
    size: int  # of its tokens, in bytes


def write_shard(folder: Folder, number: int, batches: Iterable[Examples], framing: Framing) -> Shard:
    """The same examples give the same bytes however they arrive, so two writers of one cache do no harm."""
    indexes, prompts, tokens, longest = [], [], 0, 0
    with folder.open_write(_name(number, "tokens")) as file:
        for examples in batches:
            file.write(examples.tokens.tobytes())
            indexes.append(examples.entries)
            prompts.append(examples.prompts.tobytes())
            count, length = examples.measured(framing)
            tokens, longest = tokens + count, max(longest, length)
    entries, offset, blocks = np.concatenate(indexes), 0, []
    for block, start in enumerate(range(0, len(entries), BLOCK_ROWS), number * SHARD_BLOCKS):
        rows = entries[start : start + BLOCK_ROWS]
        content = _NUMBER.pack(offset) + rows.tobytes()
        blocks.append(content + _block_checksum(block, content))
        offset += int(sizes(rows).sum()) * TOKEN.itemsize
    folder.write(_name(number, "index"), b"".join(blocks))
    folder.write(_name(number, "prompts"), b"".join(prompts))
    return Shard(len(entries), tokens, longest, offset)


def write_image(root: Folder, image: Image) -> None:
    if not root.exists(name := image_name(image.digest)):
        root.write(name, content_of(image))


def read_prompts(sets: Iterable[ShardSet]) -> Iterator[np.ndarray]:
    """Yields the examples' prompts, a shard at a time."""
    for shards in sets:
        for number in range(-(-shards.examples // SHARD_ROWS)):
            content = (open_folder(shards.cache) / shards.name).read(_name(number, "prompts"))
            yield np.frombuffer(content, PROMPT, len(content) // PROMPT.itemsize)


def written_set(cache: Folder, name: str, shards: Sequence[Shard]) -> Written:
    """Describes a set of shards once all are there, since its digest runs through their indexes in order."""
    examples, tokens = sum(shard.examples for shard in shards), sum(shard.tokens for shard in shards)
    digest = hashlib.sha256()
    for entries in ShardReader(ShardSet(cache.uri, name, examples, tokens, ())).indexes():
        for field in ("inputs", "labels", "checksum"):
            digest.update(entries[field].tobytes())
    longest = max((shard.longest for shard in shards), default=0)
    return Written(examples, tokens, longest, digest.hexdigest(), [shard.size for shard in shards])


@dataclass(frozen=True)
class IndexEntry:
    row: int
    offset: int
    inputs: int
    labels: int
    checksum: int
    file: int
    position: int


class ShardReader:
    def __init__(self, shards: ShardSet) -> None:
        self._shards = shards
        self._folder = open_folder(shards.cache) / shards.name
        self._blocks: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def entries(self, rows: Sequence[int]) -> list[IndexEntry]:
        needed = {row // BLOCK_ROWS for row in rows}
        if len(self._blocks.keys() | needed) > 2 * WINDOW_BLOCKS:
            self._blocks = {block: index for block, index in self._blocks.items() if block in needed}
        self._blocks.update(self._read_blocks(sorted(needed - self._blocks.keys())))
        found = []
        for row in rows:
            entries, offsets = self._blocks[row // BLOCK_ROWS]
            found.append(IndexEntry(row, int(offsets[row % BLOCK_ROWS]), *entries[row % BLOCK_ROWS].item()))
        return found

    def examples(self, entries: Sequence[IndexEntry]) -> list[Example]:
        ranges = [
            (
                _name(entry.row // SHARD_ROWS, "tokens"),
                entry.offset,
                (entry.inputs + entry.labels) * TOKEN.itemsize,
            )
            for entry in entries
        ]
        examples = []
        for entry, content, (name, _, _) in zip(entries, self._read(ranges), ranges, strict=True):
            if checksum(content) != entry.checksum:
                raise self._damaged(f"{self._folder}/{name}")
            place = self._shards.place(entry.file, entry.position)
            stored = np.frombuffer(content, TOKEN)
            examples.append(as_example(stored, entry.inputs, place, self._shards.title, self._shards.root))
        return examples

    def in_order(self) -> Iterator[tuple[Example, str]]:
        """Every example, with its file and line."""
        for start in range(0, self._shards.examples, BLOCK_ROWS):
            entries = self.entries(range(start, min(start + BLOCK_ROWS, self._shards.examples)))
            for entry, example in zip(entries, self.examples(entries), strict=True):
                yield example, self._shards.place(entry.file, entry.position)

    def with_contents(self, examples: list[Example]) -> list[Example]:
        """The examples, with the bytes of their images."""
        if not (images := {image for example in examples for image in example[0].images}):
            return examples
        with ThreadPoolExecutor(_REMOTE_READERS) as pool:
            read = dict(zip(images, pool.map(self._image, images), strict=True))
        return [with_images(one, tuple(read[image] for image in one[0].images)) for one in examples]

    def _image(self, image: Image) -> Image:
        folder, name = open_folder(self._shards.root), image_name(image.digest)
        with contextlib.suppress(FileNotFoundError):
            if (found := Image.of(folder.read(name), image.uri)) == image:
                return found
        with contextlib.suppress(OSError):
            folder.delete(name)  # or tokenizing would take it as stored
        raise self._damaged(image.uri)

    def indexes(self) -> Iterator[np.ndarray]:
        """The entries of all examples, a shard at a time."""
        blocks = range(-(-self._shards.examples // BLOCK_ROWS))
        for start in blocks[::SHARD_BLOCKS]:
            indexes = self._read_blocks(blocks[start : start + SHARD_BLOCKS]).values()
            yield np.concatenate([entries for entries, _ in indexes])

    def _read_blocks(self, blocks: Sequence[int]) -> dict[int, tuple[np.ndarray, np.ndarray]]:
        ranges = []
        for block in blocks:
            missing_rows = max(0, (block + 1) * BLOCK_ROWS - self._shards.examples)
            name, offset = _name(block // SHARD_BLOCKS, "index"), block % SHARD_BLOCKS * _BLOCK_BYTES
            ranges.append((name, offset, _BLOCK_BYTES - missing_rows * ENTRY.itemsize))
        indexes = {}
        for block, stored, (name, _, _) in zip(blocks, self._read(ranges), ranges, strict=True):
            content = stored[: -_NUMBER.size]
            if stored[-_NUMBER.size :] != _block_checksum(block, content):
                raise self._damaged(f"{self._folder}/{name}")
            entries = np.frombuffer(content, ENTRY, offset=_NUMBER.size)
            row_bytes = sizes(entries) * TOKEN.itemsize
            indexes[block] = entries, _NUMBER.unpack_from(content)[0] + np.cumsum(row_bytes) - row_bytes
        return indexes

    def _read(self, ranges: Sequence[_Range]) -> list[bytes]:
        contents: dict[_Range, bytes] = {}
        if self._folder.local_path is not None:
            for _, in_file in itertools.groupby(sorted(set(ranges)), key=lambda item: item[0]):
                contents.update(self._read_runs(list(_runs(in_file, 0))))
        else:
            runs = ([run] for run in _runs(sorted(set(ranges)), _REMOTE_GAP_BYTES))
            with ThreadPoolExecutor(_REMOTE_READERS) as pool:
                for found in pool.map(self._read_runs, runs):
                    contents.update(found)
        return [contents[item] for item in ranges]

    def _read_runs(self, runs: list[list[_Range]]) -> dict[_Range, bytes]:
        """Runs of one file, with one read for each."""
        name, contents = runs[0][0][0], {}
        try:
            with self._folder.open_read(name) as file:
                for run in runs:
                    start = run[0][1]
                    file.seek(start)
                    content = file.read(run[-1][1] + run[-1][2] - start)
                    for _, offset, size in run:
                        contents[name, offset, size] = content[offset - start : offset - start + size]
        except FileNotFoundError:
            raise DataError(
                f"The tokenized data {self._folder}/{name} is missing. Every node must see the same storage. "
                "If the file was deleted, run the same command again to tokenize anew."
            ) from None
        return contents

    def _damaged(self, uri: str) -> DataError:
        with contextlib.suppress(OSError):
            open_folder(self._shards.cache).delete(MANIFEST)
        return DataError(f"The tokenized data {uri} is damaged. Run the same command again to tokenize anew.")


def _runs(ranges: Iterable[_Range], gap: int) -> Iterator[list[_Range]]:
    """Sorted ranges, in groups that lie in one file with at most `gap` bytes between neighbours."""
    run: list[_Range] = []
    for name, offset, size in ranges:
        if run and (name != run[-1][0] or offset - run[-1][1] - run[-1][2] > gap):
            yield run
            run = []
        run.append((name, offset, size))
    if run:
        yield run
