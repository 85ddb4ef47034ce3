"""The `data` section."""

from dataclasses import dataclass

from rayft.config.bounds import Count


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    train: str
    """A file, folder, glob, `s3://` URI or hub dataset."""
    eval: str | None = None
    """Data for the evaluation loss, in any form that `train` takes."""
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
