"""What all commands do alike: their shared arguments, their notices, and how they end on an error."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from rayft.errors import RayftError
from rayft.process import drop_unread_output, fill_closed_streams
from rayft.text import printable

ConfigArguments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[CONFIG] [key=value ...]",
        help="An optional YAML file, then settings that override it.",
        show_default=False,
    ),
]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]
RunArgument = Annotated[
    str, typer.Argument(metavar="RUN", help="A run's folder or s3:// URI.", show_default=False)
]
StepOption = Annotated[
    str | None,
    typer.Option(
        "--step",
        metavar="N|best",
        help="A kept step, or the best by train.best_metric. By default the result, else the latest.",
    ),
]


def parsed_step(text: str | None) -> Any:
    """Turn digits into a number. Other text is judged later, where the kept steps are known."""
    return int(text) if text and text.isdecimal() else text


@contextlib.contextmanager
def errors_as_exit_codes() -> Iterator[None]:
    fill_closed_streams()
    try:
        yield
    except RayftError as error:
        label = "" if error.exit_code > 128 else "error: "
        with contextlib.suppress(OSError):  # the terminal may have gone
            print(f"{label}{printable(str(error))}", file=sys.stderr)
        drop_unread_output()
        raise SystemExit(error.exit_code) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None


def print_notice(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)
