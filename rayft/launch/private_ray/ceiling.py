"""Finding the most that an autoscaler will bring, from its answers to requests.

Ray's own does not publish its limit, and brings nothing at all for a request beyond it. A search does no
harm: each request that it meets is for nodes that the run wants.
"""

import math
from dataclasses import dataclass

_TRUSTED_S = 600.0  # someone may raise the limit


@dataclass
class Ceiling:
    met: int = 0
    refused: float = math.inf
    refused_at: float = math.inf

    def hear(self, total: int, is_met: bool, now: float) -> None:
        if is_met:
            self.met = max(self.met, total)
            self.refused = self.refused if total < self.refused else math.inf
        else:
            self.met = self.met if self.met < total else 0
            self.refused, self.refused_at = min(self.refused, total), now

    def totals(self, now: float) -> tuple[float, float]:
        """The most that may be asked for, and what to try in place of more than that."""
        if self.refused == math.inf or now - self.refused_at > _TRUSTED_S:
            return self.refused, self.refused
        return self.refused - 1, (self.met + self.refused) // 2
