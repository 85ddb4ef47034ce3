"""`rayft plan`."""

import dataclasses
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rayft.cli.conventions import ConfigArguments, JsonFlag, errors_as_exit_codes
from rayft.errors import ConfigError
from rayft.text import aligned, counted, printable, shown_size

if TYPE_CHECKING:
    from rayft.plan.layouts import Layout
    from rayft.plan.planning import Plan, RedoneSteps

_JSON_VERSION = 1
_PARTS = ("weights", "optimizer", "gradients", "activations", "buffers", "total")


def command(
    arguments: ConfigArguments = None,
    as_json: JsonFlag = False,
    cluster: Annotated[
        str | None, typer.Option(metavar="GPUS", help='Plan for these GPUs, such as "16 H100" or "4 96GB".')
    ] = None,
    no_data: Annotated[
        bool,
        typer.Option("--no-data", help="Read no data; take each example as data.max_length long, or 2,048."),
    ] = False,
) -> None:
    """Show a run's steps, tokens and memory, without loading weights.

    Example: rayft plan config.yaml --cluster "16 H100"
    """
    with errors_as_exit_codes():
        plan = _plan(arguments or [], cluster, no_data)
    print(json.dumps(_as_json(plan), indent=2) if as_json else printable("\n".join(_lines(plan))))


def _plan(arguments: list[str], cluster: str | None, no_data: bool) -> "Plan":
    from rayft.config.loading import UNSET, partial_config
    from rayft.launch.policy.sizing import worker_range
    from rayft.packages import check_this_machine
    from rayft.plan.hardware import at_hand, named_cluster

    config = partial_config(arguments)
    if config.model.name == UNSET:
        raise ConfigError("model.name is not set. Give it in the config file, or as model.name=...")
    check_this_machine("fsdp")  # a plan never imports DeepSpeed
    hardware = at_hand() if cluster is None else named_cluster(cluster)

    from rayft.plan.planning import make_plan
    from rayft.run.inputs.resolving import with_absolute_paths

    def counts(for_an_example: int) -> list[int]:
        wanted = worker_range(config, for_an_example)
        is_auto = config.parallel.workers == "auto"
        present = max(wanted.least, wanted.rounded_down(min(hardware.count, wanted.most)))
        return [present] if is_auto else sorted({wanted.least, wanted.most})

    read_data = not no_data and config.data.train != UNSET
    return make_plan(with_absolute_paths(config), hardware, counts, read_data)


def _as_json(plan: "Plan") -> dict[str, Any]:
    values = dataclasses.asdict(plan)
    values["hardware"] = {"device": plan.hardware.device, "count": plan.hardware.count}
    for shown, layout in zip(values["layouts"], plan.layouts, strict=True):
        shown["memory_bytes"] = shown.pop("memory") | {"total": layout.memory.total}
    return {"version": _JSON_VERSION, **values}


def _lines(plan: "Plan") -> Iterator[str]:
    shorter = [remedy for remedy in plan.remedies if all(one.startswith("data.") for one in remedy.split())]
    if shorter and plan.data.basis != "assumed":
        yield (
            f"The longest example, of {plan.data.longest:,} tokens, does not fit. {shorter[0]} keeps "
            "examples short enough, and other remedies follow below.\n"
        )
    yield aligned(list(_summary(plan)))
    layouts = plan.layouts
    yield f"\nFor each worker, on {plan.hardware.count} x {plan.hardware.device}:"
    yield aligned(
        [
            ["workers", *(str(layout.workers) for layout in layouts)],
            ["precision", *(layout.precision for layout in layouts)],
            ["micro-batch tokens", *(f"{layout.micro_batch_tokens:,}" for layout in layouts)],
            ["recomputed blocks", *(str(layout.recomputed_blocks) for layout in layouts)],
            ["reshard", *("yes" if layout.reshard else "no" for layout in layouts)],
            *_for_long_examples(layouts),
            *([part, *(shown_size(getattr(layout.memory, part)) for layout in layouts)] for part in _PARTS),
            ["extra host memory", *(shown_size(layout.memory.host) for layout in layouts)],
            *_for_sampling(layouts),
            ["available", *(shown_size(layout.available_bytes) for layout in layouts)],
            [
                "fits",
                *(
                    "yes" if layout.fits else "NO" if layout.fits_the_host else "NO (host)"
                    for layout in layouts
                ),
            ],
        ]
    )
    yield "\nAfter a fault:"
    yield from map(_after_a_fault, plan.redone_steps)
    if workers := [layout.workers for layout in layouts if not layout.fits]:
        advice = "It would with any one of these:" if plan.remedies else "No setting makes it fit there."
        yield f"\nThe run does not fit on {workers[0]} x {plan.hardware.device}. {advice}"
        yield from (f"  {remedy}" for remedy in plan.remedies)
        if plan.hardware.on_cpu:
            yield 'To plan for GPUs, name them: --cluster "16 H100"'
    yield from (f"\n{notice}" for notice in plan.notices)


def _after_a_fault(redone: "RedoneSteps") -> str:
    if redone.after_lost_worker:
        cost = "the steps since the last checkpoint are redone"
    else:
        cost = "no step is redone" + " unless the node is lost" * redone.after_lost_node
    return f"  With {counted(redone.workers, 'worker')}, {cost}: {redone.reason}."


def _for_long_examples(layouts: list["Layout"]) -> Iterator[list[str]]:
    if any(layout.sequence > 1 for layout in layouts):
        yield ["sequence-parallel degree", *(str(layout.sequence) for layout in layouts)]
        yield [
            "its traffic a micro-batch",
            *(shown_size(layout.sequence_traffic_bytes) for layout in layouts),
        ]
    if any(layout.mlp_in_tiles for layout in layouts):
        yield ["MLP in tiles", *("yes" if layout.mlp_in_tiles else "no" for layout in layouts)]
    if any(layout.offloaded_blocks for layout in layouts):
        yield ["offloaded block inputs", *(str(layout.offloaded_blocks) for layout in layouts)]


def _for_sampling(layouts: list["Layout"]) -> Iterator[list[str]]:
    if any(layout.sampling_bytes for layout in layouts):
        yield ["total while sampling", *(shown_size(layout.sampling_bytes) for layout in layouts)]
        caches = (f"{one.cache_tokens:,}" if one.cache_tokens else "none (sharded, slow)" for one in layouts)
        yield ["sampler's cache tokens", *caches]


def _summary(plan: "Plan") -> Iterator[tuple[str, str]]:
    data, trained = plan.data, plan.trainable_parameters
    about = "about " if data.basis == "sampled" else ""
    yield (
        "parameters",
        f"{plan.parameters:,}, of which {trained:,} trainable ({trained / plan.parameters:.2%})",
    )
    yield "checkpoint", shown_size(plan.checkpoint_bytes)
    if data.basis == "assumed":
        yield "data", f"not read; every example taken as {data.longest:,} tokens"
    else:
        source = (
            f"from the first rows; the longest taken as {data.longest:,}"
            if about
            else f"the longest has {data.longest:,}"
        )
        yield "data", f"{about}{data.examples:,} examples, {data.tokens:,} tokens ({source})"
    if plan.steps is not None:
        yield "steps", f"{about}{plan.steps:,}"
        yield "tokens", f"{'at most ' if data.basis == 'assumed' else about}{plan.tokens:,}"
