"""Tokenizing a config's data once, into the cache."""

import dataclasses
import hashlib
import itertools
from collections.abc import Callable, Iterator

import numpy as np

from rayft.config.sections import Config
from rayft.data.encoding.encoders import encoder_for
from rayft.data.encoding.recipe import Recipe, Vocabulary, recipe_for
from rayft.data.encoding.tokenizing import tokenize_here
from rayft.data.preparing import cache
from rayft.data.preparing.pipeline import Corpus, checked, chunks_of, find_corpora, nothing_left
from rayft.data.preparing.tally import Tally
from rayft.data.store.order import quotas_for
from rayft.data.store.prepared import PreparedData, ShardSet
from rayft.data.store.shards import MANIFEST, ShardReader
from rayft.errors import DataError
from rayft.storage.faults import storage_errors
from rayft.storage.folder import Folder
from rayft.storage.location import open_folder
from rayft.words import counted

_CHECKED_FILES = 8
_CHECKED_BYTES = 2**15

_Cached = tuple[Corpus, Folder, cache.CacheManifest]


def check_sources(config: Config, vocabulary: Vocabulary) -> None:
    """A quick look, without Ray: the sources exist, and the first rows of the first files can be used."""
    recipe = recipe_for(config.data, vocabulary)
    for corpus in find_corpora(config):
        tally = Tally()
        for file in corpus.files[:_CHECKED_FILES]:
            alone = dataclasses.replace(corpus, files=[file])
            chunks = itertools.islice(chunks_of(alone, recipe, tally, _CHECKED_BYTES), 1)
            list(checked(tokenize_here(chunks, recipe), alone, recipe, tally))
        if not tally.rows and len(corpus.files) <= _CHECKED_FILES:
            raise nothing_left(corpus, recipe, tally)


def is_prepared(config: Config, vocabulary: Vocabulary) -> bool:
    """Whether `prepare` would find everything in the cache, and so need no cluster."""
    recipe, root = recipe_for(config.data, vocabulary), _root(config)
    with storage_errors(f"keep tokenized data in {root}"):
        return all(
            cache.read_manifest(cache.cache_folder(root, item, recipe, vocabulary.edition))
            for item in find_corpora(config)
        )


def prepare(
    config: Config,
    vocabulary: Vocabulary,
    *,
    on_cluster: bool,
    notice: Callable[[str], None],
    progress: Callable[[float], None] | None = None,
) -> PreparedData:
    """`progress` is given the share that is done, and only if there is something to tokenize."""
    recipe, root = recipe_for(config.data, vocabulary), _root(config)
    with storage_errors(f"keep tokenized data in {root}"):
        cached = list(
            _cached(find_corpora(config), root, recipe, vocabulary.edition, on_cluster, notice, progress)
        )
        prepared = _prepared(cached, recipe)
        if config.data.eval_fraction is not None and not prepared.eval_examples:
            raise DataError(
                f"data.eval_fraction={config.data.eval_fraction} holds out none of the "
                f"{counted(prepared.train_examples, 'example')}. Raise it, or give data.eval."
            )
        for text in _notices(cached, prepared, recipe):
            notice(text)
    return prepared


def _root(config: Config) -> Folder:
    return open_folder(config.storage) / ".shards"


def _cached(
    corpora: list[Corpus],
    root: Folder,
    recipe: Recipe,
    edition: int,
    on_cluster: bool,
    notice: Callable[[str], None],
    progress: Callable[[float], None] | None,
) -> Iterator[_Cached]:
    sizes = [sum(file.size for file in corpus.files) for corpus in corpora]
    before, shown = 0, None

    def advance(done: float) -> None:
        nonlocal shown
        shown = min(max(shown or 0.0, (before + done) / max(sum(sizes), 1)), 1.0)
        if progress:
            progress(shown)

    for corpus, size in zip(corpora, sizes, strict=True):
        folder = cache.cache_folder(root, corpus, recipe, edition)
        if (manifest := cache.read_manifest(folder)) is None:
            if folder.exists(MANIFEST) and cache.read_manifest(folder) is None:
                notice(f"{corpus.key}: the tokenized data in {folder} is damaged, and is made again.")
            tokenize = tokenize_here
            if on_cluster:
                from rayft.data.preparing.distributed import tokenize_on_cluster as tokenize
            advance(0)
            manifest = cache.build(folder, corpus, recipe, tokenize, advance)
        before += size
        yield corpus, folder, manifest
    if shown is not None and shown < 1:
        advance(1)


def _prepared(cached: list[_Cached], recipe: Recipe) -> PreparedData:
    sets: dict[bool, list[ShardSet]] = {True: [], False: []}
    digests: dict[bool, list[str]] = {True: [], False: []}
    for corpus, folder, manifest in cached:
        for name, written in manifest.sets.items():
            if written.examples:
                trains = corpus.key == "data.train" and name == cache.KEPT
                sets[trains].append(
                    ShardSet(folder.uri, name, written.examples, written.tokens, (*corpus.names,))
                )
                digests[trains].append(written.digest)
    training = [(corpus, manifest) for corpus, _, manifest in cached if corpus.key == "data.train"]
    quotas = quotas_for([shards.examples for shards in sets[True]], [corpus.weight for corpus, _ in training])
    formats = list(dict.fromkeys(name for _, manifest in training for name in manifest.tally.formats))
    return PreparedData(
        train=tuple(sets[True]),
        quotas=quotas,
        eval=tuple(sets[False]),
        framing=recipe.framing,
        format=", ".join(formats),
        longest=max(written.longest for _, _, manifest in cached for written in manifest.sets.values()),
        train_digest=_digest([*digests[True], *map(str, quotas)]),
        eval_digest=_digest(digests[False]) if sets[False] else None,
        end_of_turn_ids=encoder_for(recipe).end_of_turn_ids(formats),
    )


def _digest(parts: list[str]) -> str:
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:32]


def _notices(cached: list[_Cached], prepared: PreparedData, recipe: Recipe) -> Iterator[str]:
    for index, (corpus, folder, manifest) in enumerate(cached):
        kept, held = manifest.sets[cache.KEPT], manifest.sets[cache.HELD_OUT]
        text = f"{counted(kept.examples, 'example')}, {counted(kept.tokens, 'token')}"
        if held.examples:
            text += f"; {held.examples:,} more held out for evaluation"
        if len(prepared.quotas) > 1 and corpus.key == "data.train":
            quota = prepared.quotas[index]
            share, passes = quota / prepared.train_examples, quota / kept.examples
            text += f"; {share:.1%} of the mixture, {passes:.2f} passes an epoch"
        yield f"{corpus.key}: {manifest.tally.description(corpus.names, recipe)}: {text}."
        for warning in manifest.tally.warnings(corpus.names, recipe, f"{folder}/{cache.REPORT}"):
            yield f"{corpus.key}: {warning}."
    conversations = recipe.uses_template(prepared.format.split(", "))
    if conversations and (endless := encoder_for(recipe).template_warning()):
        yield endless
    if shared := _shared_examples(prepared):
        yield (
            f"{shared:,} of {counted(prepared.eval_examples, 'evaluation example')} also in the training "
            "data: the evaluation loss will look better than it is."
        )


def _shared_examples(prepared: PreparedData) -> int:
    if not prepared.eval:
        return 0
    evaluation = np.concatenate(
        [part for shards in prepared.eval for part in ShardReader(shards).checksums()]
    )
    distinct, counts = np.unique(evaluation, return_counts=True)
    shared = np.zeros(len(distinct), bool)
    for shards in prepared.train:
        for part in ShardReader(shards).checksums():
            nearest = np.minimum(np.searchsorted(distinct, part), len(distinct) - 1)
            shared[nearest[distinct[nearest] == part]] = True
    return int(counts[shared].sum())
