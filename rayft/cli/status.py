"""`rayft status`: one run with its loss curve, or a table of several."""

import dataclasses
import itertools
import json
import shutil
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from rayft.cli.conventions import JsonFlag, RunArgument, errors_as_exit_codes
from rayft.text import aligned, counted, first_line, printable, printable_on
from rayft.tracking.console import wording

if TYPE_CHECKING:
    from rayft.run.status import PastFailure, RunSummary

_WIDEST_CURVE = 80
_CURVE_HEIGHT = 8
_LONGEST_LIST = 8
_WIDEST_SETTING = 32
_BLANK = 0x2800  # the first braille character; each holds two dots by four
_DOT_BITS = ((0x01, 0x08), (0x02, 0x10), (0x04, 0x20), (0x40, 0x80))  # by row, then column
_AXIS_WIDTH = 8


def command(run: RunArgument, as_json: JsonFlag = False) -> None:
    """Show how a run is doing, or how it ended. Given a folder of runs, list them.

    Example: rayft status runs/support-bot
    """
    with errors_as_exit_codes():
        print(_report(run, as_json))


def _report(run: str, as_json: bool) -> str:
    from rayft.cli.status import runs_table, summary_text
    from rayft.run.status import runs_in, summary_and_losses

    if runs := runs_in(run):
        rows = [dataclasses.asdict(one) for one in runs]
        return json.dumps({"runs": rows}, indent=2) if as_json else printable_on(sys.stdout, runs_table(rows))
    summary, losses = summary_and_losses(run)
    if as_json:
        return json.dumps(dataclasses.asdict(summary), indent=2)
    width = min(shutil.get_terminal_size().columns, _WIDEST_CURVE)
    ascii_only = "utf" not in (sys.stdout.encoding or "utf-8").lower()
    text = summary_text(summary, losses, now=time.time(), width=width, ascii_only=ascii_only)
    return printable_on(sys.stdout, text)


def summary_text(
    summary: "RunSummary", losses: Sequence[tuple[int, float]], *, now: float, width: int, ascii_only: bool
) -> str:
    rows = [
        ("" if index else label, line)
        for label, texts in _rows(summary, now)
        for index, line in enumerate(texts)
    ]
    table = aligned(rows, indent="")
    curve = draw_curve(losses, width, _CURVE_HEIGHT, ascii_only=ascii_only)
    return "\n".join([table, "", *curve]) if curve else table


def _rows(summary: "RunSummary", now: float) -> Iterator[tuple[str, list[str]]]:
    yield "Run", [summary.run]
    cause = first_line(summary.cause or "")
    yield "State", [f"{summary.state}: {cause}" if cause else summary.state]
    if summary.driver:
        yield "Driver", [summary.driver]
    yield "Progress", [_progress(summary, now)]
    rewards = {"": summary.reward, "eval_reward ": summary.eval_reward}
    if summary.step and summary.reward is None:
        evaluation = "" if summary.eval_loss is None else f", eval_loss {wording.metric(summary.eval_loss)}"
        yield "Loss", [wording.metric(summary.loss) + evaluation]
    if known := [f"{name}{value:.3f}" for name, value in rewards.items() if value is not None]:
        yield "Reward", [", ".join(known)]
    if summary.tokens_per_s:
        yield "Speed", [f"{summary.tokens_per_s:,.0f} tokens/s"]
    if summary.goodput is not None:
        yield "Goodput", [f"{summary.goodput:.0%} of the time was spent on useful training"]
    spans = [f"{span.workers} for steps {span.first_step} to {span.last_step}" for span in summary.workers]
    yield "Workers", _latest(spans)
    failures = _latest([_failure(failure, now) for failure in summary.failures]) or ["none"]
    yield "Failures", [line for failure in failures for line in failure.split("\n")]
    checkpoints = [
        f"step {checkpoint.step}" + (f" ({wording.size(checkpoint.bytes)})" if checkpoint.bytes else "")
        for checkpoint in summary.checkpoints
    ]
    yield "Checkpoints", _latest(checkpoints) or ["none"]
    if summary.final:
        yield "Result", [summary.final + (f", a copy of {summary.result}" if summary.result else "")]
    if summary.mlflow:
        yield "MLflow", [summary.mlflow]
    if summary.state in wording.HOW_TO_CONTINUE:
        yield "Next", [wording.HOW_TO_CONTINUE[summary.state]]


def _progress(summary: "RunSummary", now: float) -> str:
    text = f"step {summary.step}"
    if summary.total_steps:
        text += f" of {summary.total_steps} ({100 * summary.step // summary.total_steps}%)"
    if summary.seconds_left:
        text += f", {wording.duration(summary.seconds_left)} left"
    if summary.updated:
        text += f", updated {_ago(summary.updated, now)}"
    return text


def _failure(failure: "PastFailure", now: float) -> str:
    notes = [_ago(failure.time, now), *map(str, failure.nodes)]
    if failure.seconds is not None:
        notes.append(f"recovered in {wording.duration(failure.seconds)}")
    if failure.steps_redone:
        notes.append(f"{counted(failure.steps_redone, 'step')} redone")
    text = f"step {failure.step}: {first_line(failure.cause)} ({', '.join(notes)})"
    phases = [
        f"{name.replace('_', ' ')} {wording.duration(seconds)}" for name, seconds in failure.phases.items()
    ]
    return f"{text}\n  {', '.join(phases)}" if phases else text


def _ago(then: float, now: float) -> str:
    return f"{wording.duration(max(now - then, 0))} ago"


def _latest(lines: list[str]) -> list[str]:
    hidden = len(lines) - _LONGEST_LIST
    return [f"({hidden} earlier; --json has all)", *lines[hidden:]] if hidden > 0 else lines


def draw_curve(
    points: Sequence[tuple[int, float]], width: int, height: int, *, ascii_only: bool
) -> list[str]:
    """Lines for (step, value) pairs in order. Steps that share a column of dots are averaged."""
    if len(points) < 2:
        return []
    columns = max(width - _AXIS_WIDTH - 2, 10)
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
    lines = [f"{labels.get(index, ''):>{_AXIS_WIDTH}} |{row}" for index, row in enumerate(rows)]
    left = f"step {first}"
    return [*lines, f"{'':>{_AXIS_WIDTH}}  {left}{last:>{max(columns - len(left), 1)}}"]


def _character(bits: int, ascii_only: bool) -> str:
    if not bits:
        return " "
    return "*" if ascii_only else chr(_BLANK + bits)


def runs_table(runs: list[dict[str, Any]]) -> str:
    keys = list(dict.fromkeys(key for run in runs for key in run["settings"]))
    metrics = {run["best_metric"] for run in runs if run["best_value"] is not None} or {"eval_loss"}
    rows = [["run", "state", "step", "loss", f"best {min(metrics)}" if len(metrics) == 1 else "best", *keys]]
    for run in runs:
        best, metric = run["best_value"], f"{run['best_metric']} " * (len(metrics) > 1)
        rows.append(
            [
                run["name"],
                run["state"],
                f"{run['step']}/{run['total_steps'] or '?'}",
                "-" if run["loss"] is None else wording.metric(run["loss"]),
                "-" if best is None else f"{metric}{wording.metric(best)} at {run['best_step']}",
                *(_setting(run["settings"][key]) if key in run["settings"] else "-" for key in keys),
            ]
        )
    return aligned(rows, indent="")


def _setting(value: Any) -> str:
    """Cut at the front, since paths and model names differ at their ends."""
    text = " ".join(printable(value if isinstance(value, str) else json.dumps(value)).split())
    return text if len(text) <= _WIDEST_SETTING else f"...{text[3 - _WIDEST_SETTING :]}"
