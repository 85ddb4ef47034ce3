"""`rayft k8s`."""

import sys
from typing import Annotated

import typer

from rayft.cli.arguments import ConfigArguments
from rayft.cli.output import errors_as_exit_codes
from rayft.redaction import printable


def command(
    arguments: ConfigArguments = None,
    eksctl: Annotated[
        bool, typer.Option("--eksctl", help="Print eksctl's file for an EKS cluster that can run the job.")
    ] = False,
) -> None:
    """Print a KubeRay RayJob that trains this config. Contacts nothing.

    Example: rayft k8s run.yaml storage=s3://bucket/runs mlflow.uri=http://mlflow:5000 | kubectl apply -f -
    """
    with errors_as_exit_codes():
        from rayft.config.loading import config_from_arguments
        from rayft.config.yaml_text import as_yaml
        from rayft.deploy.eks import eksctl_file
        from rayft.deploy.manifests import ray_job
        from rayft.deploy.portability import doubts

        config = config_from_arguments(arguments or [])
        manifest = as_yaml([eksctl_file(config)] if eksctl else ray_job(config))
        for doubt in doubts(config):
            print(f"warning: {printable(doubt)}", file=sys.stderr)
        print(manifest, end="")
