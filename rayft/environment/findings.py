"""The result of one check."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Level = Literal["ok", "skipped", "warning", "error"]


@dataclass(frozen=True)
class Finding:
    check: str
    level: Level
    message: str
    remedy: str = ""
    nodes: tuple[str, ...] = ()  # empty without a cluster, and for a finding about the whole cluster


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """Rows as lines of text, in columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def shown_size(size: float) -> str:
    """Bytes for people: MiB where GiB would round the figure away."""
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.0f} MiB"
