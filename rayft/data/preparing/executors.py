"""Where the work of preparing runs: in this process, or in Ray Data tasks all over the cluster."""

import itertools
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from rayft.errors import InputError, storage_errors

T = TypeVar("T")
R = TypeVar("R")
JoinCluster = Callable[[], None] | None  # called once there is work for tasks. None keeps all work here

SMALL_BYTES = 2**18  # done sooner in this process than a task has started
_ITEMS_PER_TASK_SLOT = 64
_WAVE_BYTES = 2**28
_MOST_UNASKED_TASKS = 8  # a pod sees all of its machine's cores, but not all of its memory
_TOKENIZERS_PER_READER = 16


class Executor:
    """Runs in this process."""

    def each(self, function: Callable[[T], Iterator[R]], items: Iterable[T]) -> Iterator[R]:
        """All that the function yields for each item, in order."""
        return (result for item in items for result in function(item))

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        return list(self.each(lambda item: iter([function(item)]), items))


class RayExecutor(Executor):
    def slots(self) -> int:
        return _capacity()[0]

    def each(self, function: Callable[[T], Iterator[R]], items: Iterable[T]) -> Iterator[R]:
        """A wave at a time, so that memory does not grow with the items and new nodes are taken in."""
        from rayft.data.ray_data import packed, through_stages

        blocks = map(packed, items)
        while True:
            (slots, cpus), wave, size, fault = _capacity(), [], 0, None
            try:
                for block in blocks:
                    wave.append(block)
                    size += block.nbytes
                    if len(wave) >= slots * _ITEMS_PER_TASK_SLOT or size >= _WAVE_BYTES:
                        break
            except InputError as error:
                fault = error  # a bad row before this place is reported first, as it is without a cluster
            if not wave and not fault:
                return
            if wave:
                stage = _in_task(function), min(slots, len(wave)), cpus
                yield from through_stages(wave, [stage], in_order=True)
            if fault:
                raise fault

    def through(
        self,
        read: Callable[[T], Iterator[Any]],
        work: Callable[[Any], Iterator[R]],
        items: Sequence[T],
        fan_out: bool,
    ) -> Iterator[R]:
        """`work` on all that `read` yields. With `fan_out`, what is read of one item goes to many tasks."""
        from rayft.data.ray_data import packed, through_stages

        slots, cpus = _capacity()
        if slots == 1 or not fan_out:
            return self.each(lambda item: itertools.chain.from_iterable(map(work, read(item))), items)
        # Readers mostly wait, so they take no CPU from the others. Keeping the order would let only one read.
        readers = min(len(items), math.ceil(slots / _TOKENIZERS_PER_READER))
        stages = [(_in_task(read), readers, 0), (_in_task(work), slots, cpus)]
        return through_stages(list(map(packed, items)), stages, in_order=readers == 1)


LOCAL = Executor()


def executor_for(on_cluster: bool) -> Executor:
    connected = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    return RayExecutor() if on_cluster and connected else LOCAL


def _in_task(function: Callable[[Any], Iterator[R]]) -> Callable[[Any], Iterator[R]]:
    def run(item: Any) -> Iterator[R]:
        with storage_errors("keep tokenized data on a node"):
            yield from function(item)

    return run


def _capacity() -> tuple[int, int]:
    """How many tasks may run, and the CPUs that each asks for."""
    import ray

    if ray.available_resources().get("CPU", 0) >= 1:
        return int(ray.cluster_resources()["CPU"]), 1
    # With no CPU free, as on a head whose workers are yet to come, tasks ask for none rather than wait.
    return min(os.cpu_count() or 1, _MOST_UNASKED_TASKS), 0
