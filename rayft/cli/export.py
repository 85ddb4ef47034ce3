"""`rayft export`."""

from typing import Annotated, Literal

import typer

from rayft.cli.arguments import RunArgument, StepOption, parsed_step
from rayft.cli.output import errors_as_exit_codes, print_notice
from rayft.redaction import printable


def command(
    run: RunArgument,
    out: Annotated[str, typer.Argument(metavar="OUT", help="A new folder or s3:// URI.", show_default=False)],
    merge: Annotated[bool, typer.Option("--merge", help="Fold the adapter into the model.")] = False,
    step: StepOption = None,
    dtype: Annotated[
        Literal["fp32", "bf16", "fp16"] | None,
        typer.Option(help="For a whole model. By default fp32 when merging, else the run's precision."),
    ] = None,
    check_loss: Annotated[
        bool,
        typer.Option(
            "--check-loss", help="Then score the whole model as written, to see what --dtype costs."
        ),
    ] = False,
    force: Annotated[bool, typer.Option("--force", help="Replace a model that is already there.")] = False,
    push: Annotated[
        str | None,
        typer.Option(
            metavar="REPO", help="Also upload to the Hugging Face hub; a new repository is private."
        ),
    ] = None,
) -> None:
    """Write a PEFT adapter or a plain transformers model, from any kept checkpoint.

    Example: rayft export runs/support-bot support-bot-merged --merge
    """
    with errors_as_exit_codes():
        from rayft.export.exporting import export_run
        from rayft.inference.export_loss import ExportLoss

        losses = ExportLoss(run, merge, print_notice) if check_loss else None
        done = export_run(
            run,
            out,
            merge=merge,
            step=parsed_step(step),
            dtype=dtype,
            force=force,
            push=push,
            on_notice=print_notice,
        )
        kind = "a PEFT adapter" if done.is_adapter else "a transformers model"
        print(printable(f"Wrote step {done.step} to {done.out}, as {kind}."))
        if losses:
            trained, written = losses.of_the_run(done.step), losses.of_the_model_in(done.out)
            print(f"Evaluation loss: {trained:.5f} as trained, {written:.5f} as written.")
        if done.url:
            print(printable(f"Pushed it to {done.url}."))
