"""`rayft status`."""

import dataclasses
import json
import shutil
import sys
import time
from typing import Annotated

import typer

from rayft.cli.arguments import JsonFlag
from rayft.cli.output import errors_as_exit_codes
from rayft.redaction import printable

_WIDEST_CURVE = 80


def command(
    run: Annotated[
        str, typer.Argument(metavar="RUN", help="A run's folder or s3:// URI.", show_default=False)
    ],
    as_json: JsonFlag = False,
) -> None:
    """Show how a run is doing, or how it ended.

    Example: rayft status runs/support-bot
    """
    with errors_as_exit_codes():
        print(_report(run, as_json))


def _report(run: str, as_json: bool) -> str:
    from rayft.run.status import summary_and_steps
    from rayft.tracking.summary_text import summary_text

    summary, steps = summary_and_steps(run)
    if as_json:
        return json.dumps(dataclasses.asdict(summary), indent=2)
    width = min(shutil.get_terminal_size().columns, _WIDEST_CURVE)
    encoding = sys.stdout.encoding or "utf-8"
    text = summary_text(
        summary, steps, now=time.time(), width=width, ascii_only="utf" not in encoding.lower()
    )
    return printable(text).encode(encoding, "backslashreplace").decode(encoding)
