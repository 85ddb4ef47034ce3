"""Running a function over blocks with Ray Data: in order, quietly, and with rayft's errors kept whole."""

import contextlib
from collections.abc import Callable, Generator, Iterator
from typing import Any

import cloudpickle
import pyarrow as pa
import ray.data

from rayft import errors

Stage = tuple[
    Callable[[Any], Iterator[Any]], int, int
]  # a function, its most tasks at once, the CPUs of each


def packed(item: Any) -> pa.Table:
    """One row, so that Ray Data neither splits the item nor needs items to agree on a schema."""
    return pa.table({"item": pa.array([cloudpickle.dumps(item)], pa.large_binary())})


def through_stages(
    blocks: list[pa.Table], stages: list[Stage], *, in_order: bool
) -> Generator[Any, None, None]:
    """Each stage's function turns an item into any number of items, which are handed on as they come."""
    dataset = _quiet_dataset(blocks)
    blocks.clear()  # the object store has them now
    dataset.context.target_max_block_size = 1
    dataset.context.execution_options.preserve_order = in_order
    for function, tasks, cpus in stages:
        dataset = dataset.map_batches(
            _stage,
            fn_args=(function,),
            batch_size=None,
            batch_format="pyarrow",
            compute=ray.data.TaskPoolStrategy(size=tasks),
            num_cpus=cpus,
        )
    for table in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
        for item in _unpacked(table):
            if isinstance(item, errors.RayftError):
                raise item
            yield item


def _stage(block: pa.Table, function: Callable[[Any], Iterator[Any]]) -> Iterator[pa.Table]:
    """An error travels as an item: Ray would wrap it in a traceback, and lose its exit code."""
    try:
        for item in _unpacked(block):
            yield from map(packed, [item] if isinstance(item, errors.RayftError) else function(item))
    except errors.RayftError as error:
        yield packed(error)


def _unpacked(block: pa.Table) -> Iterator[Any]:
    return map(cloudpickle.loads, block["item"].to_pylist() if block.num_rows else ())


def stream_rows(
    function: Callable[[Any, pa.Table], Iterator[dict[str, Any]]],
    shared: Any,
    block: pa.Table,
    **placement: Any,
) -> Generator[dict[str, Any], None, None]:
    """The rows of `function(shared, block)`, from one task that hands each over as soon as it is made."""

    def tables(block: pa.Table) -> Iterator[pa.Table]:
        return (pa.Table.from_pylist([row]) for row in function(shared, block))

    dataset = _quiet_dataset([block])
    dataset.context.target_max_block_size = 1  # a task holds its output back until it has this many bytes
    with contextlib.closing(_mapped(dataset, tables, 1, placement)) as mapped:
        for table in mapped:
            yield from table.to_pylist()


def _quiet_dataset(blocks: list[pa.Table]) -> ray.data.Dataset:
    dataset = ray.data.from_blocks(blocks)
    context = dataset.context
    context.enable_progress_bars = context.enable_operator_progress_bars = False
    context.print_on_execution_start = False
    context.execution_options.preserve_order = True
    return dataset


def _mapped(
    dataset: ray.data.Dataset,
    function: Callable[[pa.Table], Iterator[pa.Table]],
    tasks: int,
    placement: dict[str, Any],
) -> Generator[pa.Table, None, None]:
    dataset = dataset.map_batches(
        _guarded,
        fn_args=(function,),
        batch_size=None,
        batch_format="pyarrow",
        compute=ray.data.TaskPoolStrategy(size=tasks),
        **placement,
    )
    for table in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
        if "error" in table.column_names:
            raise getattr(errors, table["error"][0].as_py())(table["message"][0].as_py())
        yield table


def _guarded(block: pa.Table, function: Callable[[pa.Table], Iterator[pa.Table]]) -> Iterator[pa.Table]:
    """Ray would wrap an error in a traceback, and lose its exit code."""
    try:
        yield from function(block)
    except (errors.InputError, errors.StorageOutageError) as error:
        public = next(kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
        message = str(error).encode(errors="backslashreplace").decode()
        yield pa.table({"error": [public.__name__], "message": [message]})
