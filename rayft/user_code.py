"""A function of the user's: loading it by its name, knowing it by its code, and sending it to other nodes."""

import ast
import contextlib
import dis
import functools
import importlib
import inspect
import io
import re
import sys
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

from rayft.config.data import STORED_PREFIX, FromPython
from rayft.errors import ConfigError
from rayft.text import in_one_line, is_secret_name, without_secrets

_FORM = "Write it as module:function or file.py:function"
_CACHED_FUNCTION = type(functools.cache(print))
_FOR_DEBUGGING = ("breakpoint(", "print(")
_KEY = re.compile(r"[^\s<>\[\]]{8,}")  # not a marker, as THINK_TOKEN may hold


@dataclass(frozen=True)
class UserFunction:
    function: Callable[..., Any]
    name: str  # as the config gives it
    key: str
    what: str  # such as "transform"

    @classmethod
    def of(cls, setting: str | FromPython, key: str, what: str) -> "UserFunction":
        function = setting.value if isinstance(setting, FromPython) else _imported(setting, key, what)
        return cls(function, str(setting), key, what)

    def packed(self) -> bytes:
        """With the user's own code that it refers to."""
        try:
            return _packed(self.function)
        except Exception as error:
            raise ConfigError(
                f"{self.key}: the {self.what} {self.name} cannot be sent to other processes "
                f"({in_one_line(error)}). Make that object inside the function."
            ) from None

    def code(self) -> str:
        """Its source, with that of the user's other functions and the constants that it refers to.

        Secrets are left out, so that a key can be replaced, and no digest of one is stored.
        """
        return _described(self.function, [], set())

    def secrets(self) -> set[str]:
        """The constants that it refers to under a name such as API_KEY."""
        _described(self.function, [], found := set[str]())
        return found

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrived, (self.packed(), self.name, self.key, self.what)


def _arrived(packed: bytes, name: str, key: str, what: str) -> UserFunction:
    try:
        return UserFunction(cloudpickle.loads(packed), name, key, what)
    except ImportError as error:
        raise ConfigError(
            f"{key}: the {what} {name} needs a package that a node lacks ({in_one_line(error)}). "
            "Install it on every node."
        ) from None


def with_located_file(setting: Any, located: Callable[[str], str]) -> Any:
    """`file.py:function` with the file's absolute path. Any other setting stays as it is."""
    module, _, function = setting.rpartition(":") if isinstance(setting, str) else ("", "", "")
    if not module:
        return setting
    file = located(module if module.endswith(".py") else f"{module}.py")
    return f"{file}:{function}" if file.startswith("/") else setting


def _imported(setting: str, key: str, what: str) -> Any:
    where, _, name = setting.rpartition(":")
    if setting.startswith(STORED_PREFIX):
        raise ConfigError(f"{key}: its {what} was given from Python. Run that program again. Or: {_FORM}.")
    if not where or not name.isidentifier():
        raise ConfigError(f"{key}: {what} is {setting!r}. {_FORM}.")
    folder = str(Path(where).absolute().parent if where.endswith(".py") else Path.cwd())
    sys.path.insert(0, folder)
    try:
        module = _run_file(Path(where)) if where.endswith(".py") else None
        function = getattr(module or importlib.import_module(where), name)
    except Exception as error:
        raise ConfigError(
            f"{key}: cannot load the {what} {setting}: {in_one_line(error)}. {_FORM}."
        ) from None
    finally:
        sys.path.remove(folder)
    if not callable(function):
        raise ConfigError(f"{key}: the {what} {setting} is no function. {_FORM}.")
    return function


def _run_file(path: Path) -> ModuleType:
    module = sys.modules[f"user_code_in_{path.stem}"] = ModuleType(f"user_code_in_{path.stem}")
    module.__file__ = str(path.absolute())
    exec(compile(path.read_bytes(), path.absolute(), "exec"), vars(module))
    return module


def _described(value: Any, within: list[Any], secrets: set[str]) -> str:
    """What a library or an unknown kind of object holds is left out."""
    if any(value is outer for outer in within):
        return ""

    def each(*parts: Any) -> list[str]:
        return [_described(part, [*within, value], secrets) for part in parts]

    match value:
        case (str(name), str(text)) if is_secret_name(name.replace("-", "_")) and _KEY.fullmatch(text):
            secrets.add(text)
            return name
        case str():
            return repr(without_secrets(value))
        case None | int() | float() | bytes():
            return repr(value)
        case list() | tuple():
            return str(each(*value))
        case set() | frozenset():
            return str(sorted(each(*value)))
        case dict():
            return str(sorted(each(*value.items())))
        case functools.partial():
            return str(each(value.func, value.args, value.keywords))
        case MethodType():
            return str(each(value.__func__, value.__self__))
        case _ if callable(value) and hasattr(value, "__wrapped__"):
            return str(each(value.__wrapped__))
        case FunctionType() if _is_own(value):
            source = _source(value)
            return str([source, *each(value.__defaults__, value.__kwdefaults__, _referred_to(value, source))])
        case type() if _is_own(value):
            return str(
                each({name: one for name, one in vars(value).items() if _is_code_or_public(name, one)})
            )
        case _ if _is_own(type(value)):
            return str(each(type(value), getattr(value, "__dict__", None)))
        case _ if hasattr(type(value), "tolist"):  # computed numbers differ a little between machines
            numbers = np.ravel(value.tolist())
            return f"{numbers @ np.arange(1.0, len(numbers) + 1):.6g}" if numbers.dtype.kind in "biuf" else ""
    return ""


def _is_code_or_public(name: str, value: Any) -> bool:
    return isinstance(value, FunctionType) or not name.startswith("_")


def _is_own(value: Any) -> bool:
    module = inspect.getmodule(value)
    if module is None or module.__name__ == "__main__":
        return True
    file = _file_of(module)
    return file is not None and not _is_installed(file) and module.__name__.partition(".")[0] != "rayft"


def _source(function: FunctionType) -> str:
    """Without comments and what only serves debugging, so that a run can be debugged and go on."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function.__code__)))
    except (OSError, SyntaxError):  # it was typed at a prompt, or is a lambda within a longer statement
        return ""
    return ast.unparse(_WithoutDebugging().visit(tree))


class _WithoutDebugging(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        is_docstring = isinstance(node.value, ast.Constant)
        return None if is_docstring or ast.unparse(node).startswith(_FOR_DEBUGGING) else node

    def visit_If(self, node: ast.If) -> ast.If | None:
        self.generic_visit(node)
        return node if node.body or node.orelse else None


def _referred_to(function: FunctionType, source: str) -> dict[str, Any]:
    """The values from outside it, by name. Of a module of the user's, those that the source names."""
    found = {name: function.__globals__.get(name) for name in _global_names(function.__code__)}
    found |= inspect.getclosurevars(function).nonlocals
    words = set(re.findall(r"\w+", source))
    return {
        name: {key: one for key, one in vars(value).items() if key in words}
        if isinstance(value, ModuleType) and _is_own(value)
        else value
        for name, value in found.items()
        if name in words or not source
    }


def _global_names(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            yield instruction.argval
        elif isinstance(instruction.argval, CodeType):
            yield from _global_names(instruction.argval)


def _packed(function: Any) -> bytes:
    own = _modules_beside(inspect.getmodule(getattr(function, "func", function)))  # it may be a partial
    with _by_value(own), io.BytesIO() as stream:
        _Pickler(stream, {"__main__", *own}).dump(function)
        return stream.getvalue()


class _Pickler(cloudpickle.Pickler):
    """Takes in the user's cached functions too, which would otherwise go by their names."""

    def __init__(self, stream: io.BytesIO, own: set[str]) -> None:
        super().__init__(stream)
        self._own = own

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is _CACHED_FUNCTION and obj.__module__ in self._own:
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
