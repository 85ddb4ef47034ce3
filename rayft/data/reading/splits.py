"""Which split of a dataset a source means, and which slice of that."""

import posixpath
import re

from rayft.config.data import Source
from rayft.errors import ConfigError, DataError

_SPLIT = re.compile(r"([^\[\]+]*)(\[.*\])?")
_SHARD = re.compile(r"data/(\w+)-[0-9]{5}-of-[0-9]{5}[^/]*")


class EvalSource(Source):
    """A source of `data.eval` that stands in for `data.train`, and still means its evaluation split."""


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


def files_of_split(names: list[str], source: Source, key: str) -> list[str]:
    """Those of the split that the source names, if it names one. A glob's matches begin with a slash."""
    if (named := split_and_slice(source, key)[0]) is None:
        return names
    is_glob = names[0].startswith("/")
    folder = posixpath.commonpath([posixpath.dirname(name).lstrip("/") for name in names]) if is_glob else ""
    splits = _by_split({name: name.lstrip("/").removeprefix(folder).lstrip("/") for name in names})
    if len(splits) > (1 if is_glob else 0):
        return splits[choose_split(list(splits), source, key)]
    if named not in ("train", *splits):  # train is what `datasets` calls any files
        raise ConfigError(f"{key}: {source.path} has no splits. Remove split, or name the split's files.")
    return splits.get(named, names)


def _by_split(paths: dict[str, str]) -> dict[str, list[str]]:
    """As `datasets` tells a folder's splits: by its shards, else its subfolders, else its files' names."""
    from datasets.data_files import NON_WORDS_CHARS, SPLIT_KEYWORDS

    splits: dict[str, list[str]] = {}
    for name, path in paths.items():
        if shard := _SHARD.fullmatch(path):
            splits.setdefault(shard[1], []).append(name)
    for part in (posixpath.dirname, posixpath.basename):
        if splits:
            break
        for name, path in paths.items():
            words = set(re.split(f"[{NON_WORDS_CHARS}/]", part(path)))
            for split, keywords in SPLIT_KEYWORDS.items():
                if words.intersection(keywords):
                    splits.setdefault(str(split), []).append(name)
    return splits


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
