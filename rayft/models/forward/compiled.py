"""`torch.compile` for small functions of large tensors on an accelerator.

Whole blocks are not compiled: their time is in matrix products and attention, which gain nothing.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
# Below this, entering compiled code takes longer than the passes over memory that it saves.
_SMALLEST_ELEMENTS = 1 << 23


def is_worth_compiling(tensor: torch.Tensor) -> bool:
    return tensor.device.type != "cpu" and tensor.numel() >= _SMALLEST_ELEMENTS


def compiled_when_large(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """For a function that changes no argument and is called outside autograd. Its first argument decides."""
    fast: Callable[..., _Result] | None = None

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> _Result:
        nonlocal fast
        if fast is function or not is_worth_compiling(args[0]):
            return function(*args, **kwargs)
        fast = fast or torch.compile(function, dynamic=True)
        try:
            # Detached, so that training and evaluation share one compilation.
            detached: list[Any] = [value.detach() if torch.is_tensor(value) else value for value in args]
            return fast(*detached, **kwargs)
        except _compiler_failure() as error:
            cause = str(error).strip().partition("\n")[0]
            logging.getLogger(__name__).warning("%s runs uncompiled and slower: %s", function.__name__, cause)
            fast = function
            return function(*args, **kwargs)

    return call


def _compiler_failure() -> type[Exception]:
    """Not public. A missing C compiler or Triton raises it."""
    from torch._dynamo.exc import TorchDynamoException

    return TorchDynamoException
