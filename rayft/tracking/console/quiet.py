"""Keeping the libraries' chatter off this process's console, whether or not they are imported yet.

Their errors still show, their log files get everything, and the user's own output is left alone. Their own
switches will not do: they are read once at import, or reset by it, and so cannot be put back.
"""

import contextlib
import contextvars
import functools
import logging
import os
import sys
import threading
import warnings
from collections.abc import Iterator
from pathlib import PurePath
from types import FrameType
from typing import Any

from tqdm.std import tqdm

_LIBRARIES = {"accelerate", "datasets", "deepspeed", "huggingface_hub", "mlflow", "peft", "ray", "torch"}
_LIBRARIES |= {"torchao", "transformers", "alembic", "bitsandbytes", "httpx", "urllib3"}
_RAYFT = PurePath(__file__).parents[2]
_in_users_code = contextvars.ContextVar("in_users_code", default=False)
_lock, _holders, _undo = threading.Lock(), set[object](), contextlib.ExitStack()


def is_verbose() -> bool:
    return os.environ.get("RAYFT_VERBOSE", "0") not in ("", "0")


@contextlib.contextmanager
def quiet_libraries() -> Iterator[None]:
    """Threads may hold it at once. `RAYFT_VERBOSE=1` lets everything through."""
    with _lock:
        if not _holders and not is_verbose():
            for quiet in (_quiet_log_lines, _quiet_progress_bars, _quiet_warnings):
                _undo.enter_context(quiet())
        _holders.add(holder := object())
    try:
        yield
    finally:
        with _lock:
            _holders.remove(holder)
            if not _holders:
                _undo.close()


@contextlib.contextmanager
def users_code() -> Iterator[None]:
    """Whatever runs inside speaks as usual, the libraries that it calls included."""
    token = _in_users_code.set(True)
    try:
        yield
    finally:
        _in_users_code.reset(token)


def _is_chatter(module: str) -> bool:
    return module.partition(".")[0].lower() in _LIBRARIES and not _in_users_code.get()


@contextlib.contextmanager
def _quiet_log_lines() -> Iterator[None]:
    """A library makes its handlers as it is imported, so they are looked for whenever it logs."""
    make_record, filtered, active = logging.getLogRecordFactory(), set[logging.Handler](), True

    def is_shown(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR or not _is_chatter(str(record.name))

    def make_record_and_filter(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        if active and not is_shown(record):
            for handler in _console_handlers(record.name):
                handler.addFilter(is_shown)
                filtered.add(handler)
        return record

    logging.setLogRecordFactory(make_record_and_filter)
    try:
        yield
    finally:
        active = False
        for handler in list(filtered):
            handler.removeFilter(is_shown)
        if logging.getLogRecordFactory() is make_record_and_filter:  # else Ray has put its own around it
            logging.setLogRecordFactory(make_record)


def _console_handlers(name: str) -> Iterator[logging.Handler]:
    logger: logging.Logger | None = logging.getLogger(name)
    while logger:
        for handler in (*logger.handlers, logging.lastResort):
            if isinstance(handler, logging.StreamHandler) and not isinstance(handler, logging.FileHandler):
                yield handler
        logger = logger.parent if logger.propagate else None


@contextlib.contextmanager
def _quiet_progress_bars() -> Iterator[None]:
    initialise = tqdm.__init__

    @functools.wraps(initialise)
    def initialise_quietly(*args: Any, **kwargs: Any) -> None:
        caller: FrameType = sys._getframe(1)
        while caller.f_back and caller.f_globals.get("__name__", "").startswith("tqdm"):
            caller = caller.f_back
        initialise(*args, **kwargs | ({"disable": True} if _is_chatter(caller.f_globals["__name__"]) else {}))

    tqdm.__init__ = initialise_quietly
    try:
        yield
    finally:
        tqdm.__init__ = initialise


@contextlib.contextmanager
def _quiet_warnings() -> Iterator[None]:
    """Not by a filter, because libraries put their own filters in front when they are imported."""
    show = warnings.showwarning

    def show_unless_chatter(message: Any, category: Any, filename: str, *more: Any, **named: Any) -> None:
        path = PurePath(filename)  # a library may blame its caller, which is then rayft or the import system
        is_foreign = "site-packages" in path.parts or "dist-packages" in path.parts or "importlib" in filename
        if _in_users_code.get() or not (is_foreign or path.is_relative_to(_RAYFT)):
            show(message, category, filename, *more, **named)

    warnings.showwarning = show_unless_chatter
    try:
        yield
    finally:
        warnings.showwarning = show
