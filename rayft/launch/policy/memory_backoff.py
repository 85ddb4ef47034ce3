"""Going on with a smaller memory budget after running out, and remembering that in the run's events."""

from collections.abc import Sequence
from typing import Any

from rayft.config.sections import Config
from rayft.config.validation import plain
from rayft.engine.job import Planned
from rayft.tracking.log.runlog import LogLine

_UNRELATED_TO_MEMORY = ("max_failures", "max_wait_s")


def retreat_event(config: Config, retreats: int, too_much: Planned) -> LogLine:
    """The fields of the event that raises the count of retreats to `retreats`."""
    recomputing = "with" if too_much.recomputed_blocks else "without"
    return {
        "retreats": retreats,
        "parallel": _layout(config),
        "cause": f"Memory ran out at {too_much.micro_batch_tokens:,} tokens a micro-batch, {recomputing} "
        "activation checkpointing. The workers restart with a smaller budget.",
    }


def remembered_retreats(config: Config, events: Sequence[LogLine]) -> int:
    """None outlive a change to `parallel`, or a run that was begun anew, perhaps with another model."""
    for event in reversed(events):
        if event["event"] == "start" and event.get("cause") == "new run":
            break
        if event["event"] == "retreat":
            now = _layout(config)  # may have keys that are newer than the event
            unchanged = all(now.get(key) == value for key, value in event["parallel"].items())
            return int(event["retreats"]) if unchanged else 0
    return 0


def _layout(config: Config) -> dict[str, Any]:
    return {key: value for key, value in plain(config)["parallel"].items() if key not in _UNRELATED_TO_MEMORY}
