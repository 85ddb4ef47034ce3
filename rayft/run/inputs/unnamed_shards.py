"""Finding the shards of a run whose record is older than format 4, and has only a digest of its examples."""

import contextlib
import functools
import itertools
import math
import posixpath

from rayft.config.data import Source
from rayft.config.sections import Config
from rayft.data.preparing.cache import HELD_OUT, KEPT, Manifest, read_manifest
from rayft.data.preparing.corpus import TRAIN, Corpus, corpus_of, source_groups, with_windows
from rayft.data.preparing.executors import LOCAL
from rayft.data.preparing.prepare import CachedCorpus, data_digest
from rayft.data.reading.chunks import count_rows
from rayft.data.store.order import quotas_for
from rayft.data.store.prepared import Origin
from rayft.errors import InputError
from rayft.run.record import RunRecord
from rayft.storage.folder import Folder

NOTICE = (
    "An earlier rayft prepared this data. The run goes on with the examples that it began with, even if its "
    "files were edited since. A new run may get other ones from the same files."
)
_LAST_CACHE_VERSION = 3
_FEW_TRIES, _MOST_TRIES = 10**4, 10**6


def find(record: RunRecord, key: str, root: Folder) -> list[Origin]:
    """The folders in `root` whose sets give the record's digest for that setting, or none."""
    config, resolved = record.config, record.resolved
    groups = source_groups(config.data, key)
    manifests = {name: one for name in root.children() if (one := read_manifest(root / name))}
    fitting = {name: one for name, one in manifests.items() if _fits(one, record, key)}
    choices = [list(fitting)] * len(groups)
    if math.prod(map(len, choices)) > _FEW_TRIES:
        choices = [_with_as_many_rows(fitting, config, key, sources) for sources in groups]
    weights = [sources[0].weight or 1.0 for sources in groups]
    # The quotas depend only on the total.
    quotas = functools.cache(lambda total: quotas_for([total], weights) if key == TRAIN else ())
    for names in itertools.islice(itertools.product(*choices), _MOST_TRIES):
        kept, held = ([fitting[name].sets[which] for name in names] for which in (KEPT, HELD_OUT))
        total = sum(one.examples for one in kept)
        if key == TRAIN and -(-total // config.train.batch_size) != resolved.steps_per_epoch:
            continue
        held_digest = resolved.contents["data.eval"] if config.data.eval_fraction else None
        digests = data_digest([one.digest for one in kept], quotas(total))
        if (digests, data_digest([one.digest for one in held if one.examples])) == (
            resolved.contents[key],
            held_digest,
        ):
            return [Origin(key, name, content=None, rows=None) for name in names]
    return []


def may_be_of(stored: CachedCorpus, corpus: Corpus, config: Config, may_change: bool) -> bool:
    """Whether the shards may be of these files. Only their names and numbers of rows can tell."""
    before, now = ([str(source.path) for source in one.sources] for one in (stored.corpus, corpus))
    rows = stored.manifest.tally["rows"]
    if before != now:
        same_names = list(map(posixpath.basename, before)) == list(map(posixpath.basename, now))
        return same_names and _rows_in(corpus, config) == rows
    # A folder may stand for other files than it did. And a run's training data had no leave to change.
    return not may_change or corpus.names != now or _rows_in(corpus, config) in (rows, None)


def _fits(manifest: Manifest, record: RunRecord, key: str) -> bool:
    if manifest.version > _LAST_CACHE_VERSION:
        return False
    if manifest.sets[HELD_OUT].examples and not record.config.data.eval_fraction:
        return False
    return key != TRAIN or set(manifest.tally["formats"]) <= set(record.resolved.data_format.split(", "))


def _with_as_many_rows(
    manifests: dict[str, Manifest], config: Config, key: str, sources: list[Source]
) -> list[str]:
    """The folders that were made of as many rows as the sources have, or all if there is none."""
    rows = None
    with contextlib.suppress(InputError):
        rows = _rows_in(corpus_of(config, key, sources), config)
    return [name for name, one in manifests.items() if one.tally["rows"] == rows] or list(manifests)


def _rows_in(corpus: Corpus, config: Config) -> int | None:
    with contextlib.suppress(InputError):
        files = with_windows(corpus, LOCAL).files
        return sum(len(range(*one.window)) if one.window else count_rows(one) for one in files)
    return None
