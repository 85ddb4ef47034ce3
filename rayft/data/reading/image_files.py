"""The image files that rows name: where a path leads, where it may not, and reading the file."""

import os
import posixpath
import stat
import unicodedata
from dataclasses import dataclass
from pathlib import Path

from rayft.data.reading.rows import BadRow
from rayft.errors import DataError
from rayft.storage.location import open_folder
from rayft.text import without_secrets

MAX_IMAGE_BYTES = 2**26
_S3 = "s3://"


class MissingImage(BadRow):
    """Another node may have the file."""


@dataclass(frozen=True)
class ImageFolder:
    """The folder that a file's image paths are relative to."""

    uri: str
    # Rows from a bucket or the hub could otherwise have a node read any picture that it has access to.
    bounds: tuple[str, ...] = ()  # if any, the folders that a path must stay in

    def located(self, given: str) -> str:
        """An absolute path, or an s3:// URI."""
        path = given.removeprefix("file://").replace("\\", "/")  # as Windows writes it
        if "://" in path and not path.startswith(_S3):
            raise BadRow(
                f"its image {named(given)} is an address, and rayft fetches none from a row. Download the "
                "images first, as with curl or img2dataset, and give their paths"
            )
        if not path.isascii():  # macOS takes an accent in either of its spellings, and Linux does not
            forms = (path, unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path))
            path = next((one for one in forms if posixpath.lexists(posixpath.join(self.uri, one))), path)
        path = path if path.startswith(_S3) else posixpath.join(self.uri, path)
        scheme = _S3 if path.startswith(_S3) else ""
        path = scheme + posixpath.normpath(path.removeprefix(scheme))
        if self.bounds and not path.startswith(tuple(f"{folder.rstrip('/')}/" for folder in self.bounds)):
            raise BadRow(
                f"its image {named(path)} is outside {self.bounds[0]}, which the rows of this source may not "
                "leave. Give the source an image_folder that holds it"
            )
        return path


def hub_image_folder() -> ImageFolder:
    """`datasets` gives the paths of the images that it has downloaded or unpacked."""
    from huggingface_hub.constants import HF_HOME, HF_HUB_CACHE

    return ImageFolder(HF_HOME, (HF_HOME, HF_HUB_CACHE, os.environ.get("HF_DATASETS_CACHE") or HF_HOME))


def read_image(uri: str) -> bytes:
    folder, _, name = uri.rpartition("/")
    try:
        # Opening a pipe would wait for ever.
        if not uri.startswith(_S3) and not stat.S_ISREG(Path(uri).stat().st_mode):
            raise BadRow(f"its image {named(uri)} is not a file. Correct the path")
        with open_folder(folder or "/").open_read(name) as file:
            if file.seek(0, 2) > MAX_IMAGE_BYTES:
                raise BadRow(
                    f"its image {named(uri)} is larger than {MAX_IMAGE_BYTES >> 20} MiB. Scale it down"
                )
            file.seek(0)
            return file.read()
    except (OSError, ValueError) as error:
        is_absent = isinstance(error, FileNotFoundError | NotADirectoryError | ValueError)
        if is_absent or len(name) > 255 or len(uri) > 1024:
            raise MissingImage(
                f"its image {named(uri)} is not there. Correct its path. In a data file, that is relative to "
                "the file's folder, or to the source's image_folder"
            ) from None
        # As a bad row it could be skipped, and the data would depend on the node that read it.
        raise DataError(f"Cannot read the image {named(uri)}: {error}. Check your access to it.") from None


def named(path: str) -> str:
    """A row's path, fit for a message. An address's query may hold a key."""
    return repr(without_secrets(path.partition("?")[0] if "://" in path else path)[:300])
