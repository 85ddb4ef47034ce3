"""Tokenized corpora under `<storage>/.shards/`, each in a folder named for all that decides its content."""

import bisect
import contextlib
import dataclasses
import functools
import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from rayft.config.sections import Config
from rayft.data.encoding.recipe import Recipe
from rayft.data.preparing.corpus import Corpus, with_windows
from rayft.data.preparing.executors import LOCAL, SMALL_BYTES, Executor
from rayft.data.preparing.hashes import json_hash
from rayft.data.preparing.holdout import Holdout, choose_holdout
from rayft.data.preparing.parts import Part, examples_of, facts_of, make_parts, read_part, write_part
from rayft.data.preparing.tally import Tally, nothing_left
from rayft.data.store.examples import Examples
from rayft.data.store.shards import (
    MANIFEST,
    SHARD_ROWS,
    Shard,
    Written,
    expected_files,
    write_shard,
    written_set,
)
from rayft.errors import InputError
from rayft.framing import Framing
from rayft.storage.folder import Folder
from rayft.storage.location import open_folder
from rayft.text import without_secrets

# Raise it when the stored form changes, and also when the same rows would get other tokens or labels.
CACHE_VERSION = 4
IMAGES_VERSION = 1  # likewise, for what only a corpus with images has
KEPT, HELD_OUT = "examples", "held-out"
REPORT, _PARTS = "skipped.jsonl", "parts"

Counts = dict[str, int]  # of each part's examples or tokens, by its name and in order


@dataclass(frozen=True)
class Manifest:
    tally: dict[str, Any]  # the fields of a Tally, as its version has them
    sets: dict[str, Written]
    version: int = CACHE_VERSION
    images_version: int = IMAGES_VERSION


def cache_in(storage: str) -> Folder:
    return open_folder(storage) / ".shards"


def key_of(corpus: Corpus, content: str, rows: str | None, recipe: Recipe) -> str:
    """`content` is the digest of the files, and `rows` that of what their transforms give."""
    basis = [CACHE_VERSION, recipe.digest, content, rows, corpus.read_options, corpus.slices]
    of_images = [IMAGES_VERSION, recipe.image_digest, corpus.images.digest] if corpus.images else []
    return json_hash(basis + of_images)[:32]


def read_manifest(folder: Folder) -> Manifest | None:
    """None unless the cache is whole. Images are too many to list, and each is checked when it is read."""
    try:
        stored = json.loads(folder.read(MANIFEST))
        if stored.pop("checksum") != json_hash(stored):
            return None
        sets = {name: Written(**fields) for name, fields in stored["sets"].items()}
        manifest = Manifest(stored["tally"], sets, stored["version"])
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError, AttributeError):
        return None
    present = folder.files()
    expected = ((f"{name}/{file}", size) for name in sets for file, size in expected_files(sets[name]))
    return manifest if all(present.get(file) == size for file, size in expected) else None


def read_manifests(folders: list[Folder]) -> list[Manifest]:
    """Empty unless all are whole."""
    manifests = list(filter(None, map(read_manifest, folders)))
    return manifests if len(manifests) == len(folders) else []


def build(
    corpora: list[Corpus],
    folders: list[Folder],
    config: Config,
    recipe: Recipe,
    executor: Executor,
    notice: Callable[[str], None],
    advance: Callable[[float], None],
) -> list[Manifest]:
    """Makes corpora that hold out the same prompts. `advance` is told of their bytes as they are done."""
    if sum(one.size for one in corpora) <= SMALL_BYTES and all(one.is_small for one in corpora):
        executor = LOCAL
    try:
        drafts, holdout = [], None
        for corpus, folder in zip(corpora, folders, strict=True):
            if folder.exists(MANIFEST) and not read_manifest(folder):
                notice(f"{corpus.key}: the tokenized data in {folder} is damaged, and is made again.")
            advance(0)
            corpus = with_windows(corpus, recipe.join_text, executor)
            parts = make_parts(
                folder / _PARTS, cache_in(config.storage), corpus, recipe, executor, notice, advance
            )
            drafts.append(_Draft(folder, corpus, parts, recipe, executor))
        if fraction := config.data.eval_fraction:
            sizes, surveys = [one.size for one in drafts], [one.held_draws for one in drafts]
            holdout = choose_holdout(fraction, config.seed, sizes, surveys)
        manifests = [draft.write(holdout) for draft in drafts]
    except (InputError, OSError):
        # Another prepare may have finished first, and removed the parts.
        if not (manifests := read_manifests(folders)):
            raise
    for folder in folders:
        with contextlib.suppress(OSError):
            (folder / _PARTS).delete_all()
    return manifests


class _Draft:
    """A corpus that is tokenized into parts, and has yet to be written as shards."""

    def __init__(
        self, folder: Folder, corpus: Corpus, parts: list[Part], recipe: Recipe, executor: Executor
    ) -> None:
        self._folder, self._parts, self._recipe, self._workers = folder, folder / _PARTS, recipe, executor
        self._tally = Tally()
        for part in parts:
            self._tally.extend(part.tally)
        if faulty := [part.name for part in parts if part.tally.count("bad")]:
            executor.map(functools.partial(_write_report, folder, corpus.names), [faulty])
        self._examples = {part.name: part.examples for part in parts}
        if recipe.join_text:
            tokens = {part.name: part.numbers for part in parts}
            self._tally.leftover_tokens = sum(tokens.values()) % recipe.max_length
            self._examples = _join_parts(self._parts, tokens, recipe.max_length, executor)
        self.size = sum(self._examples.values())
        if not self.size:
            raise nothing_left(corpus, recipe, self._tally, f"{folder}/{REPORT}")

    def held_draws(self, holdout: Holdout) -> np.ndarray:
        return held_draws(self._parts, self._examples, holdout, self._workers)

    def write(self, holdout: Holdout | None) -> Manifest:
        """The manifest is written last."""
        folder, parts, framing, executor = self._folder, self._parts, self._recipe.framing, self._workers
        kept, held = self._examples, dict[str, int]()
        if holdout:
            kept, held = _split_parts(parts, kept, holdout, executor)
        shards = {
            KEPT: _write_shards(folder / KEPT, parts, kept, holdout, framing, executor),
            HELD_OUT: _write_shards(folder / HELD_OUT, parts, held, None, framing, executor),
        }
        (sets,) = executor.map(functools.partial(_written_sets, folder), [shards])
        manifest = Manifest(dataclasses.asdict(self._tally), sets)
        stored = dataclasses.asdict(manifest)
        folder.write(MANIFEST, json.dumps({**stored, "checksum": json_hash(stored)}, sort_keys=True).encode())
        return manifest


def _written_sets(folder: Folder, shards: dict[str, list[Shard]]) -> dict[str, Written]:
    return {name: written_set(folder, name, own) for name, own in shards.items()}


def _write_report(folder: Folder, names: list[str], parts: list[str]) -> None:
    with folder.open_write(REPORT) as report:
        for part in parts:
            for file, position, cause in facts_of(folder / _PARTS, part)["bad_rows"]:
                where = {"file": names[file], "line" if position > 0 else "row": abs(position)}
                report.write(json.dumps({**where, "cause": without_secrets(cause)}).encode() + b"\n")


@dataclass(frozen=True)
class _Stretch:
    """A range of the examples or tokens of some parts, counted from the first one's beginning."""

    number: int
    parts: list[str]
    start: int
    stop: int


def _join_parts(folder: Folder, tokens: Counts, length: int, executor: Executor) -> Counts:
    """Writes parts of full blocks. Each has those that begin in one of the given parts."""
    total = sum(tokens.values()) // length * length
    bounds = {min(-(-end // length) * length, total) for end in itertools.accumulate(tokens.values())}
    stretches = _stretches(tokens, sorted(bounds | {0}))
    return dict(executor.map(functools.partial(_write_blocks, folder, length), stretches))


def held_draws(folder: Folder, examples: Counts, holdout: Holdout, executor: Executor) -> np.ndarray:
    return np.concatenate(executor.map(functools.partial(_held_draws, folder, holdout), examples))


def _split_parts(
    folder: Folder, examples: Counts, holdout: Holdout, executor: Executor
) -> tuple[Counts, Counts]:
    """Copies what is held out into parts of its own. Returns what is left of the given parts, and those."""
    held = executor.map(functools.partial(_write_held, folder, holdout), examples)
    left = {name: examples[name] - count for name, (_, count) in zip(examples, held, strict=True)}
    return left, dict(held)


def _write_shards(
    target: Folder,
    folder: Folder,
    examples: Counts,
    without: Holdout | None,
    framing: Framing,
    executor: Executor,
) -> list[Shard]:
    """The counts are those that remain `without` what is held out."""
    total = sum(examples.values())
    stretches = _stretches(examples, [*range(0, total, SHARD_ROWS), total])
    return executor.map(functools.partial(_write_shard, target, folder, without, framing), stretches)


def _stretches(counts: Counts, bounds: Iterable[int]) -> Iterator[_Stretch]:
    """One from each bound to the next."""
    names = [name for name, count in counts.items() if count]
    starts = list(itertools.accumulate((counts[name] for name in names), initial=0))
    for number, (start, stop) in enumerate(itertools.pairwise(bounds)):
        first, end = bisect.bisect_right(starts, start) - 1, bisect.bisect_left(starts, stop)
        yield _Stretch(number, names[first:end], start - starts[first], stop - starts[first])


def _write_blocks(folder: Folder, length: int, stretch: _Stretch) -> tuple[str, int]:
    documents = Examples.joined([examples_of(folder, name) for name in stretch.parts])
    name = f"blocks-{stretch.parts[0]}-{stretch.start}.npz"
    blocks = documents.between_tokens(stretch.start, stretch.stop).in_blocks(length)
    write_part(folder, name, blocks)
    return name, len(blocks)


def _held_draws(folder: Folder, holdout: Holdout, name: str) -> np.ndarray:
    return holdout.held_draws(*read_part(folder, name, "prompts"))


def _write_held(folder: Folder, holdout: Holdout, name: str) -> tuple[str, int]:
    examples = examples_of(folder, name)
    if held := examples.where(holdout.holds(examples.prompts)):
        write_part(folder, f"held-{name}", held)
    return f"held-{name}", len(held)


def _write_shard(
    target: Folder, folder: Folder, without: Holdout | None, framing: Framing, stretch: _Stretch
) -> Shard:
    def batches() -> Iterator[Examples]:
        before = 0
        for name in stretch.parts:
            examples = examples_of(folder, name)
            if without:
                examples = examples.where(~without.holds(examples.prompts))
            places = before + np.arange(len(examples))
            yield examples.where((stretch.start <= places) & (places < stretch.stop))
            before += len(examples)

    return write_shard(target, stretch.number, batches(), framing)
