"""Several runs as `rayft status STORAGE` prints them."""

import json
from typing import Any

from rayft.redaction import printable
from rayft.tracking.console import wording

_WIDEST_SETTING = 32


def runs_table(runs: list[dict[str, Any]]) -> str:
    keys = list(dict.fromkeys(key for run in runs for key in run["settings"]))
    rows = [["run", "state", "step", "loss", "best eval_loss", *keys]]
    for run in runs:
        best = run["best_eval_loss"]
        rows.append(
            [
                run["name"],
                run["state"],
                f"{run['step']}/{run['total_steps'] or '?'}",
                "-" if run["loss"] is None else wording.loss(run["loss"]),
                "-" if best is None else f"{wording.loss(best)} at {run['best_step']}",
                *(_setting(run["settings"][key]) if key in run["settings"] else "-" for key in keys),
            ]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _setting(value: Any) -> str:
    """Cut at the front, since paths and model names differ at their ends."""
    text = " ".join(printable(value if isinstance(value, str) else json.dumps(value)).split())
    return text if len(text) <= _WIDEST_SETTING else f"...{text[3 - _WIDEST_SETTING :]}"
