"""Whether to try again after a failure, and without which node."""

from collections import Counter
from dataclasses import dataclass

from rayft.launch.policy.failures import Cause, signature

_NEVER_RETRIED = ("input", "disk")
_REPEATABLE = ("error", "not finite", "memory")  # a second time at one step, these are no accident
_STRIKES = 2


@dataclass(frozen=True)
class Verdict:
    retry: bool
    reason: str = ""
    avoid_node: str | None = None
    back_off: bool = False  # try again with a smaller memory budget


class Retries:
    def __init__(self, max_failures: int) -> None:
        self._max_failures = max_failures
        self._failures = 0
        self._seen: set[tuple[int, tuple[str, str]]] = set()
        self._strikes: Counter[str] = Counter()

    def progressed(self) -> None:
        """A new checkpoint refills the budget."""
        self._failures = 0

    def ran_well(self) -> None:
        """The group has worked for much longer than a restart takes, so its nodes are worth having."""
        self._strikes.clear()

    def after(self, cause: Cause, spare_nodes: set[str], can_back_off: bool = False) -> Verdict:
        """`spare_nodes` are those that the run could each do without. `can_back_off` says that a smaller
        budget is left and could help."""
        first = cause.first
        if first.kind in _NEVER_RETRIED:
            return Verdict(retry=False)
        if first.kind == "memory" and can_back_off:  # smaller budgets run out by themselves
            return Verdict(retry=True, back_off=True)
        self._failures += 1
        if self._failures > self._max_failures:
            count = f"{self._failures} failures in a row" if self._max_failures else "one failure"
            return Verdict(False, f"Giving up after {count} (parallel.max_failures is {self._max_failures}).")
        repeated = first.kind in _REPEATABLE and (first.step, signature(first)) in self._seen
        self._seen.add((first.step, signature(first)))
        if len(cause.nodes) == 1 and first.kind not in ("memory", "storage", "node lost", "collective"):
            [node] = cause.nodes
            self._strikes[node] += 1
            if self._strikes[node] >= _STRIKES and node in spare_nodes:
                return Verdict(True, avoid_node=node)
        if repeated:
            when = f"at step {first.step}" if first.step else "before the first step"
            return Verdict(False, f"It happened twice {when}, so it is not tried again.")
        return Verdict(retry=True)
