"""Tokenized corpora under `<storage>/.shards/`, each in a folder named for all that decides its content.

`build` makes one in two passes: files to parts, then parts to shards. Tasks do the work, and the driver only
counts: the parts' sizes say where each example goes.
"""

import bisect
import contextlib
import dataclasses
import functools
import itertools
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from rayft.config.sections import Config
from rayft.data.encoding.recipe import Recipe
from rayft.data.preparing.corpus import Corpus, with_windows
from rayft.data.preparing.executors import LOCAL, SMALL_BYTES, Executor
from rayft.data.preparing.hashes import json_hash
from rayft.data.preparing.holdout import Holdout, choose_holdout
from rayft.data.preparing.parts import (
    Part,
    Progress,
    examples_of,
    facts_of,
    make_parts,
    read_part,
    write_part,
)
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
IMAGES_VERSION = 2  # likewise, for what only a corpus with images has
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
    """The manifest, if all its shards are there. Images are too many to list, and are checked when read."""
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
    """The folders' manifests, or none unless all are whole."""
    manifests = list(filter(None, map(read_manifest, folders)))
    return manifests if len(manifests) == len(folders) else []


def build(
    corpora: list[Corpus],
    folders: list[Folder],
    config: Config,
    recipe: Recipe,
    executor: Executor,
    progress: Progress,
) -> list[Manifest]:
    """Makes corpora that hold out the same prompts."""
    if sum(one.size for one in corpora) <= SMALL_BYTES and all(one.is_small for one in corpora):
        executor = LOCAL
    try:
        drafts, holdout, root = [], None, cache_in(config.storage)
        for corpus, folder in zip(corpora, folders, strict=True):
            if folder.exists(MANIFEST) and not read_manifest(folder):
                progress.notice(
                    f"{corpus.key}: the tokenized data in {folder} is damaged, and is made again."
                )
            progress.advance(0)
            corpus = with_windows(corpus, executor)
            parts = make_parts(folder / _PARTS, root, corpus, recipe, executor, progress)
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
        self._folder, self._parts, self._recipe, self._map = folder, folder / _PARTS, recipe, executor.map
        self._tally = Tally()
        for part in parts:
            self._tally.extend(part.tally)
        if faulty := [part.name for part in parts if part.tally.count("bad")]:
            executor.map(functools.partial(_write_report, folder, corpus.names), [faulty])
        self._examples = {part.name: part.examples for part in parts}
        if recipe.join_text:
            tokens = {part.name: part.numbers for part in parts}
            self._tally.leftover_tokens = sum(tokens.values()) % recipe.max_length
            self._examples = self._joined(tokens)
        self.size = sum(self._examples.values())
        if not self.size:
            raise nothing_left(corpus, recipe, self._tally, f"{folder}/{REPORT}")

    def _joined(self, tokens: Counts) -> Counts:
        """Writes parts of full blocks. Each has those that begin in one of the given parts."""
        length = self._recipe.max_length
        total = sum(tokens.values()) // length * length
        bounds = {min(-(-end // length) * length, total) for end in itertools.accumulate(tokens.values())}
        spans = _spans(tokens, sorted(bounds | {0}))
        return dict(self._map(functools.partial(_write_blocks, self._parts, length), spans))

    def held_draws(self, holdout: Holdout) -> np.ndarray:
        return np.concatenate(self._map(functools.partial(_held_draws, self._parts, holdout), self._examples))

    def write(self, holdout: Holdout | None) -> Manifest:
        """What is held out is first copied into parts of its own. The manifest is written last."""
        kept, held = self._examples, dict[str, int]()
        if holdout:
            held = dict(self._map(functools.partial(_write_held, self._parts, holdout), kept))
            kept = {name: kept[name] - count for name, count in zip(kept, held.values(), strict=True)}
        shards = {KEPT: self._shards(KEPT, kept, holdout), HELD_OUT: self._shards(HELD_OUT, held, None)}
        (sets,) = self._map(functools.partial(_written_sets, self._folder), [shards])
        manifest = Manifest(dataclasses.asdict(self._tally), sets)
        stored = dataclasses.asdict(manifest)
        stored["checksum"] = json_hash(stored)
        self._folder.write(MANIFEST, json.dumps(stored, sort_keys=True).encode())
        return manifest

    def _shards(self, name: str, examples: Counts, without: Holdout | None) -> list[Shard]:
        """The counts are those that remain `without` what is held out."""
        total = sum(examples.values())
        write = functools.partial(
            _write_shard, self._folder / name, self._parts, without, self._recipe.framing
        )
        return self._map(write, _spans(examples, [*range(0, total, SHARD_ROWS), total]))


def _written_sets(folder: Folder, shards: dict[str, list[Shard]]) -> dict[str, Written]:
    return {name: written_set(folder, name, own) for name, own in shards.items()}


def _write_report(folder: Folder, names: list[str], parts: list[str]) -> None:
    with folder.open_write(REPORT) as report:
        for part in parts:
            for file, position, cause in facts_of(folder / _PARTS, part)["bad_rows"]:
                where = {"file": names[file], "line" if position > 0 else "row": abs(position)}
                report.write(json.dumps({**where, "cause": without_secrets(cause)}).encode() + b"\n")


@dataclass(frozen=True)
class _Span:
    """A range of the examples or tokens of some parts, counted from the first one's beginning."""

    number: int
    parts: list[str]
    start: int
    stop: int


def _spans(counts: Counts, bounds: Iterable[int]) -> Iterator[_Span]:
    """A span from each bound to the next."""
    names = [name for name, count in counts.items() if count]
    starts = list(itertools.accumulate((counts[name] for name in names), initial=0))
    for number, (start, stop) in enumerate(itertools.pairwise(bounds)):
        first, end = bisect.bisect_right(starts, start) - 1, bisect.bisect_left(starts, stop)
        yield _Span(number, names[first:end], start - starts[first], stop - starts[first])


def _write_blocks(folder: Folder, length: int, span: _Span) -> tuple[str, int]:
    documents = Examples.joined([examples_of(folder, name) for name in span.parts])
    name = f"blocks-{span.parts[0]}-{span.start}.npz"
    blocks = documents.between_tokens(span.start, span.stop).in_blocks(length)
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
    target: Folder, folder: Folder, without: Holdout | None, framing: Framing, span: _Span
) -> Shard:
    def batches() -> Iterator[Examples]:
        before = 0
        for name in span.parts:
            examples = examples_of(folder, name)
            if without:
                examples = examples.where(~without.holds(examples.prompts))
            places = before + np.arange(len(examples))
            yield examples.where((span.start <= places) & (places < span.stop))
            before += len(examples)

    return write_shard(target, span.number, batches(), framing)
