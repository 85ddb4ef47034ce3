"""From a path or URI to a Folder."""

from pathlib import Path

from rayft.storage.folder import Folder
from rayft.storage.local import LocalFolder


def open_folder(location: str) -> Folder:
    if location.startswith("s3://"):
        from rayft.storage.s3 import S3Folder  # needs pyarrow, which the engine otherwise does without

        return S3Folder(location)
    return LocalFolder(Path(location.removeprefix("file://")))
