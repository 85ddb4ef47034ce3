"""A run's examples: those in the shards that it began with, for as long as its sources are unchanged.

So neither a newer rayft, nor an edited or random transform, changes a run that has begun.
"""

import contextlib
import dataclasses
import posixpath
from collections.abc import Callable, Iterator, Sequence

from rayft.config.data import Source, listed, storable
from rayft.config.sections import Config
from rayft.data.encoding.recipe import Vocabulary
from rayft.data.preparing.cache import cache_in, read_manifest
from rayft.data.preparing.corpus import KEYS, TRAIN, Corpus, corpus_of, source_groups
from rayft.data.preparing.executors import LOCAL, SMALL_BYTES, Executor, executor_for
from rayft.data.preparing.hashes import FileHashes, transformed_digest
from rayft.data.preparing.holdout import shared_prompts
from rayft.data.preparing.image_survey import ImageSurvey, has_same_images
from rayft.data.preparing.prepare import (
    CachedCorpus,
    check_sources,
    copy_images,
    is_prepared,
    prepare,
    prepared_from,
)
from rayft.data.store.prepared import Origin, PreparedData
from rayft.data.store.shards import MANIFEST
from rayft.errors import ConfigError, DataError, RayftError, storage_errors
from rayft.models.tokenizer import chat_template_text
from rayft.run.inputs import unnamed_shards
from rayft.run.inputs.vocabulary import end_ids_of
from rayft.run.record import RunRecord
from rayft.storage.checkpoint_paths import storage_of
from rayft.storage.folder import Folder

Say = Callable[[str], None]


class RunExamples:
    """A run's examples. Making one takes a quick look at the sources that will have to be tokenized."""

    def __init__(
        self,
        config: Config,
        vocabulary: Vocabulary,
        run: Folder,
        record: RunRecord | None,
        *,
        is_branch: bool = False,
        keys: Sequence[str] = KEYS,
    ) -> None:
        """`record` is that of the run in `run`, if it has begun. For a new branch, they are its parent's."""
        self._config, self._vocabulary, self._root = config, vocabulary, cache_in(config.storage)
        self._run, self._record, self._is_branch = run, record, is_branch
        self._keys = [key for key in keys if source_groups(config.data, key)]
        self.notices: list[str] = []  # about the rows, once they are prepared
        alike = [
            key for key in self._keys if record and _settings(config, key) == _settings(record.config, key)
        ]
        stored = {key: self._stored(key) for key in alike}
        self._has_lost_shards = TRAIN in stored and not stored[TRAIN] and not is_branch
        # Shards that will do unless the sources' content has changed.
        self._own = {key: own for key in alike if (own := self._with_present_files(stored[key]))}
        if others := [key for key in self._keys if key not in self._own]:
            with self._loss_explained():
                check_sources(config, vocabulary, others)

    def needs_cluster(self) -> bool:
        for one in (one for own in self._own.values() for one in own):
            calls_transform = self._is_branch and one.origin.rows
            if calls_transform or FileHashes(self._root, one.corpus.files).unread_bytes > SMALL_BYTES:
                return True
            origin = one.origin
            if (
                origin.images
                and not ImageSurvey(self._root, one.corpus, origin.content, origin.rows).is_quick()
            ):
                return True
        others = [key for key in self._keys if not self._unchanged(key, LOCAL, remember=False)]
        return bool(others) and not is_prepared(self._config, self._vocabulary, keys=others)

    def as_begun(self) -> PreparedData | None:
        """The run's own shards, whatever its sources hold now. None if gone, or for other settings."""
        if self._is_branch or self._own.keys() != set(self._keys):
            return None
        return self._prepared([one for own in self._own.values() for one in own])

    def prepare(
        self, *, on_cluster: bool, notice: Say, progress: Callable[[float], None] | None = None
    ) -> PreparedData:
        executor = executor_for(on_cluster)
        with storage_errors(f"keep tokenized data in {self._root}"):
            own = {key: self._unchanged(key, executor, remember=True) for key in self._keys}
            ready = [self._in_this_storage(one) for cached in own.values() for one in cached]
        self.notices = self._own_notices(ready)
        if all(own.values()):
            return self._prepared(ready)
        with self._loss_explained():
            data = prepare(
                self._config,
                self._vocabulary,
                on_cluster=on_cluster,
                notice=notice,
                report=self.notices.append,
                progress=progress,
                keys=[key for key in own if not own[key]],
                ready=ready,
            )
        return self._as_recorded(data) if own.get(TRAIN) else data

    def keep_shards(self) -> None:
        """Copy the shards that the record names into this storage, without looking at their sources."""
        for key in (key for key in KEYS if source_groups(self._config.data, key)):
            for one in self._stored(key):
                with storage_errors(f"keep tokenized data in {self._root}"):
                    self._in_this_storage(one)

    def check(self, data: PreparedData) -> None:
        """Refuses what was made again and came out otherwise, and a branch's misleading held-out rows."""
        if self._record is None:
            return
        resolved = self._record.resolved
        if self._has_lost_shards and data.train_digest != resolved.contents["data.train"]:
            raise DataError(f"data.train does not give the examples that it gave.\n{self._remedy()}")
        is_other = data.eval_digest != resolved.contents["data.eval"]
        if (
            self._is_branch
            and self._config.data.eval_fraction
            and is_other
            and not self._holds_out_well(data)
        ):
            raise ConfigError(
                f"data.eval_fraction would hold out other rows than {self._run} did, and that run may have "
                "trained on them. Give the branch the parent's data and settings for it, or evaluate on rows "
                "that neither trains on: data.eval_fraction=null data.eval=FILE."
            )

    def _holds_out_well(self, data: PreparedData) -> bool:
        """Whether the held-out prompts are all the parent's held-out ones, or all new to it."""
        if not (stored := self._stored(TRAIN)):
            return False
        parent, executor = self._prepared(stored), executor_for(on_cluster=True)
        with storage_errors(f"read {self._root}"):
            trained = shared_prompts(parent.train, data.eval, executor)
            held = shared_prompts(parent.eval, data.eval, executor)
        return trained == 0 and held in (0, data.eval_examples)

    def _stored(self, key: str) -> list[CachedCorpus]:
        """That setting's shards as the record has them, without their files. Empty unless all are whole."""
        assert self._record
        groups, named = source_groups(self._record.config.data, key), self._record.resolved.shards
        for root in self._caches():
            with storage_errors(f"read {root}"):
                if named is None:
                    origins = unnamed_shards.find(self._record, key, root)
                else:
                    origins = [Origin(**origin) for origin in named if origin["key"] == key]
                found = [
                    CachedCorpus(Corpus(key, sources, [], []), origin, root / origin.folder, manifest)
                    for sources, origin in zip(groups, origins, strict=False)
                    if (manifest := read_manifest(root / origin.folder))
                ]
            if found and len(found) == len(groups):
                data = self._prepared(found)
                digest = data.train_digest if key == TRAIN else data.eval_digest
                if digest == self._record.resolved.contents[key]:
                    return found
        return []

    def _caches(self) -> Iterator[Folder]:
        """This storage's, and those of where the run is and where it was, if they can be reached."""
        assert self._record
        yield self._root
        storages = [storage_of(self._run), self._record.config.storage]
        for storage in dict.fromkeys(storages):
            with contextlib.suppress(OSError, RayftError):
                if storage != self._config.storage and cache_in(storage).children():
                    yield cache_in(storage)

    def _with_present_files(self, stored: list[CachedCorpus]) -> list[CachedCorpus]:
        """The shards with their sources' files, if any are left. Empty if plainly made of other files."""
        own: list[CachedCorpus] = []
        for one in stored:
            key = one.corpus.key
            sources = source_groups(self._config.data, key)[len(own)]
            is_in_place = _paths(sources) == _paths(one.corpus.sources)
            try:
                plain = [dataclasses.replace(source, transform=None) for source in sources]
                corpus = dataclasses.replace(corpus_of(self._config, key, plain), sources=sources)
            except DataError:
                if not is_in_place:
                    return []
                corpus = Corpus(key, sources, [], [])
            may_change = self._is_branch or key != TRAIN
            if one.origin.content is None and not unnamed_shards.may_be_of(
                one, corpus, self._config, may_change
            ):
                return []
            own.append(dataclasses.replace(one, corpus=corpus))
        return own

    def _unchanged(self, key: str, executor: Executor, *, remember: bool) -> list[CachedCorpus]:
        """That setting's own shards, if its sources hold what they held. A branch calls its transforms."""
        unchanged = []
        for one in self._own.get(key, ()):
            content, files = one.origin.content, one.corpus.files
            content = FileHashes(self._root, files).digest(executor, remember=remember) if files else content
            if one.origin.content not in (None, content):
                return []
            if not has_same_images(self._root, one.corpus, one.origin, executor, remember):
                return []
            if self._is_branch and one.origin.rows:
                corpus = corpus_of(self._config, key, one.corpus.sources)
                if transformed_digest(corpus, executor) != one.origin.rows:
                    return []
            unchanged.append(
                dataclasses.replace(one, origin=dataclasses.replace(one.origin, content=content))
            )
        return unchanged

    def _in_this_storage(self, one: CachedCorpus) -> CachedCorpus:
        """Shards from elsewhere are copied: the nodes may not see them, and that place may be given up."""
        target = self._root / one.origin.folder
        if target.uri != one.folder.uri:
            copy_images(one, self._root)
            for name in sorted(one.folder.files(), key=lambda name: name == MANIFEST):
                target.copy_from(one.folder, name)
        return dataclasses.replace(one, folder=target)

    def _own_notices(self, own: list[CachedCorpus]) -> list[str]:
        notices = [
            f"{key}: its sources cannot be found, so the examples that the run began with are used."
            for key in dict.fromkeys(one.corpus.key for one in own if not one.corpus.files)
        ]
        is_unnamed = own and self._record and self._record.resolved.shards is None
        return [*notices, unnamed_shards.NOTICE] if is_unnamed else notices

    def _prepared(self, cached: list[CachedCorpus]) -> PreparedData:
        return self._as_recorded(prepared_from(cached, self._vocabulary.framing, "", ()))

    def _as_recorded(self, data: PreparedData) -> PreparedData:
        assert self._record
        ends = end_ids_of(self._record, self._vocabulary)
        return dataclasses.replace(data, format=self._record.resolved.data_format, end_of_turn_ids=ends)

    @contextlib.contextmanager
    def _loss_explained(self) -> Iterator[None]:
        try:
            yield
        except DataError as error:
            if not self._has_lost_shards:
                raise
            raise DataError(f"{error}\n{self._remedy()}") from None

    def _remedy(self) -> str:
        return (
            f"The tokenized data that the run began with is gone from {self._root}, or damaged. Put it back. "
            "Only the same files, transforms and release of rayft are sure to make it again.\n"
            f"Or go on from the run's weights: `rayft export {self._run} FOLDER`, and start a run of another "
            "name with lora.init_from=FOLDER, or with model.name=FOLDER if all weights were trained."
        )


def _settings(config: Config, key: str) -> tuple[object, ...]:
    """All that may differ from an earlier run's config and decides that setting's tokens, but for places."""
    data, template = storable(config.data), config.model.chat_template
    sources = [
        dataclasses.replace(
            source, path="", image_folder=None, transform=posixpath.basename(source.transform or "")
        )
        for source in listed(data.train if key == TRAIN else data.eval)
    ]
    with contextlib.suppress(ConfigError):
        template = template and chat_template_text(template)
    shared = dataclasses.replace(data, train="", eval=None, shuffle=True)
    return sources, shared, template, config.model.template_arguments, config.model.max_image_pixels


def _paths(sources: list[Source]) -> list[str]:
    return [str(source.path) for source in sources]
