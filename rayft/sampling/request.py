"""What the sampler is asked, and what it gives back."""

import sys
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from rayft.batch import Image
from rayft.errors import DataError

_SPEAKER = "Assistant:"  # ends the plain template's prompts. The space after it is no part of the answer


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    seeds: tuple[int, ...]  # one for each sample
    max_tokens: int
    images: tuple[Image, ...] = ()  # in the order of their tokens in the prompt


@dataclass(frozen=True)
class Sample:
    token_ids: list[int]  # with the end token, if it came to one
    logprobs: list[float]  # in the distribution that each was drawn from; if greedy, the model's own
    finish_reason: Literal["stop", "length"]


def room_to_answer(architecture: Any, prompt_length: int) -> int:
    """How many tokens the model's context has left for the answer to a prompt."""
    positions = getattr(architecture.get_text_config(), "max_position_embeddings", None) or 0
    if positions <= 0:
        return sys.maxsize
    if prompt_length >= positions + architecture.is_encoder_decoder:
        raise DataError(
            f"The prompt has {prompt_length} tokens, and the model takes {positions}. Shorten it."
        )
    return positions - (1 if architecture.is_encoder_decoder else prompt_length)


def framing_ids(architecture: Any, generation: Any, tokenizer: Any) -> set[int]:
    """The tokens that only end an answer or, as BART's first one and mBART's language do, frame it."""
    around = []
    if architecture.is_encoder_decoder:
        around = [generation.bos_token_id, generation.forced_bos_token_id, *tokenizer("")["input_ids"]]
    return {*(generation.eos_token_id or ()), *(one for one in around if one is not None)}


def spoken(tokenizer: Any, token_ids: Iterable[int], end_ids: Collection[int], prompt: Sequence[int]) -> str:
    """A sample's text. Special tokens other than its end stay: the model may have learned to write them."""
    ids = [one for one in token_ids if one not in end_ids]
    text = str(tokenizer.decode(ids, clean_up_tokenization_spaces=False))
    has_speaker = text.startswith(" ") and tokenizer.decode(prompt[-len(_SPEAKER) :]).endswith(_SPEAKER)
    return text[has_speaker:]
