"""The first examples of the data, made in this process by the code that training uses. Nothing is stored."""

import functools
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from rayft.batch import IGNORED, Example, Image, Sequence
from rayft.config.sections import Config
from rayft.data.encoding.recipe import Recipe, Vocabulary, recipe_for
from rayft.data.preparing.corpus import TRAIN, Corpus, find_corpora, with_windows
from rayft.data.preparing.executors import LOCAL
from rayft.data.preparing.holdout import Holdout, choose_holdout, count_shared, none_held_out, overlap_warning
from rayft.data.preparing.tally import Tally, nothing_left
from rayft.data.preparing.tokenizing import tokenize
from rayft.data.reading.chunks import CHUNK_BYTES, count_rows, read_chunks
from rayft.data.store.examples import Examples, with_images
from rayft.framing import Framing
from rayft.images import Processor, content_of, decode
from rayft.objectives.choice import objective_of
from rayft.text import counted, place

_MOST_IMAGES = 256
_CHUNK_BYTES_WITH_IMAGES = 2**14  # a row that names an image is short, and slow to read

SUMMARY_EXAMPLES = 10_000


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
        """Yields the examples in file order. Call it once."""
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
        before, share = 0.0, 0.0
        size = _CHUNK_BYTES_WITH_IMAGES if self._recipe.processor else CHUNK_BYTES
        files = with_windows(self.corpus, LOCAL).files
        total = max(sum(file.size * file.share for file in files), 1)
        for number, file in enumerate(files):
            # Parquet is read a row group ahead, so its bytes say little of how far the rows have come.
            rows = len(range(*file.window)) if file.window else count_rows(file) if file.is_parquet else 0
            earlier = self.tally.rows
            for chunk in read_chunks(file, number, size):
                # A compressed file is read ahead, so it can seem to be at its end while rows remain.
                images_left = max(_MOST_IMAGES - self.tally.images, self._needed)
                if min(self._examples_left, self._tokens_left, images_left) <= 0 and 0 < share < 1:
                    self.share_read = share
                    return
                result = tokenize(chunk, self._recipe, self._keep)
                self.tally.extend(result.tally)
                yield result.examples
                done = (self.tally.rows - earlier) / rows if rows else chunk.progress
                share = (before + done * file.size * file.share) / total
            before += file.size * file.share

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
    """The examples in file order, at most `most` of each weighted source, which its notices follow.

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
