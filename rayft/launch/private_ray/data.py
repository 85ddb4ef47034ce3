"""Watching a Ray Data pool of actors, which would itself wait for a device in silence."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

from ray.data import DataContext
from ray.data._internal.execution.execution_callback import ExecutionCallback

_KEY = "rayft_watcher"
# Ray logs this as an error for every pool that may restart. Ray Data holds those arguments to the end.
_FALSE_ALARM = b"has constructor arguments in the object store"
# A context travels to the workers, so it holds only a key to this.
_watchers: dict[int, Callable[[bool], None]] = {}


@contextlib.contextmanager
def watched(on_step: Callable[[bool], None]) -> Iterator[Callable[[DataContext], None]]:
    """Give a function that prepares a dataset's context.

    Ray's scheduling thread then keeps telling `on_step` whether an actor is alive. What that raises ends it.
    """
    with contextlib.ExitStack() as starting:

        def watcher(has_actor: bool) -> None:
            starting.close()
            on_step(has_actor)

        def configure(context: DataContext) -> None:
            context.set_config(_KEY, id(watcher))
            context.custom_execution_callback_classes = [*context.custom_execution_callback_classes, _Watch]
            starting.enter_context(_without_the_false_alarm())

        _watchers[id(watcher)] = watcher
        try:
            yield configure
        finally:
            del _watchers[id(watcher)]


class _Watch(ExecutionCallback):
    def on_execution_step(self, executor: Any) -> None:
        if watcher := _watchers.get(executor._data_context.get_config(_KEY)):
            watcher(any(operator.get_actor_info().running for operator in executor._topology))


@contextlib.contextmanager
def _without_the_false_alarm() -> Iterator[None]:
    """Ray's native code writes it, so the error stream is held back, and the rest is passed on afterwards."""
    with tempfile.TemporaryFile() as held, os.fdopen(os.dup(2), "wb") as stream:
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stream.fileno(), 2)
            held.seek(0)
            stream.writelines(line for line in held if _FALSE_ALARM not in line)
