"""Which split of a dataset a source means."""

from rayft.config.data import Source
from rayft.errors import DataError


def choose_split(splits: list[str], source: Source, key: str) -> str:
    usual = ["train"] if key == "data.train" else ["validation", "valid", "dev", "eval", "test"]
    for name in [source.split] if source.split else [*usual, *(splits if len(splits) == 1 else [])]:
        if name in splits:
            return name
    raise DataError(
        f"{key}: {source.path} has the splits {', '.join(splits)}. "
        f"Choose one: {key}={{path: {source.path}, split: NAME}}"
    )
