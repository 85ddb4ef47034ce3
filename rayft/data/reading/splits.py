"""Which split of a dataset a source means, and which slice of that."""

import re

from rayft.config.data import Source
from rayft.errors import ConfigError, DataError

_SPLIT = re.compile(r"([^\[\]+]*)(\[.*\])?")


def split_and_slice(source: Source, key: str) -> tuple[str | None, str | None]:
    """`train[:20%]` gives train and [:20%]. A hub dataset's slice is taken by `datasets` itself."""
    match = _SPLIT.fullmatch((source.split or "").strip())
    try:
        if not match or "+" in match[0]:
            raise ValueError
        if match[2]:
            sliced(match[2], 0)
    except ValueError:
        raise ConfigError(
            f"{key}: split is {source.split!r}. Write a name, with a slice such as train[:20%] or "
            "train[100:200]. To join several, list them as sources."
        ) from None
    return match[1] or None, match[2]


def sliced(spelling: str, rows: int) -> range:
    """As `datasets` rounds it."""
    from datasets import ReadInstruction

    (chosen,) = ReadInstruction.from_spec(f"all{spelling}").to_absolute({"all": rows})
    return range(chosen.from_, chosen.to)


def choose_split(splits: list[str], source: Source, key: str) -> str:
    usual = ["train"] if key == "data.train" else ["validation", "valid", "dev", "eval", "test"]
    named, _ = split_and_slice(source, key)
    for name in [named] if named else [*usual, *(splits if len(splits) == 1 else [])]:
        if name in splits:
            return name
    raise DataError(
        f"{key}: {source.path} has the splits {', '.join(splits)}. "
        f"Choose one: {key}={{path: {source.path}, split: NAME}}"
    )
