"""What a run will do and need, worked out from the model's config and the data. No weights are loaded."""

import contextlib
import dataclasses
import functools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass

import torch

from rayft.config.sections import Config, LoraConfig, total_steps
from rayft.engine.keeping import why_not_kept
from rayft.engine.teacher import teacher_skeleton
from rayft.errors import ConfigError, InputError, ModelError
from rayft.memory.choice import workers_for_an_example
from rayft.memory.estimate import checkpoint_bytes
from rayft.memory.sizes import ModelSizes, sizes_of
from rayft.models.forward.limits import check_length, check_precision, check_sequence_parallel
from rayft.models.opened import OpenedModel
from rayft.models.precision import suits_fp16
from rayft.models.skeleton import Skeleton, build_skeleton, check_may_begin
from rayft.objectives.choice import (
    check_framing,
    objective_of,
    samples_per_prompt,
    trains_on_samples,
    with_samples,
)
from rayft.plan.data_size import DataSize, assumed_size, data_size
from rayft.plan.hardware import Hardware
from rayft.plan.layouts import Layout, Scenario, remedies
from rayft.run.inputs.functions import checked_loss, checked_rewards
from rayft.run.inputs.resolving import with_defaults
from rayft.run.inputs.teacher import checked_teacher, teacher_config
from rayft.run.inputs.vocabulary import vocabulary_for, with_data_defaults
from rayft.run.record import RunRecord, read_record
from rayft.storage.location import open_folder
from rayft.text import counted

_CHECKPOINT = re.compile(r"(.+)/checkpoints/step-(\d+)")


@dataclass(frozen=True)
class BranchStart:
    step: int = 0
    steps_on_other_data: int = 0
    notice: str | None = None


def _branch_start(config: Config) -> BranchStart:
    """The config's paths are absolute."""
    if not (checkpoint := config.train.branch_from):
        return BranchStart()
    if not (match := _CHECKPOINT.fullmatch(checkpoint)):
        raise ConfigError(
            f"train.branch_from: {checkpoint} is not a checkpoint. Give one inside its run's folder, "
            "such as runs/default/checkpoints/step-000100."
        )
    step, parent = int(match[2]), _parent(match[1])
    notice = f"The steps and tokens are those after step {step:,} of train.branch_from"
    if parent is None:
        return BranchStart(step, step, f"{notice}. That run was not read, and is taken to have other data.")
    if _order(config) != _order(parent.config):
        return BranchStart(step, step, f"{notice}, from the first epoch of this data.")
    return BranchStart(step, parent.resolved.steps_on_other_data, f"{notice}, at its place in the data.")


def _parent(run: str) -> RunRecord | None:
    """An object store is not asked: a plan is often made far from it, without credentials."""
    with contextlib.suppress(OSError, InputError):
        return None if "://" in run else read_record(open_folder(run))
    return None


def _order(config: Config) -> tuple[object, int]:
    return dataclasses.replace(config.data, eval=None), config.train.batch_size


@dataclass(frozen=True)
class RedoneSteps:
    """Which faults send the run back to its last checkpoint."""

    workers: int
    after_lost_worker: bool
    after_lost_node: bool
    reason: str


@dataclass(frozen=True)
class Plan:
    parameters: int
    trainable_parameters: int
    checkpoint_bytes: int
    data: DataSize
    steps: int | None  # a branch's own
    tokens: int | None  # over all steps; without data, at most
    hardware: Hardware
    layouts: list[Layout]  # one, or the two ends of an elastic range
    redone_steps: list[RedoneSteps]  # for each layout
    remedies: list[str]  # for the first layout that does not fit
    notices: list[str]


def make_plan(
    config: Config, hardware: Hardware, counts: Callable[[int], list[int]], read_data: bool
) -> Plan:
    """`counts` gives the numbers of workers to plan for, from how many could share an example."""
    config = with_defaults(config)
    checked_loss(config)
    checked_rewards(config)
    opened = OpenedModel(config.model)
    data, given_length, notices = assumed_size(config, opened.framing), config.data.max_length, []
    if read_data and not (read_data := _has_tokenizer(opened)):
        notices.append(f"The data was not read, because no tokenizer loads from {config.model.name}.")
    if read_data:
        config = with_data_defaults(config, opened, read_weights=False)
        opened = opened if config.model == opened.settings else OpenedModel(config.model)
    skeleton = build_skeleton(opened, config.lora, torch.bfloat16)
    check_may_begin(skeleton, config.model.pretrained)
    check_framing(config, opened.framing.is_causal)
    check_precision(skeleton.model, config.model.precision)
    notices = skeleton.notices + notices
    if read_data:
        checked_teacher(config, opened)
        data = data_size(config, vocabulary_for(opened), given_length)
    if data.has_images:
        skeleton = build_skeleton(opened, config.lora, torch.bfloat16, with_tower=True)
    sequence = data.longest // objective_of(config).most_sequences
    if data.basis == "counted":
        check_length(skeleton.model, min(sequence, config.data.max_length or sequence))

    check_sequence_parallel(skeleton.model, sequence, config.parallel.sequence, bool(skeleton.tower))
    teacher = teacher_skeleton(
        taught_by := teacher_config(config), torch.bfloat16, with_tower=data.has_images
    )
    models = [opened, OpenedModel(taught_by.model)] if taught_by else [opened]
    sizes, fp16 = sizes_of(skeleton, sequence, teacher), all(suits_fp16(one.architecture) for one in models)
    worker_counts = counts(workers_for_an_example(data.longest) if sizes.can_split else 1)
    scenarios = [
        Scenario(config, sizes, hardware, workers, data.longest, fp16, data.basis == "assumed")
        for workers in worker_counts
    ]
    first = scenarios[0].layout()
    too_large = next((scenario for scenario in scenarios if not scenario.layout().fits), None)
    if not hardware.on_cpu and worker_counts[-1] > hardware.count:
        notices.append(f"parallel.workers asks for {worker_counts[-1]} GPUs, and there are {hardware.count}.")
    if idle := max(0, worker_counts[0] - config.train.batch_size * first.sequence):
        notices.append(
            f"A step has {config.train.batch_size} examples, so {counted(idle, 'worker')} would get none."
        )
    if config.parallel.sequence not in ("auto", first.sequence):
        notices.append(
            f"parallel.sequence does not divide {first.workers} workers, so it is set to {first.sequence}."
        )
    start = _branch_start(config)
    steps, tokens = _steps_and_tokens(config, data, start)
    if start.notice:
        none_left = " None are left, so raise train.epochs or train.max_steps."
        notices.append(start.notice + none_left * (steps == 0))
    if trains_on_samples(config):
        notices.append(
            f"A step samples {samples_per_prompt(config)} answers to each of {config.train.batch_size} "
            "prompts. Its tokens are counted as if each reached sampling.max_tokens."
        )
    lighter = functools.partial(_lighter, config, opened, teacher, data.has_images)
    return Plan(
        parameters=sizes.whole.total + sizes.tower_weights.total + _lost_to_packing(skeleton),
        trainable_parameters=sizes.whole.trained + sizes.tower_weights.trained,
        checkpoint_bytes=checkpoint_bytes(sizes),
        data=data,
        steps=steps,
        tokens=tokens,
        hardware=hardware,
        layouts=[scenario.layout() for scenario in scenarios],
        redone_steps=[_redone_steps(skeleton, hardware, workers) for workers in worker_counts],
        remedies=remedies(too_large, opened.framing, lighter) if too_large else [],
        notices=notices,
    )


def _redone_steps(skeleton: Skeleton, hardware: Hardware, workers: int) -> RedoneSteps:
    if reason := why_not_kept(skeleton, workers):
        return RedoneSteps(workers, True, True, reason)
    on_one_node = hardware.count == 1 if hardware.on_cpu else workers <= hardware.per_node
    where = "both on the same node" if on_one_node else "on different nodes"
    return RedoneSteps(workers, False, on_one_node, f"two workers keep the last step in memory, {where}")


def _has_tokenizer(opened: OpenedModel) -> bool:
    try:
        return opened.tokenizer is not None
    except ModelError:
        return False


def _lost_to_packing(skeleton: Skeleton) -> int:
    """A quantized layer holds fewer elements than the weights that it stands for."""
    return sum(
        math.prod(layer.dense_shape) - (layer.codes.nbytes + layer.scales.nbytes) // 2
        for layer in skeleton.quantized.values()
    )


def _steps_and_tokens(config: Config, data: DataSize, start: BranchStart) -> tuple[int | None, int | None]:
    batch_size, examples, tokens = config.train.batch_size, data.examples, data.tokens
    if examples is None or tokens is None:
        steps = config.train.max_steps and max(0, config.train.max_steps - start.step)
        return steps, steps and steps * batch_size * samples_per_prompt(config) * data.longest
    if trains_on_samples(config):
        tokens = samples_per_prompt(config) * examples * with_samples(config, round(tokens / examples))
    per_epoch = -(-examples // batch_size)

    def tokens_until(step: int) -> int:
        epochs, more_steps = divmod(step - start.steps_on_other_data, per_epoch)
        return epochs * tokens + more_steps * batch_size * tokens // examples

    last = max(start.step, total_steps(config, per_epoch, start.steps_on_other_data))
    return last - start.step, tokens_until(last) - tokens_until(start.step)


def _lighter(
    config: Config, opened: OpenedModel, teacher: Skeleton | None, with_tower: bool
) -> dict[str, ModelSizes]:
    """Ways of tuning that need less memory, by their overrides."""
    lora, ways = config.lora or LoraConfig(), {}
    if config.lora is None:
        ways["lora.r=16"] = lora
    if trains_on_samples(config) and not lora.quantize_base:  # more workers do not make room for sampling
        ways[" ".join([*ways, "lora.quantize_base=nf4"])] = dataclasses.replace(lora, quantize_base="nf4")
    built = {
        text: build_skeleton(opened, one, torch.bfloat16, with_tower=with_tower)
        for text, one in ways.items()
        if config.model.pretrained
    }
    return {text: sizes_of(skeleton, teacher=teacher) for text, skeleton in built.items()}
