"""A source's transform: the user's function from a row to no, one or several rows."""

import contextlib
import functools
import hashlib
import importlib
import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from rayft.config.from_python import STORED_PREFIX, FromPython
from rayft.data.reading.rows import BadRow, shown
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
            rows = list(result) if several else [] if result is None else [result]
        except Exception as error:
            raise BadRow(f"the transform {self.name} fails on it ({in_one_line(error)})") from None
        for item in rows:
            if not isinstance(item, Mapping) or not all(isinstance(column, str) for column in item):
                raise BadRow(
                    f"the transform {self.name} gives {shown(item)}. Return a row, a list of rows or None"
                )
        return [dict(item) for item in rows]


def transform_from(setting: str | FromPython, key: str) -> Transform:
    from datasets.fingerprint import Hasher

    function = setting.value if isinstance(setting, FromPython) else _imported(setting, key)
    try:
        with _own_modules_by_value(function):
            packed = cloudpickle.dumps(function)
        # Unpacked, it is no longer known by its name, so the hash takes in its code.
        fingerprint = Hasher.hash(cloudpickle.loads(packed))
    except Exception as error:
        raise ConfigError(
            f"{key}: the transform {setting} cannot be sent to other processes ({in_one_line(error)}). "
            "Make what it refers to inside the function."
        ) from None
    digest, module = hashlib.sha256(fingerprint.encode()), inspect.getmodule(function)
    if module and (path := _file_of(module)) and _is_installed(path):
        digest.update(path.read_bytes())
    return Transform(str(setting), digest.hexdigest(), packed)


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


@contextlib.contextmanager
def _own_modules_by_value(function: Any) -> Iterator[None]:
    """The function's module and those of the same project that it imports."""
    home = inspect.getmodule(getattr(function, "func", function))  # a partial has the function inside
    file = home and _file_of(home)
    project = file.parents[home.__name__.count(".")] if home and file else Path.cwd()
    own: dict[str, ModuleType] = {}
    waiting = [home]
    while waiting:
        module = waiting.pop()
        if not module or module.__name__ in own or sys.modules.get(module.__name__) is not module:
            continue
        path = _file_of(module)
        in_project = (
            path and path.suffix == ".py" and path.is_relative_to(project) and not _is_installed(path)
        )
        if module.__name__ == "__main__" or (in_project and module.__name__.partition(".")[0] != "rayft"):
            own[module.__name__] = module
            waiting += [inspect.getmodule(item) for item in vars(module).values() if _is_code(item)]
    with contextlib.ExitStack() as stack:
        for module in own.values():
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def _is_code(value: Any) -> bool:
    return inspect.ismodule(value) or inspect.isfunction(value) or inspect.isclass(value)


def _file_of(module: ModuleType) -> Path | None:
    name = getattr(module, "__file__", None)
    return Path(name) if name else None


def _is_installed(path: Path) -> bool:
    in_python = path.is_relative_to(Path(inspect.__file__).parent)
    return in_python or not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
