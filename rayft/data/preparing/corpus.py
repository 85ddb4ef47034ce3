"""A config's sources as lists of files, and the groups in which those are handed to tasks."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from rayft.config.data import DataConfig, Source, listed
from rayft.config.sections import Config
from rayft.data.preparing.executors import SMALL_BYTES, Executor, RayExecutor
from rayft.data.reading.chunks import CHUNK_BYTES, count_rows
from rayft.data.reading.source_file import NotAsListed, SourceFile
from rayft.data.reading.sources import find_files, sliced
from rayft.errors import ConfigError, DataError
from rayft.objectives.choice import objective_of

TRAIN, EVAL = KEYS = "data.train", "data.eval"
_PARTS = 256  # of a corpus, within the bounds on their size
_LARGEST_PART_BYTES = 2**25
_FILE_BYTES = 2**9  # opening a file costs about as much as tokenizing this
FEW_IMAGES = 16  # read sooner in this process than a task has started
_IMAGES_IN_A_PART = 64
_REQUESTS_AT_ONCE = 8
# The hashes and the recipe stand for them.
_NOT_IN_KEY = ("source", "transform", "kind", "as_prompts", "image_folder", "join_text")

R = TypeVar("R")
FileGroup = list[tuple[int, SourceFile]]  # files that follow each other, with their numbers


@dataclass(frozen=True)
class FoundImages:
    count: int
    files: int  # those that the rows name and do not hold
    digest: str  # of those files
    on_disk: str  # one of them, by which a node can tell whether it sees them. Or empty


@dataclass(frozen=True)
class Corpus:
    """Files that are read one after another and shuffled together."""

    key: str  # data.train or data.eval
    sources: list[Source]
    files: list[SourceFile]
    slices: list[tuple[int, int, str]]  # a source's first file, the one after its last, and its slice
    images: FoundImages | None = None  # once they are surveyed

    @property
    def weight(self) -> float:
        return self.sources[0].weight or 1.0

    @property
    def has_transform(self) -> bool:
        return any(source.transform is not None for source in self.sources)

    @property
    def names(self) -> list[str]:
        return [file.name for file in self.files]

    @property
    def read_options(self) -> list[tuple[str, dict[str, Any]]]:
        """How each file is read, for the cache's keys. A column of images counts only if it is named."""
        found = []
        for file in self.files:
            options = {name: one for name, one in vars(file.options).items() if name not in _NOT_IN_KEY}
            columns = {part: one for part, one in vars(options["columns"]).items() if one or part != "images"}
            found.append((file.suffix, options | {"columns": columns}))
        return found

    @property
    def is_small(self) -> bool:
        has_many_images = self.images and self.images.files > FEW_IMAGES
        return self.size <= SMALL_BYTES and not (self.has_transform or has_many_images)

    @functools.cached_property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def part_bytes(self) -> int:
        """The input of one part. No cluster decides it, so that a prepare can go on at another size."""
        least = self.size * _IMAGES_IN_A_PART // self.images.count + 1 if self.images else CHUNK_BYTES
        return min(max(self.size // _PARTS, min(least, CHUNK_BYTES)), _LARGEST_PART_BYTES)


def find_corpora(config: Config, keys: Sequence[str] = KEYS) -> list[Corpus]:
    return [corpus_of(config, key, group) for key in keys for group in source_groups(config.data, key)]


def source_groups(data: DataConfig, key: str) -> list[list[Source]]:
    """Each corpus's sources. The training data is one unless it has weights, and so is each named set."""
    train, evaluation = listed(data.train), listed(data.eval)
    if not train:
        raise ConfigError("data.train is an empty list. Give at least one source.")
    if evaluation and data.eval_fraction is not None:
        raise ConfigError("data.eval and data.eval_fraction are both set. Keep one.")
    if any(source.weight is not None for source in evaluation):
        raise ConfigError("data.eval has a weight, but every evaluation example counts once. Remove it.")
    if key == TRAIN:
        return [[source] for source in train] if any(source.weight for source in train) else [train]
    names = dict.fromkeys(source.name for source in evaluation)
    return [[source for source in evaluation if source.name == name] for name in names]


def corpus_of(config: Config, key: str, sources: list[Source]) -> Corpus:
    files: list[SourceFile] = []
    slices, kind = [], objective_of(config).examples
    for source in sources:
        found, spelling = find_files(source, config.data.columns, key, kind, config.data.join_text)
        if spelling:
            slices.append((len(files), len(files) + len(found), spelling))
        files += found
    return Corpus(key, sources, files, slices)


def file_groups(files: FileGroup, size: int) -> Iterator[FileGroup]:
    """Small files go together until they have that many bytes. Rows in memory go alone."""
    group: FileGroup = []
    total = 0
    for number, file in files:
        if group and (total >= size or file.in_memory or group[-1][1].in_memory):
            yield group
            group, total = [], 0
        group.append((number, file))
        total += file.size + _FILE_BYTES
    if group:
        yield group


def map_files(measure: Callable[[SourceFile], R], files: list[SourceFile], executor: Executor) -> list[R]:
    """`measure` of each file: by tasks where they can see it, and else by this process."""
    visible = [(number, file) for number, file in enumerate(files) if not file.in_memory]
    found: dict[int, R] = {}
    if isinstance(executor, RayExecutor) and (size := sum(file.size for _, file in visible)) > SMALL_BYTES:
        groups = file_groups(visible, (size + _FILE_BYTES * len(visible)) // (4 * executor.slots()))
        for results in executor.map(functools.partial(_where_seen, measure), groups):
            found |= results
    return [
        found[number] if number in found else _measured(measure, file) for number, file in enumerate(files)
    ]


def with_windows(corpus: Corpus, executor: Executor) -> Corpus:
    """The corpus with each slice worked out into the rows of each file, which takes counting them."""
    files = list(corpus.files)
    for first, end, spelling in corpus.slices:
        if files[first].on_hub:  # each is a request, whose answer this node keeps
            with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as threads:
                counts = list(threads.map(count_rows, files[first:end]))
        else:
            counts = map_files(count_rows, files[first:end], executor)
        total = sum(counts)
        chosen, before = sliced(spelling, total), 0
        if not chosen and total:
            raise DataError(f"{corpus.key}: the slice {spelling} takes none of {total:,} rows. Widen it.")
        for number, count in enumerate(counts, first):
            start, stop = (min(max(row - before, 0), count) for row in (chosen.start, chosen.stop))
            share = (stop - start) / max(count, 1)
            files[number] = dataclasses.replace(files[number], window=(start, stop), share=share)
            before += count
    return dataclasses.replace(corpus, files=files)


def _where_seen(measure: Callable[[SourceFile], R], group: FileGroup) -> dict[int, R]:
    results = {}
    with contextlib.suppress(NotAsListed):
        for number, file in group:
            results[number] = _measured(measure, file)
    return results


def _measured(measure: Callable[[SourceFile], R], file: SourceFile) -> R:
    try:
        return measure(file)
    finally:
        file.check_as_listed()
