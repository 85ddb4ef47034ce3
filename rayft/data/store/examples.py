"""Many tokenized examples in flat arrays: how they travel between processes and into shards."""

import dataclasses
import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from rayft import batch
from rayft.batch import CHOSEN_MARK, IGNORED, REJECTED_MARK, Example, Image, Prompt, from_row
from rayft.framing import Framing

_PROMPT_MARK, _IMAGES_MARK = -3, -4
_HASH_PIECE = np.dtype(">u2")  # no piece is negative, as the marks are
_HASH_PIECES = 16
TOKEN = np.dtype("<i4")
PROMPT = np.dtype("<u8")
ENTRY = np.dtype(
    [
        ("inputs", "<u4"),  # how many ids
        ("labels", "<u4"),  # how many labels and images' numbers follow; 0 when the ids are their own labels
        ("checksum", "<u8"),  # of both
        ("file", "<u4"),
        ("position", "<i8"),
    ]
)


def checksum(content: bytes | memoryview) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little")


def sizes(entries: np.ndarray) -> np.ndarray:
    """How many stored numbers each example has."""
    return entries["inputs"].astype(np.int64) + entries["labels"]


def prompt_as_row(prompt: Prompt) -> tuple[list[int], list[int]]:
    """A prompt as stored: a mark and its ids, and as labels the rest in JSON, four characters to a number."""
    text = json.dumps([prompt.content, prompt.answer, prompt.columns])
    return [_PROMPT_MARK, *prompt.ids], np.frombuffer(
        f"{text}   ".encode(), TOKEN, -(-len(text) // 4)
    ).tolist()


def images_as_row(images: Sequence[Image]) -> np.ndarray:
    """What follows the labels of an example with images: their hashes, their number and a mark."""
    pieces = np.frombuffer(bytes.fromhex("".join(image.digest for image in images)), _HASH_PIECE)
    return np.append(pieces, [len(images), _IMAGES_MARK]).astype(TOKEN)


def image_name(digest: str) -> str:
    """An image's file in `<storage>/.shards`, which all corpora share."""
    return f"images/{digest[:2]}/{digest}"


def stored_image(root: str, digest: str) -> Image:
    return Image(digest, root and f"{root}/{image_name(digest)}")


def with_images(example: Example, images: tuple[Image, ...]) -> Example:
    prompt = example[0].prompt and dataclasses.replace(example[0].prompt, images=images)
    return tuple(dataclasses.replace(one, images=images, prompt=prompt) for one in example)


def as_example(
    stored: np.ndarray, inputs: int, place: str = "", set_name: str | None = None, root: str = ""
) -> Example:
    """The example in those stored numbers. Its images come without their bytes, which are under `root`."""
    if stored[-1] == _IMAGES_MARK:
        end = len(stored) - 2 - _HASH_PIECES * int(stored[-2])
        hashes = stored[end:-2].astype(_HASH_PIECE).reshape(-1, _HASH_PIECES)
        images = tuple(stored_image(root, one.tobytes().hex()) for one in hashes)
        return with_images(as_example(stored[:end], inputs, place, set_name), images)
    if stored[0] == _PROMPT_MARK:
        content, answer, columns = json.loads(stored[inputs:].tobytes())
        ids = stored[1:inputs].astype(np.int64)
        prompt = Prompt(ids.tolist(), content, answer, columns, place, set_name)
        return (batch.Sequence(ids, np.full_like(ids, IGNORED), prompt=prompt),)
    ids, labels = stored[:inputs], stored[inputs:] if len(stored) > inputs else stored
    return from_row(ids.astype(np.int64), labels.astype(np.int64))


@dataclass(frozen=True)
class Examples:
    entries: np.ndarray
    tokens: np.ndarray
    prompts: np.ndarray  # a number for each example, which those with the same prompt share

    @classmethod
    def of(cls, rows: Sequence[tuple[np.ndarray, int, int, int]], prompts: Sequence[int]) -> "Examples":
        """Each row is an example's ids and labels in one array, the number of ids, its file and position."""
        fields = [
            (inputs, len(stored) - inputs, checksum(stored.data), *place) for stored, inputs, *place in rows
        ]
        tokens = np.concatenate([np.empty(0, TOKEN), *(row[0] for row in rows)])
        return cls(np.array(fields, ENTRY), tokens, np.array(prompts, PROMPT))

    @classmethod
    def joined(cls, batches: Sequence["Examples"]) -> "Examples":
        return cls(
            np.concatenate([np.empty(0, ENTRY), *(batch.entries for batch in batches)]),
            np.concatenate([np.empty(0, TOKEN), *(batch.tokens for batch in batches)]),
            np.concatenate([np.empty(0, PROMPT), *(batch.prompts for batch in batches)]),
        )

    def __len__(self) -> int:
        return len(self.entries)

    def __iter__(self) -> Iterator[Example]:
        ends = np.cumsum(sizes(self.entries))
        for end, size, inputs in zip(ends, sizes(self.entries), self.entries["inputs"], strict=True):
            yield as_example(self.tokens[end - size : end], inputs)

    def measured(self, framing: Framing) -> tuple[int, int]:
        """The tokens that they put through a model, and their longest sequence or side of a pair."""
        inputs, labels = self.entries["inputs"].astype(np.int64), self.entries["labels"]
        tokens = int(framing.tokens(inputs, labels).sum())
        if not len(self) or self.tokens[0] >= 0:
            return tokens, int(max(inputs.max(initial=0), 0 if framing.is_causal else labels.max(initial=0)))
        if self.tokens[0] == _PROMPT_MARK:
            return int(inputs.sum()) - len(self), int(inputs.max()) - 1
        marks = np.flatnonzero((self.tokens == CHOSEN_MARK) | (self.tokens == REJECTED_MARK))
        bounds = np.sort(np.append(marks, np.cumsum(sizes(self.entries)) - labels))
        lengths = bounds[np.searchsorted(bounds, marks, side="right")] - marks - 1
        return tokens - len(marks), int(lengths.max())

    def where(self, chosen: np.ndarray) -> "Examples":
        tokens = self.tokens[np.repeat(chosen, sizes(self.entries))]
        return Examples(self.entries[chosen], tokens, self.prompts[chosen])

    def between_tokens(self, start: int, stop: int) -> "Examples":
        """A range of documents that have no labels, to be joined. Those at its ends are shortened."""
        entries = self.entries.copy()
        ends = np.cumsum(sizes(entries)).clip(start, stop)
        entries["inputs"] = np.diff(ends, prepend=start)
        within = entries["inputs"] > 0
        return Examples(entries[within], self.tokens[start:stop], self.prompts[within])

    def in_blocks(self, length: int) -> "Examples":
        """Documents joined into full blocks, each placed where its first token came from."""
        blocks = self.tokens[: len(self.tokens) // length * length].reshape(-1, length)
        owners = np.searchsorted(np.cumsum(sizes(self.entries)), np.arange(len(blocks)) * length, "right")
        entries = self.entries[owners]
        entries["inputs"] = length
        entries["checksum"] = np.fromiter((checksum(block.data) for block in blocks), PROMPT)
        return Examples(entries, blocks.ravel(), entries["checksum"].copy())
