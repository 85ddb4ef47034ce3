"""Packing a user's function for nodes that lack the user's files, and telling when its code has changed."""

import contextlib
import functools
import hashlib
import inspect
import io
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

_CACHED_FUNCTION = type(functools.cache(print))


def packed_with_digest(function: Any) -> tuple[bytes, str]:
    """Both take in the code and the values of the user's own project that the function refers to."""
    from datasets.fingerprint import Hasher

    home = inspect.getmodule(getattr(function, "func", function))  # a partial has the function inside
    own = _modules_beside(home)
    with _by_value(own), io.BytesIO() as stream:
        pickler = _Pickler(stream, {"__main__", *own})
        pickler.dump(function)
        packed = stream.getvalue()
    # Unpacked, a function is no longer known by its name, so the hash takes in its code. A class still is,
    # so its file is hashed. Those of the main program are hashed by value, and its other lines do not count.
    digest = hashlib.sha256(Hasher.hash(cloudpickle.loads(packed)).encode())
    files = [_file_of(own[name]) for name in sorted(pickler.reached & own.keys())]
    if home and (path := _file_of(home)) and _is_installed(path):
        files.append(path)
    for path in filter(None, files):
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return packed, digest.hexdigest()


class _Pickler(cloudpickle.Pickler):
    def __init__(self, stream: io.BytesIO, own: set[str]) -> None:
        super().__init__(stream)
        self._own, self.reached = own, set[str]()

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, ModuleType):
            self.reached.add(obj.__name__)
        elif inspect.isclass(obj) or inspect.isfunction(obj):
            self.reached.add(obj.__module__)
        elif type(obj) is _CACHED_FUNCTION and obj.__module__ in self._own:  # it would go by its name
            return _cached, (obj.__wrapped__, obj.cache_parameters())
        return super().reducer_override(obj)


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _modules_beside(home: ModuleType | None) -> dict[str, ModuleType]:
    """The imported modules of its project, except the main program."""
    project = Path.cwd()
    if home and (file := _file_of(home)):
        project = file.parents[home.__name__.count(".") + (file.name == "__init__.py")]
    return {
        name: module
        for name, module in list(sys.modules.items())
        if isinstance(module, ModuleType)
        and str(vars(module).get("__file__")).startswith(str(project))  # quicker than paths, for thousands
        and name == module.__name__
        and name.partition(".")[0] not in ("rayft", "__main__")
        and (path := _file_of(module))
        and path.suffix == ".py"
        and not _is_installed(path)
        and path.is_relative_to(project)
    }


@contextlib.contextmanager
def _by_value(modules: dict[str, ModuleType]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name in modules.keys() - cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(modules[name])
            stack.callback(cloudpickle.unregister_pickle_by_value, modules[name])
        yield


def _file_of(module: ModuleType) -> Path | None:
    name = getattr(module, "__file__", None)
    return Path(name) if name else None


def _is_installed(path: Path) -> bool:
    if not {"site-packages", "dist-packages"}.isdisjoint(path.parts):
        return True
    return path.is_relative_to(Path(inspect.__file__).parent)
