"""From text of any length to token ids, where a token's spelling may be marked as ordinary text."""

import bisect
import functools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from rayft.data.encoding.recipe import Recipe
from rayft.data.encoding.tools import Arguments
from rayft.data.reading.rows import BadRow

# Put inside a spelling, it keeps the token from being recognised. It is taken out before text is split.
ESCAPE = "\u2e3e\u2e4c"
_RARE_CHARACTER = "\U00013000"
_WINDOW, _MARGIN = 2**17, 2**10  # characters. The library takes hundreds of bytes for each


class Tokens(NamedTuple):
    """The part of the library's `Encoding` that rayft uses."""

    ids: list[int]
    offsets: list[tuple[int, int]]

    def token_to_chars(self, at: int) -> tuple[int, int]:
        return self.offsets[at]


class TextTokenizer:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._tokenizer = tokenizer = Tokenizer.from_str(recipe.tokenizer)
        probe = tokenizer.encode("a")
        own = [index for index, sequence in enumerate(probe.sequence_ids) if sequence is not None] or [0]
        self.head, self.tail = probe.ids[: own[0]], probe.ids[own[-1] + 1 :]  # what it puts around a text
        self._configure(tokenizer)
        self.added = {number: token.content for number, token in tokenizer.get_added_tokens_decoder().items()}
        self.id_of = tokenizer.token_to_id
        self.size = max(tokenizer.get_vocab().values()) + 1
        # The token for text that it cannot spell. Many tokenizers name one and never use it.
        unknown = self.id_of(recipe.special_tokens.get("unk_token", ""))
        self.unknown_id = unknown if unknown in self.tokens(_RARE_CHARACTER).ids else None

    def spelling_of(self, number: int) -> str:
        return self._tokenizer.id_to_token(number) or ""

    def text(self, ids: list[int], *, with_special_tokens: bool) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=not with_special_tokens)

    def tokens(self, text: str, limit: int = _WINDOW) -> Tokens:
        """The text's tokens. They may end beyond `limit`, so that a book is not tokenized to its end."""
        if len(text) <= _WINDOW:
            return self._encoded(text)
        tokens = Tokens([], [])
        for ids, offsets in self.pieces(text):
            tokens.ids.extend(ids)
            tokens.offsets.extend(offsets)
            if len(tokens.ids) > limit:
                break
        return tokens

    def pieces(self, text: str) -> Iterator[Tokens]:
        """The windows overlap, so that each token is found with the text on both its sides."""
        if len(text) <= _WINDOW:
            yield self._encoded(text)
            return
        start = done = 0
        while done < len(text):
            window = self._encoded(text[start : start + _WINDOW])
            offsets = [(start + first, start + last) for first, last in window.offsets]
            starts = [*(first for first, _ in offsets), min(start + _WINDOW, len(text))]
            first = bisect.bisect_left(starts, done)
            if first and starts[first] != done:  # the windows disagree, as in a long run of one letter
                start = done
                continue
            margin = _MARGIN if starts[-1] < len(text) else 0
            last = bisect.bisect_left(starts, starts[-1] - margin)
            yield Tokens(window.ids[first:last], offsets[first:last])
            done = starts[last]
            start = starts[bisect.bisect_left(starts, done - _MARGIN)]

    def unknown_characters(self, text: str, tokens: Tokens, labels: list[int]) -> str:
        if self.unknown_id is None or self.unknown_id not in labels:
            return ""
        spans = (span for span, label in zip(tokens.offsets, labels, strict=True) if label == self.unknown_id)
        return "".join(text[start:end] for start, end in spans).replace(ESCAPE, "")

    def _encoded(self, text: str) -> Any:
        tokenizer = self._unescaping if ESCAPE in text else self._tokenizer
        try:
            return tokenizer.encode(text, add_special_tokens=False)
        except (TypeError, UnicodeError):
            raise BadRow("it holds half of a surrogate pair, such as \\ud83d alone. Remove that") from None
        except Exception as error:  # the library raises nothing more specific
            raise BadRow(f"the tokenizer refuses it ({error}). Change the text") from None

    def _configure(self, tokenizer: Tokenizer) -> None:
        tokenizer.post_processor = None  # some trim the offsets that labels rest on
        tokenizer.encode_special_tokens = self._recipe.split_special_tokens
        if getattr(tokenizer.model, "dropout", None):
            tokenizer.model.dropout = None

    @functools.cached_property
    def _unescaping(self) -> Tokenizer:
        """A tokenizer that looks for added tokens first, and only then removes the escapes."""
        saved = json.loads(self._recipe.tokenizer)
        saved["added_tokens"] = [token | {"normalized": False} for token in saved["added_tokens"]]
        self._configure(tokenizer := Tokenizer.from_str(json.dumps(saved)))
        steps = normalizers.Replace(ESCAPE, ""), tokenizer.normalizer
        tokenizer.normalizer = normalizers.Sequence([step for step in steps if step is not None])
        if not isinstance(tokenizer.model, models.BPE):  # the others would find the token as a piece
            firsts = (
                f"{re.escape(one[0])}(?={re.escape(one[1:])})" for one in self.added.values() if one[1:]
            )
            split = pre_tokenizers.Split(Regex("|".join(firsts)), "merged_with_previous")
            steps = tokenizer.pre_tokenizer, split
            tokenizer.pre_tokenizer = pre_tokenizers.Sequence([step for step in steps if step is not None])
        return tokenizer


def any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(filter(str.strip, spellings), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def escaped(value: Any, spellings: re.Pattern[str]) -> Any:
    """A copy of a text, or of lists and objects, in which those spellings will be tokenized as text."""
    if isinstance(value, str):
        return spellings.sub(lambda match: match[0][0] + ESCAPE + match[0][1:], value)
    if not isinstance(value, dict):
        return [escaped(item, spellings) for item in value] if isinstance(value, list) else value
    fields = type(value)((escaped(key, spellings), escaped(item, spellings)) for key, item in value.items())
    if isinstance(fields, Arguments) and isinstance(value, Arguments):
        fields.as_written = escaped(value.as_written, spellings)
    return fields
