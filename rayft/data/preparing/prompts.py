"""The prompts of a run's evaluation examples, with the rows that they came from."""

import contextlib
import dataclasses
import functools
import itertools
import json
from collections.abc import Iterator
from typing import Any

from rayft.batch import Prompt
from rayft.config.sections import Config
from rayft.data.encoding.encoder import Encoder
from rayft.data.encoding.encoders import encoder_for
from rayft.data.encoding.prompts import prompts_in
from rayft.data.encoding.recipe import Recipe, Vocabulary, recipe_for
from rayft.data.preparing.cache import HELD_OUT, cache_in
from rayft.data.preparing.corpus import FEW_IMAGES, Corpus, corpus_of, source_groups, with_windows
from rayft.data.preparing.executors import LOCAL, SMALL_BYTES, JoinCluster, executor_for
from rayft.data.preparing.hashes import FileHashes
from rayft.data.preparing.image_survey import has_same_images
from rayft.data.reading.chunks import Chunk, read_chunks
from rayft.data.reading.image_files import MissingImage
from rayft.data.reading.rows import BadRow
from rayft.data.store.examples import image_name, stored_image
from rayft.data.store.prepared import PreparedData, ShardSet
from rayft.data.store.shards import ShardReader, read_prompts
from rayft.errors import DataError, storage_errors
from rayft.objectives.choice import objective_of
from rayft.storage.location import open_folder
from rayft.text import place

_VERSION = 2  # of the stored prompts

_Found = tuple[int, int, dict[str, Any]]  # a prompt's file, position and fields


def eval_prompts(
    config: Config,
    vocabulary: Vocabulary,
    data: PreparedData,
    most: int | None = None,
    join_cluster: JoinCluster = None,
) -> list[Prompt]:
    """The prompt of each evaluation row that has one, in order, and at most `most` for each named set."""
    encoder = encoder_for(recipe_for(config.data, vocabulary, objective_of(config).examples))
    by_set: dict[str | None, list[Prompt]] = {}
    for shards in data.eval:
        with storage_errors(f"read {shards.cache}"):
            found = itertools.islice(_prompts_of(shards, config, data, encoder, most, join_cluster), most)
            by_set.setdefault(shards.title, []).extend(found)
    if prompts := [prompt for own in by_set.values() for prompt in own[:most]]:
        return prompts
    raise DataError(
        "The evaluation data has no prompts to answer: it is plain text, all of which is learned. "
        "Give conversations, or prompt and completion rows, in data.eval."
    )


def as_prompts(corpus: Corpus) -> Corpus:
    """With its slices worked out. Its rows then need no answers, and keep all their columns."""
    files = [
        dataclasses.replace(file, options=dataclasses.replace(file.options, as_prompts=True, join_text=False))
        for file in corpus.files
    ]
    return with_windows(dataclasses.replace(corpus, files=files), LOCAL)


def chunks_of(corpus: Corpus) -> Iterator[Chunk]:
    for number, file in enumerate(corpus.files):
        yield from read_chunks(file, number)
        file.check_as_listed()


def _prompts_of(
    shards: ShardSet,
    config: Config,
    data: PreparedData,
    encoder: Encoder,
    most: int | None,
    join_cluster: JoinCluster,
) -> Iterator[Prompt]:
    """Shards of answers hold only tokens, so the rows are read once more, and then kept beside them."""
    if encoder.recipe.kind == "prompts":
        return (example[0].prompt for example, _ in ShardReader(shards).in_order() if example[0].prompt)
    if config.data.join_text:
        return iter(())
    folder, name = open_folder(shards.cache) / shards.name, _file_name(most)
    try:
        found = json.loads(folder.read(name if folder.exists(name) else _file_name(None)))
    except (FileNotFoundError, ValueError):
        if (corpus := _unchanged_corpus(shards, config, data)) is None:
            return _from_tokens(shards, config, encoder)
        found = None
        if join_cluster and _suits_a_task(shards, corpus, most):
            join_cluster()
            read = functools.partial(_in_a_task, shards, encoder.recipe, most)
            # Its sources may hold functions that a node cannot import.
            (found,) = executor_for(True).map(read, [dataclasses.replace(corpus, sources=[])])
        found = found or list(itertools.islice(_from_rows(shards, corpus, encoder), most))
        with contextlib.suppress(OSError):  # a cache that is only read still serves
            folder.write(name, json.dumps(found).encode())
    return (_as_prompt(shards, *one) for one in found)


def _as_prompt(shards: ShardSet, file: int, position: int, fields: dict[str, Any]) -> Prompt:
    images = tuple(stored_image(shards.root, digest) for digest in fields.get("images", ()))
    where = shards.place(file, position)
    return dataclasses.replace(Prompt(**fields), place=where, set_name=shards.title, images=images)


def _file_name(most: int | None) -> str:
    return f"prompts-v{_VERSION}-{most or 'all'}.json"


def _unchanged_corpus(shards: ShardSet, config: Config, data: PreparedData) -> Corpus | None:
    origin = next(origin for origin in data.origins if shards.cache.endswith(origin.folder))
    siblings = [other for other in data.origins if other.key == origin.key]
    try:
        corpus = corpus_of(config, origin.key, source_groups(config.data, origin.key)[siblings.index(origin)])
    except DataError:
        return None
    root = cache_in(config.storage)
    if FileHashes(root, corpus.files).digest(LOCAL, remember=False) != origin.content:
        return None
    return corpus if has_same_images(root, corpus, origin, LOCAL, remember=False) else None


def _suits_a_task(shards: ShardSet, corpus: Corpus, most: int | None) -> bool:
    """Whether it would read more than a few images, or a large file that holds them."""
    is_few = min(most or shards.examples, shards.examples) <= FEW_IMAGES and corpus.size <= SMALL_BYTES
    return shards.image_bytes > 0 and not (is_few or any(file.in_memory for file in corpus.files))


def _in_a_task(shards: ShardSet, recipe: Recipe, most: int | None, corpus: Corpus) -> list[_Found] | None:
    """None if this node lacks a file. The driver then reads them, and reports what is wrong."""
    try:
        for file in corpus.files:
            file.check_as_listed()
        return list(itertools.islice(_from_rows(shards, corpus, encoder_for(recipe), in_task=True), most))
    except (DataError, MissingImage, OSError):
        return None


def _from_rows(shards: ShardSet, corpus: Corpus, encoder: Encoder, in_task: bool = False) -> Iterator[_Found]:
    """A row that has a loss need not have a prompt. That is an error only if no row has one."""
    wanted = {row for index in ShardReader(shards).indexes() for row in index[["file", "position"]].tolist()}
    # A transform may make several rows of one, and only some of them may be held out.
    is_mixed = shards.name == HELD_OUT and any(file.options.transform for file in corpus.files)
    keys = {key for own in read_prompts([shards]) for key in own.tolist()} if is_mixed else None
    room = encoder.recipe.max_length - encoder.recipe.framing.is_causal
    first_fault, has_any = "", False
    for chunk in chunks_of(as_prompts(corpus)):
        for position, row in chunk.rows():
            if (chunk.file, position) not in wanted:
                continue
            try:
                given = list(prompts_in(row, chunk, encoder, as_taught=True))
            except BadRow as fault:
                if in_task and isinstance(fault, MissingImage):
                    raise
                first_fault = first_fault or f"{place(chunk.name, position)}: {fault}."
                continue
            for asked, prompt in given:
                is_text = asked.format == "text" or (asked.format == "pre-tokenized" and not prompt.answer)
                digests = [image.digest for image in prompt.images]
                is_stored = all(open_folder(shards.root).exists(image_name(one)) for one in digests)
                if (
                    not is_text
                    and is_stored
                    and len(prompt.ids) <= room
                    and (keys is None or asked.key in keys)
                ):
                    has_any = True
                    yield chunk.file, position, vars(prompt) | {"images": digests}
    if first_fault and not has_any:
        raise DataError(first_fault)


def _from_tokens(shards: ShardSet, config: Config, encoder: Encoder) -> Iterator[Prompt]:
    """Without the rows, the examples still tell each prompt and its answer."""
    if config.rewards:
        raise DataError(
            "Reward functions need the evaluation rows' columns, but the sources of those rows are gone or "
            "have changed. Put them back, or set data.eval=FILE."
        )
    text = encoder.tokenizer.text
    for example, where in ShardReader(shards).in_order():
        for one in (one for one in example if one.is_chosen is not False):
            ids, answer = (part.tolist() for part in encoder.recipe.framing.last_exchange(one))
            image_id = encoder.tokenizer.id_of(encoder.recipe.image_token)
            if ids and not (one.images and image_id in one.input_ids[len(ids) :].tolist()):
                content, expected = (
                    text(ids, with_special_tokens=True),
                    text(answer, with_special_tokens=False),
                )
                yield Prompt(ids, content, expected, {}, where, shards.title, one.images)
