"""Examples as the model will see them, from the code that training uses."""

import itertools
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from rayft.batch import IGNORED, Example, Image, Sequence
from rayft.config.sections import Config
from rayft.data.encoding.recipe import Vocabulary, recipe_for
from rayft.data.preparing.corpus import TRAIN, find_corpora
from rayft.data.preparing.holdout import none_held_out
from rayft.data.preparing.overlap import count_shared, overlap_warning
from rayft.data.preparing.sample import Excerpt, with_holdout
from rayft.data.store.examples import with_images
from rayft.framing import Framing
from rayft.images import Processor, content_of, decode
from rayft.objectives.choice import objective_of
from rayft.text import counted, place

SUMMARY_EXAMPLES = 10_000


@dataclass(frozen=True)
class Previewed:
    example: Example
    place: str
    tokens: int
    targets: int

    @classmethod
    def of(cls, example: Example, place: str, framing: Framing) -> "Previewed":
        tokens = sum(len(framing.fed(side)) for side in example)
        return cls(example, place, tokens, sum(len(framing.targets(side.labels)) for side in example))


def training_examples(
    config: Config,
    vocabulary: Vocabulary,
    notice: Callable[[str], None],
    most: int | None = None,
    shown: int | None = None,
) -> Iterator[Previewed]:
    """In file order, and at most `most` of each weighted source. A source's notices follow its examples.

    The notices are those of `prepare`, about the rows that were read. As many are read for evaluation.
    Images are slow to read, so with them it may end soon after the examples that are `shown`.
    """
    recipe = recipe_for(config.data, vocabulary, objective_of(config).examples)
    fraction, enough = config.data.eval_fraction, most or math.inf
    if fraction:  # what is held out depends on all that is read
        enough = max(enough / (1 - fraction), SUMMARY_EXAMPLES)
    needed = (shown or math.inf) / (1 - (fraction or 0))
    samples = [Excerpt(corpus, recipe, examples=enough, needed=needed) for corpus in find_corpora(config)]
    all_batches, holdout = with_holdout(samples, config)
    trained: list[np.ndarray] = []
    evaluated: list[np.ndarray] = []
    for sample, batches in zip(samples, all_batches, strict=True):
        corpus, tally, names, room = sample.corpus, sample.tally, sample.corpus.names, most
        for batch in batches:
            is_trained = ~holdout.holds(batch.prompts) & (corpus.key == TRAIN)
            trained.append(batch.prompts[is_trained])
            evaluated.append(batch.prompts[~is_trained])
            kept = batch.where(is_trained)
            for example, entry in itertools.islice(zip(kept, kept.entries, strict=True), room):
                if images := example[0].images:
                    example = with_images(example, tuple(sample.images.get(one, one) for one in images))
                yield Previewed.of(example, place(names[entry["file"]], entry["position"]), recipe.framing)
            if not fraction:  # else the coming batches are read already
                sample.images.clear()
            room = room and max(room - len(kept), 0)
        notice(f"{corpus.key}: {'the first ' * (sample.share_read < 1)}{tally.description(names, recipe)}.")
        for warning in tally.warnings(names, recipe, None):
            notice(f"{corpus.key}: {warning}.")
    if fraction and all(sample.share_read == 1 for sample in samples) and not any(map(len, evaluated)):
        notice(str(none_held_out(fraction, sum(map(len, trained)))))
    if shared := count_shared(trained, evaluated):
        notice(overlap_warning(shared, sum(map(len, evaluated))))


def named_sequences(example: Example) -> dict[str, Sequence]:
    """A supervised example's one sequence has the empty name."""
    return {{None: "", True: "chosen", False: "rejected"}[one.is_chosen]: one for one in example}


def stretches(sequence: Sequence, vocabulary: Vocabulary) -> list[tuple[str, bool]]:
    """The sequence's text in pieces, each with whether it is learned."""
    tokenizer = vocabulary.tokenizer
    if not vocabulary.framing.is_causal:
        target = vocabulary.framing.targets(sequence.labels)
        return [(_decoded(tokenizer, sequence.input_ids) + "\n", False), (_decoded(tokenizer, target), True)]
    learned = sequence.labels != IGNORED
    learned[0] = False
    ends = [*(np.flatnonzero(np.diff(learned)) + 1).tolist(), len(learned)]
    pieces, whole, start = [], _decoded(tokenizer, sequence.input_ids), 0
    for end in ends:
        # Decoded from the beginning, because a token's text can depend on what precedes it.
        stop = max(start, len(_decoded(tokenizer, sequence.input_ids[:end])))
        piece = whole[start:stop]
        if sequence.images and vocabulary.image_id is not None:
            token = tokenizer.convert_ids_to_tokens(vocabulary.image_id)
            runs = re.split(f"((?:{re.escape(token)}){{2,}})", piece)
            runs[1::2] = [f"{token}*{len(run) // len(token)}" for run in runs[1::2]]
            piece = "".join(runs)
        pieces.append((piece, bool(learned[end - 1])))
        start = stop
    return pieces


def described(image: Image, processor: Processor) -> str:
    width, height = decode(content_of(image)).size
    return f"{width}x{height} pixels, {counted(len(processor.ids(image)), 'token')}"


def summary(lengths: list[int], targets: int) -> str:
    median, high = np.percentile(lengths, [50, 95], method="higher").tolist()
    learned = f"of which {targets / sum(lengths):.1%} are targets" if targets else "all in prompts to answer"
    return (
        f"Examples: {len(lengths):,}. Tokens: {sum(lengths):,}, {learned}.\n"
        f"Lengths: shortest {min(lengths):,}, median {median:,}, 95% up to {high:,}, "
        f"longest {max(lengths):,}."
    )


def _decoded(tokenizer: Any, ids: np.ndarray) -> str:
    return tokenizer.decode(ids.tolist(), skip_special_tokens=False, clean_up_tokenization_spaces=False)
