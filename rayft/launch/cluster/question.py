"""A call to an actor that may never answer. Nothing waits for it longer than it is told to."""

import time
from typing import Any

import ray

_LONGEST_LOOK_AWAY_S = 1.0


class Question:
    def __init__(self, call: Any, silent_s: float = 0.0) -> None:
        self.asked = self._looked = time.monotonic()
        self.silent_s = silent_s  # time in which the driver itself was held up does not count
        self._call = call

    def is_answered(self, wait_s: float = 0.0) -> bool:
        answered = bool(ray.wait([self._call], timeout=wait_s)[0])
        earlier, self._looked = self._looked, time.monotonic()
        self.silent_s += min(self._looked - earlier, _LONGEST_LOOK_AWAY_S)
        return answered

    def answer(self) -> Any:
        """Raises Ray's error if the call failed."""
        return ray.get(self._call, timeout=10)


def last_line(error: Exception) -> str:
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return next((line for line in lines if "low on memory" in line), lines[-1])[:300]
