"""A corpus, or its beginning, tokenized in this process as a run would. Nothing is stored."""

import functools
import math
from collections.abc import Iterable, Iterator

import numpy as np

from rayft.batch import Image
from rayft.config.sections import Config
from rayft.data.encoding.recipe import Recipe
from rayft.data.encoding.tokenizing import tokenize
from rayft.data.preparing.corpus import Corpus, with_windows
from rayft.data.preparing.holdout import Holdout, choose_holdout
from rayft.data.preparing.tally import Tally
from rayft.data.preparing.workers import Here
from rayft.data.reading.chunks import CHUNK_BYTES, read_chunks
from rayft.data.store.examples import Examples
from rayft.errors import DataError

_MOST_IMAGES = 256
_CHUNK_BYTES_WITH_IMAGES = 2**14  # a row that names an image is short, and slow to read


class Excerpt:
    """Reading ends once there are that many examples or tokens, or a few hundred images.

    Images do not end it before there are `needed` examples.
    """

    def __init__(
        self,
        corpus: Corpus,
        recipe: Recipe,
        *,
        examples: float = math.inf,
        tokens: float = math.inf,
        needed: float = 0,
    ) -> None:
        self._needed = needed
        self.images: dict[Image, Image] = {}  # the same, but with their bytes or files
        self.corpus, self._recipe, self._examples_left, self._tokens_left = corpus, recipe, examples, tokens
        self.tally = Tally()
        self.share_read = 1.0

    def batches(self) -> Iterator[Examples]:
        """In file order. Call it once."""
        is_empty = True
        for batch in self._blocks() if self._recipe.join_text else self._rows():
            self._examples_left -= len(batch)
            self._needed -= len(batch)
            self._tokens_left -= batch.measured(self._recipe.framing)[0]
            is_empty = is_empty and not batch
            yield batch
        if is_empty:
            raise nothing_left(self.corpus, self._recipe, self.tally)
        if self.share_read == 1:
            self.tally.check_flaws(self.corpus.key, self.corpus.names, self._recipe)

    def _rows(self) -> Iterator[Examples]:
        join_text, before, share = self._recipe.join_text, 0, 0.0
        size = _CHUNK_BYTES_WITH_IMAGES if self._recipe.processor else CHUNK_BYTES
        for number, file in enumerate(with_windows(self.corpus, join_text, Here()).files):
            for chunk in read_chunks(file, number, join_text, size):
                # A compressed file is read ahead, so it can seem to be at its end while rows remain.
                images_left = max(_MOST_IMAGES - self.tally.images, self._needed)
                if min(self._examples_left, self._tokens_left, images_left) <= 0 and 0 < share < 1:
                    self.share_read = share
                    return
                result = tokenize(chunk, self._recipe, self._keep)
                self.tally.add(result)
                yield result.examples
                share = (before + chunk.progress * file.size) / max(self.corpus.size, 1)
            before += file.size

    def _keep(self, image: Image) -> None:
        self.images[image] = image.as_reference()

    def _blocks(self) -> Iterator[Examples]:
        length, rest = self._recipe.max_length, Examples.joined([])
        for batch in self._rows():
            documents = Examples.joined([rest, batch])
            blocks = documents.in_blocks(length)
            rest = documents.between_tokens(len(blocks.tokens), len(documents.tokens))
            yield blocks
        self.tally.leftover_tokens = len(rest.tokens) if self.share_read == 1 else 0


def with_holdout(samples: list[Excerpt], config: Config) -> tuple[list[Iterable[Examples]], Holdout]:
    """Each sample's batches, and what a run on just those would hold out."""
    if config.data.eval_fraction is None:
        return [sample.batches() for sample in samples], Holdout(config.seed)
    batches = [list(sample.batches()) for sample in samples]
    prompts = [np.concatenate([batch.prompts for batch in own]) for own in batches]
    surveys = [functools.partial(Holdout.held_draws, prompts=own) for own in prompts]
    return [*batches], choose_holdout(
        config.data.eval_fraction, config.seed, list(map(len, prompts)), surveys
    )


def nothing_left(corpus: Corpus, recipe: Recipe, tally: Tally, report: str | None = None) -> DataError:
    if not tally.rows:
        return DataError(f"{corpus.key}: {corpus.sources[0].path} has no rows. Check the file.")
    tally.check_flaws(corpus.key, corpus.names, recipe)
    causes, advice = "; ".join(tally.warnings(corpus.names, recipe, report)), "Correct the rows."
    if tally.count("too_long"):
        limits = "data.max_length" if recipe.framing.is_causal else "the limit that they exceed"
        may_cut = recipe.too_long == "drop" and recipe.kind != "prompts"
        advice = f"Raise {limits}{', or set data.too_long=cut' if may_cut else ''}."
    elif tally.leftover_tokens:
        advice = "Lower data.max_length, or add text."
    return DataError(f"{corpus.key}: no example remains: {causes}. {advice}")
