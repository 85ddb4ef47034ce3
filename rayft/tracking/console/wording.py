"""Numbers and events in words, for the console and for `rayft status`."""

from rayft.text import counted, first_line
from rayft.tracking.log import events

HOW_TO_CONTINUE = {
    "paused": "to continue, run the same training command with train.stop_after_step=null",
    "interrupted": "to continue, run the same training command again",
    "dead": "to continue, run the same training command again",
    "failed": "to continue, remove the cause and run the same training command again",
}


def duration(seconds: float) -> str:
    if seconds < 9.95:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h{minutes:02d}m"
    return f"{minutes}m{rest:02d}s" if minutes else f"{rest}s"


def size(byte_count: float) -> str:
    for unit, factor in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if byte_count >= factor:
            return f"{byte_count / factor:.1f} {unit}"
    return f"{byte_count / 1e3:.0f} kB"


def metric(value: float | None, places: int = 4) -> str:
    """The log holds null for a number that is not finite."""
    return "not finite" if value is None else f"{value:.{places}f}"


def describe_event(event: events.Event) -> str | None:
    """One line, or None for an event that is not worth one."""
    because = f": {cause}" if (cause := first_line(event.cause)) else ""
    match event:
        case events.Start() if event.step:
            return f"Continuing after step {event.step}."
        case events.Workers():
            where = f" on {nodes} nodes" if (nodes := len(set(event.nodes))) > 1 else ""
            how = ", ".join(filter(None, (event.precision, event.path)))
            return f"Training with {counted(event.workers, 'worker')}{where}{f' ({how})' if how else ''}."
        case events.Failed(ranks=ranks):
            who = f" (rank{'s' if len(ranks) > 1 else ''} {', '.join(map(str, ranks))})" if ranks else ""
            return f"Failure at step {event.step}{who}{because}."
        case events.Recovered():
            return f"Recovered{_cost(event.seconds, event.steps_redone)}."
        case events.Resized():
            change = f"from {event.from_workers} to {counted(event.to_workers, 'worker')}"
            return (
                f"Resized {change} at step {event.step}{_cost(event.seconds, event.steps_redone)}{because}."
            )
        case events.Saved():
            return f"Saved step {event.step} ({size(event.bytes or 0)}){_cost(event.seconds)}."
        case events.CheckpointDamaged():
            return f"The checkpoint of step {event.step} is damaged and will not be used{because}."
        case events.Waiting() | events.Notice() | events.MemoryBackoff():
            return event.cause or None
    return None


def _cost(seconds: float | None, redone: int = 0) -> str:
    took = "" if seconds is None else f" in {duration(seconds)}"
    return f"{took}, {counted(redone, 'step')} redone" if redone else took
