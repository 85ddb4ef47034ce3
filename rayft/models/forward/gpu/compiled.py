"""`torch.compile` for small functions of large tensors on an accelerator.

Whole blocks are not compiled: their time is in matrix products and attention, which gain nothing.
"""

import functools
import logging
import math
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

from rayft.text import first_line

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
# Below this, entering compiled code takes longer than the passes over memory that it saves.
_SMALLEST_ELEMENTS = 1 << 23
_LARGEST_HINT = 1 << 28  # well within 32-bit indices
# Given with each function: Inductor's own settings are each thread's, and a backward pass has its own.
OPTIONS: dict[str, Any] = {
    # It would tie a kernel that sums over rows to the length that it was compiled for.
    "triton.mix_order_reduction": False,
    # It holds the GIL, so a launch that waits behind a lost peer would stop the heartbeat and the rescue.
    "use_static_cuda_launcher": False,
}

_expected_rows = 0


def expect_rows(count: int) -> None:
    """The tokens in a full pass, or 0 to compile nothing.

    That decides, not a tensor's own length, so a trial's short examples reach the kernels that will train.
    """
    global _expected_rows
    _expected_rows = count


def could_pay(rows: int, width: int) -> bool:
    return rows * width >= _SMALLEST_ELEMENTS


def is_worth_compiling(tensor: torch.Tensor) -> bool:
    return not tensor.is_cpu and could_pay(_expected_rows, math.prod(tensor.shape[1:]))


def why_nothing_compiles(device: torch.device) -> str | None:
    try:
        torch.compile(lambda values: values + 1, options=OPTIONS)(torch.zeros(8, device=device))
    except _compiler_failure() as error:
        return first_line(error)
    return None


def compiled_when_large(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """For a function that changes no argument and is called outside autograd. Its first argument decides.

    Each argument of two or more dimensions has the same number of rows, and only that number may vary: a
    kernel that does not know its rows' width loads one element at a time.
    """
    fast: Callable[..., _Result] | None = None

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> _Result:
        nonlocal fast
        if fast is function or len(args[0]) < 2 or not is_worth_compiling(args[0]):
            return function(*args, **kwargs)
        fast = fast or torch.compile(function, dynamic=False, options=OPTIONS)
        usual = _usual_rows([value for value in args if torch.is_tensor(value)])
        try:
            return fast(*(_with_varying_rows(value, usual) for value in args), **kwargs)
        except _compiler_failure() as error:
            message = "%s runs uncompiled and slower: %s"
            logging.getLogger(__name__).warning(message, function.__name__, first_line(error))
            fast = function
            return function(*args, **kwargs)

    return call


def _usual_rows(tensors: list[torch.Tensor]) -> int:
    """The length to compile for, which also decides between 32-bit and 64-bit indices."""
    rows, width = len(tensors[0]), max(math.prod(tensor.shape[1:]) for tensor in tensors)
    if rows * width > _LARGEST_HINT:  # a kernel made for fewer rows may be unable to address these
        return rows
    return max(2, min(_expected_rows or rows, _LARGEST_HINT // width))


# What follows uses parts of PyTorch that are not public.


def _with_varying_rows(value: Any, usual: int) -> Any:
    if not torch.is_tensor(value):
        return value
    value = value.detach()  # so that training and evaluation share one compilation
    if value.ndim > 1:
        torch._dynamo.mark_dynamic(value, 0, hint_override=usual)
    return value


def _compiler_failure() -> type[Exception]:
    """A missing C compiler or Triton raises it."""
    from torch._dynamo.exc import TorchDynamoException

    return TorchDynamoException
