"""What only CPUs run: bf16 products in fp32, a mask that takes no memory, and lanes."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch.nn import functional

_Batch = TypeVar("_Batch")

_MOST_LANES = 4  # they take turns at the interpreter


@functools.cache
def cpu_is_faster_in_bf16() -> bool:
    """Without AMX, Intel's bf16 instructions reach half the speed of its fp32 ones."""
    features = torch.cpu.get_capabilities()
    vectors = features.get("avx512_bf16") and "Intel" not in features.get("cpu_name", "")
    return bool(vectors or features.get("amx_bf16") or features.get("bf16"))  # the last is Arm's


def widened(factor: torch.Tensor) -> torch.Tensor:
    """Products are then summed in fp32 and rounded once, as bf16 hardware does."""
    is_slow = factor.dtype == torch.bfloat16 and factor.is_cpu and not cpu_is_faster_in_bf16()
    return factor.float() if is_slow else factor


def attend_backwards(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float, window: int, dropout: float
) -> torch.Tensor:
    """A CPU needs a mask for this. With the queries reversed, its rows are views of one short line."""
    count, length = query.shape[2], key.shape[2]
    line = query.new_full((count + length - 1,), -torch.inf)
    line[max(0, length - window) if window else 0 : length] = 0
    mask = line.as_strided((count, length), (1, 1))
    output = functional.scaled_dot_product_attention(
        query.flip(2), key, value, mask, dropout, scale=scale, enable_gqa=True
    )
    return output.flip(2)


@dataclass(frozen=True)
class Lanes(Generic[_Batch]):
    """Micro-batches that run side by side. Each lane has its own cores, and they meet only at the end.

    Threads that share a micro-batch wait for each other after every operation, and all of them stand still
    whenever another process borrows one core.
    """

    micro_batches: list[list[_Batch]]  # of each lane
    after_each: Callable[[], None]


def lane_count(most: int) -> int:
    """As many as get an equal share of this thread's cores."""
    cores = torch.get_num_threads()
    return max((count for count in range(1, min(most, _MOST_LANES) + 1) if cores % count == 0), default=1)


def side_by_side(
    forward: Callable[[_Batch], tuple[torch.Tensor, ...]],
    lanes: Lanes[_Batch],
    trained: Sequence[torch.Tensor],
) -> tuple[torch.Tensor, ...]:
    """What `forward` gives for each micro-batch, as if they were one.

    A lane differentiates each pass at once, so only one pass's activations are kept in it.
    """
    wanted = trained if torch.is_grad_enabled() else ()

    def add_pass(sums: list[torch.Tensor], batch: _Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """Nothing of its graph may outlive it: scattered over the heap, that would split what is freed."""
        with torch.set_grad_enabled(bool(wanted)):
            loss, losses, correct = forward(batch)
        grads = torch.autograd.grad(loss, wanted, materialize_grads=True) if wanted else ()
        torch._foreach_add_(sums, [loss.detach(), *grads])
        return losses, correct

    def run(lane: list[_Batch]) -> tuple[list[torch.Tensor], list[tuple[torch.Tensor, torch.Tensor]]]:
        sums, own = [torch.zeros(shape) for shape in ((), *(weight.shape for weight in wanted))], []
        for batch in lane:
            own.append(add_pass(sums, batch))
            lanes.after_each()
        return sums, own

    count = len(lanes.micro_batches)
    (sums, own), *others = _threads(count, torch.get_num_threads() // count).map(run, lanes.micro_batches)
    for lane_sums, lane_own in others:
        torch._foreach_add_(sums, lane_sums)
        own += lane_own
    losses, correct = zip(*own, strict=True)
    return _Differentiated.apply(sums, *wanted), torch.cat(losses), torch.stack(correct).sum()


@functools.cache
def _threads(count: int, cores_each: int) -> ThreadPoolExecutor:
    def take_cores() -> None:
        torch.get_num_threads()  # a thread's first use of torch would overwrite its own setting
        torch.set_num_threads(cores_each)

    return ThreadPoolExecutor(count, "lane", take_cores)


class _Differentiated(torch.autograd.Function):
    """A loss whose gradients are known, so that the backend receives them as from any other pass."""

    @staticmethod
    def forward(ctx: Any, sums: list[torch.Tensor], *_: torch.Tensor) -> torch.Tensor:
        loss, *ctx.grads = sums
        return loss

    @staticmethod
    def backward(ctx: Any, outer: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None
        return None, *(grad.mul_(outer) for grad in grads)
