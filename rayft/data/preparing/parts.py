"""The first pass: tasks read the files, tokenize them and store the results as parts. They report counts.

A part's name and content follow from the corpus alone, so one that an interrupted prepare left is kept.
"""

import contextlib
import dataclasses
import functools
import itertools
import json
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from rayft.data.encoding.recipe import Recipe
from rayft.data.encoding.tokenizing import tokenize
from rayft.data.preparing.corpus import Corpus, Piece, pieces_of
from rayft.data.preparing.pipeline import row_numbers
from rayft.data.preparing.tally import Tally
from rayft.data.preparing.workers import Here, chained
from rayft.data.reading.chunks import Chunk, read_chunks
from rayft.data.reading.source_file import NotAsListed
from rayft.data.store.examples import Examples
from rayft.errors import DataError, SetupError
from rayft.storage.folder import Folder

_BEGUN = "begun"


@dataclass(frozen=True)
class Part:
    name: str
    examples: int
    rows: int  # that gave any
    numbers: int  # ids and labels
    tally: Tally
    source_bytes: float  # roughly, for showing progress


@dataclass(frozen=True)
class _Bundle:
    """The chunks that make one part."""

    name: str
    chunks: list[Chunk]
    source_bytes: float


@dataclass(frozen=True)
class _Unseen:
    first_file: int


def make_parts(
    folder: Folder,
    corpus: Corpus,
    recipe: Recipe,
    workers: Here,
    notice: Callable[[str], None],
    advance: Callable[[float], None],
) -> list[Part]:
    """In the order of the rows. `advance` is told how many bytes of the corpus are done."""
    folder.write(_BEGUN, b"")
    files = [(number, file) for number, file in enumerate(corpus.files) if not _is_left_out(file.window)]
    pieces = list(pieces_of(files, corpus.part_bytes))
    read = functools.partial(_bundles, recipe.join_text, corpus.part_bytes)
    work = functools.partial(_part_of, folder, recipe)
    parts: dict[str, Part] = {}
    unseen, done = set[int](), 0.0

    def take(results: Iterator[Part | _Unseen]) -> None:
        nonlocal done
        for result in results:
            if isinstance(result, _Unseen):
                unseen.add(result.first_file)
            elif result.name not in parts:
                parts[result.name] = result
                advance(done := done + result.source_bytes)

    far = [piece for piece in pieces if workers.is_cluster and not piece[0][1].held]
    read_far = functools.partial(_bundles_if_seen, read)
    sizes = [sum(file.size for _, file in piece) for piece in far]
    if far and max(sizes) > max(sum(sizes) / (4 * workers.slots()), 2 * corpus.part_bytes):
        take(workers.fanned_out(read_far, work, far))
    elif far:  # there are enough pieces to keep every task busy with its own
        take(workers.each(functools.partial(chained, read_far, work), far))
    elsewhere = {piece[0][0] for piece in far} - unseen
    near = [piece for piece in pieces if piece[0][0] not in elsewhere]
    if unseen:
        for _, file in (item for piece in near for item in piece):
            file.check_as_listed()
        notice(
            f"{corpus.key}: not every node sees {corpus.files[min(unseen)].name}, so the driver reads it for "
            "them. From S3 or a shared folder, large data is prepared sooner."
        )
    take(workers.each(work, (bundle for piece in near for bundle in read(piece))))
    return [parts[name] for name in sorted(parts)]


def write_part(folder: Folder, name: str, examples: Examples, **facts: Any) -> None:
    with folder.open_write(name) as file:
        stored = np.frombuffer(json.dumps(facts).encode(), np.uint8)
        np.savez(file, entries=examples.entries, tokens=examples.tokens, facts=stored)


def read_part(folder: Folder, name: str, *members: str) -> list[np.ndarray]:
    """Any of `entries`, `tokens` and `facts`, each checked by the archive's own checksum."""
    try:
        with folder.open_read(name) as file, np.load(file, allow_pickle=False) as archive:
            return [archive[member] for member in members]
    except (zipfile.BadZipFile, ValueError, KeyError, EOFError):
        folder.delete(name)
        raise DataError(
            f"The tokenized data {folder}/{name} is damaged. Run the same command again."
        ) from None


def facts_of(folder: Folder, name: str) -> dict[str, Any]:
    return json.loads(read_part(folder, name, "facts")[0].tobytes())


def check_shared(folder: Folder) -> None:
    if not folder.exists(_BEGUN):
        raise SetupError(
            f"A node cannot see {folder}, which the driver has just made. Every node must see the same "
            "storage: use a shared folder or s3://."
        )


def _is_left_out(window: tuple[int, int] | None) -> bool:
    return window is not None and window[0] == window[1]


def _bundles(join_text: bool, size: int, piece: Piece) -> Iterator[_Bundle]:
    """A part is filed under the content that was hashed, so none is made of a file that has changed since."""
    chunks: list[Chunk] = []
    # The same rows may come with another size, as a list and as a Ray dataset do, and are then cut elsewhere.
    names = (f"{size}-{piece[0][0]:010d}-{number:010d}.npz" for number in itertools.count())
    total, passed, fault = 0, 0.0, None
    for number, file in piece:
        progress = 0.0
        try:
            for chunk in read_chunks(file, number, join_text):
                chunks.append(chunk)
                total += chunk.size
                passed, progress = passed + (chunk.progress - progress) * file.size, chunk.progress
                if total >= size:
                    file.check_as_listed()
                    yield _Bundle(next(names), chunks, passed)
                    chunks, total, passed = [], 0, 0.0
        except DataError as error:
            fault = error
        file.check_as_listed()
        if fault:
            # A bad row before this place is reported first. Without a name, nothing is stored.
            yield _Bundle("", chunks, 0.0)
            raise fault
    if chunks:
        yield _Bundle(next(names), chunks, passed)


def _bundles_if_seen(read: Callable[[Piece], Iterator[_Bundle]], piece: Piece) -> Iterator[_Bundle | _Unseen]:
    try:
        yield from read(piece)
    except NotAsListed:
        yield _Unseen(piece[0][0])


def _part_of(folder: Folder, recipe: Recipe, bundle: _Bundle | _Unseen) -> Iterator[Part | _Unseen]:
    if isinstance(bundle, _Unseen):
        yield bundle
        return
    if bundle.name and folder.exists(bundle.name):
        with contextlib.suppress(DataError):  # a damaged one is made again
            stored = facts_of(folder, bundle.name)["part"]
            yield Part(**stored | {"tally": Tally(**stored["tally"])})
            return
    check_shared(folder)
    results, tally = [tokenize(chunk, recipe) for chunk in bundle.chunks], Tally()
    if not bundle.name:
        return
    for result in results:
        tally.add(result)
    examples = Examples.joined([result.examples for result in results])
    rows = int(row_numbers(examples.entries).max(initial=-1)) + 1
    part = Part(bundle.name, len(examples), rows, len(examples.tokens), tally, bundle.source_bytes)
    bad_rows = [(result.file, *row) for result in results for row in result.bad_rows]
    write_part(folder, bundle.name, examples, part=dataclasses.asdict(part), bad_rows=bad_rows)
    yield part
