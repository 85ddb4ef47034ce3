"""A source's transform: the user's function from a row to no, one or several rows."""

import functools
import importlib
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from rayft.config.from_python import STORED_PREFIX, FromPython
from rayft.data.reading.packing import packed_with_digest
from rayft.data.reading.rows import BadRow, plain_data, shown
from rayft.errors import ConfigError, DataError
from rayft.words import in_one_line

_FORM = "Write it as module:function or file.py:function"


@dataclass(frozen=True)
class Transform:
    name: str
    digest: str  # of its code, and of all the user's own code and values that it refers to
    packed: bytes = field(repr=False)  # with those too, as other nodes may lack the user's files

    def rows(self, row: dict[str, Any]) -> list[dict[str, Any]]:
        function = _unpacked(self)
        try:
            result = function(row)
            several = isinstance(result, Iterable) and not isinstance(result, Mapping | str)
            rows = plain_data(list(result) if several else [] if result is None else [result])
        except (ImportError, OSError, MemoryError) as error:
            # As a bad row it could be skipped, and the data would depend on the node that read it.
            raise DataError(
                f"The transform {self.name} fails for lack of something on its node ({in_one_line(error)}). "
                "Give every node the packages, files and memory that it needs. To leave such a row out, "
                "catch the error in the transform and return None."
            ) from None
        except Exception as error:
            raise BadRow(f"the transform {self.name} fails on it ({in_one_line(error)})") from None
        for item in rows:
            if not isinstance(item, Mapping) or not all(isinstance(column, str) for column in item):
                raise BadRow(
                    f"the transform {self.name} gives {shown(item)}. Return a row, a list of rows or None"
                )
        return rows


def transform_from(setting: str | FromPython, key: str) -> Transform:
    function = setting.value if isinstance(setting, FromPython) else _imported(setting, key)
    try:
        packed, digest = packed_with_digest(function)
    except Exception as error:
        raise ConfigError(
            f"{key}: the transform {setting} cannot be sent to other processes ({in_one_line(error)}). "
            "Make that object inside the function. What is read there is no part of the cache's key, so "
            "change the function whenever that changes."
        ) from None
    return Transform(str(setting), digest, packed)


@functools.lru_cache(maxsize=8)
def _unpacked(transform: Transform) -> Any:
    try:
        return cloudpickle.loads(transform.packed)
    except ImportError as error:
        raise DataError(
            f"The transform {transform.name} needs a package that a node lacks ({in_one_line(error)}). "
            "Install it on every node."
        ) from None


def _imported(setting: str, key: str) -> Any:
    where, _, name = setting.rpartition(":")
    if setting.startswith(STORED_PREFIX):
        raise ConfigError(f"{key}: its transform was given from Python. Run that program again. Or: {_FORM}.")
    if not where or not name.isidentifier():
        raise ConfigError(f"{key}: transform is {shown(setting)}. {_FORM}.")
    folder = str(Path(where).absolute().parent if where.endswith(".py") else Path.cwd())
    sys.path.insert(0, folder)
    try:
        module = _run_file(Path(where)) if where.endswith(".py") else None
        function = getattr(module or importlib.import_module(where), name)
    except Exception as error:
        raise ConfigError(
            f"{key}: cannot load the transform {setting}: {in_one_line(error)}. {_FORM}."
        ) from None
    finally:
        sys.path.remove(folder)
    if not callable(function):
        raise ConfigError(f"{key}: the transform {setting} is no function. {_FORM}.")
    return function


def _run_file(path: Path) -> ModuleType:
    module = sys.modules[f"transform_in_{path.stem}"] = ModuleType(f"transform_in_{path.stem}")
    module.__file__ = str(path.absolute())
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module
