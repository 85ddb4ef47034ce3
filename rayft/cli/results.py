"""The commands that use a run's result: `rayft eval`, `rayft generate` and `rayft export`."""

import contextlib
import dataclasses
import json
import sys
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from rayft.cli.conventions import (
    JsonFlag,
    RunArgument,
    StepOption,
    errors_as_exit_codes,
    parsed_step,
    print_notice,
)
from rayft.errors import ConfigError
from rayft.text import aligned, counted, printable, printable_on

if TYPE_CHECKING:
    from rayft.launch.evaluation import Evaluation

_LABELS = {"base": "Before training:", "trained": "After training:"}


def eval_command(
    run: RunArgument,
    overrides: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[key=value ...]",
            help="Other data or worker settings, such as data.eval=FILE.",
            show_default=False,
        ),
    ] = None,
    step: StepOption = None,
    answers: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Also generate answers into this new file, and score exact match."),
    ] = None,
    rows: Annotated[int, typer.Option(metavar="N", min=1, help="How many examples --answers takes.")] = 100,
    as_json: JsonFlag = False,
) -> None:
    """Show a run's loss, perplexity and rewards beside the base model's.

    Example: rayft eval runs/support-bot data.eval=test.jsonl --answers answers.jsonl
    """
    with errors_as_exit_codes():
        from rayft.launch.evaluation import evaluate

        result = evaluate(
            run, overrides or (), step=parsed_step(step), answers=answers, rows=rows, on_notice=print_notice
        )
        print(json.dumps(dataclasses.asdict(result), indent=2) if as_json else table(result))


def table(result: "Evaluation") -> str:
    metrics, formats = result.trained.metrics, {"loss": ".4f", "perplexity": ",.2f"}
    known = [name for name in formats if getattr(result.trained, name) is not None]
    names = [name for name in metrics if name.startswith("loss/")]
    names += [name for name in ("rewards/margins", "rewards/accuracies") if name in metrics]
    shares = [name for name in metrics if name.startswith("reward/")]
    names += ["reward", *shares] if len(shares) > 1 else shares
    heading = [f"Examples: {result.examples:,}", *known, *names]
    if result.trained.exact_match is not None:
        heading.append(f"exact match (of {result.answered:,})")
    rows = [heading]
    for model, scores in (("base model", result.base), (f"step {result.step}", result.trained)):
        row = [model, *(format(getattr(scores, name), formats[name]) for name in known)]
        row += [f"{scores.metrics[name]:.4f}" if name in scores.metrics else "-" for name in names]
        if scores.exact_match is not None:
            row.append(f"{scores.exact_match:.1%}")
        rows.append(row)
    return aligned(rows)


def generate_command(
    context: typer.Context,
    run: RunArgument,
    overrides: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[key=value ...]", help="Settings such as sampling.temperature=1.", show_default=False
        ),
    ] = None,
    prompt: Annotated[str | None, typer.Option(metavar="TEXT", help="What the user says.")] = None,
    image: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE", help="An image that goes with --prompt. Give it again for each more."),
    ] = None,
    data: Annotated[
        str | None, typer.Option(metavar="FILE", help="Answer each row of this, in any form of data.train.")
    ] = None,
    out: Annotated[
        str | None, typer.Option(metavar="FILE.jsonl", help="A new file for those rows and their answers.")
    ] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system message.")] = None,
    base: Annotated[
        bool, typer.Option("--base", help="Show the base model's answer first. With --data, use only that.")
    ] = False,
    step: StepOption = None,
    max_new_tokens: Annotated[
        int, typer.Option(metavar="N", min=1, help="The longest answer. With --data, sampling.max_tokens.")
    ] = 256,
    batch_size: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="How many rows of --data a worker takes at once.")
    ] = None,
) -> None:
    """Answer a prompt, or each row of a file, with a run's model. Prompts are formatted as in training.

    Example: rayft generate runs/support-bot --prompt "My invoice is wrong." --base

    Example: rayft generate runs/support-bot --data tickets.csv --out answers.jsonl
    """
    with errors_as_exit_codes():
        if (prompt is None) == (data is None):
            raise ConfigError("Give either --prompt TEXT, or --data FILE with --out FILE.jsonl.")
        if (data is None) != (out is None) or (batch_size and data is None):
            raise ConfigError("--data and --out go together, and --batch-size only with them.")
        if image and prompt is None:
            raise ConfigError("--image goes with --prompt. The rows of --data name their own images.")
        options: dict[str, Any] = {"system": system, "base": base, "step": parsed_step(step)}
        if prompt is not None:
            _answer_prompt(
                run, prompt, overrides or [], images=image or (), max_new_tokens=max_new_tokens, **options
            )
            return
        is_given = getattr(context.get_parameter_source("max_new_tokens"), "name", "") == "COMMANDLINE"
        settings = [f"sampling.max_tokens={max_new_tokens}"] * is_given + (overrides or [])
        _answer_file(run, str(data), str(out), settings, batch_size=batch_size, **options)


def _answer_prompt(run: str, prompt: str, overrides: list[str], **options: Any) -> None:
    from rayft.inference.generation import generate

    screen = _Screen(labelled=options["base"])
    try:
        generate(run, prompt, overrides, on_text=screen.write, on_notice=screen.notice, **options)
        screen.write("trained", "")
    finally:
        screen.end_line()


def _answer_file(run: str, data: str, out: str, overrides: list[str], **options: Any) -> None:
    from rayft.launch.batch_inference import generate_file
    from rayft.tracking.console.terminal import Console
    from rayft.tracking.console.wording import duration

    def show(done: int, total: int, seconds_left: float | None) -> None:
        left = "" if seconds_left is None else f", {duration(seconds_left)} left"
        console.progress("Answering", done / total, f", {done:,} of {total:,} rows{left}")

    with contextlib.closing(Console(sys.stderr)) as console:
        done = generate_file(run, data, out, overrides, on_progress=show, on_notice=console.say, **options)
    model = "the base model" if done.step is None else f"step {done.step}"
    print(
        printable(
            f"Wrote {counted(done.rows, 'row')} to {out}, with {counted(done.tokens, 'token')} from {model}."
        )
    )
    if done.truncated:
        answers = f"{counted(done.truncated, 'answer')} {'was' if done.truncated == 1 else 'were'}"
        print_notice(f"{answers} cut off by sampling.max_tokens or the model's context: see finish_reasons.")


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


def export_command(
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
