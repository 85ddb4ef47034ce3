"""Tokenized corpora under `<storage>/.shards/`, each in a folder named for all that decides its content."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Callable
from dataclasses import dataclass

from rayft.config.data import Columns
from rayft.data.encoding.recipe import Recipe
from rayft.data.preparing.assembly import KEPT, assemble
from rayft.data.preparing.corpus import Corpus, with_windows
from rayft.data.preparing.hashes import json_hash
from rayft.data.preparing.parts import facts_of, make_parts
from rayft.data.preparing.pipeline import Arrangement, nothing_left
from rayft.data.preparing.tally import Tally
from rayft.data.preparing.workers import SMALL_BYTES, Here
from rayft.data.store.shards import MANIFEST, Shard, Written, expected_files, written_set
from rayft.edition import FIRST_EDITION
from rayft.errors import InputError
from rayft.redaction import without_secrets
from rayft.storage.folder import Folder

# Raise it when the stored form changes, and also when the same rows would get other tokens or labels.
CACHE_VERSION = 3
FIRST_CACHE_VERSION = 1
_LATER_PARTS = ("chosen", "rejected", "label")
REPORT, PARTS = "skipped.jsonl", "parts"


@dataclass(frozen=True)
class CacheManifest:
    tally: Tally
    sets: dict[str, Written]
    version: int = CACHE_VERSION


def look_up(
    root: Folder, corpus: Corpus, hashes: list[str], recipe: Recipe, edition: int
) -> tuple[Folder, CacheManifest | None]:
    """The corpus's folder, and its manifest if it is whole."""
    readings = [file.reading for file in corpus.files]
    files = [
        (digest, file.suffix, _in_key(file.reading.columns))
        for digest, file in zip(hashes, corpus.files, strict=True)
    ]
    options = [(reading.encoding, reading.transform and reading.transform.digest) for reading in readings]
    if edition == FIRST_EDITION and not corpus.slices and not any(map(any, options)):
        folder = root / json_hash([FIRST_CACHE_VERSION, recipe.digest, corpus.holdout, files])[:32]
        if manifest := read_manifest(folder):
            return folder, manifest
    folder = (
        root / json_hash([CACHE_VERSION, recipe.digest, corpus.holdout, files, options, corpus.slices])[:32]
    )
    return folder, read_manifest(folder)


def _in_key(columns: Columns) -> dict[str, str | None]:
    """Parts that the first release lacked count only where they are set, so that its keys stay."""
    return {part: name for part, name in vars(columns).items() if name or part not in _LATER_PARTS}


def read_manifest(folder: Folder) -> CacheManifest | None:
    """None unless the cache is whole."""
    try:
        stored = json.loads(folder.read(MANIFEST))
        if stored.pop("checksum") != json_hash(stored):
            return None
        sets = {name: Written(**fields) for name, fields in stored["sets"].items()}
        manifest = CacheManifest(Tally(**stored["tally"]), sets, stored["version"])
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        return None
    present = folder.files()
    expected = ((f"{name}/{file}", size) for name in sets for file, size in expected_files(sets[name]))
    return manifest if all(present.get(file) == size for file, size in expected) else None


def build(
    folder: Folder,
    corpus: Corpus,
    recipe: Recipe,
    workers: Here,
    notice: Callable[[str], None],
    advance: Callable[[float], None],
) -> CacheManifest:
    """`advance` is told how many bytes of the corpus are done. The manifest is written last."""
    if corpus.size <= SMALL_BYTES and not any(file.reading.transform for file in corpus.files):
        workers = Here()
    try:
        manifest = _built(
            folder, with_windows(corpus, recipe.join_text, workers), recipe, workers, notice, advance
        )
    except (InputError, OSError):
        # Another prepare may have finished first, and removed the parts.
        if (finished := read_manifest(folder)) is None:
            raise
        manifest = finished
    stored = dataclasses.asdict(manifest)
    folder.write(MANIFEST, json.dumps({**stored, "checksum": json_hash(stored)}, sort_keys=True).encode())
    with contextlib.suppress(OSError):
        (folder / PARTS).delete_all()
    return manifest


def _built(
    folder: Folder,
    corpus: Corpus,
    recipe: Recipe,
    workers: Here,
    notice: Callable[[str], None],
    advance: Callable[[float], None],
) -> CacheManifest:
    parts, tally = make_parts(folder / PARTS, corpus, recipe, workers, notice, advance), Tally()
    for part in parts:
        tally.extend(part.tally)
    if recipe.join_text:
        tally.leftover_tokens = sum(part.numbers for part in parts) % recipe.max_length
    if faulty := [part.name for part in parts if part.tally.count("bad")]:
        workers.map(functools.partial(_write_report, folder, corpus.names), [faulty])
    shards = assemble(folder, folder / PARTS, parts, Arrangement.of(corpus, recipe), recipe.framing, workers)
    if not shards[KEPT]:
        raise nothing_left(corpus, recipe, tally, f"{folder}/{REPORT}")
    (sets,) = workers.map(functools.partial(_written_sets, folder), [shards])
    return CacheManifest(tally, sets)


def _written_sets(folder: Folder, shards: dict[str, list[Shard]]) -> dict[str, Written]:
    return {name: written_set(folder, name, own) for name, own in shards.items()}


def _write_report(folder: Folder, names: list[str], parts: list[str]) -> None:
    with folder.open_write(REPORT) as report:
        for part in parts:
            for file, position, cause in facts_of(folder / PARTS, part)["bad_rows"]:
                where = {"file": names[file], "line" if position > 0 else "row": abs(position)}
                report.write(json.dumps({**where, "cause": without_secrets(cause)}).encode() + b"\n")
