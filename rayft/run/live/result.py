"""What `rayft.train` returns."""

from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True, kw_only=True)
class Result:
    state: Literal["finished", "paused"]
    step: int
    run: str
    """The run's folder or URI."""
    final: str | None
    """The adapter's or model's folder or URI, once the run is finished."""
    metrics: dict[str, Any]
    """The last line of `metrics.jsonl`."""
