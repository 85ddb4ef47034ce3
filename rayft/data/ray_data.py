"""Running a function over blocks with Ray Data: in order, quietly, and with rayft's errors kept whole."""

import logging
from collections.abc import Callable, Generator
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
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    dataset, tasks = ray.data.from_blocks(blocks), min(tasks, len(blocks))
    blocks.clear()  # the object store has them now
    context = dataset.context
    context.enable_progress_bars = context.enable_operator_progress_bars = False
    context.print_on_execution_start = False
    context.execution_options.preserve_order = True
    dataset = dataset.map_batches(
        _guarded,
        fn_args=(function, shared),
        batch_size=None,
        batch_format="pyarrow",
        compute=ray.data.TaskPoolStrategy(size=tasks),
        **placement,
    )
    for table in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
        if "error" in table.column_names:
            raise getattr(errors, table["error"][0].as_py())(table["message"][0].as_py())
        yield table


def _guarded(block: pa.Table, function: Callable[[Any, pa.Table], pa.Table], shared: Any) -> pa.Table:
    """Ray would wrap an error in a traceback, and lose its exit code."""
    try:
        return function(shared, block)
    except errors.InputError as error:
        message = str(error).encode(errors="backslashreplace").decode()
        return pa.table({"error": [type(error).__name__], "message": [message]})
