"""Parts of the hub's files, for a machine that needs too little of a model to download it."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import BinaryIO

from rayft.storage.hub_cache import HubSnapshot
from rayft.storage.ranges import read_in_ranges

_TIMEOUT_S = 60.0


class HubRanges:
    def __init__(self, snapshot: HubSnapshot, errors: Callable[[], AbstractContextManager[None]]) -> None:
        """Each request is made within `errors`."""
        self._snapshot, self._errors = snapshot, errors
        self._sizes: dict[str, int] = {}

    def __str__(self) -> str:
        return self._snapshot.repository

    def open_read(self, name: str) -> BinaryIO:
        from huggingface_hub import get_hf_file_metadata

        if name not in self._sizes:
            with self._errors():
                size = get_hf_file_metadata(self._url(name), retry_on_errors=True).size
            self._sizes[name] = size or 0
        return read_in_ranges(self._sizes[name], functools.partial(self._fetch, name))

    def _fetch(self, name: str, count: int, offset: int) -> bytes:
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff

        headers = build_hf_headers() | {"Range": f"bytes={offset}-{offset + count - 1}"}
        with self._errors():
            if not self._snapshot.cached(name):
                with http_stream_backoff(
                    "GET", self._url(name), headers=headers, timeout=_TIMEOUT_S
                ) as reply:
                    hf_raise_for_status(reply)
                    if reply.status_code == 206:
                        return reply.read()
            if (path := self._snapshot.file(name)) is None:  # a mirror may serve only whole files
                raise FileNotFoundError(f"it has no {name}")
            with path.open("rb") as file:
                file.seek(offset)
                return file.read(count)

    def _url(self, name: str) -> str:
        from huggingface_hub import hf_hub_url

        return hf_hub_url(self._snapshot.repository, name, revision=self._snapshot.commit)
