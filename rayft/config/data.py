"""The `data` section, whose settings may also be Python objects: a dataset, a list of rows or a function."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

from rayft.config.bounds import NOT_NEGATIVE, POSITIVE, Interval, OptionalCount

STORED_PREFIX = "python:"  # how a run's record names a Python object
_DATASET_CLASSES = {"datasets": ("Dataset", "DatasetDict"), "ray": ("Dataset",)}

# In Python such a setting may also be an object, which no validation looks into.
if TYPE_CHECKING:
    TextOrObject = Any
else:
    TextOrObject = str


class FromPython:
    """Wraps a setting that no file can hold, so that it is not copied or taken apart with the config."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FromPython) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)

    def __repr__(self) -> str:
        if callable(self.value):
            return STORED_PREFIX + getattr(self.value, "__name__", type(self.value).__name__)
        names = {"datasets": "datasets.Dataset", "ray": "ray.data.Dataset", None: "list"}
        return STORED_PREFIX + names[dataset_library(self.value)]


def dataset_library(value: Any) -> str | None:
    """Return the library whose dataset this is. Class names tell, since importing either takes seconds."""
    for kind in type(value).__mro__:
        if kind.__name__ in _DATASET_CLASSES.get(library := kind.__module__.partition(".")[0], ()):
            return library
    return None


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
    chosen: str | None = None
    """The column that holds the preferred answer of a pair."""
    rejected: str | None = None
    """The column that holds the other answer."""
    label: str | None = None
    """The column that says whether an answer is good, as true or false."""
    images: str | None = None
    """The column that holds an image or a list of them: paths, data URLs, bytes or PIL images."""
    unused: tuple[str, ...] = ()
    """Columns to leave out, although their names suggest that they play a part."""

    def __post_init__(self) -> None:
        if isinstance(self.unused, list):
            object.__setattr__(self, "unused", tuple(self.unused))


@dataclass(frozen=True, kw_only=True)
class Source:
    """A source with settings of its own."""

    path: TextOrObject
    """A file, folder, glob, `s3://` URI or hub dataset. In Python, also a dataset or a list of rows."""
    weight: Annotated[float | None, POSITIVE] = None
    """This source's share of the examples. Where only some sources have a weight, the rest have 1."""
    name: str | None = None
    """In `data.eval`: also log this source's own loss, as `eval_loss/NAME`. Sources may share a name."""
    config: str | None = None
    """A hub dataset's configuration."""
    split: str | None = None
    """The split of a hub dataset or a folder, or a slice of any source: `train[:20%]`."""
    revision: str | None = None
    """A hub dataset's branch, tag or commit."""
    columns: Columns | None = None
    """Replaces `data.columns` for this source."""
    encoding: str | None = None
    """The encoding of its text files that have no byte-order mark, such as `cp1252`."""
    transform: TextOrObject | None = None
    """A function from a row to no, one or several rows, as `module:function` or `file.py:function`."""
    template: bool = True
    """`false` uses prompts and answers as they are, for text that already holds the chat template."""
    image_folder: str | None = None
    """The folder or `s3://` URI that its rows' image paths are relative to. `null` is each file's folder."""

    def __post_init__(self) -> None:
        if isinstance(self.path, list) or dataset_library(self.path):
            object.__setattr__(self, "path", FromPython(self.path))
        if callable(self.transform):
            object.__setattr__(self, "transform", FromPython(self.transform))


Flaw = Literal[
    "templated_prompt",
    "empty_answer",
    "unknown_token",
    "lost_thought",
    "lost_aside",
    "lost_schema",
    "lost_stop",
]
Sources = TextOrObject | Source | tuple[TextOrObject | Source, ...]


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    train: Sources
    """A file, folder, glob, `s3://` URI or hub dataset; a mapping with `path` and settings; or a list.
    In Python, also a `datasets.Dataset`, a `ray.data.Dataset` or a list of rows."""
    eval: Sources | None = None
    """Data for the evaluation loss, in any form that `train` takes."""
    eval_fraction: Annotated[float | None, Interval(0, below=1, low_allowed=False)] = None
    """In place of `eval`: hold out this share of the training examples, chosen by `seed`."""
    columns: Columns = Columns()
    """Names of the columns to read, where they are not the usual ones."""
    train_on: Literal["answers", "each_answer", "last_answer", "all"] = "answers"
    """Which tokens of a conversation count in the loss. `each_answer` makes an example of each answer, with
    the turns before it. So does `answers`, in a row whose earlier thoughts the template would drop."""
    max_length: OptionalCount = None
    """The most tokens in an example; for an encoder-decoder model, in its source. `null` is the model's
    context, or 1,048,576 if it states none. Under `join_text`, `null` is at most 2,048."""
    max_target_length: OptionalCount = None
    """The most tokens in an encoder-decoder model's target. `null` is the model's context, as above."""
    too_long: Literal["drop", "cut"] = "drop"
    """What becomes of a longer example. `drop` leaves it out and counts it, but goes on with plain text in
    further examples. `cut` keeps the beginning of either."""
    keep_rows_with: tuple[Flaw, ...] = ()
    """Flaws with which a row is learned all the same, instead of being left out: `empty_answer`,
    `unknown_token`, `templated_prompt`, `lost_thought`, `lost_aside`, `lost_schema` or `lost_stop`."""
    max_left_out: Annotated[float, NOT_NEGATIVE] = 0.1
    """A run is refused if more than this share of a source is left out for such flaws. 1 allows any."""
    prefix: str = ""
    """Text put before each source of an encoder-decoder model, such as `summarize: `."""
    join_text: bool = False
    """Join plain text into full blocks of `max_length` tokens, as for pretraining."""
    shuffle: bool = True
    """`false` keeps the order of the files."""
    skip_bad_rows: bool = False
    """Leave out rows that cannot be read, and list them in a report, instead of stopping."""

    def __post_init__(self) -> None:
        for key in ("train", "eval"):
            object.__setattr__(self, key, _with_objects_as_sources(getattr(self, key)))


def listed(sources: Sources | None) -> list[Source]:
    """Return `data.train` or `data.eval` as a list of sources, whichever form it was given in."""
    items = () if sources is None else (sources,) if isinstance(sources, str | Source) else sources
    return [item if isinstance(item, Source) else Source(path=item) for item in items]


def storable(data: DataConfig) -> DataConfig:
    """Return the section with a name in place of each Python object."""

    def named(item: Any) -> Any:
        if isinstance(item, Source):
            objects: dict[str, Any] = {
                key: repr(value) for key, value in vars(item).items() if isinstance(value, FromPython)
            }
            return dataclasses.replace(item, **objects)
        return tuple(map(named, item)) if isinstance(item, tuple) else item

    return dataclasses.replace(data, train=named(data.train), eval=named(data.eval))


def _with_objects_as_sources(value: Any) -> Any:
    if dataset_library(value):
        return Source(path=value)
    if not isinstance(value, list | tuple):
        return value
    keys = {field.name for field in dataclasses.fields(Source)}
    first = value[0] if value else None
    if isinstance(first, Mapping) and not dataset_library(first) and not {"path"} <= first.keys() <= keys:
        return Source(path=value if isinstance(value, list) else list(value))
    return type(value)(map(_with_objects_as_sources, value))
