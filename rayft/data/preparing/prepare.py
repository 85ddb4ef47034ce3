"""Tokenizing a config's data once, into the cache."""

import contextlib
import dataclasses
import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from rayft.batch import Image
from rayft.config.sections import Config
from rayft.data.encoding.encoders import encoder_for
from rayft.data.encoding.recipe import Recipe, Vocabulary, recipe_for
from rayft.data.preparing import cache
from rayft.data.preparing.cache import HELD_OUT, KEPT, Manifest, cache_in
from rayft.data.preparing.corpus import FEW_IMAGES, KEYS, TRAIN, Corpus, find_corpora
from rayft.data.preparing.executors import LOCAL, SMALL_BYTES, Executor, executor_for
from rayft.data.preparing.hashes import FileHashes, json_hash, transformed_digest
from rayft.data.preparing.holdout import none_held_out, overlap_warning, shared_prompts
from rayft.data.preparing.image_survey import ImageSurvey, has_same_images
from rayft.data.preparing.parts import Progress
from rayft.data.preparing.tally import Tally, nothing_left
from rayft.data.preparing.tokenizing import tokenize
from rayft.data.reading.chunks import read_chunks
from rayft.data.store.order import quotas_for
from rayft.data.store.prepared import Origin, PreparedData, ShardSet
from rayft.data.store.shards import ShardReader, write_image
from rayft.errors import DataError, storage_errors
from rayft.framing import Framing
from rayft.objectives.choice import objective_of
from rayft.storage.folder import Folder
from rayft.text import counted

_CHECKED_FILES = 8
_CHECKED_BYTES, _MOST_CHECKED_BYTES = 2**15, 2**21


@dataclass(frozen=True)
class CachedCorpus:
    """A corpus with its shards."""

    corpus: Corpus
    origin: Origin
    folder: Folder
    manifest: Manifest


def check_sources(config: Config, vocabulary: Vocabulary, keys: Sequence[str] = KEYS) -> None:
    """A quick look, without Ray: the sources exist, and the first rows of the first files can be used."""
    recipe = recipe_for(config.data, vocabulary, objective_of(config).examples)
    for group in _groups(config, keys):
        if not (_is_known(config, group, recipe, 0) and _is_cached(config, group, recipe)):
            for corpus in group:
                _check_first_rows(corpus, recipe)


def is_prepared(
    config: Config, vocabulary: Vocabulary, budget: int = SMALL_BYTES, keys: Sequence[str] = KEYS
) -> bool:
    """Whether `prepare` needs no cluster: all is in the cache, and `budget` bytes of reading show that."""
    groups = _groups(config, keys)
    recipe = recipe_for(config.data, vocabulary, objective_of(config).examples)
    return all(_is_known(config, one, recipe, budget) and _is_cached(config, one, recipe) for one in groups)


def prepare(
    config: Config,
    vocabulary: Vocabulary,
    *,
    on_cluster: bool,
    notice: Callable[[str], None],
    report: Callable[[str], None] | None = None,
    progress: Callable[[float], None] | None = None,
    keys: Sequence[str] = KEYS,
    ready: Sequence[CachedCorpus] = (),
) -> PreparedData:
    """Prepares the sources of the settings in `keys`, and adds those that are `ready`.

    `report`, or else `notice`, is told at the end what became of the rows. `progress` is given the share that
    is done, and only if there is something to tokenize.
    """
    recipe = recipe_for(config.data, vocabulary, objective_of(config).examples)
    executor = executor_for(on_cluster)
    with storage_errors(f"keep tokenized data in {cache_in(config.storage)}"):
        groups = _groups(config, keys)
        size = sum(corpus.size for group in groups for corpus in group)
        made = _cached(config, groups, recipe, executor, Progress(notice, progress, size))
        formats = [name for one in made if one.corpus.key == TRAIN for name in one.manifest.tally["formats"]]
        formats = list(dict.fromkeys(formats))
        end_ids = encoder_for(recipe).end_of_turn_ids(formats)
        prepared = prepared_from([*ready, *made], recipe.framing, ", ".join(formats), end_ids)
        if config.data.eval_fraction is not None and not prepared.eval:
            raise none_held_out(config.data.eval_fraction, prepared.train_examples)
        notices = list(_summary(made, prepared, recipe))
        may_overlap = config.data.eval and prepared.train
        if may_overlap and (shared := shared_prompts(prepared.train, prepared.eval, executor)):
            notices.append(overlap_warning(shared, prepared.eval_examples))
    for text in notices:
        (report or notice)(text)
    return prepared


def prepared_from(
    cached: Sequence[CachedCorpus], framing: Framing, format_name: str, end_of_turn_ids: Sequence[int]
) -> PreparedData:
    training = [one for one in cached if one.corpus.key == TRAIN]
    train = [(one, KEPT) for one in training]
    evaluation = [(one, HELD_OUT) for one in training if one.manifest.sets[HELD_OUT].examples]
    evaluation += [(one, KEPT) for one in cached if one.corpus.key != TRAIN]
    sizes = [one.manifest.sets[KEPT].examples for one in training]
    quotas = quotas_for(sizes, [one.corpus.weight for one in training])
    return PreparedData(
        train=tuple(itertools.starmap(_shard_set, train)),
        quotas=quotas,
        eval=tuple(itertools.starmap(_shard_set, evaluation)),
        framing=framing,
        format=format_name,
        longest=max(written.longest for one in cached for written in one.manifest.sets.values()),
        train_digest=data_digest([one.manifest.sets[name].digest for one, name in train], quotas),
        eval_digest=data_digest([one.manifest.sets[name].digest for one, name in evaluation]),
        end_of_turn_ids=tuple(end_of_turn_ids),
        origins=tuple(one.origin for one in cached),
    )


def data_digest(sets: Sequence[str], quotas: Sequence[int] = ()) -> str | None:
    """One digest for those of several sets of examples, or None if there is no set."""
    return hashlib.sha256(" ".join([*sets, *map(str, quotas)]).encode()).hexdigest()[:32] if sets else None


def copy_images(one: CachedCorpus, root: Folder) -> None:
    """Copies the images of its examples into another storage's cache."""
    for name in one.manifest.sets if one.manifest.tally.get("images") else ():
        for example, _ in ShardReader(_shard_set(one, name)).in_order():
            for image in example[0].images:
                write_image(root, image)


def _groups(config: Config, keys: Sequence[str]) -> list[list[Corpus]]:
    """The corpora that are made together. What one holds out depends on all the others."""
    corpora = find_corpora(config, keys)
    return [corpora] if config.data.eval_fraction and corpora else [[corpus] for corpus in corpora]


def _origins(
    config: Config, group: list[Corpus], recipe: Recipe, executor: Executor, *, remember: bool
) -> tuple[list[Corpus], list[Origin]]:
    """The corpora with their images, and each one's cache key. Without `remember` it writes nothing."""
    root = cache_in(config.storage)
    contents = [FileHashes(root, one.files).digest(executor, remember=remember) for one in group]
    rows = [transformed_digest(corpus, executor) for corpus in group]
    if recipe.processor:
        surveys = [ImageSurvey(root, *one) for one in zip(group, contents, rows, strict=True)]
        found = [one.found(executor, remember=remember) for one in surveys]
        group = [dataclasses.replace(one, images=images) for one, images in zip(group, found, strict=True)]
    keys = [cache.key_of(*one, recipe) for one in zip(group, contents, rows, strict=True)]
    if config.data.eval_fraction:
        keys = [json_hash([key, keys, config.data.eval_fraction, config.seed])[:32] for key in keys]
    images = [one.images.digest if one.images else None for one in group]
    return group, [Origin(group[0].key, *one) for one in zip(keys, contents, rows, images, strict=True)]


def _is_known(config: Config, group: list[Corpus], recipe: Recipe, budget: int) -> bool:
    """Whether their keys can be had by reading `budget` bytes, and calling no transform."""
    root = cache_in(config.storage)
    for one in group:
        if one.has_transform or (hashes := FileHashes(root, one.files)).unread_bytes > budget:
            return False
        content = recipe.processor and hashes.digest(LOCAL, remember=False)
        if content and not ImageSurvey(root, one, content, None).is_quick(budget):
            return False
    return True


def _is_cached(config: Config, group: list[Corpus], recipe: Recipe) -> bool:
    root = cache_in(config.storage)
    with storage_errors(f"keep tokenized data in {root}"):
        _, origins = _origins(config, group, recipe, LOCAL, remember=False)
        return all(cache.read_manifest(root / one.folder) for one in origins)


def _cached(
    config: Config, groups: list[list[Corpus]], recipe: Recipe, executor: Executor, progress: Progress
) -> list[CachedCorpus]:
    root, cached = cache_in(config.storage), list[CachedCorpus]()
    for listed in groups:
        group, origins = _origins(config, listed, recipe, executor, remember=True)
        folders = [root / origin.folder for origin in origins]
        if not (manifests := cache.read_manifests(folders)):
            manifests = cache.build(group, folders, config, recipe, executor, progress)
            for corpus, origin, folder in zip(listed, origins, folders, strict=True):
                if not has_same_images(root, corpus, origin, executor):
                    folder.delete_all()
                    raise DataError(f"{corpus.key}: an image changed while it was being read. Run again.")
        cached += map(CachedCorpus, group, origins, folders, manifests)
    if 0 < progress.done_bytes < progress.total_bytes:
        progress.advance(progress.total_bytes)
    return cached


class _Enough(Exception):
    """The rest of the images are for tasks to read."""


def _check_first_rows(corpus: Corpus, recipe: Recipe) -> None:
    images = itertools.count(1)

    def count(_: Image) -> None:
        if next(images) >= FEW_IMAGES:
            raise _Enough

    in_slices = {number for first, end, _ in corpus.slices for number in range(first, end)}
    files = [file for number, file in enumerate(corpus.files) if number not in in_slices and file.is_at_hand]
    is_empty = len(corpus.files) == len(files) <= _CHECKED_FILES
    for file in files[:_CHECKED_FILES]:
        for chunk in itertools.islice(read_chunks(file, 0, _CHECKED_BYTES), 1):
            is_empty = False
            if chunk.size <= _MOST_CHECKED_BYTES:  # a book is not tokenized twice
                with contextlib.suppress(_Enough):
                    tokenize(chunk, recipe, count)
    if is_empty:
        raise nothing_left(corpus, recipe, Tally())


def _shard_set(one: CachedCorpus, name: str) -> ShardSet:
    written, title = one.manifest.sets[name], one.corpus.sources[0].name
    examples = sum(own.examples for own in one.manifest.sets.values())
    image_bytes = -(-one.manifest.tally.get("image_bytes", 0) // examples)
    names = (*one.corpus.names,)
    return ShardSet(one.folder.uri, name, written.examples, written.tokens, names, title, image_bytes)


def _summary(made: list[CachedCorpus], prepared: PreparedData, recipe: Recipe) -> Iterator[str]:
    for index, one in enumerate(made):
        corpus, tally = one.corpus, Tally(**one.manifest.tally)
        tally.check_flaws(corpus.key, corpus.names, recipe)
        kept, held = one.manifest.sets[KEPT], one.manifest.sets[HELD_OUT]
        text = f"{counted(kept.examples, 'example')}, {counted(kept.tokens, 'token')}"
        if held.examples:
            text += f"; {held.examples:,} more held out for evaluation"
        if len(prepared.quotas) > 1 and corpus.key == TRAIN:
            quota = prepared.quotas[index]
            share, passes = quota / prepared.train_examples, quota / kept.examples
            text += f"; {share:.1%} of the mixture, read {passes:.2f} times an epoch"
        yield f"{corpus.key}: {tally.description(corpus.names, recipe)}: {text}."
        for warning in tally.warnings(corpus.names, recipe, f"{one.folder}/{cache.REPORT}"):
            yield f"{corpus.key}: {warning}."
