"""`rayft import`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from rayft.cli.output import errors_as_exit_codes


def command(
    config: Annotated[Path, typer.Argument(metavar="CONFIG", help="The other trainer's YAML file.")],
    gpus: Annotated[int, typer.Option(min=1, help="How many GPUs it ran on, for the batch size.")] = 1,
    trl_command: Annotated[
        Literal["sft", "dpo", "kto"] | None,
        typer.Option(help="Which of TRL's commands it is for. By default its keys decide."),
    ] = None,
) -> None:
    """Print a config of axolotl, LLaMA-Factory or TRL as rayft's, with comments on what differs.

    Example: rayft import qlora.yml --gpus 8 > run.yaml
    """
    with errors_as_exit_codes():
        from rayft.importing.importing import imported

        print(imported(config.expanduser(), gpus, trl_command), end="")
