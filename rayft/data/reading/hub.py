"""Datasets from the Hugging Face hub."""

import functools
from typing import Any

from rayft.config.data import Source
from rayft.data.reading.splits import choose_split
from rayft.errors import DataError, RayftError


@functools.cache
def hub_table(source: Source, key: str) -> Any:
    """The split as an Arrow table, mapped from the datasets cache and downloaded to it if need be."""
    import datasets

    try:
        loaded = datasets.load_dataset(
            source.path, source.config, split=source.split, revision=source.revision
        )
        if isinstance(loaded, datasets.DatasetDict):
            loaded = loaded[choose_split([str(name) for name in loaded], source, key)]
    except RayftError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:400] or type(error).__name__
        raise DataError(
            f"{key}: {source.path} is no file or folder here, and cannot be loaded from the hub: {cause}\n"
            f"Check the path or id. A private dataset needs HF_TOKEN. To choose a part, write "
            f"{key}={{path: {source.path}, config: NAME, split: NAME}}"
        ) from None
    return loaded.with_format("arrow")[:]
