"""A loss curve drawn with braille characters, each of which holds two dots by four."""

import itertools
import statistics
from collections.abc import Sequence

_BLANK = 0x2800
_DOT_BITS = ((0x01, 0x08), (0x02, 0x10), (0x04, 0x20), (0x40, 0x80))  # by row, then column
_LABEL_WIDTH = 8


def draw_curve(
    points: Sequence[tuple[int, float]], width: int, height: int, *, ascii_only: bool
) -> list[str]:
    """Lines for (step, value) pairs in order. Steps that share a column of dots are averaged."""
    if len(points) < 2:
        return []
    columns = max(width - _LABEL_WIDTH - 2, 10)
    first, last = points[0][0], points[-1][0]
    by_x = itertools.groupby(
        points, lambda point: round((point[0] - first) / (last - first) * (2 * columns - 1))
    )
    means = [(x, statistics.fmean(value for _, value in group)) for x, group in by_x]
    low, high = min(mean for _, mean in means), max(mean for _, mean in means)
    dots = [(x, round((high - mean) / (high - low or 1) * (4 * height - 1))) for x, mean in means]

    cells = [[0] * columns for _ in range(height)]
    for (x0, y0), (x1, y1) in itertools.pairwise(dots):
        length = max(x1 - x0, abs(y1 - y0))
        for along in range(length + 1):
            x, y = round(x0 + (x1 - x0) * along / length), round(y0 + (y1 - y0) * along / length)
            cells[y // 4][x // 2] |= _DOT_BITS[y % 4][x % 2]

    labels = {0: f"{high:.3g}", height - 1: f"{low:.3g}"}
    rows = ("".join(_character(bits, ascii_only) for bits in row).rstrip() for row in cells)
    lines = [f"{labels.get(index, ''):>{_LABEL_WIDTH}} |{row}" for index, row in enumerate(rows)]
    left = f"step {first}"
    return [*lines, f"{'':>{_LABEL_WIDTH}}  {left}{last:>{max(columns - len(left), 1)}}"]


def _character(bits: int, ascii_only: bool) -> str:
    if not bits:
        return " "
    return "*" if ascii_only else chr(_BLANK + bits)
