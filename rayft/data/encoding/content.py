"""What a row holds, whatever format it came in. An encoder takes nothing else."""

import os
from dataclasses import dataclass

from rayft.batch import IGNORED
from rayft.data.encoding.conversation import Conversation
from rayft.data.encoding.image_cells import in_parts
from rayft.data.store.examples import checksum


@dataclass(frozen=True)
class Text:
    """A document, or a passage of one that need not hold its beginning or its end."""

    text: str
    opens: bool = True
    closes: bool = True


@dataclass(frozen=True)
class TokenIds:
    ids: list[int]
    labels: list[int] | None
    kept: list[bool]  # for each id, whether it is more than padding


Side = Conversation | Text | TokenIds


@dataclass(frozen=True)
class Preference:
    """A "chosen" and a "rejected" side of one kind, or for KTO either alone.

    A conversation's `answers` are only those after the prompt. Two texts each hold the prompt.
    """

    sides: dict[str, Side]


@dataclass(frozen=True)
class LeftOut:
    reason: str  # what `Tally.warnings` reports


Content = Side | Preference | LeftOut
NO_ANSWER = LeftOut("dropped_no_answer")


def sides_of(content: Side | Preference) -> list[Side]:
    return list(content.sides.values()) if isinstance(content, Preference) else [content]


def prompt_key(content: Side | Preference) -> int:
    """A number that rows share if their prompts are equal, whatever their format and the template.

    By it, rows are held out together and compared with the training data.
    """
    sides = sides_of(content)
    texts = [side.text for side in sides if isinstance(side, Text)]
    prompt = os.path.commonprefix(texts) if len(texts) > 1 else _prompt(sides[0])  # noqa: RUF071
    return checksum(repr(prompt).encode())


def _prompt(side: Side) -> object:
    """All that the model is given before its last answer, but for its own earlier answers.

    The first question alone would not do: in many datasets it is a greeting.
    """
    if isinstance(side, TokenIds):
        labels = side.labels if side.labels and len(side.labels) == len(side.ids) else []
        end = max((at for at, label in enumerate(labels) if label != IGNORED), default=0)
        return [side.ids[at] for at in range(end) if labels[at] == IGNORED and side.kept[at]] or side.ids
    if isinstance(side, Text):
        return side.text
    before = side.messages[: max(side.answers, default=None)]
    asked = [message["content"] for message in before if message["role"] != "assistant"]
    if side.images:
        return [[*map(in_parts, asked)], [one.image.digest for one in side.images]]
    return asked or side.messages
