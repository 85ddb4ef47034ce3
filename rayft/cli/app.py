"""The `rayft` command, with those of its subcommands that are short."""

import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from rayft.cli import data, doctor, plan, results, status, train
from rayft.cli.conventions import ConfigArguments, errors_as_exit_codes
from rayft.text import printable

app = typer.Typer(
    help="Fine-tune Hugging Face models on a Ray cluster whose machines come and go.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def import_command(
    config: Annotated[Path, typer.Argument(metavar="CONFIG", help="The other trainer's YAML file.")],
    gpus: Annotated[int, typer.Option(min=1, help="How many GPUs it ran on, for the batch size.")] = 1,
    trl_command: Annotated[
        Literal["sft", "dpo", "kto", "grpo", "distillation"] | None,
        typer.Option(help="Which of TRL's commands it is for. By default its keys decide."),
    ] = None,
) -> None:
    """Print a config of axolotl, LLaMA-Factory or TRL as rayft's, with comments on what differs.

    Example: rayft import qlora.yml --gpus 8 > run.yaml
    """
    with errors_as_exit_codes():
        from rayft.importing.importing import imported

        print(imported(config.expanduser(), gpus, trl_command), end="")


def k8s_command(
    arguments: ConfigArguments = None,
    eksctl: Annotated[
        bool, typer.Option("--eksctl", help="Print eksctl's file for an EKS cluster that can run the job.")
    ] = False,
) -> None:
    """Print a KubeRay RayJob that trains this config. Contacts nothing.

    Example: rayft k8s run.yaml storage=s3://bucket/runs mlflow.uri=http://mlflow:5000 | kubectl apply -f -
    """
    with errors_as_exit_codes():
        from rayft.config.loading import as_yaml, config_from_arguments
        from rayft.deploy.eks import eksctl_file
        from rayft.deploy.manifests import portability_warnings, ray_job

        config = config_from_arguments(arguments or [])
        manifest = as_yaml([eksctl_file(config)] if eksctl else ray_job(config))
        for warning in portability_warnings(config):
            print(f"warning: {printable(warning)}", file=sys.stderr)
        print(manifest, end="")


app.command("train")(train.command)
app.command("doctor")(doctor.command)
app.command("plan")(plan.command)
app.command("k8s")(k8s_command)
app.command("status")(status.command)
app.command("eval")(results.eval_command)
app.command("generate")(results.generate_command)
app.command("export")(results.export_command)
app.command("finish")(train.finish_command)
app.command("import")(import_command)
app.add_typer(data.app, name="data")


def main() -> None:
    app(prog_name="rayft")
