"""Running a function over blocks with Ray Data: in order, quietly, and with rayft's errors kept whole."""

from collections.abc import Callable, Generator, Iterator
from typing import Any

import cloudpickle
import pyarrow as pa
import ray.data

from rayft.errors import RayftError

# A function, its most tasks at once, and the CPUs of each.
Stage = tuple[Callable[[Any], Iterator[Any]], int, int]


def packed(item: Any) -> pa.Table:
    """The item as a block of one row, so that Ray Data neither splits it nor needs a common schema."""
    return pa.table({"item": pa.array([cloudpickle.dumps(item)], pa.large_binary())})


def through_stages(
    blocks: list[pa.Table], stages: list[Stage], *, in_order: bool, **placement: Any
) -> Generator[Any, None, None]:
    """Each stage's function turns an item into any number of items, which are handed on as they come."""
    dataset = _dataset(blocks, in_order)
    for function, tasks, cpus in stages:
        dataset = dataset.map_batches(
            _stage,
            fn_args=(function,),
            batch_size=None,
            batch_format="pyarrow",
            compute=ray.data.TaskPoolStrategy(size=tasks),
            num_cpus=cpus,
            **placement,
        )
    yield from _items(dataset)


def through_actors(
    blocks: list[pa.Table],
    function: Callable[[Any], Iterator[Any]],
    resource: str,
    initial: int,
    most: int,
    restarts: int,
    stall_s: float,
    configure: Callable[[ray.data.DataContext], None],
) -> Generator[Any, None, None]:
    """Each actor keeps its copy of the function, and takes one of that resource. Items come in any order."""
    dataset = _dataset(blocks, in_order=False)
    dataset.context.max_consecutive_actor_init_deaths = restarts
    dataset.context.execution_no_progress_timeout_s = stall_s
    configure(dataset.context)
    yield from _items(
        dataset.map_batches(
            _Actor,
            fn_constructor_args=(function,),
            batch_size=None,
            batch_format="pyarrow",
            compute=ray.data.ActorPoolStrategy(min_size=1, initial_size=initial, max_size=most),
            num_cpus=int(resource == "CPU"),
            num_gpus=int(resource == "GPU"),
            resources={} if resource in ("CPU", "GPU") else {resource: 1},
            # Tries of a task are not limited: a lost node would use them up before Ray knows it to be dead.
            max_restarts=restarts,
        )
    )


class _Actor:
    def __init__(self, function: Callable[[Any], Iterator[Any]]) -> None:
        self._function = function

    def __call__(self, block: pa.Table) -> Iterator[pa.Table]:
        yield from _stage(block, self._function)


def _dataset(blocks: list[pa.Table], in_order: bool) -> ray.data.Dataset:
    dataset = ray.data.from_blocks(blocks)
    blocks.clear()  # the object store has them now
    context = dataset.context
    context.enable_progress_bars = context.enable_operator_progress_bars = False
    context.print_on_execution_start = False
    context.target_max_block_size = 1  # a task holds its output back until it has this many bytes
    context.execution_options.preserve_order = in_order
    return dataset


def _items(dataset: ray.data.Dataset) -> Iterator[Any]:
    for table in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
        for item in _unpacked(table):
            if isinstance(item, RayftError):
                raise item
            yield item


def _stage(block: pa.Table, function: Callable[[Any], Iterator[Any]]) -> Iterator[pa.Table]:
    """An error travels as an item: Ray would wrap it in a traceback, and lose its exit code."""
    try:
        for item in _unpacked(block):
            yield from map(packed, [item] if isinstance(item, RayftError) else function(item))
    except RayftError as error:
        yield packed(error)


def _unpacked(block: pa.Table) -> Iterator[Any]:
    return map(cloudpickle.loads, block["item"].to_pylist() if block.num_rows else ())
