"""What the commands that use a trained run share."""

import sys
from typing import Annotated, Any

import typer

from rayft.redaction import printable

RunArgument = Annotated[
    str, typer.Argument(metavar="RUN", help="A run's folder or s3:// URI.", show_default=False)
]
StepOption = Annotated[
    str | None,
    typer.Option(
        "--step",
        metavar="N|best",
        help="A kept step, or the one with the lowest evaluation loss. By default the latest.",
    ),
]


def parsed_step(text: str | None) -> Any:
    """Other text is refused where the kept steps are known."""
    return int(text) if text and text.isdecimal() else text


def print_notice(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)
