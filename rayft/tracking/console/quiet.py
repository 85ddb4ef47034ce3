"""Silencing the libraries in this process for a while, whether or not they are imported yet.

Their own switches will not do: they are read once at import, or reset by it, and so cannot be put back.
"""

import contextlib
import functools
import logging
import os
import warnings
from collections.abc import Iterator
from typing import Any

from tqdm.std import tqdm

_LIBRARIES = frozenset(
    {
        "accelerate",
        "datasets",
        "deepspeed",
        "huggingface_hub",
        "mlflow",
        "peft",
        "ray",
        "torch",
        "torchao",
        "transformers",
    }
    | {"alembic", "httpx", "urllib3"}
)


def is_verbose() -> bool:
    return os.environ.get("RAYFT_VERBOSE", "0") not in ("", "0")


@contextlib.contextmanager
def quiet_libraries() -> Iterator[None]:
    """No library log lines, warnings or progress bars. `RAYFT_VERBOSE=1` lets them through."""
    if is_verbose():
        yield
        return
    with _no_library_log_records(), _no_progress_bars(), _no_warnings():
        yield


@contextlib.contextmanager
def _no_library_log_records() -> Iterator[None]:
    make_record, active = logging.getLogRecordFactory(), True

    def make_quiet_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        if active and str(record.name).partition(".")[0].lower() in _LIBRARIES:
            record.levelno = logging.NOTSET - 1  # below the level of every handler
        return record

    logging.setLogRecordFactory(make_quiet_record)
    try:
        yield
    finally:
        active = False
        if logging.getLogRecordFactory() is make_quiet_record:  # else Ray has put its own around it
            logging.setLogRecordFactory(make_record)


@contextlib.contextmanager
def _no_progress_bars() -> Iterator[None]:
    initialise = tqdm.__init__

    @functools.wraps(initialise)
    def initialise_disabled(*args: Any, **kwargs: Any) -> None:
        initialise(*args, **{**kwargs, "disable": True})

    tqdm.__init__ = initialise_disabled
    try:
        yield
    finally:
        tqdm.__init__ = initialise


@contextlib.contextmanager
def _no_warnings() -> Iterator[None]:
    """Not by a filter, because libraries put their own filters in front when they are imported."""
    show = warnings.showwarning
    warnings.showwarning = lambda *_, **__: None
    try:
        yield
    finally:
        warnings.showwarning = show
