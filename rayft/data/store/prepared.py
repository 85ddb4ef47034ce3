"""What a worker needs to know about tokenized data. Small, and made of plain values."""

from dataclasses import dataclass

from rayft.data.store.order import ORDER_VERSION
from rayft.framing import Framing
from rayft.text import place

# Keys that only say where and how files are read. On a resume they, and any keys below them, are judged
# by the digests and not by their values.
LOCATION_KEYS = ("data.train", "data.eval", "data.columns", "data.skip_bad_rows", "data.max_left_out")


@dataclass(frozen=True)
class ShardSet:
    """One corpus's examples, for training or for evaluation."""

    cache: str  # the folder that holds the manifest
    name: str  # the folder inside that holds the shards
    examples: int
    tokens: int
    files: tuple[str, ...]  # the source files, as they are named now
    title: str | None = None  # an evaluation set's name in the config
    image_bytes: int = 0  # in an average example

    @property
    def root(self) -> str:
        """`<storage>/.shards`, which has the images."""
        return self.cache.rpartition("/")[0]

    def place(self, file: int, position: int) -> str:
        """A number stands in for the name of a file that the sources no longer have."""
        return place(self.files[file] if file < len(self.files) else f"file {file + 1}", position)


@dataclass(frozen=True)
class Origin:
    """A corpus's folder in the cache, and what it was made of. A run's record keeps these."""

    key: str  # data.train or data.eval
    folder: str  # its name in `<storage>/.shards`
    content: str | None  # a digest of the source files
    rows: str | None  # a digest of what their transforms gave
    images: str | None = None  # a digest of the image files that they name, if any row has an image


@dataclass(frozen=True)
class PreparedData:
    train: tuple[ShardSet, ...]
    quotas: tuple[int, ...]  # how many of an epoch's examples come from each of `train`
    eval: tuple[ShardSet, ...]
    framing: Framing
    format: str  # several are joined by ", "
    longest: int  # tokens in the longest sequence: an example, a source or a target
    train_digest: str | None
    eval_digest: str | None
    end_of_turn_ids: tuple[int, ...]
    origins: tuple[Origin, ...] = ()
    order_version: int = ORDER_VERSION

    @property
    def has_images(self) -> bool:
        return any(shards.image_bytes for shards in (*self.train, *self.eval))

    @property
    def train_examples(self) -> int:
        return sum(self.quotas)

    @property
    def eval_examples(self) -> int:
        return sum(shards.examples for shards in self.eval)

    @property
    def train_tokens(self) -> int:
        """The tokens in an epoch; for a weighted mixture, in an average one."""
        pairs = zip(self.train, self.quotas, strict=True)
        return sum(shards.tokens * quota // shards.examples for shards, quota in pairs)

    def steps_per_epoch(self, batch_size: int) -> int:
        return -(-self.train_examples // batch_size)
