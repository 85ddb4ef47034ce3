"""`rayft data preview` and `rayft data prepare`."""

import contextlib
import functools
import json
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from rayft.cli.conventions import ConfigArguments, errors_as_exit_codes, print_notice
from rayft.config.sections import Config
from rayft.errors import ConfigError
from rayft.text import printable

if TYPE_CHECKING:
    from rayft.batch import Sequence
    from rayft.data.encoding.recipe import Vocabulary
    from rayft.data.preparing.preview import Previewed

_SHOWN_ROWS = 3

app = typer.Typer(
    help="See the data as the model will, or tokenize it ahead of training.",
    no_args_is_help=True,
    rich_markup_mode=None,
)


@app.command()
def preview(
    arguments: ConfigArguments = None,
    rows: Annotated[
        int | None,
        typer.Option(min=1, help="How many examples to show: by default 3, or all with --json or --step."),
    ] = None,
    step: Annotated[
        int | None, typer.Option(min=1, help="Show the examples of this step of the run, with file and line.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print input_ids and labels, a line each.")] = False,
) -> None:
    """Show the first examples with their targets marked, and a summary. Needs no cluster and no weights.

    Example: rayft data preview model.name=HuggingFaceTB/SmolLM2-135M-Instruct data.train=train.jsonl
    """
    with _config(arguments) as config:
        from rayft.data.preparing.preview import SUMMARY_EXAMPLES, training_examples

        examples: Iterable[Previewed]
        if step:
            examples, vocabulary = _examples_of_step(config, step)
        else:
            config, vocabulary = _for_a_new_run(config)
            rows = rows if as_json else rows or _SHOWN_ROWS
            most = rows if as_json else max(rows or 0, SUMMARY_EXAMPLES)
            examples = training_examples(config, vocabulary, print_notice, most, rows)
        if as_json:
            _print_json(examples, rows, with_places=bool(step))
        else:
            _print_text(examples, rows, vocabulary)


@app.command()
def prepare(arguments: ConfigArguments = None) -> None:
    """Tokenize the data on the cluster, into the cache that training reads.

    Example: rayft data prepare config.yaml storage=s3://my-bucket/runs
    """
    with _config(arguments) as config, contextlib.ExitStack() as stack:
        from rayft.data.preparing import prepare as data
        from rayft.tracking.console.terminal import Console

        config, vocabulary = _for_a_new_run(config)
        data.check_sources(config, vocabulary)
        cached = data.is_prepared(config, vocabulary)
        if not cached:
            from rayft.launch.cluster.connection import Connection

            stack.enter_context(Connection(config)).open()
        console = stack.enter_context(contextlib.closing(Console(sys.stderr)))
        progress = functools.partial(console.progress, "Tokenizing")
        prepared = data.prepare(
            config, vocabulary, on_cluster=not cached, notice=console.say, progress=progress
        )
        print(
            f"{'Already prepared' if cached else 'Prepared'} in {printable(config.storage)}/.shards: "
            f"{prepared.train_examples:,} training examples ({prepared.train_tokens:,} tokens) "
            f"and {prepared.eval_examples:,} for evaluation.\n"
            "Next: rayft train, with the same settings."
        )


@contextlib.contextmanager
def _config(arguments: list[str] | None) -> Iterator[Config]:
    from rayft.config.loading import config_from_arguments
    from rayft.tracking.console.quiet import quiet_libraries

    with errors_as_exit_codes(), quiet_libraries():
        yield config_from_arguments(arguments or [], None)


def _for_a_new_run(config: Config) -> tuple[Config, "Vocabulary"]:
    from rayft.models.opened import OpenedModel
    from rayft.run.inputs.resolving import with_absolute_paths, with_defaults
    from rayft.run.inputs.vocabulary import vocabulary_for, with_data_defaults

    config = with_defaults(with_absolute_paths(config))
    opened = OpenedModel(config.model)
    config = with_data_defaults(config, opened, read_weights=False)
    return config, vocabulary_for(opened if config.model == opened.settings else OpenedModel(config.model))


def _examples_of_step(config: Config, step: int) -> tuple[list["Previewed"], "Vocabulary"]:
    """The run is opened as training opens it, but its folder is only read."""
    from rayft.data.feeding.feed import LocalFeed, source_rows
    from rayft.data.preparing.preview import Previewed
    from rayft.run.inputs.vocabulary import vocabulary_for
    from rayft.run.live.opening import Opening
    from rayft.tracking.console.terminal import Console

    opening = Opening(config)
    if data := opening.examples.as_begun():
        print_notice(
            "These are the run's own examples. Their lines are those of the files that it began with."
        )
    else:
        with contextlib.closing(Console(sys.stderr)) as console:
            data = opening.prepare_data(console)
    record, _ = opening.record(data, {})
    config, before = record.config, record.resolved.steps_on_other_data
    if step > record.total_steps:
        raise ConfigError(f"--step is {step}, but the run ends at step {record.total_steps}.")
    if step <= before:
        raise ConfigError(
            f"--step is {step}, but this run's data begins at step {before + 1}. For earlier steps, preview "
            f"the config.yaml of the run that holds {config.train.branch_from}."
        )
    (batch,) = LocalFeed(data, config, 0, 1).train_batches(step - before, step - before)
    rows = zip(batch.examples, source_rows(data, config, step - before), strict=True)
    return [Previewed.of(*row, data.framing) for row in rows], vocabulary_for(opening.model)


def _print_json(examples: Iterable["Previewed"], rows: int | None, *, with_places: bool) -> None:
    from rayft.data.preparing.preview import named_sequences

    def as_lists(one: "Sequence") -> dict[str, list[int]]:
        return {"input_ids": one.input_ids.tolist(), "labels": one.labels.tolist()}

    for index, row in enumerate(examples):
        if rows is None or index < rows:
            sides = {name: as_lists(side) for name, side in named_sequences(row.example).items()}
            place = {"source": row.place} if with_places else {}
            images = (
                {"images": [one.digest for one in row.example[0].images]} if row.example[0].images else {}
            )
            print(json.dumps({**sides.get("", sides), **images, **place}))


def _print_text(examples: Iterable["Previewed"], rows: int | None, vocabulary: "Vocabulary") -> None:
    from rich.console import Console
    from rich.text import Text

    from rayft.data.preparing.preview import described, named_sequences, stretches, summary

    console = Console(soft_wrap=True, highlight=False)
    coloured = console.color_system is not None and not console.no_color
    lengths, targets = [], 0
    for row in examples:
        lengths.append(row.tokens)
        targets += row.targets
        if rows is None or len(lengths) <= rows:
            text = Text()
            text.append(f"{printable(row.place)} (tokens: {row.tokens:,}, targets: {row.targets:,})", "bold")
            for number, image in enumerate(row.example[0].images, 1):
                assert vocabulary.processor
                text.append(f"\nimage {number}: {described(image, vocabulary.processor)}", "bold")
            for name, side in named_sequences(row.example).items():
                text.append(f"\n{name}:\n" if name else "\n", "bold")
                for piece, learned in stretches(side, vocabulary):
                    marked = f"[[{piece}]]" if learned and not coloured else piece
                    text.append(printable(marked), "bold green" if learned else "dim")
            console.print(text, end="\n\n")
    print(f"Targets are {'green' if coloured else 'inside [[ ]]'}.\n{summary(lengths, targets)}")
