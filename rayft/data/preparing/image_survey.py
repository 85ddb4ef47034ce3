"""Whether a corpus's rows have images, and a digest of the image files that they name.

A data file's hash says nothing of those files. So their paths are listed once, and each file's hash is kept
beside its path for as long as its size and times stay the same. Tasks hold the lists, and the driver counts.
"""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from rayft.batch import Image
from rayft.data.encoding.cells import read_prompt, read_row
from rayft.data.encoding.content import LeftOut
from rayft.data.encoding.image_cells import ImageSource
from rayft.data.encoding.image_tokens import sources_in
from rayft.data.preparing.corpus import FEW_IMAGES, Corpus, FoundImages, with_windows
from rayft.data.preparing.executors import LOCAL, SMALL_BYTES, Executor
from rayft.data.preparing.hashes import json_hash
from rayft.data.preparing.parts import Bundle, each_bundle
from rayft.data.reading.chunks import Chunk
from rayft.data.reading.image_files import read_image
from rayft.data.reading.rows import BadRow
from rayft.data.store.prepared import Origin
from rayft.errors import SetupError
from rayft.storage.folder import Folder
from rayft.storage.hashing import stamp_of
from rayft.storage.location import open_folder

_VERSION = 1  # of the notes. Raise it also when the same rows would name other images
_INDEX = "index.json"
_PATHS_IN_A_LIST = 512
_READERS = 8
_STAT_BYTES = 2**7  # looking at a file's times costs about as much as hashing this much in a new task

_Entry = list[str | None]  # a file's stamp and its hash. A file that is not there has neither


class ImageSurvey:
    def __init__(self, root: Folder, corpus: Corpus, content: str | None, rows: str | None) -> None:
        """`content` and `rows` are the digests of the corpus's files and of what its transforms give."""
        self._corpus = corpus
        folders = [(file.image_folder, file.options.kind) for file in corpus.files]
        name = json_hash([_VERSION, content, rows, corpus.read_options, corpus.slices, folders])[:32]
        self._notes = root / f"hashes/images-{name}"
        self._index: dict[str, Any] | None = None
        with contextlib.suppress(OSError, ValueError):
            self._index = json.loads(self._notes.read(_INDEX))

    @property
    def is_listed(self) -> bool:
        return self._index is not None

    def is_quick(self, budget: int = SMALL_BYTES) -> bool:
        return self._index is not None and self._index["files"] * _STAT_BYTES <= budget

    def found(self, executor: Executor, *, remember: bool) -> FoundImages | None:
        """None if no row has an image. Without `remember` nothing is written, if the paths are listed."""
        index = self._index = self._index or self._listed(executor)
        if not index["images"]:
            return None
        check = functools.partial(_checked, self._notes, remember)
        results = (executor if index["files"] > FEW_IMAGES else LOCAL).map(check, index["lists"])
        # What a node misses, the driver may see.
        results = [
            check(name, is_last_try=True) if one is None else one
            for name, one in zip(index["lists"], results, strict=True)
        ]
        digests, seen = zip(*filter(None, results), strict=True) if results else ((), ())
        return FoundImages(index["images"], index["files"], json_hash(digests)[:32], max(seen, default=""))

    def _listed(self, executor: Executor) -> dict[str, Any]:
        if self._corpus.is_small:
            executor = LOCAL
        corpus = with_windows(self._corpus, executor)
        work = functools.partial(_write_lists, self._notes)
        found = each_bundle(work, corpus, list(enumerate(corpus.files)), executor)
        index = {
            "images": sum(images for images, _, _ in found),
            "files": sum(files for _, files, _ in found),
            "lists": [name for _, _, names in found for name in names],
        }
        with contextlib.suppress(OSError):  # a cache that is only read still serves
            self._notes.write(_INDEX, json.dumps(index).encode())
        return index


def has_same_images(
    root: Folder, corpus: Corpus, origin: Origin, executor: Executor, remember: bool = True
) -> bool:
    """Whether the files that the same rows name are unchanged. No transform is called to find them again."""
    if origin.images is None or not corpus.files:
        return True
    survey = ImageSurvey(root, corpus, origin.content, origin.rows)
    if origin.rows and not survey.is_listed:
        return True
    found = survey.found(executor, remember=remember)
    return found is not None and found.digest == origin.images


def _write_lists(notes: Folder, bundle: Bundle) -> tuple[int, int, list[str]]:
    """How many images its rows have, how many files they name, and the lists of those."""
    images, found = 0, dict[str, None]()
    for chunk in bundle.chunks:
        for source in image_sources(chunk):
            images += 1
            with contextlib.suppress(BadRow):
                found |= {chunk.image_folder.located(source): None} if isinstance(source, str) else {}
    paths, names = list(found), []
    for start in range(0, len(paths) if bundle.name else 0, _PATHS_IN_A_LIST):
        names.append(f"{bundle.name.removesuffix('.npz')}-{start}.json")
        entries = {path: [None, None] for path in paths[start : start + _PATHS_IN_A_LIST]}
        notes.write(names[-1], json.dumps(entries).encode())
    return images, len(paths), names


def image_sources(chunk: Chunk) -> Iterator[ImageSource]:
    kind = chunk.options.kind
    if transform := chunk.options.transform:  # hashing and tokenizing must each find it as it was loaded
        options = dataclasses.replace(chunk.options, transform=transform.second_copy().second_copy())
        chunk = dataclasses.replace(chunk, options=options)
    for _, row in chunk.rows():
        with contextlib.suppress(BadRow):  # tokenizing reports it
            for one, row_format in chunk.transformed(row):
                content = (
                    read_prompt(one, row_format)[0]
                    if chunk.options.as_prompts
                    else read_row(one, row_format, kind).content
                )
                yield from () if isinstance(content, LeftOut) else sources_in(content)


def _checked(notes: Folder, remember: bool, name: str, is_last_try: bool = False) -> tuple[str, str] | None:
    """A digest of a list's files, and one of them that is on a disk. None if any is missing here."""
    try:
        known = json.loads(notes.read(name))
    except (FileNotFoundError, ValueError):
        notes.delete(_INDEX)
        raise SetupError(
            f"{notes}/{name} is missing or damaged. Every node must see the same storage. "
            "Run the same command again."
        ) from None
    with ThreadPoolExecutor(_READERS) as pool:
        entries = dict(zip(known, pool.map(_entry, known, known.values()), strict=True))
    digests = [digest for _, digest in entries.values()]
    if None in digests and not is_last_try:
        return None
    if remember and entries != known:
        with contextlib.suppress(OSError):
            notes.write(name, json.dumps(entries).encode())
    on_disk = (path for path, (_, digest) in entries.items() if digest and path.startswith("/"))
    return json_hash(digests), next(on_disk, "")


def _entry(uri: str, known: _Entry) -> _Entry:
    folder, _, name = uri.rpartition("/")
    stamp = None
    with contextlib.suppress(OSError, ValueError, RuntimeError):  # reading it tells why
        stamp = stamp_of(open_folder(folder or "/"), name)[1]
    try:
        return known if stamp and stamp == known[0] else [stamp, Image.of(read_image(uri)).digest]
    except BadRow:
        return [None, None]
