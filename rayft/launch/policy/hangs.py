"""Telling a hung group from a slow one."""

from collections import deque
from collections.abc import Mapping

from rayft.launch.messages import Pulse
from rayft.launch.policy.failures import Failure

_LEAST_SILENCE_S, _MOST_SILENCE_S = 8.0, 120.0
_LEAST_SILENCE_WHILE_LOADING_S = 30.0  # an import can hold the interpreter, and with it the heartbeat
_LEAST_STALL_S = 60.0
_STEPS_TO_KNOW_THE_PACE = 3


class HangWatch:
    """A rank's heartbeat comes from a thread of its own, so slow work does not silence it.

    A group that beats but has stopped moving is judged only inside training steps, whose pace is known.
    Loading, waiting for data, evaluating and saving may take as long as they like.
    """

    def __init__(self, last_start_s: float | None = None) -> None:
        known = _MOST_SILENCE_S if last_start_s is None else max(_LEAST_SILENCE_WHILE_LOADING_S, last_start_s)
        self._silence_while_loading_s = known
        self._step_seconds: deque[float] = deque(maxlen=100)

    def observe(self, step_s: float) -> None:
        self._step_seconds.append(step_s)

    def failures(self, pulses: Mapping[int, Pulse]) -> list[Failure]:
        slowest = max(self._step_seconds, default=None)
        limit = self._silence_while_loading_s
        if slowest is not None:
            limit = min(max(_LEAST_SILENCE_S, 3 * slowest), _MOST_SILENCE_S)
        working = {rank: pulse for rank, pulse in pulses.items() if pulse.activity != "done"}
        if silent := [rank for rank, pulse in working.items() if pulse.silent_s > limit]:
            return [
                Failure(
                    rank, "frozen", f"A worker gave no sign of life for {limit:.0f} s.", working[rank].step
                )
                for rank in silent
            ]
        if slowest is None or len(self._step_seconds) < _STEPS_TO_KNOW_THE_PACE or not working:
            return []
        limit = max(_LEAST_STALL_S, 10 * slowest)
        if all(pulse.activity == "step" and pulse.idle_s > limit for pulse in working.values()):
            text = f"No worker has moved on for {limit:.0f} s, though a step takes {slowest:.1f} s at most."
            return [Failure(None, "stalled", text, min(pulse.step for pulse in working.values()))]
        return []
