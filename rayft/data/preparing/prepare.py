"""Tokenizing a config's data once, into the cache."""

import dataclasses
import hashlib
import itertools
from collections.abc import Callable, Iterator

from rayft.config.sections import Config
from rayft.data.encoding.encoders import encoder_for
from rayft.data.encoding.recipe import Recipe, Vocabulary, recipe_for
from rayft.data.preparing import cache, first_edition
from rayft.data.preparing.assembly import HELD_OUT, KEPT
from rayft.data.preparing.corpus import Corpus, find_corpora
from rayft.data.preparing.hashes import Hashes
from rayft.data.preparing.overlap import overlap_warning, shared_examples
from rayft.data.preparing.pipeline import none_held_out, nothing_left, tokenized
from rayft.data.preparing.tally import Tally
from rayft.data.preparing.workers import SMALL_BYTES, Here, workers_for
from rayft.data.reading.splits import EvalSource
from rayft.data.store.order import quotas_for
from rayft.data.store.prepared import PreparedData, ShardSet
from rayft.data.store.shards import MANIFEST
from rayft.edition import FIRST_EDITION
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
    recipe = recipe_for(config.data, vocabulary, config.objective.name)
    for corpus in find_corpora(config):
        # A run of the first edition may have its shards, of rows that would now be refused.
        if vocabulary.edition == FIRST_EDITION or _is_cached(config, corpus, recipe, vocabulary, 0):
            continue
        in_slices = {number for first, end, _ in corpus.slices for number in range(first, end)}
        files = [
            file for number, file in enumerate(corpus.files) if number not in in_slices and file.is_at_hand
        ]
        tally = Tally()
        for file in files[:_CHECKED_FILES]:
            alone = dataclasses.replace(corpus, files=[file], slices=[])
            list(itertools.islice(tokenized(alone, recipe, tally, _CHECKED_BYTES), 1))
        if not tally.rows and len(corpus.files) == len(files) <= _CHECKED_FILES:
            raise nothing_left(corpus, recipe, tally)


def is_prepared(config: Config, vocabulary: Vocabulary, budget: int = SMALL_BYTES) -> bool:
    """Whether `prepare` needs no cluster: all is in the cache, and `budget` bytes of reading show that."""
    recipe = recipe_for(config.data, vocabulary, config.objective.name)
    return all(_is_cached(config, corpus, recipe, vocabulary, budget) for corpus in find_corpora(config))


def prepare(
    config: Config,
    vocabulary: Vocabulary,
    *,
    on_cluster: bool,
    notice: Callable[[str], None],
    progress: Callable[[float], None] | None = None,
) -> PreparedData:
    """`progress` is given the share that is done, and only if there is something to tokenize."""
    recipe, root, workers = (
        recipe_for(config.data, vocabulary, config.objective.name),
        _root(config),
        workers_for(on_cluster),
    )
    with storage_errors(f"keep tokenized data in {root}"):
        cached = list(
            _cached(find_corpora(config), root, recipe, vocabulary.edition, workers, notice, progress)
        )
        prepared = _prepared(cached, recipe)
        if config.data.eval_fraction is not None and not prepared.eval_examples:
            raise none_held_out(config.data.eval_fraction, prepared.train_examples)
        for text in _notices(cached, prepared, recipe):
            notice(text)
        if shared := shared_examples(prepared, root, workers):
            notice(overlap_warning(shared, prepared.eval_examples))
    return prepared


def _root(config: Config) -> Folder:
    return open_folder(config.storage) / ".shards"


def _is_cached(config: Config, corpus: Corpus, recipe: Recipe, vocabulary: Vocabulary, budget: int) -> bool:
    """As far as can be told by reading `budget` bytes of it."""
    root = _root(config)
    with storage_errors(f"keep tokenized data in {root}"):
        hashes = Hashes(root, corpus.files)
        if sum(max(file.size, 1) for file in hashes.unread) > budget:
            return False
        digests = hashes.complete(Here(), remember=False)
        return cache.look_up(root, corpus, digests, recipe, vocabulary.edition)[1] is not None


def _cached(
    corpora: list[Corpus],
    root: Folder,
    recipe: Recipe,
    edition: int,
    workers: Here,
    notice: Callable[[str], None],
    progress: Callable[[float], None] | None,
) -> Iterator[_Cached]:
    total, before, shown = sum(corpus.size for corpus in corpora), 0, None

    def advance(done: float) -> None:
        nonlocal shown
        shown = min(max(shown or 0.0, (before + done) / max(total, 1)), 1.0)
        if progress:
            progress(shown)

    for corpus in corpora:
        hashes = Hashes(root, corpus.files).complete(workers, remember=True)
        folder, manifest = cache.look_up(root, corpus, hashes, recipe, edition)
        if manifest is None:
            if folder.exists(MANIFEST) and cache.read_manifest(folder) is None:
                notice(f"{corpus.key}: the tokenized data in {folder} is damaged, and is made again.")
            advance(0)
            try:
                manifest = cache.build(folder, corpus, recipe, workers, notice, advance)
            except DataError as error:
                raise (
                    DataError(f"{error}\n{first_edition.LOST}") if edition == FIRST_EDITION else error
                ) from None
        before += corpus.size
        yield corpus, folder, manifest
    if shown is not None and shown < 1:
        advance(total)


def _prepared(cached: list[_Cached], recipe: Recipe) -> PreparedData:
    sets: dict[bool, list[ShardSet]] = {True: [], False: []}
    digests: dict[bool, list[str]] = {True: [], False: []}
    for corpus, folder, manifest in cached:
        for name, written in manifest.sets.items():
            if written.examples:
                trains = corpus.key == "data.train" and name == KEPT
                sets[trains].append(
                    ShardSet(
                        folder.uri,
                        name,
                        written.examples,
                        written.tokens,
                        (*corpus.names,),
                        corpus.sources[0].name,
                    )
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
        kept, held = manifest.sets[KEPT], manifest.sets[HELD_OUT]
        text = f"{counted(kept.examples, 'example')}, {counted(kept.tokens, 'token')}"
        if held.examples:
            text += f"; {held.examples:,} more held out for evaluation"
        trains = corpus.key == "data.train" and not isinstance(corpus.sources[0], EvalSource)
        if len(prepared.quotas) > 1 and trains:
            quota = prepared.quotas[index]
            share, passes = quota / prepared.train_examples, quota / kept.examples
            text += f"; {share:.1%} of the mixture, read {passes:.2f} times an epoch"
        yield f"{corpus.key}: {manifest.tally.description(corpus.names, recipe)}: {text}."
        for warning in manifest.tally.warnings(corpus.names, recipe, f"{folder}/{cache.REPORT}"):
            yield f"{corpus.key}: {warning}."
    conversations = recipe.uses_template(prepared.format.split(", "))
    if conversations and (endless := encoder_for(recipe).template_warning()):
        yield endless
    if any(manifest.version == cache.FIRST_CACHE_VERSION for _, _, manifest in cached):
        yield first_edition.KEPT
