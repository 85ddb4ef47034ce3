"""Settings that are Python objects: a dataset, a list of rows or a function. No file can hold them."""

from typing import Any

STORED_PREFIX = "python:"  # how a run's record names them
_DATASET_CLASSES = {"datasets": ("Dataset", "DatasetDict"), "ray": ("Dataset",)}


class FromPython:
    """Keeps the object from being copied or taken apart with the rest of the config."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FromPython) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)

    def __repr__(self) -> str:
        if callable(self.value):
            return STORED_PREFIX + getattr(self.value, "__name__", type(self.value).__name__)
        names = {"datasets": "datasets.Dataset", "ray": "ray.data.Dataset", None: "list"}
        return STORED_PREFIX + names[dataset_library(self.value)]


def dataset_library(value: Any) -> str | None:
    """Told by its classes' names, since importing either library takes seconds."""
    for kind in type(value).__mro__:
        if kind.__name__ in _DATASET_CLASSES.get(library := kind.__module__.partition(".")[0], ()):
            return library
    return None
