"""Copying tensors into pinned host memory, beside the training stream rather than on it."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

# PyTorch rounds pinned memory up to a power of two, so one buffer for all could take twice the size.
_BUFFER_ELEMENTS = 1 << 28


class HostCopy:
    """The buffers are made at the first copy and used again. On a CPU, streams and events do nothing."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._tensors = tensors
        self._device = next(iter(tensors.values())).device
        self._streams: Any = torch.get_device_module(self._device)
        self._side = self._streams.Stream()
        self._copies: dict[str, torch.Tensor] = {}
        self._copied: Any = None
        self.after_change()

    def before_change(self) -> None:
        """Makes the device, not the host, wait for a copy that is under way."""
        if self._copied is not None:
            self._streams.current_stream().wait_event(self._copied)

    def after_change(self) -> None:
        """A copy waits for this moment only, so not for passes that were queued since."""
        self._changed = self._streams.current_stream().record_event()

    def begin(self) -> dict[str, torch.Tensor]:
        """The copies, to be read after `wait` and before the next `begin`. Any thread may call it."""
        if self._device.type != "cpu":  # a new thread's is device 0, which leaving the stream would wake
            self._streams.set_device(self._device)
        if not self._copies:
            for sizes in _in_buffers({key: tensor.numel() for key, tensor in self._tensors.items()}):
                buffer = torch.empty(
                    sum(sizes.values()), dtype=torch.float32, pin_memory=self._device.type != "cpu"
                )
                self._copies |= zip(sizes, buffer.split(list(sizes.values())), strict=True)
        self._side.wait_event(self._changed)
        with self._streams.stream(self._side):
            for key, tensor in self._tensors.items():
                self._copies[key].copy_(tensor, non_blocking=True)
        self._copied = self._side.record_event()
        return self._copies

    def wait(self) -> None:
        if self._copied is not None:
            self._copied.synchronize()


def _in_buffers(sizes: Mapping[str, int]) -> Iterator[dict[str, int]]:
    group: dict[str, int] = {}
    filled = 0
    for key, size in sizes.items():
        if group and filled + size > _BUFFER_ELEMENTS:
            yield group
            group, filled = {}, 0
        group[key], filled = size, filled + size
    yield group
