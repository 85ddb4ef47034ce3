"""The `data` section."""

from dataclasses import dataclass
from typing import Annotated, Literal

from rayft.config.bounds import POSITIVE, Bounds, Count


@dataclass(frozen=True, kw_only=True)
class Columns:
    """Which column plays which part, where the names are not ones that rayft knows."""

    messages: str | None = None
    """The column that holds a conversation."""
    tools: str | None = None
    """The column that holds the tools on offer."""
    system: str | None = None
    """The column that holds a system message."""
    prompt: str | None = None
    """The column that holds what the user says."""
    input: str | None = None
    """A column whose text follows the prompt after a blank line."""
    completion: str | None = None
    """The column that holds the answer to learn."""
    text: str | None = None
    """The column that holds plain text to learn."""
    input_ids: str | None = None
    """The column that holds token ids."""
    labels: str | None = None
    """The column that holds the labels of those ids."""


@dataclass(frozen=True, kw_only=True)
class Source:
    """A source with settings of its own."""

    path: str
    """A file, folder, glob, `s3://` URI or hub dataset."""
    weight: Annotated[float | None, POSITIVE] = None
    """This source's share of the examples. Where only some sources have a weight, the rest have 1."""
    config: str | None = None
    """A hub dataset's configuration."""
    split: str | None = None
    """The split of a hub dataset or a `save_to_disk` folder."""
    revision: str | None = None
    """A hub dataset's branch, tag or commit."""
    columns: Columns | None = None
    """Replaces `data.columns` for this source."""


Sources = str | Source | tuple[str | Source, ...]


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    train: Sources
    """A file, folder, glob, `s3://` URI or hub dataset; a mapping with `path` and settings; or a list."""
    eval: Sources | None = None
    """Data for the evaluation loss, in any form that `train` takes."""
    eval_fraction: Annotated[float | None, Bounds(0, below=1, low_allowed=False)] = None
    """In place of `eval`: hold out this share of the training examples, chosen by `seed`."""
    columns: Columns = Columns()
    """Names of the columns to read, where they are not the usual ones."""
    train_on: Literal["answers", "each_answer", "last_answer", "all"] = "answers"
    """Which tokens of a conversation count in the loss. `each_answer` makes an example of each answer, with
    the turns before it, for templates that keep only the last turn's thought."""
    max_length: Count = 2048
    """Tokens in an example; for an encoder-decoder model, in its source."""
    max_target_length: Count = 256
    """Tokens in an encoder-decoder model's target."""
    prefix: str = ""
    """Text put before each source of an encoder-decoder model, such as `summarize: `."""
    join_text: bool = False
    """Join plain text into full blocks of `max_length` tokens, as for pretraining."""
    shuffle: bool = True
    """`false` keeps the order of the files."""
    skip_bad_rows: bool = False
    """Leave out rows that cannot be read, and list them in a report, instead of stopping."""


def listed(sources: Sources | None) -> list[Source]:
    """The setting in its longest form."""
    items = () if sources is None else (sources,) if isinstance(sources, str | Source) else sources
    return [item if isinstance(item, Source) else Source(path=item) for item in items]
