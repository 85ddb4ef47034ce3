"""Time and background work, in one place so that a simulation can stand in for them."""

import random
import threading
import time
from collections.abc import Callable


class Clock:
    def now(self) -> float:
        """Seconds that never go back."""
        return time.monotonic()

    def date(self) -> float:
        """Seconds since 1970. Unlike `now`, they go on while a laptop sleeps."""
        return time.time()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def some_seconds(self, least: float, most: float) -> float:
        return random.SystemRandom().uniform(least, most)

    def in_background(self, work: Callable[[], None]) -> None:
        threading.Thread(target=work, daemon=True).start()


CLOCK = Clock()
