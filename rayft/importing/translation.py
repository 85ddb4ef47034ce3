"""A translation under way: the keys not yet looked at, and what has become of the others."""

import functools
import json
from dataclasses import dataclass, field
from typing import Any

import pydantic

from rayft.config.validation import described
from rayft.errors import ConfigError
from rayft.text import is_secret_name, without_secrets

_LONGEST_VALUE = 60

PREFERENCE_COLUMNS = ("chosen", "rejected", "label")  # under these names rayft finds them by itself
_FILE_KINDS = ("json", "csv", "parquet", "text", "arrow")


class Keys:
    """A mapping from the other trainer's file. Taking a key removes it, so that what is left is known."""

    def __init__(self, values: Any, prefix: str = "") -> None:
        if not isinstance(values, dict):
            raise ConfigError(f"{prefix.rstrip('.')} must hold `key: value` lines.")
        self.left = {key: value for key, value in values.items() if value is not None}
        self.nulls = values.keys() - self.left.keys()
        self.prefix = prefix

    def take(self, key: str, kind: Any = str, default: Any = None) -> Any:
        if key not in self.left:
            return default
        value = self.left.pop(key)
        try:
            return _adapter(kind).validate_python(value)
        except ValueError:
            expected = "a list" if kind == list[Any] else described(kind)
            raise ConfigError(f"{shown(self.prefix + key, value)} must be {expected}.") from None

    def take_list(self, key: str) -> list[str]:
        """Written as a list, or as text with commas."""
        value = self.take(key, str | tuple[str, ...], ())
        return [item.strip() for item in (value.split(",") if isinstance(value, str) else value)]


@functools.cache
def _adapter(kind: Any) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(kind, config=pydantic.ConfigDict(allow_inf_nan=False))


@dataclass
class Translation:
    keys: Keys
    gpus: int
    settings: dict[str, Any] = field(default_factory=dict)  # by rayft's dotted keys
    remarks: dict[str, str] = field(default_factory=dict)  # on those settings
    differences: list[str] = field(default_factory=list)  # what makes the result another one
    lacking: list[str] = field(default_factory=list)  # what makes it another task altogether

    @property
    def has_adapter(self) -> bool:
        return self.settings.get("lora", True) is not None

    @property
    def objective(self) -> str:
        return str(self.settings.get("objective.name", "sft"))

    def set(self, setting: str, value: Any, remark: str = "") -> None:
        """Sets one of rayft's settings, unless there is no value."""
        if value is not None and value != []:
            self.settings[setting] = value
            if remark:
                self.remarks[setting] = remark

    def carry(self, key: str, setting: str, kind: Any = str, default: Any = None) -> None:
        """`default` is the other trainer's, where it is not rayft's."""
        remark = "" if key in self.keys.left else f"the default of {key}"
        self.set(setting, self.keys.take(key, kind, default), remark)

    def differs(self, key: str, value: Any, how: str) -> None:
        self.differences.append(f"{shown(key, value)}. {how}")

    def lacks(self, key: str, value: Any, what: str) -> None:
        self.lacking.append(f"{shown(key, value)}. rayft has no {what}.")

    def leave(self, keys: Keys) -> None:
        """Give up on what is left of a nested mapping."""
        self.keys.left |= {keys.prefix + key: value for key, value in keys.left.items()}


def shown(key: str, value: Any) -> str:
    text = value if isinstance(value, str) and value.isprintable() else json.dumps(value, ensure_ascii=False)
    text = "***" if is_secret_name(key) else without_secrets(text)
    return f"{key}: {text if len(text) <= _LONGEST_VALUE else text[: _LONGEST_VALUE - 3] + '...'}"


def sources_of(work: Translation, dataset: Keys, columns: dict[str, str]) -> list[dict[str, Any]]:
    path, files = dataset.take("path"), dataset.take_list("data_files")
    settings = {
        name: dataset.take(key)
        for name, key in (("config", "name"), ("split", "split"), ("revision", "revision"))
    }
    settings = {name: value for name, value in {**settings, "columns": columns}.items() if value}
    if not path:
        work.lacks(dataset.prefix + "path", None, "data without a path")
    if files and path not in _FILE_KINDS:
        how = "The whole dataset is read. To read only these files, download them and give their paths."
        work.differs(dataset.prefix + "data_files", files, how)
    return [{"path": one, **settings} for one in (files if files and path in _FILE_KINDS else [path])]


def set_sources(work: Translation, setting: str, sources: list[dict[str, Any]]) -> None:
    short = [source["path"] if source.keys() == {"path"} else source for source in sources]
    work.set(setting, short[0] if len(short) == 1 else short)
