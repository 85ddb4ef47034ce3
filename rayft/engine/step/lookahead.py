"""Making the next step's work ready while the device is still busy with this one's."""

import time
from collections.abc import Callable, Iterator

import torch

from rayft.batch import Share
from rayft.engine.step.passes import Work


def runs_behind_the_host(device: torch.device) -> bool:
    return device.type != "cpu"


class Lookahead:
    def __init__(
        self, shares: Iterator[Share], divide: Callable[[Share], Work], device: torch.device
    ) -> None:
        self._shares, self._divide, self._looks_ahead = shares, divide, runs_behind_the_host(device)
        self._ready: tuple[Work, float] | None = None

    def look_ahead(self, advance: Callable[[str], None]) -> None:
        """Call it once the passes are queued, and only if another step follows."""
        if self._looks_ahead and not self._ready:
            advance("data")
            self._ready = self.take()
            advance("step")

    def take(self) -> tuple[Work, float]:
        """The next step's work, and the seconds for which its data was awaited."""
        ready, self._ready = self._ready, None
        if ready:
            return ready
        began = time.monotonic()
        share = next(self._shares)
        waited_s = time.monotonic() - began
        return self._divide(share), waited_s
