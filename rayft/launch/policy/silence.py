"""Telling a frozen process from one that is starved of a core, or slow."""

from dataclasses import dataclass

from rayft.host import ProcessState

LONGEST_SILENCE_S = 120.0
# A stopped process cannot go on by itself. This outlasts the little that counts of a pause of the whole job.
_STOPPED_S = 3.0


@dataclass
class Patience:
    """The least silence that one kind of process is allowed. It outlives them, and only grows."""

    seconds: float = 0.0

    def lengthen(self, false_alarm_s: float) -> None:
        self.seconds = min(max(self.seconds, 2 * false_alarm_s), LONGEST_SILENCE_S)


class Silence:
    """One process's. It counts only from when the process last waited for a core."""

    def __init__(self, patience: Patience) -> None:
        self._patience = patience
        self._silent_s = self._starved_s = 0.0
        self.state: ProcessState = "idle"

    def hear(self, silent_s: float, state: ProcessState) -> None:
        if silent_s < self._silent_s:  # it ended by itself, so the like of it is no fault
            self._patience.lengthen(self._silent_s - self._starved_s)
            self._starved_s = 0.0
        self._silent_s, self.state = silent_s, state
        if state == "starved":
            self._starved_s = silent_s

    def passed_limit(self, usual_s: float) -> float | None:
        """Return the limit that the silence has passed, if any."""
        limit = max(_STOPPED_S if self.state == "stopped" else usual_s, self._patience.seconds)
        if self._silent_s - self._starved_s > limit:
            if self.state == "running":  # its work may only have needed longer, and will again
                self._patience.lengthen(limit)
            return limit
        return LONGEST_SILENCE_S if self._silent_s > max(limit, LONGEST_SILENCE_S) else None
