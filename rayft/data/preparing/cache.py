"""Tokenized corpora under `<storage>/.shards/`, each in a folder named for all that decides its content."""

import contextlib
import dataclasses
import hashlib
import json
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import pyarrow as pa

from rayft.data.encoding.recipe import Recipe
from rayft.data.encoding.tokenizing import Tokenized
from rayft.data.preparing.pipeline import Corpus, Tokenize, checked, chunks_of, nothing_left, split_examples
from rayft.data.preparing.tally import Tally
from rayft.data.reading.sources import SourceFile, find_files
from rayft.data.store.shards import MANIFEST, ShardWriter, Written, expected_files
from rayft.edition import FIRST_EDITION
from rayft.errors import DataError
from rayft.redaction import without_secrets
from rayft.storage.folder import Folder

# Raise it when the stored form changes, and also when the same rows would get other tokens or labels.
CACHE_VERSION = 2
KEPT, HELD_OUT, REPORT = "examples", "held-out", "skipped.jsonl"
_REMEMBERED_FROM_BYTES = 2**28
_SETTLED_NS = 5 * 10**9


@dataclass(frozen=True)
class CacheManifest:
    tally: Tally
    sets: dict[str, Written]


def cache_folder(root: Folder, corpus: Corpus, recipe: Recipe, edition: int) -> Folder:
    files = [(_content_hash(root, file), file.suffix, vars(file.columns)) for file in corpus.files]
    first = root / _hash([1, recipe.digest, corpus.holdout, files])[:32]
    if edition == FIRST_EDITION and read_manifest(first):
        return first
    return root / _hash([CACHE_VERSION, recipe.digest, corpus.holdout, files])[:32]


def read_manifest(folder: Folder) -> CacheManifest | None:
    """None unless the cache is whole."""
    try:
        stored = json.loads(folder.read(MANIFEST))
        if stored.pop("checksum") != _hash(stored):
            return None
        sets = {name: Written(**fields) for name, fields in stored["sets"].items()}
        manifest = CacheManifest(Tally(**stored["tally"]), sets)
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        return None
    present = folder.files()
    expected = ((f"{name}/{file}", size) for name in sets for file, size in expected_files(sets[name]))
    return manifest if all(present.get(file) == size for file, size in expected) else None


def build(
    folder: Folder, corpus: Corpus, recipe: Recipe, tokenize: Tokenize, advance: Callable[[float], None]
) -> CacheManifest:
    """`advance` is told how many bytes of the corpus are done. The manifest is written last."""
    tally = Tally()
    with contextlib.ExitStack() as stack:
        kept, held = (
            stack.enter_context(ShardWriter(folder / name, recipe.framing)) for name in (KEPT, HELD_OUT)
        )
        results = checked(tokenize(chunks_of(corpus, recipe, tally), recipe), corpus, recipe, tally)
        results = _with_progress(_with_report(results, corpus, folder), corpus, advance)
        for keep, hold in split_examples(results, corpus, recipe, tally):
            kept.add(keep)
            held.add(hold)
        _check_unchanged(corpus)
        manifest = CacheManifest(tally, {KEPT: kept.finish(), HELD_OUT: held.finish()})
    if not manifest.sets[KEPT].examples:
        raise nothing_left(corpus, recipe, tally, f"{folder}/{REPORT}")
    stored = {"version": CACHE_VERSION, **dataclasses.asdict(manifest)}
    folder.write(MANIFEST, json.dumps({**stored, "checksum": _hash(stored)}, sort_keys=True).encode())
    return manifest


def _with_report(results: Iterable[Tokenized], corpus: Corpus, folder: Folder) -> Iterator[Tokenized]:
    with contextlib.ExitStack() as stack:
        report = None
        for result in results:
            for position, cause in result.bad_rows:
                report = report or stack.enter_context(folder.open_write(REPORT))
                where = {
                    "file": corpus.files[result.file].name,
                    "line" if position > 0 else "row": abs(position),
                }
                report.write(json.dumps({**where, "cause": without_secrets(cause)}).encode() + b"\n")
            yield result


def _with_progress(
    results: Iterable[Tokenized], corpus: Corpus, advance: Callable[[float], None]
) -> Iterator[Tokenized]:
    file = before = 0
    for result in results:
        before += sum(done.size for done in corpus.files[file : result.file])
        file = result.file
        advance(before + result.progress * corpus.files[file].size)
        yield result


def _check_unchanged(corpus: Corpus) -> None:
    """The cache is named for the content as it was before tokenizing began."""
    columns = corpus.files[0].columns
    now = [file for source in corpus.sources for file in find_files(source, columns, corpus.key)]
    stamps = {file.name: (file.size, file.stamp) for file in now}
    for file in corpus.files:
        if stamps.get(file.name) != (file.size, file.stamp):
            raise DataError(f"{file.name} changed while it was being read. Run again once it is complete.")


def _content_hash(root: Folder, file: SourceFile) -> str:
    """A large file's hash is remembered by its name, size and times, unless it was changed a moment ago."""
    if file.table is not None or file.size < _REMEMBERED_FROM_BYTES:
        return _read_hash(file)
    note = f"hashes/{_hash([file.name, file.size, file.stamp])}"
    with contextlib.suppress(FileNotFoundError):
        return root.read(note).hex()
    settled = time.time_ns() - file.stamp[0] > _SETTLED_NS
    digest = _read_hash(file)
    if settled:
        root.write(note, bytes.fromhex(digest))
    return digest


def _read_hash(file: SourceFile) -> str:
    digest = hashlib.sha256()
    if file.table is not None:
        digest.update(file.table.schema.serialize())
        for batch in file.table.to_batches():
            digest.update(batch.serialize())
        return digest.hexdigest()
    try:
        with file.open() as stream:
            while piece := stream.read(2**22):
                digest.update(piece)
    except (OSError, pa.ArrowException) as error:
        raise DataError(f"{file.name}: cannot read it: {error}. Check your access to it.") from None
    return digest.hexdigest()


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
