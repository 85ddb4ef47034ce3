"""Every key that a config should not have, each with a guess if there is a good one."""

import dataclasses
import difflib
import json
import typing
from collections.abc import Iterator, Mapping
from typing import Any

from rayft.config.from_python import dataset_library
from rayft.config.other_trainers import OTHER_NAMES
from rayft.config.sections import Config
from rayft.errors import ConfigError

_MOST_SHOWN = 30
_LONGEST_KEY = 80


def check_keys(values: Any) -> None:
    faults = list(_faults(Config, values, ""))
    if len(faults) == 1:
        raise ConfigError(f"Unknown key {faults[0]}")
    if faults:
        more = [f"and {len(faults) - _MOST_SHOWN} more"] if faults[_MOST_SHOWN:] else []
        raise ConfigError("\n  ".join(["Unknown keys:", *faults[:_MOST_SHOWN], *more]))


def _faults(section: Any, values: Any, prefix: str) -> Iterator[str]:
    if not isinstance(values, Mapping) or dataset_library(values):
        return
    hints, unguessed = typing.get_type_hints(section), []
    for key, value in values.items():
        if key not in hints:
            name = json.dumps(f"{prefix}{key}"[:_LONGEST_KEY])
            if advice := _advice(str(key), prefix, list(hints)):
                yield f"{name}. {advice}"
            else:
                unguessed.append(name)
        elif inner := _section_in(hints[key]):
            places = (
                {f"[{index}]": item for index, item in enumerate(value)}
                if isinstance(value, list)
                else {"": value}
            )
            for place, item in places.items():
                yield from _faults(inner, item, f"{prefix}{key}{place}.")
    yield from (f"{name}." for name in unguessed[:-1])
    yield from (f"{name}. The keys here are {', '.join(hints)}." for name in unguessed[-1:])


def _advice(key: str, prefix: str, siblings: list[str]) -> str | None:
    everywhere = list(_all_keys(Config, ""))
    if "." in key and prefix + key in everywhere:
        return "In a file, write each part of a key on a line of its own, indented."
    namesakes = [known for known in everywhere if known.rpartition(".")[2] == key]
    guesses = [
        *(ours for ours, theirs in OTHER_NAMES.items() if key in theirs),
        *(prefix + near for near in difflib.get_close_matches(key, siblings, cutoff=0.8)),
        *(namesakes if len(namesakes) == 1 else []),
    ]
    return f"Did you mean {guesses[0]}?" if guesses else None


def _section_in(hint: Any) -> Any:
    return next(filter(dataclasses.is_dataclass, (hint, *typing.get_args(hint))), None)


def _all_keys(section: Any, prefix: str) -> Iterator[str]:
    """But for those of a data source, which has no fixed place."""
    for name, hint in typing.get_type_hints(section).items():
        yield prefix + name
        if dataclasses.is_dataclass(inner := (*typing.get_args(hint), hint)[0]):
            yield from _all_keys(inner, f"{prefix}{name}.")
