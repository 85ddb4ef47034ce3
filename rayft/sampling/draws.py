"""Drawing tokens so that each follows from its sample's seed, its position and the logits alone.

The token with the highest logit after adding Gumbel noise is a draw from the softmax, and one that rounding
seldom changes. Noise for a whole vocabulary would cost as much as a small model's pass, so a block of tokens
is drawn first, and then a token in it. A run's samples depend on all of this.
"""

import hashlib
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import torch
from torch.nn import functional

from rayft.batch import Image
from rayft.errors import ModelError

_BLOCK = 256


@dataclass(eq=False)
class Draft:
    """A sample that is being written."""

    prompt: list[int]
    seed: int
    limit: int
    images: tuple[Image, ...] = ()
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finish_reason: Literal["stop", "length"] | None = None


@dataclass(frozen=True)
class Drawing:
    end_ids: Collection[int]
    temperature: float
    on_token: Callable[[int], None]

    def extend(self, drafts: Sequence[Draft], logits: torch.Tensor) -> torch.Tensor:
        """Add a token to each draft, from its row of the logits. Returns those tokens, as a column."""
        if self.temperature:
            tokens, logprobs = _drawn(drafts, logits.float() / self.temperature)
        else:
            tokens = logits.argmax(dim=1, keepdim=True)
            logprobs = logits.float().log_softmax(dim=1).gather(1, tokens)
        for draft, [token], [logprob] in zip(drafts, tokens.tolist(), logprobs.tolist(), strict=True):
            if math.isnan(logprob):
                raise ModelError(
                    "The model's logits are not finite, so it cannot answer. If training diverged, take an "
                    "earlier step or a lower optimizer.lr. In fp16, try model.precision=bf16 or fp32."
                )
            draft.token_ids.append(token)
            draft.logprobs.append(logprob)
            if token in self.end_ids:
                draft.finish_reason = "stop"
            elif len(draft.token_ids) == draft.limit:
                draft.finish_reason = "length"
            self.on_token(token)
        return tokens


def _drawn(drafts: Sequence[Draft], logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    if spare := -logits.shape[1] % _BLOCK:
        logits = functional.pad(logits, (0, spare), value=-torch.inf)
    blocks = logits.unflatten(1, (-1, _BLOCK))
    masses, count = blocks.logsumexp(dim=2), blocks.shape[1]
    # A token's noise comes first, so that it stays the same if the vocabulary is padded.
    for_tokens, for_blocks = _gumbel(drafts, _BLOCK + count).to(logits.device).split([_BLOCK, count], dim=1)
    block = (masses + for_blocks).argmax(dim=1)
    within = blocks[torch.arange(len(blocks), device=logits.device), block]
    tokens = (block * _BLOCK + (within + for_tokens).argmax(dim=1))[:, None]
    return tokens, logits.gather(1, tokens) - masses.logsumexp(dim=1, keepdim=True)


def _gumbel(drafts: Sequence[Draft], count: int) -> torch.Tensor:
    keys = (f"{draft.seed}/{len(draft.token_ids)}".encode() for draft in drafts)
    bits = np.frombuffer(b"".join(hashlib.shake_128(key).digest(4 * count) for key in keys), dtype="<u4")
    uniform = (bits.reshape(len(drafts), count) + 0.5) / 2**32
    return torch.from_numpy(-np.log(-np.log(uniform))).float()
