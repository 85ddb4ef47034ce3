"""Copying tensors into one host buffer, beside the training stream rather than on it."""

from collections.abc import Mapping
from typing import Any

import torch


class HostCopy:
    """The buffer is made at the first copy and used again. On a CPU, streams and events do nothing."""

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
        if not self._copies:
            sizes = [tensor.numel() for tensor in self._tensors.values()]
            buffer = torch.empty(sum(sizes), dtype=torch.float32, pin_memory=self._device.type != "cpu")
            self._copies = dict(zip(self._tensors, buffer.split(sizes), strict=True))
        self._side.wait_event(self._changed)
        with self._streams.stream(self._side):
            for key, tensor in self._tensors.items():
                self._copies[key].copy_(tensor, non_blocking=True)
        self._copied = self._side.record_event()
        return self._copies

    def wait(self) -> None:
        if self._copied is not None:
            self._copied.synchronize()
