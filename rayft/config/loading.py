"""Reading a config from a YAML file and `key=value` overrides."""

import re
import shlex
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from rayft.config.data import DataConfig
from rayft.config.other_trainers import trainer_of
from rayft.config.sections import Config, ModelConfig
from rayft.config.validation import plain, validated
from rayft.config.yaml_text import parse_yaml, read_yaml_file
from rayft.errors import ConfigError

# A run's config.yaml keeps what rayft found out under this key, and is a config file like any other.
RECORD_KEY = "resolved"
UNSET = "(not set)"
_OVERRIDE = re.compile(r"([A-Za-z_][\w.-]*)=(.*)", re.DOTALL)
# A template begins with a brace and a prefix may begin with a bracket: neither is YAML.
_FREE_TEXT_KEYS = ("model.chat_template", "data.prefix")


def load_config(
    path: str | PathLike[str] | None = None, overrides: Iterable[str] = (), *, defaults: Config | None = None
) -> Config:
    """Build a config from `defaults`, then the YAML file at `path`, then `key=value` overrides."""
    values = plain(defaults) if defaults else {}
    if path is not None:
        stored = read_yaml_file(Path(path).expanduser())
        if (trainer := trainer_of(stored)) and "model" not in stored:
            raise ConfigError(
                f"{path} is a config of {trainer}. Convert it first: "
                f"rayft import {shlex.quote(str(path))} > run.yaml"
            )
        stored.pop(RECORD_KEY, None)
        values = _merged(values, stored)
    for override in overrides:
        values = _merged(values, _parsed_override(override))
    return validated(values)


def config_from_arguments(arguments: Iterable[str], defaults: Config | None = None) -> Config:
    """Build a config from a command line of the form `[CONFIG] [key=value ...]`."""
    words = list(arguments)
    has_file = bool(words) and not words[0].startswith("-") and not _OVERRIDE.fullmatch(words[0])
    return load_config(words[0] if has_file else None, words[has_file:], defaults=defaults)


def partial_config(arguments: Iterable[str]) -> Config:
    """For commands that can do without `model.name` or `data.train`, which are then UNSET."""
    return config_from_arguments(
        arguments, Config(model=ModelConfig(name=UNSET), data=DataConfig(train=UNSET))
    )


def _parsed_override(override: str) -> dict[str, Any]:
    match = _OVERRIDE.fullmatch(override)
    if not match:
        raise ConfigError(
            f"{override!r} is not of the form key=value, as in optimizer.lr=1e-4. "
            "Write no dashes before the key and no spaces around the equals sign."
        )
    key, text = match.groups()
    value: Any = text
    if text in ("null", "None", "~"):
        value = None
    elif text.startswith(("[", "{")) and key not in _FREE_TEXT_KEYS:
        value = parse_yaml(text, f"The value of {key}")
    for part in reversed(key.split(".")):
        value = {part: value}
    return value


def _merged(base: Any, changes: Any) -> Any:
    if not (isinstance(base, Mapping) and isinstance(changes, Mapping)):
        return changes
    return {**base, **{key: _merged(base.get(key), value) for key, value in changes.items()}}
