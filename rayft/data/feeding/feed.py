"""One rank's part of each step, read straight from the shards."""

import dataclasses
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from rayft.batch import RankBatch
from rayft.config.sections import Config
from rayft.data.store.order import Order, spread
from rayft.data.store.prepared import PreparedData, ShardSet
from rayft.data.store.shards import ShardReader
from rayft.framing import Framing
from rayft.objectives.choice import objective_of
from rayft.text import place

_READ_TOKENS = 2**19  # of one rank, in one read
_READ_IMAGE_BYTES = 2**24  # likewise
_READ_EXAMPLES = 2**13  # of all ranks, since each rank works out the whole spread
_READ_STEPS = 128  # with small batches, reading further ahead only slows each restart

T = TypeVar("T")


@dataclass(frozen=True)
class Schedule:
    """All that decides one rank's batches, for training or for evaluation."""

    sets: tuple[ShardSet, ...]
    quotas: tuple[int, ...]
    batch_size: int
    seed: int | None
    framing: Framing
    rank: int
    world_size: int

    def order(self) -> Order:
        return Order(tuple(shards.examples for shards in self.sets), self.quotas, self.batch_size, self.seed)

    def reads(self, first_step: int, last_step: int) -> Iterator[range]:
        """The steps in runs that are read together.

        The first is short, so that training starts at once. They grow by doubling, so that each is read
        before the one before it is used up.
        """
        if first_step > last_step:
            return
        length = max(shards.tokens / shards.examples for shards in self.sets)
        examples = min(_READ_TOKENS / length, _READ_IMAGE_BYTES / max(1, *(s.image_bytes for s in self.sets)))
        steps = examples / max(1, self.batch_size / self.world_size)
        most = max(1, int(min(steps, _READ_EXAMPLES / self.batch_size, _READ_STEPS)))
        count = max(1, most // 4)
        while first_step <= last_step:
            yield range(first_step, min(first_step + count, last_step + 1))
            first_step, count = first_step + count, min(2 * count, most)


def train_schedule(prepared: PreparedData, config: Config, rank: int, world_size: int) -> Schedule:
    seed, batch_size = config.seed if config.data.shuffle else None, config.train.batch_size
    return Schedule(prepared.train, prepared.quotas, batch_size, seed, prepared.framing, rank, world_size)


def eval_schedule(prepared: PreparedData, config: Config, rank: int, world_size: int) -> Schedule:
    sizes = tuple(item.examples for item in prepared.eval)
    # A baseline depends on which examples share a batch.
    batch_size = max(config.train.batch_size, 1 if objective_of(config).uses_baseline else world_size)
    return Schedule(prepared.eval, sizes, batch_size, None, prepared.framing, rank, world_size)


def eval_schedules(prepared: PreparedData, config: Config, rank: int, world_size: int) -> list[Schedule]:
    """A schedule for each named set, and one for the rest."""
    by_title: dict[str | None, tuple[ShardSet, ...]] = {}
    for shards in prepared.eval:
        by_title[shards.title] = (*by_title.get(shards.title, ()), shards)
    parts = (dataclasses.replace(prepared, eval=sets) for sets in by_title.values())
    return [eval_schedule(part, config, rank, world_size) for part in parts]


def read_batches(schedule: Schedule, reads: Iterable[range]) -> Iterator[list[RankBatch]]:
    """Yields the batches of each run of steps."""
    order, readers = schedule.order(), list(map(ShardReader, schedule.sets))
    for steps in reads:
        batches = _from_each(readers, ShardReader.entries, [order.rows(step) for step in steps])
        places = []
        for batch in batches:
            lengths = [schedule.framing.tokens(entry.inputs, entry.labels) for _, entry in batch]
            places.append(spread(lengths, schedule.world_size)[schedule.rank])
        wanted = [[batch[index] for index in mine] for batch, mine in zip(batches, places, strict=True)]
        own = _from_each(readers, lambda one, entries: one.with_contents(one.examples(entries)), wanted)
        yield [
            RankBatch([example for _, example in examples], mine, len(batch), schedule.sets[0].title)
            for examples, mine, batch in zip(own, places, batches, strict=True)
        ]


def _from_each(
    readers: list[ShardReader],
    read: Callable[[ShardReader, list[Any]], list[T]],
    batches: list[list[tuple[int, Any]]],
) -> list[list[tuple[int, T]]]:
    """Reads each item from its corpus, with one call to each reader, so that it can merge its reads."""
    wanted: list[list[Any]] = [[] for _ in readers]
    for batch in batches:
        for corpus, item in batch:
            wanted[corpus].append(item)
    found = [iter(read(reader, items)) for reader, items in zip(readers, wanted, strict=True)]
    return [[(corpus, next(found[corpus])) for corpus, _ in batch] for batch in batches]


class LocalFeed:
    """A Feed that needs no Ray."""

    def __init__(self, prepared: PreparedData, config: Config, rank: int, world_size: int) -> None:
        self._train = train_schedule(prepared, config, rank, world_size)
        self._eval = eval_schedules(prepared, config, rank, world_size)

    def train_batches(self, first_step: int, last_step: int) -> Generator[RankBatch, None, None]:
        return batches_of(self._train, first_step, last_step)

    def eval_batches(self) -> Generator[RankBatch, None, None]:
        for schedule in self._eval:
            yield from batches_of(schedule, 1, schedule.order().steps_per_epoch)


def batches_of(schedule: Schedule, first_step: int, last_step: int) -> Generator[RankBatch, None, None]:
    for batches in read_batches(schedule, schedule.reads(first_step, last_step)):
        yield from batches


def source_rows(prepared: PreparedData, config: Config, step: int) -> list[str]:
    """Where each example of a step came from, as file:line."""
    rows = train_schedule(prepared, config, 0, 1).order().rows(step)
    (batch,) = _from_each(list(map(ShardReader, prepared.train)), ShardReader.entries, [rows])
    names = [_file_names(shards) for shards in prepared.train]
    return [place(names[corpus][entry.file], entry.position) for corpus, entry in batch]


def _file_names(shards: ShardSet) -> Sequence[str]:
    """Numbers stand in for the names if the shards were made of more files than the sources have now."""
    (last,) = ShardReader(shards).entries([shards.examples - 1])
    return shards.files if last.file < len(shards.files) else [f"file {n + 1}" for n in range(last.file + 1)]
