"""Tokenized corpora under `<storage>/.shards/`, each in a folder named for all that decides its content."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from rayft.config.sections import Config
from rayft.data.encoding.recipe import Recipe
from rayft.data.preparing import assembly
from rayft.data.preparing.corpus import Corpus, with_windows
from rayft.data.preparing.hashes import json_hash
from rayft.data.preparing.holdout import Holdout, choose_holdout
from rayft.data.preparing.parts import Part, facts_of, make_parts
from rayft.data.preparing.sample import nothing_left
from rayft.data.preparing.tally import Tally
from rayft.data.preparing.workers import SMALL_BYTES, Here
from rayft.data.store.shards import MANIFEST, Shard, Written, expected_files, written_set
from rayft.errors import InputError
from rayft.storage.folder import Folder
from rayft.storage.location import open_folder
from rayft.text import without_secrets

# Raise it when the stored form changes, and also when the same rows would get other tokens or labels.
CACHE_VERSION = 4
IMAGES_VERSION = 1  # likewise, for what only a corpus with images has
KEPT, HELD_OUT = "examples", "held-out"
REPORT, _PARTS = "skipped.jsonl", "parts"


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
    basis = [CACHE_VERSION, recipe.digest, content, rows, corpus.readings, corpus.slices]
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
    workers: Here,
    notice: Callable[[str], None],
    advance: Callable[[float], None],
) -> list[Manifest]:
    """Makes corpora that hold out the same prompts. `advance` is told of their bytes as they are done."""
    if sum(one.size for one in corpora) <= SMALL_BYTES and all(one.is_small for one in corpora):
        workers = Here()
    try:
        drafts, holdout = [], None
        for corpus, folder in zip(corpora, folders, strict=True):
            if folder.exists(MANIFEST) and not read_manifest(folder):
                notice(f"{corpus.key}: the tokenized data in {folder} is damaged, and is made again.")
            advance(0)
            corpus = with_windows(corpus, recipe.join_text, workers)
            parts = make_parts(
                folder / _PARTS, cache_in(config.storage), corpus, recipe, workers, notice, advance
            )
            drafts.append(_Draft(folder, corpus, parts, recipe, workers))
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
        self, folder: Folder, corpus: Corpus, parts: list[Part], recipe: Recipe, workers: Here
    ) -> None:
        self._folder, self._parts, self._recipe, self._workers = folder, folder / _PARTS, recipe, workers
        self._tally = Tally()
        for part in parts:
            self._tally.extend(part.tally)
        if faulty := [part.name for part in parts if part.tally.count("bad")]:
            workers.map(functools.partial(_write_report, folder, corpus.names), [faulty])
        self._examples = {part.name: part.examples for part in parts}
        if recipe.join_text:
            tokens = {part.name: part.numbers for part in parts}
            self._tally.leftover_tokens = sum(tokens.values()) % recipe.max_length
            self._examples = assembly.join_parts(self._parts, tokens, recipe.max_length, workers)
        self.size = sum(self._examples.values())
        if not self.size:
            raise nothing_left(corpus, recipe, self._tally, f"{folder}/{REPORT}")

    def held_draws(self, holdout: Holdout) -> np.ndarray:
        return assembly.held_draws(self._parts, self._examples, holdout, self._workers)

    def write(self, holdout: Holdout | None) -> Manifest:
        """The manifest is written last."""
        folder, parts, framing, workers = self._folder, self._parts, self._recipe.framing, self._workers
        kept, held = self._examples, dict[str, int]()
        if holdout:
            kept, held = assembly.split_parts(parts, kept, holdout, workers)
        shards = {
            KEPT: assembly.write_shards(folder / KEPT, parts, kept, holdout, framing, workers),
            HELD_OUT: assembly.write_shards(folder / HELD_OUT, parts, held, None, framing, workers),
        }
        (sets,) = workers.map(functools.partial(_written_sets, folder), [shards])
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
