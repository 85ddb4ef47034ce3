"""Evaluation examples that are also in the training data."""

import contextlib
from collections.abc import Iterable

import numpy as np

from rayft.data.preparing.workers import Here
from rayft.data.store.prepared import PreparedData, ShardSet
from rayft.data.store.shards import ShardReader
from rayft.storage.folder import Folder
from rayft.words import counted

_FEW_EXAMPLES = 2**13


def shared_examples(prepared: PreparedData, root: Folder, workers: Here) -> int:
    """Counting reads the index of all the data, so the count is remembered."""
    if not prepared.eval:
        return 0
    note = f"overlaps/{prepared.train_digest}-{prepared.eval_digest}"
    with contextlib.suppress(OSError, ValueError):
        return int(root.read(note))
    workers = workers if prepared.train_examples > _FEW_EXAMPLES else Here()
    (count,) = workers.map(_count_in_shards, [prepared])
    with contextlib.suppress(OSError):
        root.write(note, b"%d" % count)
    return count


def count_shared(training: Iterable[np.ndarray], evaluation: Iterable[np.ndarray]) -> int:
    """Both are examples' checksums, in batches."""
    distinct, counts = np.unique(np.concatenate([np.empty(0, np.uint64), *evaluation]), return_counts=True)
    shared = np.zeros(len(distinct), bool)
    for part in training if len(distinct) else ():
        nearest = np.minimum(np.searchsorted(distinct, part), len(distinct) - 1)
        shared[nearest[distinct[nearest] == part]] = True
    return int(counts[shared].sum())


def overlap_warning(shared: int, evaluated: int) -> str:
    return (
        f"{shared:,} of {counted(evaluated, 'evaluation example')} also in the training data: "
        "the evaluation loss will look better than it is."
    )


def _count_in_shards(prepared: PreparedData) -> int:
    return count_shared(_checksums(prepared.train), _checksums(prepared.eval))


def _checksums(sets: tuple[ShardSet, ...]) -> Iterable[np.ndarray]:
    return (entries["checksum"] for shards in sets for entries in ShardReader(shards).indexes())
