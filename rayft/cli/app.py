"""The `rayft` command."""

import typer

from rayft.cli import train

app = typer.Typer(
    help="Fine-tune Hugging Face models on a Ray cluster whose machines come and go.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("train")(train.command)


@app.callback()
def _commands() -> None:
    pass


def main() -> None:
    app(prog_name="rayft")
