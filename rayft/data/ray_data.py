"""Running a function over blocks with Ray Data: in order, quietly, and with rayft's errors kept whole."""

import contextlib
from collections.abc import Callable, Generator, Iterator
from typing import Any

import pyarrow as pa
import ray.data

from rayft import errors


def map_blocks(
    function: Callable[[Any, pa.Table], pa.Table],
    shared: Any,
    blocks: list[pa.Table],
    *,
    tasks: int,
    **placement: Any,
) -> Generator[pa.Table, None, None]:
    """`function(shared, block)` of each block, with at most `tasks` running at a time."""
    dataset, tasks = _quiet_dataset(blocks), min(tasks, len(blocks))
    blocks.clear()  # the object store has them now
    yield from _mapped(dataset, lambda block: iter([function(shared, block)]), tasks, placement)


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
