"""How much data there is, found in seconds: exactly if it is small or prepared, else from its beginning."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from rayft.config.sections import Config
from rayft.data.encoding.recipe import Vocabulary, recipe_for
from rayft.data.preparing.corpus import TRAIN, Corpus, find_corpora
from rayft.data.preparing.holdout import Holdout
from rayft.data.preparing.prepare import is_prepared, prepare
from rayft.data.preparing.preview import Excerpt, with_holdout
from rayft.data.store.examples import Examples
from rayft.data.store.order import quotas_for
from rayft.framing import Framing
from rayft.memory.choice import longest_example
from rayft.objectives.choice import objective_of, with_samples
from rayft.storage.location import open_folder

SAMPLE_TOKENS = 2_000_000
_ASSUMED_LENGTH, _ASSUMED_TARGET_LENGTH = 2048, 256  # few examples come near a model's context
_QUICK_TO_HASH_BYTES = 2**30  # the cache is found by the data's content


@dataclass(frozen=True)
class DataSize:
    basis: Literal["counted", "sampled", "assumed"]
    examples: int | None  # in an epoch
    tokens: int | None
    longest: int  # tokens in a forward pass of the longest example
    has_images: bool = False


def assumed_size(config: Config, framing: Framing) -> DataSize:
    """For a config as it was given: only a length that the user set says something about the data."""
    data = config.data
    tokens = framing.tokens(
        data.max_length or _ASSUMED_LENGTH, data.max_target_length or _ASSUMED_TARGET_LENGTH
    )
    return DataSize("assumed", None, None, objective_of(config).most_sequences * with_samples(config, tokens))


def data_size(config: Config, vocabulary: Vocabulary, unread_length: int | None) -> DataSize:
    """Rows beyond a sample are taken to reach `unread_length`, or else to be like those in it."""
    recipe, corpora = recipe_for(config.data, vocabulary, objective_of(config).examples), find_corpora(config)
    if _in_cache(config, vocabulary, corpora):
        data = prepare(config, vocabulary, on_cluster=False, notice=lambda _: None)
        longest = longest_example(config, recipe.framing, with_samples(config, data.longest))
        return DataSize("counted", data.train_examples, data.train_tokens, longest, data.has_images)
    read = [Excerpt(corpus, recipe, tokens=SAMPLE_TOKENS // len(corpora)) for corpus in corpora]
    batches, holdout = with_holdout(read, config)
    samples = [_Measured(*one, holdout, recipe.framing) for one in zip(read, batches, strict=True)]
    training = [sample for sample in samples if sample.corpus.key == TRAIN]
    counts = [round(sample.examples / sample.share_read) for sample in training]
    quotas = quotas_for(counts, [sample.corpus.weight for sample in training])
    tokens = sum(part.tokens * quota // part.examples for part, quota in zip(training, quotas, strict=True))
    longest = max(max(sample.longest, (unread_length or 0) * (sample.share_read < 1)) for sample in samples)
    return DataSize(
        "counted" if all(sample.share_read == 1 for sample in training) else "sampled",
        sum(quotas),
        tokens,
        longest_example(config, recipe.framing, with_samples(config, longest)),
        any(one.tally.images for one in read),
    )


def _in_cache(config: Config, vocabulary: Vocabulary, corpora: list[Corpus]) -> bool:
    """An object store is not asked: a plan is often made far from it, without credentials."""
    size = sum(file.size for corpus in corpora for file in corpus.files if not file.on_hub)
    if config.storage.startswith("s3://") or size > _QUICK_TO_HASH_BYTES:
        return False
    storage = open_folder(config.storage).local_path
    return bool(storage and (storage / ".shards").is_dir()) and is_prepared(
        config, vocabulary, _QUICK_TO_HASH_BYTES
    )


class _Measured:
    """A sample's examples and tokens without what is held out, and the longest of all."""

    def __init__(
        self, sample: Excerpt, batches: Iterable[Examples], holdout: Holdout, framing: Framing
    ) -> None:
        examples = Examples.joined(list(batches))
        kept = examples.where(~holdout.holds(examples.prompts))
        self.corpus, self.share_read = sample.corpus, sample.share_read
        self.examples, self.tokens = len(kept), kept.measured(framing)[0]
        self.longest = examples.measured(framing)[1]
