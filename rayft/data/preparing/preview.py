"""Examples as the model will see them, from the code that training uses. Nothing is stored."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from rayft.batch import IGNORED, Example
from rayft.config.sections import Config
from rayft.data.encoding.recipe import Vocabulary, recipe_for
from rayft.data.encoding.tokenizing import tokenize_here
from rayft.data.preparing.pipeline import checked, chunks_of, find_corpora, nothing_left, split_examples
from rayft.data.preparing.tally import Tally
from rayft.data.reading.rows import place


@dataclass(frozen=True)
class Previewed:
    example: Example
    place: str
    tokens: int
    targets: int


def training_examples(
    config: Config, vocabulary: Vocabulary, notice: Callable[[str], None], most: int | None = None
) -> Iterator[Previewed]:
    """In file order, and at most `most` of each weighted source. A source's notices follow its examples."""
    recipe = recipe_for(config.data, vocabulary)
    for corpus in find_corpora(config):
        if corpus.key != "data.train":
            continue
        tally, count = Tally(), 0
        results = checked(tokenize_here(chunks_of(corpus, recipe, tally), recipe), corpus, recipe, tally)
        rows = (
            row
            for examples, _ in split_examples(results, corpus, recipe, tally)
            for row in zip(examples, examples.entries[["file", "position"]].tolist(), strict=True)
        )
        for example, (file, position) in itertools.islice(rows, most):
            count += 1
            tokens, targets = recipe.framing.fed(example), recipe.framing.targets(example.labels)
            yield Previewed(example, place(corpus.files[file].name, position), len(tokens), len(targets))
        if not count:
            raise nothing_left(corpus, recipe, tally)
        extent = "the first " if next(rows, None) else ""
        notice(f"{corpus.key}: {extent}{tally.description(corpus.names, recipe)}.")
        for warning in tally.warnings(corpus.names, recipe, None):
            notice(f"{corpus.key}: {warning}.")


def stretches(example: Example, vocabulary: Vocabulary) -> list[tuple[str, bool]]:
    """The example's text in pieces, each with whether it is learned."""
    tokenizer = vocabulary.tokenizer
    if not vocabulary.framing.is_causal:
        target = vocabulary.framing.targets(example.labels)
        return [(_decoded(tokenizer, example.input_ids) + "\n", False), (_decoded(tokenizer, target), True)]
    learned = example.labels != IGNORED
    learned[0] = False
    ends = [*(np.flatnonzero(np.diff(learned)) + 1).tolist(), len(learned)]
    pieces, whole, start = [], _decoded(tokenizer, example.input_ids), 0
    for end in ends:
        # Decoded from the beginning, because a token's text can depend on what precedes it.
        stop = max(start, len(_decoded(tokenizer, example.input_ids[:end])))
        pieces.append((whole[start:stop], bool(learned[end - 1])))
        start = stop
    return pieces


def summary(lengths: list[int], targets: int) -> str:
    median, high = np.percentile(lengths, [50, 95], method="higher").tolist()
    return (
        f"Examples: {len(lengths):,}. Tokens: {sum(lengths):,}, of which {targets / sum(lengths):.1%} are "
        f"targets.\nLengths: shortest {min(lengths):,}, median {median:,}, 95% up to {high:,}, "
        f"longest {max(lengths):,}."
    )


def _decoded(tokenizer: Any, ids: np.ndarray) -> str:
    return tokenizer.decode(ids.tolist(), skip_special_tokens=False, clean_up_tokenization_spaces=False)
