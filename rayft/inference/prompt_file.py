"""The rows that `rayft generate --data` answers. All are read and checked before the first is answered."""

import base64
import dataclasses
import hashlib
import json
import shlex
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np

from rayft.batch import Image
from rayft.config.data import Source, listed
from rayft.config.sections import Config
from rayft.data.encoding.encoders import encoder_for
from rayft.data.encoding.prompts import as_plain_data, prompts_in
from rayft.data.encoding.recipe import recipe_for
from rayft.data.preparing.corpus import corpus_of
from rayft.data.preparing.prompts import chunks_as_prompts
from rayft.data.reading.chunks import Chunk
from rayft.data.reading.row_format import UNTEMPLATED
from rayft.data.reading.rows import BadRow
from rayft.errors import DataError
from rayft.inference.answerer import Numbered
from rayft.run.inputs.vocabulary import vocabulary_for
from rayft.run.stored_run import StoredRun
from rayft.sampling.request import room_to_answer
from rayft.text import counted, place

ADDED_COLUMNS = ("completions", "finish_reasons", "skip_reason")

# A row's columns, its prompt's ids or else why it is skipped, and its images. Each of those is a digest, and
# a file's URI or else the bytes in base64.
Row = tuple[dict[str, Any], list[int] | str, list[tuple[str, str, str]]]


class PromptFile:
    """They wait in `spool`, so that neither memory nor a later change of the source matters."""

    def __init__(self, run: StoredRun, system: str | None, spool: IO[bytes]) -> None:
        self._run, self._system, self._spool = run, system, spool
        self._encoder = encoder_for(recipe_for(run.config.data, vocabulary_for(run.model)))
        self._format = run.record.resolved.data_format.split(", ")[0]
        self.rows = self.skipped = self._empty = 0
        self.digest = self._first_empty = ""
        self.has_images = False

    def read(self, sources: list[Source], notice: Callable[[str], None]) -> None:
        config, digest, first_fault = self._run.config, hashlib.sha256(), ""
        if self._format.endswith(UNTEMPLATED):
            sources = [dataclasses.replace(source, template=False) for source in sources]
        if text := _unused_transform(config, sources):
            notice(text)
        for chunk in chunks_as_prompts(corpus_of(config, "--data", sources)):
            for position, given in chunk.rows():
                try:
                    rows = self._rows_of(given, chunk, position)
                except BadRow as fault:
                    cause = f"{place(chunk.name, position)}: {fault}."
                    if not config.data.skip_bad_rows:
                        raise DataError(
                            f"{cause}\nTo leave all such rows unanswered, set data.skip_bad_rows=true."
                        ) from None
                    rows = [({} if isinstance(given, BadRow) else as_plain_data(given), str(fault), [])]
                    self.skipped, first_fault = self.skipped + 1, first_fault or cause
                for row in rows:
                    if taken := [name for name in ADDED_COLUMNS if name in row[0]]:
                        raise DataError(
                            f"{place(chunk.name, position)}: it has a column {taken[0]!r}, which the answers "
                            "would replace. Rename or remove that column."
                        )
                    self._spool.write(json.dumps(row).encode() + b"\n")
                    digest.update(json.dumps([*row[:2], *(one[0] for one in row[2])]).encode() + b"\n")
                    self.rows += 1
        if self.rows == self.skipped:
            raise DataError(f"--data: {sources[0].path} has no row to answer. {first_fault or 'Check it.'}")
        if self.skipped:
            notice(f"{counted(self.skipped, 'row')} cannot be answered. The first is {first_fault}")
        if self._empty:
            notice(f"{counted(self._empty, 'row')} with an empty prompt (first: {self._first_empty}).")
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

    def _rows_of(self, given: dict[str, Any] | BadRow, chunk: Chunk, position: int) -> list[Row]:
        encoder, rows = self._encoder, list[Row]()
        is_plain = encoder.is_plain(self._format)
        for asked, prompt in prompts_in(given, chunk, encoder, system=self._system, text_is_plain=is_plain):
            if "templated_prompt" in asked.remarks - set(encoder.recipe.keep_rows_with):
                raise BadRow(
                    "its prompt already holds the chat template. "
                    "To use it as it is, give --data '{path: FILE, template: false}'"
                )
            try:
                room_to_answer(self._run.model.architecture, len(prompt.ids))
            except DataError as error:
                raise BadRow(str(error).replace("The prompt", "its prompt").rstrip(".")) from None
            if "empty_question" in asked.remarks:
                self._empty += 1
                self._first_empty = self._first_empty or place(chunk.name, position)
            self.has_images |= bool(prompt.images)
            images = map(Image.as_reference, prompt.images)
            spooled = [(one.digest, one.uri, base64.b64encode(one.content or b"").decode()) for one in images]
            rows.append((prompt.columns, prompt.ids, spooled))
        return rows


def _unused_transform(config: Config, sources: list[Source]) -> str | None:
    """The rows may be in the shape that the transform gave, or in the one that it took."""
    trained = [source.transform for source in listed(config.data.train) if source.transform]
    if not trained or any(source.transform for source in sources):
        return None
    setting = shlex.quote(f"{{path: FILE, transform: {trained[0]}}}")
    return f"The training rows went through a transform, and these do not. If they need it: --data {setting}"
