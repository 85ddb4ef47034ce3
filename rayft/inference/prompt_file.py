"""The rows that `rayft generate --data` answers. All are read and checked before the first is answered."""

import base64
import contextlib
import dataclasses
import functools
import hashlib
import itertools
import json
import secrets
import shlex
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rayft.batch import Image
from rayft.config.data import Source, listed
from rayft.config.sections import Config
from rayft.data.encoding.encoders import encoder_for
from rayft.data.encoding.prompts import as_plain_data, prompts_in
from rayft.data.encoding.recipe import Recipe, recipe_for
from rayft.data.preparing.corpus import FEW_IMAGES, Corpus, FoundImages, corpus_of
from rayft.data.preparing.executors import JoinCluster, executor_for
from rayft.data.preparing.image_survey import image_sources
from rayft.data.preparing.parts import Bundle, Progress, each_bundle
from rayft.data.preparing.prompts import as_prompts, chunks_of
from rayft.data.reading.chunks import Chunk, count_rows
from rayft.data.reading.image_files import MissingImage
from rayft.data.reading.row_format import UNTEMPLATED
from rayft.data.reading.rows import BadRow
from rayft.data.store.examples import stored_image
from rayft.data.store.shards import write_image
from rayft.errors import DataError
from rayft.inference.answerer import Numbered
from rayft.run.inputs.vocabulary import vocabulary_for
from rayft.run.stored_run import StoredRun
from rayft.sampling.request import room_to_answer
from rayft.storage.folder import Folder
from rayft.text import counted, in_one_line, place

ADDED_COLUMNS = ("completions", "finish_reasons", "skip_reason")
_BEGUN = "begun"

# A row's columns, its prompt's ids or else why it is skipped, and its images. Each of those is a digest, and
# a file's URI or else the bytes in base64.
Row = tuple[dict[str, Any], list[int] | str, list[tuple[str, str, str]]]


class _Checked(NamedTuple):
    place: str
    row: Row
    is_empty: bool = False


class PromptFile:
    """They wait in a temporary file, so that neither memory nor a later change of the source matters."""

    def __init__(self, run: StoredRun, system: str | None, until_answered: contextlib.ExitStack) -> None:
        self._run, self._stack = run, until_answered
        self._spool = until_answered.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        recipe = recipe_for(run.config.data, vocabulary_for(run.model))
        data_format = run.record.resolved.data_format.split(", ")[0]
        self._checker = _Checker(recipe, run.model.architecture, data_format, system)
        self.rows = self.skipped = 0
        self.digest, self.has_images = "", False

    def read(self, sources: list[Source], notice: Callable[[str], None], join_cluster: JoinCluster) -> None:
        config, digest, first_fault, empty, first_empty = self._run.config, hashlib.sha256(), "", 0, ""
        if self._checker.data_format.endswith(UNTEMPLATED):
            sources = [dataclasses.replace(source, template=False) for source in sources]
        if text := _unused_transform(config, sources):
            notice(text)
        corpus = as_prompts(corpus_of(config, "--data", sources))
        for where, row, is_empty in self._checked(corpus, notice, join_cluster):
            if isinstance(row[1], str):
                self.skipped, first_fault = self.skipped + 1, first_fault or f"{where}: {row[1]}."
            if is_empty:
                empty, first_empty = empty + 1, first_empty or where
            self._spool.write(json.dumps(row).encode() + b"\n")
            digest.update(json.dumps([*row[:2], *(one[0] for one in row[2])]).encode() + b"\n")
            self.rows += 1
            self.has_images |= bool(row[2])
        if self.rows == self.skipped:
            raise DataError(f"--data: {sources[0].path} has no row to answer. {first_fault or 'Check it.'}")
        if self.skipped:
            notice(f"{counted(self.skipped, 'row')} cannot be answered. The first is {first_fault}")
        if empty:
            notice(f"{counted(empty, 'row')} with an empty prompt (first: {first_empty}).")
        self.digest = digest.hexdigest()

    def __iter__(self) -> Iterator[Row]:
        """From the start. Only one reading can go on at a time."""
        self._spool.seek(0)
        return (json.loads(line) for line in self._spool)

    def unanswered(self, is_done: np.ndarray) -> Iterator[Numbered]:
        """Each row that is neither done nor skipped."""
        self._spool.seek(0)
        for number, line in enumerate(self._spool):
            if not is_done[number] and isinstance((row := json.loads(line))[1], list):
                images = (Image(digest, uri, base64.b64decode(text) or None) for digest, uri, text in row[2])
                yield number, np.array(row[1], np.int32), tuple(images)

    def _checked(
        self, corpus: Corpus, notice: Callable[[str], None], join_cluster: JoinCluster
    ) -> Iterator[_Checked]:
        """Text is checked here. Many images are read by tasks, which leave the rows in the run's folder."""
        if join_cluster and self._checker.recipe.processor and (count := _estimated_images(corpus)):
            folder = self._run.folder / f".prompts-{secrets.token_hex(8)}"
            corpus = dataclasses.replace(corpus, images=FoundImages(count, 0, "", ""))  # it sizes the tasks
            work, files = functools.partial(self._checker.stored, folder), list(enumerate(corpus.files))
            try:
                with _shared(folder):
                    folder.write(_BEGUN, b"")
                self._stack.callback(folder.delete_all)
                join_cluster()
                parts = each_bundle(work, corpus, files, executor_for(True), Progress(notice))
            except _NotShared as fault:
                notice(f"The driver reads the images, since {fault}.")
            else:
                return (one for part in parts for one in self._checker.of_part(folder, part))
        return self._checker.checked(chunks_of(corpus))


class _NotShared(DataError):
    """Its text continues a sentence."""


@contextlib.contextmanager
def _shared(folder: Folder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _NotShared(f"not every node can write to {folder} ({in_one_line(error)})") from None


@dataclass(frozen=True)
class _Checker:
    """It can be sent to a task."""

    recipe: Recipe
    architecture: Any
    data_format: str
    system: str | None

    def checked(self, chunks: Iterable[Chunk], images_to: Folder | None = None) -> Iterator[_Checked]:
        """A task gives `images_to`, where the images that lie inside rows are then kept."""
        for chunk in chunks:
            for position, given in chunk.rows():
                where = place(chunk.name, position)
                try:
                    rows = list(self._of_row(given, chunk, where, images_to))
                except BadRow as fault:
                    if images_to and isinstance(fault, MissingImage):
                        raise
                    if not self.recipe.skip_bad_rows:
                        raise DataError(
                            f"{where}: {fault}.\n"
                            "To leave all such rows unanswered, set data.skip_bad_rows=true."
                        ) from None
                    columns = {} if isinstance(given, BadRow) else as_plain_data(given)
                    rows = [_Checked(where, (columns, str(fault), []))]
                if taken := [name for one in rows for name in ADDED_COLUMNS if name in one.row[0]]:
                    raise DataError(
                        f"{where}: it has a column {taken[0]!r}, which the answers would replace. "
                        "Rename or remove that column."
                    )
                yield from rows

    def stored(self, folder: Folder, bundle: Bundle) -> str | Bundle:
        """The name of a file with its rows. If an image is missing, the driver judges: it may see more."""
        with _shared(folder):
            folder.read(_BEGUN)
            try:
                rows = list(self.checked(bundle.chunks, folder))
            except MissingImage:
                return bundle
            folder.write(name := f"rows-{bundle.name.removesuffix('.npz')}.json", json.dumps(rows).encode())
        return name

    def of_part(self, folder: Folder, part: str | Bundle) -> Iterable[_Checked]:
        if isinstance(part, Bundle):
            return self.checked(part.chunks)
        return itertools.starmap(_Checked, json.loads(folder.read(part)))

    def _of_row(
        self, given: dict[str, Any] | BadRow, chunk: Chunk, where: str, images_to: Folder | None
    ) -> Iterator[_Checked]:
        encoder = encoder_for(self.recipe)
        is_plain = encoder.is_plain(self.data_format)
        for asked, prompt in prompts_in(given, chunk, encoder, system=self.system, text_is_plain=is_plain):
            if "templated_prompt" in asked.remarks - set(self.recipe.keep_rows_with):
                raise BadRow(
                    "its prompt already holds the chat template. "
                    "To use it as it is, give --data '{path: FILE, template: false}'"
                )
            try:
                room_to_answer(self.architecture, len(prompt.ids))
            except DataError as error:
                raise BadRow(str(error).replace("The prompt", "its prompt").rstrip(".")) from None
            images = [_spooled(one, images_to) for one in prompt.images]
            yield _Checked(where, (prompt.columns, prompt.ids, images), "empty_question" in asked.remarks)


def _spooled(image: Image, folder: Folder | None) -> tuple[str, str, str]:
    if folder and not image.uri:
        write_image(folder, image)
        image = stored_image(folder.uri, image.digest)
    return image.digest, image.uri, base64.b64encode(image.as_reference().content or b"").decode()


def _estimated_images(corpus: Corpus) -> int:
    """From the first rows that have any, and without opening one. It is 0 if they are few."""
    if file := next((file for file in corpus.files if file.on_hub), None):  # its rows would take a download
        return count_rows(file) * corpus.size // file.size
    count = size = 0
    with contextlib.suppress(DataError):  # checking reports it, after any bad row before it
        for chunk in chunks_of(corpus):
            count, size = count + sum(1 for _ in image_sources(chunk)), size + chunk.size
            if count > FEW_IMAGES:
                return max(count * corpus.size // size, count)
    return 0


def _unused_transform(config: Config, sources: list[Source]) -> str | None:
    """The rows may be in the shape that the transform gave, or in the one that it took."""
    trained = [source.transform for source in listed(config.data.train) if source.transform]
    if not trained or any(source.transform for source in sources):
        return None
    setting = shlex.quote(f"{{path: FILE, transform: {trained[0]}}}")
    return f"The training rows went through a transform, and these do not. If they need it: --data {setting}"
