"""`rayft generate`."""

import sys
from typing import Annotated

import typer

from rayft.cli.arguments import RunArgument, StepOption, parsed_step
from rayft.cli.output import errors_as_exit_codes, print_notice
from rayft.redaction import printable_on

_LABELS = {"base": "Before training:", "trained": "After training:"}


def command(
    run: RunArgument,
    prompt: Annotated[str, typer.Option(metavar="TEXT", help="What the user says.", show_default=False)],
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system message.")] = None,
    base: Annotated[bool, typer.Option("--base", help="Show the base model's answer first.")] = False,
    step: StepOption = None,
    max_new_tokens: Annotated[int, typer.Option(metavar="N", min=1, help="The longest answer.")] = 256,
) -> None:
    """Answer a prompt with a run's model. The prompt is formatted as in training.

    Example: rayft generate runs/support-bot --prompt "My invoice is wrong." --base
    """
    with errors_as_exit_codes():
        from rayft.inference.generation import generate

        screen = _Screen(labelled=base)
        try:
            generate(
                run,
                prompt,
                system=system,
                base=base,
                step=parsed_step(step),
                max_new_tokens=max_new_tokens,
                on_text=screen.write,
                on_notice=screen.notice,
            )
            screen.write("trained", "")
        finally:
            screen.end_line()


class _Screen:
    def __init__(self, labelled: bool) -> None:
        self._coming = list(_LABELS) if labelled else []
        self._in_line = False

    def write(self, speaker: str, text: str) -> None:
        while speaker in self._coming:  # an empty answer gets its label too
            self.end_line()
            label = _LABELS[self._coming.pop(0)]
            print(label if self._coming else f"\n{label}")
        print(printable_on(sys.stdout, text), end="", flush=True)
        self._in_line = not text.endswith("\n") if text else self._in_line

    def notice(self, text: str) -> None:
        self.end_line()
        print_notice(text)

    def end_line(self) -> None:
        if self._in_line:
            print(flush=True)
        self._in_line = False
