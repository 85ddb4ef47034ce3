"""From a corpus to examples in file order. Preview and prepare both take these steps."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from rayft.data.encoding.recipe import Recipe
from rayft.data.encoding.tokenizing import Tokenized, tokenize
from rayft.data.preparing.corpus import Corpus, with_windows
from rayft.data.preparing.tally import Tally
from rayft.data.preparing.workers import Here
from rayft.data.reading.chunks import CHUNK_BYTES, read_chunks
from rayft.data.store.examples import TOKEN, Examples
from rayft.data.store.order import random_numbers
from rayft.errors import DataError
from rayft.words import counted


@dataclass(frozen=True)
class Arrangement:
    """What becomes of tokenized rows by their place in the whole corpus."""

    block_length: int | None = None  # if text is joined
    holdout: tuple[float, int] | None = None
    by_rows: bool = False  # whether examples of one row are held out together, as they share their text

    @classmethod
    def of(cls, corpus: Corpus, recipe: Recipe) -> "Arrangement":
        by_rows = bool(corpus.holdout) and recipe.train_on == "each_answer" and not recipe.join_text
        return cls(recipe.max_length if recipe.join_text else None, corpus.holdout, by_rows)

    def arranged(
        self, batches: Iterable[Examples], unit: int = 0, skipped: int = 0
    ) -> Iterator[tuple[Examples, np.ndarray]]:
        """Examples, and which of them are held out. The first has the number `unit`."""
        for examples in _joined(batches, self.block_length, skipped) if self.block_length else batches:
            held, unit = self.held(examples.entries, unit)
            yield examples, held

    def held(self, entries: np.ndarray, unit: int) -> tuple[np.ndarray, int]:
        """Which of these are held out, and the number of the next one."""
        numbers = row_numbers(entries) if self.by_rows else np.arange(len(entries))
        count = int(numbers.max(initial=-1)) + 1
        held = held_out(unit, count, *self.holdout) if self.holdout else np.zeros(count, bool)
        return held[numbers], unit + count


def tokenized(corpus: Corpus, recipe: Recipe, tally: Tally, size: int = CHUNK_BYTES) -> Iterator[Tokenized]:
    """In this process, storing nothing."""
    for number, file in enumerate(with_windows(corpus, recipe.join_text, Here()).files):
        for chunk in read_chunks(file, number, recipe.join_text, size):
            result = tokenize(chunk, recipe)
            tally.add(result)
            yield result


def split_examples(
    results: Iterable[Tokenized], corpus: Corpus, recipe: Recipe, tally: Tally
) -> Iterator[tuple[Examples, Examples]]:
    """Examples to keep, and examples held out for evaluation."""
    tokens = 0

    def batches() -> Iterator[Examples]:
        nonlocal tokens
        for result in results:
            tokens += len(result.examples.tokens)
            yield result.examples

    for examples, held in Arrangement.of(corpus, recipe).arranged(batches()):
        yield examples.where(~held), examples.where(held)
    tally.leftover_tokens = tokens % recipe.max_length if recipe.join_text else 0


def row_numbers(entries: np.ndarray) -> np.ndarray:
    """Which row each example came from, counted from the first one's."""
    places = entries[["file", "position"]]
    return np.cumsum(np.append(False, places[1:] != places[:-1]))[: len(entries)]


def held_out(first: int, count: int, fraction: float, seed: int) -> np.ndarray:
    """One example, at random, from each run of 1 / fraction: the share is exact without knowing the total."""
    share, held = Fraction(str(fraction)), np.zeros(count, bool)
    for chosen in _chosen(
        range(math.floor(first * share), math.floor((first + count) * share) + 1), share, seed
    ):
        if 0 <= chosen - first < count:
            held[chosen - first] = True
    return held


def held_before(count: int, holdout: tuple[float, int] | None) -> int:
    """How many of the first `count` are held out."""
    if holdout is None:
        return 0
    share = Fraction(str(holdout[0]))
    run = math.floor(count * share)
    return run + (next(_chosen(range(run, run + 1), share, holdout[1])) < count)


def _chosen(runs: range, share: Fraction, seed: int) -> Iterator[int]:
    for run, draw in zip(runs, random_numbers(np.array(runs), seed, "holdout").tolist(), strict=True):
        start, end = math.ceil(run / share), math.ceil((run + 1) / share)
        yield start + draw % (end - start)


def _joined(batches: Iterable[Examples], length: int, skipped: int) -> Iterator[Examples]:
    """Full blocks, each placed where its first token came from. They begin after `skipped` tokens."""
    rest, rest_place = np.empty(0, TOKEN), (0, 0)
    for documents in batches:
        tokens = np.concatenate([rest, documents.tokens])
        ends = len(rest) + np.cumsum(documents.entries["inputs"], dtype=np.int64)
        places = [rest_place, *documents.entries[["file", "position"]].tolist()]
        if skipped > len(tokens):
            skipped -= len(tokens)
            continue
        starts, skipped = np.arange(skipped, len(tokens) + 1, length), 0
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


def nothing_left(corpus: Corpus, recipe: Recipe, tally: Tally, report: str | None = None) -> DataError:
    if not tally.rows:
        return DataError(f"{corpus.key}: {corpus.sources[0].path} has no rows. Check the file.")
    causes = "; ".join(tally.warnings(corpus.names, recipe, report)) or "all are held out for evaluation"
    advice = "Correct the rows." if tally.remarks else "Lower data.eval_fraction."
    if tally.count("too_long") or tally.leftover_tokens:
        advice = "Lower data.max_length, or add text." if recipe.join_text else "Raise data.max_length."
    return DataError(f"{corpus.key}: no example remains: {causes}. {advice}")


def none_held_out(fraction: float, examples: int) -> DataError:
    return DataError(
        f"data.eval_fraction={fraction} holds out none of the {counted(examples, 'example')}. "
        "Raise it, or give data.eval."
    )
