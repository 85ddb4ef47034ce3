"""Telling a hung group from a slow one."""

from collections import deque
from collections.abc import Mapping

from rayft.launch.messages import Pulse
from rayft.launch.policy.faults.failures import Failure, Kind

_LEAST_SILENCE_S, _MOST_SILENCE_S = 8.0, 120.0
_LEAST_SILENCE_WHILE_LOADING_S = 30.0  # an import can hold the interpreter, and with it the heartbeat
_LEAST_STALL_S = 60.0
_STEPS_TO_KNOW_THE_PACE = 3
_FIRST_STEPS_S = 1800.0  # they may compile, and the first read may be slow
# How long work of each kind may show no progress. Where the pace is known, it is also ten steps at least.
_STALL_S = {"loading": 7200.0, "save": 3600.0, "evaluation": 600.0, "data": 300.0, "done": 60.0}
_STALL_S["long step"] = _FIRST_STEPS_S  # its example is far longer than those that set the pace
_BLAME: dict[str, Kind] = {"step": "stalled", "long step": "stalled", "evaluation": "stalled", "done": "ray"}
_WORK = {
    "loading": "loading the model",
    "save": "saving",
    "evaluation": "evaluating",
    "data": "waiting for data",
    "done": "ending",
    "step": "in a step",
    "long step": "in a step with a long example",
}


class HangWatch:
    """A rank's heartbeat comes from a thread of its own, so slow work does not silence it.

    A group that beats but has stopped moving is judged by what it is doing: in a step, by the steps' pace.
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
                Failure(rank, "frozen", f"A worker did not respond for {limit:.0f} s.", working[rank].step)
                for rank in silent
            ]
        if not pulses:
            return []
        knows_pace = len(self._step_seconds) >= _STEPS_TO_KNOW_THE_PACE
        limits = _STALL_S | (
            {"step": _LEAST_STALL_S} if knows_pace else dict.fromkeys(("step", "evaluation"), _FIRST_STEPS_S)
        )
        if slowest is None:
            limits["data"] = _FIRST_STEPS_S
        activity = max((pulse.activity for pulse in pulses.values()), key=limits.__getitem__)
        limit = max(limits[activity], 10 * (slowest or 0))
        # A rank that froze as it was ending no longer counts its idle time.
        idle_s = min(one.idle_s + one.silent_s * (one.activity == "done") for one in pulses.values())
        if idle_s <= limit:
            return []
        text = f"No worker has made progress for {limit:.0f} s while {_WORK[activity]}."
        return [
            Failure(None, _BLAME.get(activity, "storage"), text, min(pulse.step for pulse in pulses.values()))
        ]
