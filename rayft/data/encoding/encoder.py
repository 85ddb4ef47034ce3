"""From one row to its token ids and labels."""

import bisect
import functools
import itertools
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

from tokenizers import Tokenizer

from rayft.batch import IGNORED
from rayft.data.encoding.conversation import Conversation, as_list, as_text, conversation_from, is_missing
from rayft.data.encoding.recipe import Recipe
from rayft.data.encoding.template import PLAIN_TEMPLATE, ChatTemplate
from rayft.data.reading.rows import BadRow, shown
from rayft.errors import ModelError

_RARE_CHARACTER = "\U00013000"
_MARGIN_TOKENS = 1024
_CHARACTERS_PER_TOKEN = 8  # generous; text with more is tokenized whole


@dataclass(frozen=True)
class Encoded:
    ids: list[int]
    labels: list[int] | None  # None when the ids are their own labels
    cut: bool = False
    empty_answer: bool = False


class Encoder:
    """For a causal model."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self._tokenizer = tokenizer = Tokenizer.from_str(recipe.tokenizer)
        probe = tokenizer.encode("a")
        own = [index for index, sequence in enumerate(probe.sequence_ids) if sequence is not None] or [0]
        self._head, self._tail = probe.ids[: own[0]], probe.ids[own[-1] + 1 :]
        # Its special tokens are now known, and some post-processors trim the offsets that labels rest on.
        tokenizer.post_processor = None
        tokenizer.encode_special_tokens = recipe.split_special_tokens
        if getattr(tokenizer.model, "dropout", None):
            tokenizer.model.dropout = None
        self._added = {
            number: token.content for number, token in tokenizer.get_added_tokens_decoder().items()
        }
        eos = recipe.special_tokens.get("eos_token")
        eos_id = None if eos is None else tokenizer.token_to_id(eos)
        self._eos = [] if eos_id is None else [eos_id]

    def encode(self, cells: dict[str, Any]) -> Encoded:
        """`cells` holds a row's values by the part that they play."""
        if "input_ids" in cells:
            return self._pre_tokenized(cells)
        encoded = self._text(cells) if "text" in cells else self._conversation(conversation_from(cells))
        self._check_ids(encoded.ids, "it")
        return encoded

    def prompt_ids(self, text: str, format_name: str, system: str | None = None) -> list[int]:
        joined = f"{system}\n\n{text}" if system else text
        if format_name == "text" or (format_name == "pre-tokenized" and not self.recipe.templates):
            return self._with_head(self._tokens(joined).ids)
        opening = [{"role": "system", "content": system}] if system else []
        messages = [*opening, {"role": "user", "content": text}]
        ids = self._tokens(self.template.render(messages, prompt=True)).ids
        return ids if self.recipe.templates else self._with_head(ids)

    def end_of_turn_ids(self, conversations: bool) -> tuple[int, ...]:
        closings = self.template.closings if conversations else []
        ends = [number for closing in closings for number in self._tokens(closing).ids[-1:]]
        return tuple(dict.fromkeys([number for number in ends if number in self._added] + self._eos))

    @functools.cached_property
    def unknown_id(self) -> int | None:
        """The token for text that the tokenizer cannot spell. Many name one and never use it."""
        number = self._tokenizer.token_to_id(self.recipe.special_tokens.get("unk_token", ""))
        return number if number is not None and number in self._tokens(_RARE_CHARACTER).ids else None

    @functools.cached_property
    def template(self) -> ChatTemplate:
        if not self.recipe.templates and not self._eos:
            raise ModelError("The tokenizer has no chat template and no EOS token. Set model.chat_template.")
        return self._compiled(self.recipe.templates.get("default", PLAIN_TEMPLATE))

    @functools.cached_property
    def _tool_template(self) -> ChatTemplate:
        source = self.recipe.templates.get("tool_use")
        return self._compiled(source) if source else self.template

    def _compiled(self, source: str) -> ChatTemplate:
        return ChatTemplate(source, self.recipe.special_tokens, list(self._added.values()))

    def _tokens(self, text: str) -> Any:
        try:
            return self._tokenizer.encode(text, add_special_tokens=False)
        except (TypeError, UnicodeError):
            raise BadRow("it holds half of a surrogate pair, such as \\ud83d alone. Remove that") from None
        except Exception as error:  # the library raises nothing more specific
            raise BadRow(f"the tokenizer refuses it ({error}). Change the text") from None

    def _first_tokens(self, text: str, limit: int) -> Any:
        """All of them, or well over `limit`: a book that will be cut need not be tokenized to its end."""
        enough = limit + _MARGIN_TOKENS
        if len(text) > enough * _CHARACTERS_PER_TOKEN:
            tokens = self._tokens(text[: enough * _CHARACTERS_PER_TOKEN])
            if len(tokens) >= enough:
                return tokens
        return self._tokens(text)

    def _with_head(self, ids: list[int]) -> list[int]:
        return ids if ids[: len(self._head)] == self._head else self._head + ids

    def _conversation(self, conversation: Conversation) -> Encoded:
        limit, messages = self.recipe.max_length, conversation.messages
        if self.recipe.train_on == "last_answer":
            conversation = Conversation(messages, conversation.answers[-1:], conversation.tools)
        template = self._tool_template if conversation.tools else self.template
        text = template.render(messages, conversation.tools)
        spans = template.answer_spans(conversation, text)
        tokens = self._first_tokens(text, limit)
        ids = tokens.ids
        head = [] if self.recipe.templates else self._head
        cut = len(head) + len(ids) > limit
        empty = any(
            len(messages[i]) == 2 and not messages[i]["content"].strip() for i in conversation.answers
        )
        if self.recipe.train_on == "all":
            return Encoded((head + ids)[:limit], None, cut, empty)
        offsets, labels = tokens.offsets, [IGNORED] * len(ids)
        for start, end in spans:
            first = bisect.bisect_right(offsets, start, key=itemgetter(1))
            if first >= min(limit, len(ids)):
                break
            if offsets[first][0] < start and ids[first] in self._added:
                # A header's token may swallow the white space that an answer begins with.
                first += self._added[ids[first]] in text[offsets[first][0] : start]
            last = bisect.bisect_left(offsets, end, key=itemgetter(0))
            labels[first:last] = ids[first:last]
        return Encoded((head + ids)[:limit], ([IGNORED] * len(head) + labels)[:limit], cut, empty)

    def _text(self, cells: dict[str, Any]) -> Encoded:
        text = as_text(cells["text"], "the text")
        opens, closes = cells.get("opens", True), cells.get("closes", True)
        if opens and closes and not text.strip():
            return Encoded([], None)
        joined, limit = self.recipe.join_text, self.recipe.max_length
        ids = (self._tokens(text) if joined else self._first_tokens(text, limit)).ids
        if opens:
            ids = self._with_head(ids)
        if closes and ids[-1:] != self._eos:
            ids += self._eos
        return Encoded(ids, None) if joined else Encoded(ids[:limit], None, len(ids) > limit)

    def _pre_tokenized(self, cells: dict[str, Any]) -> Encoded:
        ids = _whole_numbers(cells["input_ids"], "input_ids")
        labels = None if is_missing(cells.get("labels")) else _whole_numbers(cells["labels"], "labels")
        if labels is None and "labels" in cells:
            raise BadRow("it has no labels. Add them")
        mask = [] if is_missing(cells.get("mask")) else _whole_numbers(cells["mask"], "attention_mask")
        if 0 in mask and len(mask) != len(ids):
            raise BadRow(f"it has {len(ids)} input_ids and an attention_mask of {len(mask)}. Correct it")
        kept = list(map(bool, mask)) if 0 in mask else [True] * len(ids)
        ids, (labels, limit) = list(itertools.compress(ids, kept)), self._given_labels(labels, kept)
        self._check_ids(ids, "input_ids")
        self._check_ids([label for label in labels or () if label != IGNORED], "labels")
        if self.recipe.join_text:
            return Encoded(ids, None)
        cut = len(ids) > self.recipe.max_length or len(labels or ()) > limit
        return Encoded(ids[: self.recipe.max_length], None if labels is None else labels[:limit], cut)

    def _given_labels(self, labels: list[int] | None, kept: list[bool]) -> tuple[list[int] | None, int]:
        """The labels that go with the ids that are kept, and how many there may be."""
        if labels is not None and len(labels) != len(kept):
            raise BadRow(f"it has {len(kept)} input_ids and {len(labels)} labels. Give one label for each id")
        return labels and list(itertools.compress(labels, kept)), self.recipe.max_length

    def _check_ids(self, ids: list[int], what: str) -> None:
        size = self.recipe.vocabulary_size
        if ids and (min(ids) < 0 or max(ids) >= size):
            wrong = next(number for number in ids if not 0 <= number < size)
            raise BadRow(
                f"{what} has the token id {shown(wrong)}, but the model's ids run from 0 to {size - 1}. "
                "Use the model's own tokenizer"
            )


def _whole_numbers(value: Any, what: str) -> list[int]:
    numbers = as_list(value, what)
    if set(map(type, numbers)) <= {int}:
        return numbers
    for number in numbers:
        if type(number) is not int and not (isinstance(number, float) and number.is_integer()):
            raise BadRow(f"{what} holds {shown(number)}. It must be a flat list of whole numbers")
    return [int(number) for number in numbers]
