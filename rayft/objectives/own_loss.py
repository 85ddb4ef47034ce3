"""`objective.loss`: a function of the user's, from one example to its summed loss."""

import bdb
import contextlib
import hashlib
import re
import sys
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from rayft.errors import ConfigError
from rayft.objectives.scored import Scored
from rayft.text import in_one_line

if TYPE_CHECKING:  # it needs cloudpickle, which the engine otherwise does without
    from rayft.user_code import UserFunction

_NAME = re.compile(r"(?!eval_)[A-Za-z][\w/-]{0,63}")
_TAKEN = {"step", "epoch", "time", "lr", "grad_norm", "examples", "tokens", "target_tokens", "tokens_per_s"}
_TAKEN |= {"step_s", "data_wait_s", "workers", "peak_memory_bytes", "batch_digest", "loss_scale", "samples"}
_TAKEN |= {"token_accuracy", "evals_since_best", "best_metric", "nll_loss", "data"}
_TAKEN_BY_SAMPLES = re.compile(r"(reward|sampling|completions/|frac_).*|entropy|kl|replayed")
_TRIAL_LENGTHS = (5, 3)


class OwnLoss:
    """Making one tries the function on a made-up example, and refuses what could not train."""

    def __init__(self, function: "UserFunction", objective: Any, *, may_stop: bool = False) -> None:
        """`objective` is its class."""
        self._may_stop = may_stop  # at a breakpoint, where a worker would wait for a debugger forever
        self._function, self._arguments = function, 2 if objective.examples == "pairs" else 1
        is_given = {
            "reference_logprobs": objective.uses_reference,
            "sampler_logprobs": objective.examples == "prompts",
            "teacher_logprobs": objective.uses_teacher,
            "advantage": objective.uses_rewards,
        }
        self._values = [name for name in is_given if is_given[name]]
        self.names: list[str] = []  # `loss`, and the further sums that it returns
        sums, gradient = self._trial(torch.float32)
        self.names = list(sums)
        taken = [name for name in sums if name in _TAKEN or not _NAME.fullmatch(str(name))]
        if objective.examples == "prompts":
            taken += filter(_TAKEN_BY_SAMPLES.fullmatch, map(str, sums))
        if taken:
            raise self._refusal(
                f"returns a sum named {taken[0]!r}, which cannot be logged. Name it otherwise"
            )
        if gradient is None:
            raise self._refusal(
                "returns a loss without a gradient. Compute it from `logprobs` with torch, and without "
                ".item(), .detach() or torch.tensor()"
            )
        if not (sums["loss"].isfinite() and gradient.isfinite().all()):
            raise self._refusal("gives a loss or a gradient that is not finite. `logprobs` are below zero")
        if sums["loss"] != self._trial(torch.float32)[0]["loss"]:
            raise self._refusal("gives two results for one example. Take out its random draws and its state")

    def sums(self, scored: Scored) -> dict[str, torch.Tensor]:
        device = scored.token_logprobs.device
        sequences = _as_given(scored) if scored.sequences else []
        totals = dict.fromkeys(self.names, torch.zeros((), dtype=torch.float64, device=device))
        for start in range(0, len(sequences), self._arguments):
            with contextlib.nullcontext() if self._may_stop else _without_breakpoints():
                sums = self._called(sequences[start : start + self._arguments])
            if sums.keys() != totals.keys():
                raise self._refusal(f"returns {list(sums)} here, and {self.names} elsewhere. Return the same")
            totals = {name: total + sums[name] for name, total in totals.items()}
        return totals

    def digest(self) -> str:
        """Its code and its result on the made-up example, which shows some changes that the code does not."""
        try:
            sums = self._trial(torch.float64)[0]
        except ConfigError:  # it works in fp32 only
            sums = self._trial(torch.float32)[0]
        text = f"{self._function.code()} {sums['loss'].item():.4g}"
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    @torch.enable_grad()
    def _trial(self, dtype: torch.dtype) -> tuple[dict[str, torch.Tensor], torch.Tensor | None]:
        lengths = _TRIAL_LENGTHS[: self._arguments]
        logprobs = torch.linspace(-0.1, -3.0, sum(lengths), dtype=dtype, requires_grad=True)
        sequences = [
            SimpleNamespace(logprobs=part, target_ids=torch.arange(len(part)), is_chosen=number == 0)
            for number, part in enumerate(logprobs.split(lengths))
        ]
        for number, sequence in enumerate(sequences):
            made_up = {
                "reference_logprobs": sequence.logprobs.detach() * (0.9, 1.05)[number],
                "sampler_logprobs": sequence.logprobs.detach() * 1.01,
                "teacher_logprobs": sequence.logprobs.detach() * 0.8,
                "advantage": torch.tensor(0.5, dtype=dtype),
            }
            vars(sequence).update({name: made_up[name] for name in self._values})
        with _without_breakpoints():  # whoever sets one wants to see real examples
            sums = self._called(sequences)
        if not sums["loss"].requires_grad:
            return sums, None
        return sums, torch.autograd.grad(sums["loss"], logprobs, allow_unused=True)[0]

    def _called(self, sequences: list[SimpleNamespace]) -> dict[str, torch.Tensor]:
        try:
            result = self._function.function(*sequences)
        except (bdb.BdbQuit, torch.OutOfMemoryError):
            raise
        except (Exception, SystemExit) as error:
            raise self._failure(error, sequences[0]) from error
        sums = dict(result) if isinstance(result, Mapping) else {"loss": result}
        if "loss" not in sums:
            raise self._refusal("returns a dict without `loss`. Add that key")
        for name, value in sums.items():
            if torch.is_tensor(value) and value.numel() != 1:
                raise self._refusal(f"returns a `{name}` of shape {list(value.shape)}. Return its .sum()")
            if not (torch.is_tensor(value) or isinstance(value, int | float)):
                raise self._refusal(
                    f"returns {type(value).__name__} for `{name}`. Return a tensor of one number"
                )
        return {name: torch.as_tensor(value).reshape(()) for name, value in sums.items()}

    def _failure(self, error: BaseException, sequence: SimpleNamespace) -> ConfigError:
        frames = traceback.extract_tb(error.__traceback__)[1:]
        own = [frame for frame in frames if "site-packages" not in Path(frame.filename).parts] or frames
        takes = "(chosen, rejected)" if self._arguments == 2 else "(sequence)"
        place = f"\n  {own[-1].filename}:{own[-1].lineno}: {own[-1].line}" if own else ""
        return ConfigError(
            f"objective.loss: {self._function.name} raised {in_one_line(error)}{place}\n"
            f"It is called with {takes}, and a sequence has {', '.join(vars(sequence))}."
        )

    def _refusal(self, fault: str) -> ConfigError:
        code = getattr(self._function.function, "__code__", None)
        place = f" ({code.co_filename}:{code.co_firstlineno})" if code else ""
        return ConfigError(f"objective.loss: {self._function.name}{place} {fault}.")


def _as_given(scored: Scored) -> list[SimpleNamespace]:
    """The sequences as the user's function gets them. Each kind of value goes to the device in one piece."""
    whole = {
        "logprobs": scored.token_logprobs,
        "target_ids": scored.to_device(np.concatenate(scored.target_ids)),
    }
    for name in scored.sequences[0].values:
        whole[name] = scored.to_device(
            np.concatenate([one.values[name] for one in scored.sequences], dtype=np.float32)
        )
    parts = {name: values.split(list(map(len, scored.target_ids))) for name, values in whole.items()}
    if "advantage" in parts:  # it is the same for all of a sequence's targets
        parts["advantage"] = tuple(each[0] for each in parts["advantage"])
    return [
        SimpleNamespace(
            is_chosen=one.is_chosen is not False, **{name: each[at] for name, each in parts.items()}
        )
        for at, one in enumerate(scored.sequences)
    ]


@contextlib.contextmanager
def _without_breakpoints() -> Iterator[None]:
    hook, sys.breakpointhook = sys.breakpointhook, lambda *_, **__: None
    try:
        yield
    finally:
        sys.breakpointhook = hook
