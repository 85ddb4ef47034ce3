"""Whether to try again after a failure, when, and without which node."""

from collections import Counter
from dataclasses import dataclass

from rayft.launch.policy.faults.failures import Cause, signature

_THE_USERS = ("input", "disk")  # unless they are one node's
_REPEATABLE = (
    "error",
    "not finite",
    "memory",
    *_THE_USERS,
)  # a second time at one step, these are no accident
_NO_NODES_FAULT = ("memory", "node lost", "collective", "ray")
_STRIKES = 2
_SECOND_DELAY_S, _LONGEST_DELAY_S = 5.0, 120.0
_AT_ANY_STEP = -1


@dataclass(frozen=True)
class Verdict:
    retry: bool
    reason: str = ""
    avoid_node: str | None = None
    back_off: bool = False  # try again with a smaller memory budget
    delay_s: float = 0.0


class Retries:
    def __init__(self, max_failures: int) -> None:
        self._max_failures = max_failures
        self._failures = 0
        self._saved_step = 0
        self._seen: dict[tuple[int, tuple[str, str]], list[str]] = {}  # the nodes, by step and signature
        self._strikes: Counter[str] = Counter()

    def saved(self, step: int) -> None:
        """A new checkpoint refills the budget, and what went wrong up to it has been overcome."""
        if step > self._saved_step:
            self._failures = 0
            self._seen = {key: nodes for key, nodes in self._seen.items() if key[0] > step}
        self._saved_step = step

    def stepped(self) -> None:
        """A group has got past its start."""
        if self._seen:
            self._seen = {key: nodes for key, nodes in self._seen.items() if key[0] != 0}

    def ran_well(self) -> None:
        """The group has worked for much longer than a restart takes, so its nodes are worth having."""
        self._strikes.clear()

    def after(
        self,
        cause: Cause,
        spare_nodes: set[str],
        can_back_off: bool = False,
        is_confirmed: bool = False,
        nodes_are_unfit: bool = False,
    ) -> Verdict:
        """`spare_nodes` are those that the run could each do without. `can_back_off` says that a smaller
        budget is left and could help. A fault is confirmed if the driver met it too, or all of several nodes
        did. Unfit nodes have failed their own checks since or are leaving, and are not used."""
        first = cause.first
        if first.kind in _THE_USERS and (is_confirmed or first.error_name == "ConfigError"):
            return Verdict(retry=False)
        if first.kind == "memory" and can_back_off:  # smaller budgets run out by themselves
            return Verdict(retry=True, back_off=True)
        self._failures += 1
        if self._failures > self._max_failures:
            count = f"{self._failures} failures in a row" if self._max_failures else "one failure"
            return Verdict(False, f"Giving up after {count} (parallel.max_failures is {self._max_failures}).")
        doublings = min(self._failures - 2, 10)
        delay_s = min(_SECOND_DELAY_S * 2**doublings, _LONGEST_DELAY_S) if self._failures > 1 else 0.0
        # Without word of where the ranks were, a repeat could be one node's.
        if nodes_are_unfit or (cause.ranks and not cause.nodes):
            return Verdict(True, delay_s=delay_s)
        key = _AT_ANY_STEP if first.kind in _THE_USERS else first.step, signature(first)
        earlier = self._seen.get(key) if first.kind in _REPEATABLE else None
        self._seen[key] = cause.nodes
        if len(cause.nodes) == 1 and first.kind not in _NO_NODES_FAULT and earlier in (None, cause.nodes):
            [node] = cause.nodes
            self._strikes[node] += 1
            if (earlier or self._strikes[node] >= _STRIKES) and node in spare_nodes:
                return Verdict(True, avoid_node=node, delay_s=delay_s)
        if earlier is not None:
            when = f" at step {first.step}" if key[0] > 0 else " before the first step" * (key[0] == 0)
            return Verdict(False, f"It happened twice{when}, so it is not tried again.")
        return Verdict(True, delay_s=delay_s)
