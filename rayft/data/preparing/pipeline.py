"""From a config's sources to examples in file order. Preview and prepare both read from here."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from rayft.config.data import Source, listed
from rayft.config.sections import Config
from rayft.data.encoding.encoders import encoder_for
from rayft.data.encoding.recipe import Recipe
from rayft.data.encoding.tokenizing import Tokenized
from rayft.data.preparing.tally import Tally
from rayft.data.reading.chunks import CHUNK_BYTES, Chunk, read_chunks
from rayft.data.reading.row_format import CONVERSATIONS, RowFormat
from rayft.data.reading.rows import place
from rayft.data.reading.sources import SourceFile, find_files
from rayft.data.store.examples import TOKEN, Examples
from rayft.data.store.order import random_numbers
from rayft.errors import ConfigError, DataError

Tokenize = Callable[[Iterable[Chunk], Recipe], Iterator[Tokenized]]


@dataclass(frozen=True)
class Corpus:
    """Files that are read one after another and shuffled together."""

    key: str  # data.train or data.eval
    sources: list[Source]
    files: list[SourceFile]
    weight: float = 1.0
    holdout: tuple[float, int] | None = None  # the share that goes to evaluation, and the seed

    @property
    def names(self) -> list[str]:
        return [file.name for file in self.files]


def find_corpora(config: Config) -> list[Corpus]:
    """One for the training data, or for each of its sources if they have weights; then the evaluation's."""
    data = config.data
    train, evaluation = listed(data.train), listed(data.eval)
    if not train:
        raise ConfigError("data.train is an empty list. Give at least one source.")
    if evaluation and data.eval_fraction is not None:
        raise ConfigError("data.eval and data.eval_fraction are both set. Keep one.")
    if any(source.weight is not None for source in evaluation):
        raise ConfigError("data.eval has a weight, but every evaluation example counts once. Remove it.")

    def corpus(key: str, sources: list[Source]) -> Corpus:
        files = [file for source in sources for file in find_files(source, data.columns, key)]
        holdout = None if data.eval_fraction is None else (data.eval_fraction, config.seed)
        return Corpus(key, sources, files, sources[0].weight or 1.0, holdout)

    groups = [[source] for source in train] if any(source.weight for source in train) else [train]
    corpora = [corpus("data.train", group) for group in groups]
    return [*corpora, corpus("data.eval", evaluation)] if evaluation else corpora


def chunks_of(corpus: Corpus, recipe: Recipe, tally: Tally, size: int = CHUNK_BYTES) -> Iterator[Chunk]:
    for number, file in enumerate(corpus.files):
        for index, chunk in enumerate(read_chunks(file, number, recipe.join_text, size)):
            if index == 0:
                _check_format(chunk.row_format, file, recipe)
                tally.add_format(chunk.row_format)
            yield chunk


def _check_format(row_format: RowFormat, file: SourceFile, recipe: Recipe) -> None:
    if recipe.join_text and (row_format.name in CONVERSATIONS or "labels" in row_format.columns):
        raise DataError(
            f"{file.name}: data.join_text joins plain text, but these are {row_format.name} rows with "
            "labels. Remove data.join_text, or name a column in data.columns.text."
        )
    if not recipe.framing.is_causal and row_format.name == "text":
        raise DataError(
            f"{file.name}: an encoder-decoder model needs a source and a target, but these rows are "
            "plain text. Name them in data.columns.prompt and data.columns.completion."
        )
    if recipe.uses_template([row_format.name]):
        _ = encoder_for(recipe).template  # a broken template fails here, and not in every task


def checked(
    results: Iterable[Tokenized], corpus: Corpus, recipe: Recipe, tally: Tally
) -> Iterator[Tokenized]:
    for result in results:
        if result.bad_rows and not recipe.skip_bad_rows:
            position, cause = result.bad_rows[0]
            where = place(corpus.files[result.file].name, position)
            raise DataError(f"{where}: {cause}.\nTo leave out all such rows, set data.skip_bad_rows=true.")
        tally.add(result)
        yield result


def split_examples(
    results: Iterable[Tokenized], corpus: Corpus, recipe: Recipe, tally: Tally
) -> Iterator[tuple[Examples, Examples]]:
    """Examples to keep, and examples held out for evaluation."""
    batches: Iterable[Examples] = (result.examples for result in results)
    if recipe.join_text:
        batches = _joined(batches, recipe.max_length, tally)
    seen = 0
    for examples in batches:
        if corpus.holdout is None:
            yield examples, Examples.of([])
        else:
            held = held_out(seen, len(examples), *corpus.holdout)
            yield examples.where(~held), examples.where(held)
        seen += len(examples)


def held_out(first: int, count: int, fraction: float, seed: int) -> np.ndarray:
    """One example, at random, from each run of 1 / fraction: the share is exact without knowing the total."""
    share = Fraction(str(fraction))
    runs = np.arange(math.floor(first * share), math.floor((first + count) * share) + 1)
    held = np.zeros(count, bool)
    for run, draw in zip(runs.tolist(), random_numbers(runs, seed, "holdout").tolist(), strict=True):
        start, end = math.ceil(run / share), math.ceil((run + 1) / share)
        if 0 <= (chosen := start + draw % (end - start) - first) < count:
            held[chosen] = True
    return held


def _joined(batches: Iterable[Examples], length: int, tally: Tally) -> Iterator[Examples]:
    """Full blocks, each placed where its first token came from."""
    rest, rest_place = np.empty(0, TOKEN), (0, 0)
    for documents in batches:
        tokens = np.concatenate([rest, documents.tokens])
        ends = len(rest) + np.cumsum(documents.entries["inputs"], dtype=np.int64)
        places = [rest_place, *documents.entries[["file", "position"]].tolist()]
        starts = np.arange(0, len(tokens) + 1, length)
        owners = np.minimum(
            np.searchsorted(np.append(len(rest), ends), starts, side="right"), len(places) - 1
        )
        yield Examples.of(
            [
                (tokens[start : start + length], length, places[owner][0], places[owner][1])
                for start, owner in zip(starts[:-1], owners, strict=False)
            ]
        )
        rest, rest_place = tokens[starts[-1] :], places[owners[-1]]
    tally.leftover_tokens = len(rest)


def nothing_left(corpus: Corpus, recipe: Recipe, tally: Tally, report: str | None = None) -> DataError:
    if not tally.rows:
        return DataError(f"{corpus.key}: {corpus.sources[0].path} has no rows. Check the file.")
    causes = "; ".join(tally.warnings(corpus.names, recipe, report)) or "all are held out for evaluation"
    advice = "Correct the rows." if tally.remarks else "Lower data.eval_fraction."
    if tally.count("too_long") or tally.leftover_tokens:
        advice = "Lower data.max_length, or add text." if recipe.join_text else "Raise data.max_length."
    return DataError(f"{corpus.key}: no example remains: {causes}. {advice}")
