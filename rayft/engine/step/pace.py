"""Telling the driver that a step may take far longer than those before it."""

from collections import deque

from rayft.batch import Share

_REMEMBERED_STEPS = 50  # fewer than the driver remembers the times of
_FAR_LONGER = 2  # attention then takes four times as long, and the driver allows ten


class Pace:
    """One rank's word is enough: the driver allows the longest limit that any rank's activity has."""

    def __init__(self) -> None:
        self._lengths: deque[int] = deque(maxlen=_REMEMBERED_STEPS)

    def activity(self, share: Share) -> str:
        """Call it once for each step."""
        longest = max((max(len(one.input_ids), len(one.labels)) for one in share.examples), default=0)
        is_long = longest > _FAR_LONGER * max(self._lengths, default=longest)
        self._lengths.append(longest)
        return "long step" if is_long else "step"
