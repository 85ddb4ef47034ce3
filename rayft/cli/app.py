"""The `rayft` command."""

import typer

from rayft.cli import data, doctor, eval, export, generate, importing, k8s, plan, status, train

app = typer.Typer(
    help="Fine-tune Hugging Face models on a Ray cluster whose machines come and go.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _module in (train, doctor, plan, k8s, status, eval, generate, export):
    app.command(_module.__name__.rpartition(".")[2])(_module.command)
app.command("finish")(train.finish_command)
app.command("import")(importing.command)
app.add_typer(data.app, name="data")


def main() -> None:
    app(prog_name="rayft")
