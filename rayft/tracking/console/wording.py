"""Numbers and events in words, for the console and for `rayft status`."""

from rayft.tracking.log.runlog import LogLine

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


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def loss(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.4f}"


def first_line(text: object) -> str:
    return str(text or "").strip().partition("\n")[0].rstrip(".")


def describe_event(event: LogLine) -> str | None:
    """One line, or None for an event that is not worth one."""
    step, cause = event.get("step"), first_line(event.get("cause"))
    because = f": {cause}" if cause else ""
    match event["event"]:
        case "start" if step:
            return f"Continuing after step {step}."
        case "workers":
            nodes = event.get("nodes") or 1
            nodes = nodes if isinstance(nodes, int) else len(set(nodes))
            where = f" on {nodes} nodes" if nodes > 1 else ""
            how = ", ".join(str(event[key]) for key in ("precision", "path") if event.get(key))
            return f"Training with {counted(event['workers'], 'worker')}{where}{f' ({how})' if how else ''}."
        case "failure":
            ranks = event.get("ranks") or []
            who = f" (rank{'s' if len(ranks) > 1 else ''} {', '.join(map(str, ranks))})" if ranks else ""
            return f"Failure at step {step}{who}{because}."
        case "recovered":
            return f"Recovered{_cost(event)}."
        case "resize":
            change = f"from {event['from_workers']} to {counted(event['to_workers'], 'worker')}"
            return f"Resized {change} at step {step}{_cost(event)}{because}."
        case "save":
            return f"Saved step {step} ({size(event.get('bytes') or 0)}){_cost(event)}."
        case "checkpoint_damaged":
            return f"The checkpoint of step {step} is damaged and will not be used{because}."
        case "waiting" | "notice" | "retreat":
            return str(event.get("cause") or "") or None
    return None


def _cost(event: LogLine) -> str:
    seconds, redone = event.get("seconds"), event.get("steps_redone")
    return ("" if seconds is None else f" in {duration(seconds)}") + (
        f", {counted(redone, 'step')} redone" if redone else ""
    )
