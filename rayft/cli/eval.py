"""`rayft eval`."""

import dataclasses
import json
from typing import TYPE_CHECKING, Annotated

import typer

from rayft.cli.arguments import JsonFlag, RunArgument, StepOption, parsed_step
from rayft.cli.output import errors_as_exit_codes, print_notice

if TYPE_CHECKING:
    from rayft.launch.evaluation import Evaluation


def command(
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
    """Show a run's loss and perplexity beside the base model's.

    Example: rayft eval runs/support-bot data.eval=test.jsonl --answers answers.jsonl
    """
    with errors_as_exit_codes():
        from rayft.launch.evaluation import evaluate

        result = evaluate(
            run, overrides or (), step=parsed_step(step), answers=answers, rows=rows, on_notice=print_notice
        )
        print(json.dumps(dataclasses.asdict(result), indent=2) if as_json else table(result))


def table(result: "Evaluation") -> str:
    heading = f"{f'Examples: {result.examples:,}':<20}{'loss':>10}{'perplexity':>14}"
    more = [name for name in result.trained.metrics if name.startswith("loss/")]
    more += [name for name in ("rewards/margins", "rewards/accuracies") if name in result.trained.metrics]
    widths = {name: max(20, len(name) + 2) for name in more}
    heading += "".join(f"{name:>{width}}" for name, width in widths.items())
    lines = [heading + f"  exact match (of {result.answered:,})" * bool(result.answered)]
    for name, scores in (("base model", result.base), (f"step {result.step}", result.trained)):
        matched = "" if scores.exact_match is None else f"{scores.exact_match:>13.1%}"
        others = "".join(f"{scores.metrics[key]:>{width}.4f}" for key, width in widths.items())
        lines.append(f"{name:<20}{scores.loss:>10.4f}{scores.perplexity:>14,.2f}{others}{matched}")
    return "\n".join(lines)
