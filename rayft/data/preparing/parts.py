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
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np

from rayft.data.encoding.recipe import Recipe
from rayft.data.preparing.corpus import Corpus, FileGroup, file_groups
from rayft.data.preparing.executors import LOCAL, Executor, RayExecutor
from rayft.data.preparing.tally import Tally
from rayft.data.preparing.tokenizing import tokenize
from rayft.data.reading.chunks import CHUNK_BYTES, Chunk, read_chunks
from rayft.data.reading.source_file import NotAsListed
from rayft.data.store.examples import Examples
from rayft.data.store.shards import write_image
from rayft.errors import DataError, SetupError
from rayft.storage.folder import Folder

_BEGUN = "begun"

R = TypeVar("R")


@dataclass
class Progress:
    """What a user is told while data is prepared."""

    notice: Callable[[str], None] = lambda _: None
    show: Callable[[float], None] | None = None  # is given the share that is done
    total_bytes: int = 0
    done_bytes: float = 0.0

    def advance(self, size: float) -> None:
        self.done_bytes += size
        if self.show:
            self.show(min(self.done_bytes / max(self.total_bytes, 1), 1.0))


@dataclass(frozen=True)
class Part:
    name: str
    examples: int
    numbers: int  # ids and labels
    tally: Tally


@dataclass(frozen=True)
class Bundle:
    """The chunks that make one part."""

    name: str
    chunks: list[Chunk]
    source_bytes: float  # roughly, for showing progress


@dataclass(frozen=True)
class _Done(Generic[R]):
    name: str
    source_bytes: float
    result: R


@dataclass(frozen=True)
class _Unseen:
    first_file: int


class _ImagesUnseen(DataError):
    """This node does not see the disk that has the images."""


def make_parts(
    folder: Folder, root: Folder, corpus: Corpus, recipe: Recipe, executor: Executor, progress: Progress
) -> list[Part]:
    """The parts go in `folder`, and the images under `root`."""
    folder.write(_BEGUN, b"")
    image, files = corpus.images.on_disk if corpus.images else "", list(enumerate(corpus.files))
    work = functools.partial(_part_of, folder, root, recipe, image)
    with contextlib.suppress(_ImagesUnseen):
        return each_bundle(work, corpus, files, executor, progress)
    progress.notice(
        f"{corpus.key}: not every node sees {image}, so the driver prepares the images alone. From S3 or a "
        "shared folder, they are prepared sooner."
    )
    return each_bundle(functools.partial(_part_of, folder, root, recipe, ""), corpus, files, LOCAL, progress)


def _part_of(folder: Folder, root: Folder, recipe: Recipe, image: str, bundle: Bundle) -> Part:
    if bundle.name and folder.exists(bundle.name):
        with contextlib.suppress(DataError):  # a damaged one is made again
            stored = facts_of(folder, bundle.name)["part"]
            return Part(**stored | {"tally": Tally(**stored["tally"])})
    if not folder.exists(_BEGUN):
        raise SetupError(
            f"A node cannot see {folder}, which the driver has just made. Every node must see the same "
            "storage: use a shared folder or s3://."
        )
    if image and not Path(image).exists():  # each row would count as bad
        raise _ImagesUnseen(image)
    keep = functools.partial(write_image, root)
    results, tally = [tokenize(chunk, recipe, keep) for chunk in bundle.chunks], Tally()
    for result in results:
        tally.extend(result.tally)
    examples = Examples.joined([result.examples for result in results])
    part = Part(bundle.name, len(examples), len(examples.tokens), tally)
    if bundle.name:
        bad_rows = [row for result in results for row in result.bad_rows]
        write_part(folder, bundle.name, examples, part=dataclasses.asdict(part), bad_rows=bad_rows)
    return part


def write_part(folder: Folder, name: str, examples: Examples, **facts: Any) -> None:
    with folder.open_write(name) as file:
        stored = np.frombuffer(json.dumps(facts).encode(), np.uint8)
        np.savez(file, **vars(examples), facts=stored)


def read_part(folder: Folder, name: str, *members: str) -> list[np.ndarray]:
    """Any of `facts` and the arrays of Examples, each checked by the archive's own checksum."""
    try:
        with folder.open_read(name) as file, np.load(file, allow_pickle=False) as archive:
            return [archive[member] for member in members]
    except (zipfile.BadZipFile, ValueError, KeyError, EOFError):
        folder.delete(name)
        raise DataError(
            f"The tokenized data {folder}/{name} is damaged. Run the same command again."
        ) from None


def examples_of(folder: Folder, name: str) -> Examples:
    return Examples(*read_part(folder, name, "entries", "tokens", "prompts"))


def facts_of(folder: Folder, name: str) -> dict[str, Any]:
    return json.loads(read_part(folder, name, "facts")[0].tobytes())


def each_bundle(
    function: Callable[[Bundle], R],
    corpus: Corpus,
    files: FileGroup,
    executor: Executor,
    progress: Progress | None = None,
) -> list[R]:
    """What the function gives for the rows of those files, in order.

    Tasks read the files that they can see. This process reads the rest, and hands their rows to tasks.
    """
    files = [(number, file) for number, file in files if not file.window or range(*file.window)]
    groups = {group[0][0]: group for group in file_groups(files, corpus.part_bytes)}  # by their first file
    work = functools.partial(_worked_on, function)
    results: dict[str, R] = {}
    progress, unseen = progress or Progress(), set[int]()

    def take(items: Iterator[_Done[R] | _Unseen]) -> None:
        for item in items:
            if isinstance(item, _Unseen):
                unseen.add(item.first_file)
            elif item.name not in results:
                results[item.name] = item.result
                progress.advance(item.source_bytes)

    stored = [group for first, group in groups.items() if not corpus.files[first].in_memory]
    if isinstance(executor, RayExecutor) and stored:
        sizes = [sum(file.size for _, file in group) for group in stored]
        # Unless there are enough groups to keep every task busy with its own.
        fan_out = max(sizes) > max(sum(sizes) / (4 * executor.slots()), 2 * corpus.part_bytes)
        take(executor.through(functools.partial(_bundles_if_seen, corpus.part_bytes), work, stored, fan_out))
        groups = {
            first: one for first, one in groups.items() if first in unseen or corpus.files[first].in_memory
        }
    if unseen:
        for _, file in itertools.chain.from_iterable(groups.values()):
            file.check_as_listed()
        file = corpus.files[min(unseen)]
        how = "With the network and HF_TOKEN on every node" if file.on_hub else "From S3 or a shared folder"
        progress.notice(
            f"{corpus.key}: not every node sees {file.name}, so the driver reads it for them. {how}, large "
            "data is prepared sooner."
        )
    take(
        executor.each(work, (one for group in groups.values() for one in _bundles(corpus.part_bytes, group)))
    )
    return [results[name] for name in sorted(results)]


def _bundles(size: int, group: FileGroup) -> Iterator[Bundle]:
    """A part is filed under the content that was hashed, so none is made of a file that has changed since."""
    chunks: list[Chunk] = []
    # The same rows may come with another size, as a list and as a Ray dataset do, and are then cut elsewhere.
    names = (f"{size}-{group[0][0]:010d}-{number:010d}.npz" for number in itertools.count())
    total, passed, fault = 0, 0.0, None
    for number, file in group:
        progress = 0.0
        try:
            for chunk in read_chunks(file, number, min(size, CHUNK_BYTES)):
                chunks.append(chunk)
                total += chunk.size
                passed, progress = passed + (chunk.progress - progress) * file.size, chunk.progress
                if total >= size:
                    file.check_as_listed()
                    yield Bundle(next(names), chunks, passed)
                    chunks, total, passed = [], 0, 0.0
        except NotAsListed:
            raise
        except DataError as error:
            fault = error
        file.check_as_listed()
        if fault:
            # A bad row before this place is reported first. Without a name, nothing is stored.
            yield Bundle("", chunks, 0.0)
            raise fault
    if chunks:
        yield Bundle(next(names), chunks, passed)


def _bundles_if_seen(size: int, group: FileGroup) -> Iterator[Bundle | _Unseen]:
    try:
        yield from _bundles(size, group)
    except NotAsListed:
        yield _Unseen(group[0][0])


def _worked_on(function: Callable[[Bundle], R], bundle: Bundle | _Unseen) -> Iterator[_Done[R] | _Unseen]:
    yield bundle if isinstance(bundle, _Unseen) else _Done(bundle.name, bundle.source_bytes, function(bundle))
