"""Choosing the fastest forward path that gives the model's own results, by trying it on the real model."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import nn

from rayft.batch import Example
from rayft.engine.ranks import Ranks
from rayft.models.forward.collate import Arrangement, MicroBatch
from rayft.models.forward.fused.block import can_fuse, has_dropout
from rayft.models.forward.head import LogitTransform
from rayft.models.forward.limits import fastest_arrangement
from rayft.models.forward.wrapper import OWN_PATH, ForwardPath, ModelWrapper
from rayft.sharding.backend import Backend, Placement

_ARRANGEMENTS: list[Arrangement] = ["packed", "padded", "single"]
_LENGTHS = (13, 7)
# Mean error of a token's loss, relative to the mean loss. Swapping two examples repeats the same
# arithmetic, so that comparison can be much the tighter one.
_TOLERANCE = {torch.float32: 2e-5, torch.float16: 5e-3, torch.bfloat16: 2e-2}
_SWAP_TOLERANCE = {torch.float32: 2e-6, torch.float16: 1e-3, torch.bfloat16: 3e-3}


class Probe:
    def __init__(
        self, model: ModelWrapper, backend: Backend, placement: Placement, ranks: Ranks, longest: int
    ) -> None:
        self._model = model
        self._backend = backend
        self._placement = placement
        self._ranks = ranks
        self._longest = longest
        vocabulary = model.model.config.get_text_config().vocab_size
        generator = np.random.default_rng(0)
        rows = [
            generator.integers(min(3, vocabulary - 1), vocabulary, min(size, longest + 1))
            for size in _LENGTHS
        ]
        self._examples = [Example(row, row) for row in rows]

    @torch.no_grad()
    def choose(self, blocks: list[nn.Module]) -> tuple[ForwardPath, list[str]]:
        """The path, and a notice for each way in which it is slower than the fast one."""
        self._model.eval()
        self._model.take(OWN_PATH)
        own = torch.cat([self._losses([example]) for example in self._examples])
        notices = []
        head = self._logit_transform()
        if head is None or self._fault(ForwardPath("single", head), lambda: self._unequal(own)):
            head = None
            notices.append(
                "All logits are computed, since the model's output head is not a plain linear layer."
            )
        widest, reason = fastest_arrangement(self._model.model, self._longest)
        for arrangement in _ARRANGEMENTS[_ARRANGEMENTS.index(widest) :]:
            path = ForwardPath(arrangement, head)
            fault = arrangement != "single" and self._fault(path, lambda: self._unfit(own, len(blocks)))
            if not fault:
                break
            reason = fault
        if path.arrangement == "single" or (reason and not self._model.model.config.is_encoder_decoder):
            how = "padded" if path.arrangement == "padded" else "run one at a time"
            notices.append(f"Examples are {how} rather than packed for this model, since {reason}.")
        if path.arrangement == "packed" and can_fuse(self._model.model, blocks):
            # With dropout, examples that begin alike do not stay alike.
            fused = dataclasses.replace(path, fused=True, shares_prefixes=not has_dropout(self._model.model))
            if fault := self._fault(fused, lambda: self._unequal_when_alike(own)):
                notices.append(f"The model's own, slower blocks are used rather than rayft's, since {fault}.")
            else:
                path = fused
        return path, notices

    def _fault(self, path: ForwardPath, check: Callable[[], str | None]) -> str | None:
        self._model.take(path)
        try:
            fault = check()
        except (TypeError, ValueError, RuntimeError, IndexError, AttributeError) as error:
            if isinstance(error, torch.OutOfMemoryError | torch.distributed.DistError):
                raise
            self._backend.recover()
            cause = str(error).strip().partition("\n")[0][:200].rstrip(".")
            fault = f"a trial raised {type(error).__name__}: {cause}"
        return None if self._ranks.all(fault is None) else fault or "a trial differed on another rank"

    def _unequal(self, own: torch.Tensor) -> str | None:
        found = self._losses(self._examples[:1])
        return self._differs(found, own[: len(found)], _TOLERANCE)

    def _unequal_when_alike(self, own: torch.Tensor) -> str | None:
        found = self._losses([*self._examples, self._examples[0]])
        return self._differs(found, torch.cat([own, own[: len(found) - len(own)]]), _TOLERANCE)

    def _unfit(self, own: torch.Tensor, block_count: int) -> str | None:
        batch = self._batch(self._examples)
        together = self._backend.forward(batch)[1]
        swapped = self._losses(self._examples[::-1])
        if documents := batch.inputs.get("documents"):
            if documents.unsupported:
                return f"its attention uses {', '.join(sorted(documents.unsupported))}"
            if documents.attention_calls < max(1, block_count):
                return "some of its blocks mix tokens without attention"
        first_count = len(self._batch(self._examples[:1]).targets)
        unswapped = swapped.roll(first_count)
        return self._differs(together, own, _TOLERANCE) or self._differs(unswapped, together, _SWAP_TOLERANCE)

    def _differs(
        self, found: torch.Tensor, expected: torch.Tensor, tolerance: dict[torch.dtype, float]
    ) -> str | None:
        close = (found - expected).abs().mean() <= tolerance[self._placement.dtype] * expected.mean()
        return None if close else "a trial gave other results than its own forward pass"

    def _logit_transform(self) -> LogitTransform | None:
        """Measured, by letting the head put out a ramp: real logits may be too small to show a cap."""
        head = self._model.model.get_output_embeddings()
        if type(head) is not nn.Linear:
            return None
        ramp = torch.linspace(-100, 100, head.out_features, device=self._placement.device)
        ramp[:2] = torch.tensor([2.0**-12, 2.0**24])
        logits = self._backend.forward(self._batch(self._examples[1:]), head_output=ramp[None, None].clone())[
            1
        ]
        if logits.shape != (1, 1, len(ramp)):
            return None
        slope, far_slope = (logits[0, 0, :2] / ramp[:2]).tolist()
        transform = LogitTransform(slope, None if far_slope == slope else logits[0, 0, 1].item())
        return (
            transform if torch.allclose(transform(ramp), logits[0, 0].float(), rtol=1e-5, atol=1e-6) else None
        )

    def _batch(self, examples: Sequence[Example]) -> MicroBatch:
        return self._model.batch(examples, self._placement.device)

    def _losses(self, examples: Sequence[Example]) -> torch.Tensor:
        losses: torch.Tensor = self._backend.forward(self._batch(examples))[1]
        return losses
