"""Examples as the model will see them, from the code that training uses. Nothing is stored."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from rayft.batch import CHOSEN, IGNORED, Example
from rayft.config.sections import Config
from rayft.data.encoding.encoders import encoder_for
from rayft.data.encoding.recipe import Vocabulary, recipe_for
from rayft.data.preparing.corpus import find_corpora
from rayft.data.preparing.overlap import count_shared, overlap_warning
from rayft.data.preparing.pipeline import none_held_out, nothing_left, split_examples, tokenized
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
    """In file order, and at most `most` of each weighted source. A source's notices follow its examples.

    The notices are those of `prepare`, about the rows that were read. As many are read for evaluation.
    """
    recipe = recipe_for(config.data, vocabulary, config.objective.name)
    trained: list[np.ndarray] = []
    evaluated: list[np.ndarray] = []
    formats, is_whole = set[str](), True
    for corpus in find_corpora(config):
        tally, count, trains = Tally(), 0, corpus.key == "data.train"
        batches = split_examples(tokenized(corpus, recipe, tally), corpus, recipe, tally)
        extent = ""
        for kept, held in batches:
            if most is not None and count >= most and len(kept):
                extent, is_whole = "the first ", False
                break
            (trained if trains else evaluated).append(kept.entries["checksum"])
            evaluated.append(held.entries["checksum"])
            rows = zip(kept, kept.entries[["file", "position"]].tolist(), strict=True)
            for example, (file, position) in itertools.islice(rows, most and most - count) if trains else ():
                sides = example.sides().values()
                tokens = sum(len(recipe.framing.fed(side)) for side in sides)
                targets = sum(len(recipe.framing.targets(side.labels)) for side in sides)
                yield Previewed(example, place(corpus.files[file].name, position), tokens, targets)
            count += len(kept) if most is None else min(len(kept), most - count)
        if not count:
            raise nothing_left(corpus, recipe, tally)
        formats.update(tally.formats if trains else ())
        notice(f"{corpus.key}: {extent}{tally.description(corpus.names, recipe)}.")
        for warning in tally.warnings(corpus.names, recipe, None):
            notice(f"{corpus.key}: {warning}.")
    if config.data.eval_fraction is not None and is_whole and not any(map(len, evaluated)):
        notice(str(none_held_out(config.data.eval_fraction, sum(map(len, trained)))))
    if recipe.uses_template(formats) and (endless := encoder_for(recipe).template_warning()):
        notice(endless)
    if shared := count_shared(trained, evaluated):
        notice(overlap_warning(shared, sum(map(len, evaluated))))


def named_sides(example: Example) -> dict[str, Example]:
    """Empty unless it is of preference data."""
    if example.input_ids[0] >= 0:
        return {}
    return {"chosen" if mark == CHOSEN else "rejected": side for mark, side in example.sides().items()}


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
