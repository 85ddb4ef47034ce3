"""From a job to a learner: a sharded model that holds its weights, and the plan by which it runs."""

import dataclasses
import math
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import nn

from rayft.config.sections import OptimizerConfig
from rayft.engine import device as hardware
from rayft.engine.ahead import skeleton_for
from rayft.engine.job import Heartbeat, Job, Planned
from rayft.engine.learner import Learner
from rayft.engine.planning import MemoryPlanner
from rayft.engine.ranks import Ranks
from rayft.engine.startup_check.kept import KeptCheck
from rayft.engine.startup_check.kernels import StartupCheck, checked_plan
from rayft.engine.startup_check.trials import Subject
from rayft.engine.teacher import Teacher, teacher_skeleton
from rayft.engine.tower_backend import WithTrainedTower, add_frozen_tower
from rayft.engine.weight_cache import cached
from rayft.errors import ModelError
from rayft.execution import ExecutionPlan
from rayft.memory.choice import longest_example
from rayft.memory.sizes import sizes_of
from rayft.models.forward.fused import fp8
from rayft.models.forward.wrapper import ModelWrapper
from rayft.models.initial_weights import InitialWeights
from rayft.models.lora import trained_embeddings
from rayft.models.names import plain_name
from rayft.models.opened import OpenedModel
from rayft.models.precision import DTYPES, always_in_fp32, resolved_precision, suits_fp16
from rayft.models.skeleton import Skeleton
from rayft.objectives.choice import (
    keeps_start,
    objective_of,
    samples_answers,
    training_temperature,
    trains_on_samples,
)
from rayft.sharding.backend import Placement
from rayft.sharding.flat import FlatBackend
from rayft.sharding.optimizer import ParamGroup
from rayft.storage.tensors import WeightSource

_LORA_B = re.compile(r"\.lora_(embedding_)?B\b")
_NORM_OR_BIAS = re.compile(r"(norm|bias)[^.]*(\.weight)?$", re.IGNORECASE)  # some have two dimensions


def load(
    job: Job,
    ranks: Ranks,
    heartbeat: Heartbeat | None = None,
    tell: Callable[[Planned], None] = lambda _: None,
) -> tuple[Learner, list[str]]:
    """The learner at the job's `resume_step`, and a notice for each way in which it runs slower."""
    config, parallel, device = job.config, job.config.parallel, hardware.current_device()
    opened = OpenedModel(config.model)
    start = ExecutionPlan(
        strategy=parallel.strategy,
        precision=_precision(job, ranks, opened, device),
        shard_count=math.gcd(*job.node_sizes) if parallel.hybrid else ranks.count,
        offload=parallel.offload,
    )
    hardware.before_loading(device)

    skeleton = skeleton_for(config, job.weight_cache, opened, DTYPES[start.precision], job.has_images)
    initial = InitialWeights(config, skeleton, device)
    initial.load_buffers()
    teacher = teacher_skeleton(
        job.teacher.config if job.teacher else None,
        DTYPES[start.precision],
        with_files=True,
        with_tower=job.has_images,
    )
    sizes = sizes_of(skeleton, job.longest, teacher)
    longest = longest_example(config, opened.framing, job.longest)
    planner = MemoryPlanner(job, start, sizes, longest, device, ranks, tell)

    # A reference and a sampler have no dropout, so the policy's would pass for learning.
    is_compared = objective_of(config).uses_reference or trains_on_samples(config)
    own_dropout = config.model.own_dropout and not is_compared
    if tower := skeleton.tower:
        tower.take_out()
    model, reshard = (
        ModelWrapper(skeleton.model, skeleton.blocks, own_dropout, tower),
        planner.expected.reshard,
    )
    placement = Placement(
        device, DTYPES[start.precision], ranks.rank, ranks.count, start.shard_count, start.offload, reshard
    )
    backend = _backend_class(parallel.strategy, is_flat=not reshard and sizes.suits_flat_buffers)(
        model, skeleton.blocks, placement, config.optimizer, parameter_groups(model, config.optimizer)
    )
    if tower and tower.is_trained:
        groups = _groups(tower.module, set(), config.optimizer)
        backend = WithTrainedTower(backend, tower, placement, ranks, config.optimizer, groups)
    elif tower:
        add_frozen_tower(backend, tower, placement)
    learner = Learner(job, skeleton, model, backend, placement, ranks, heartbeat or Heartbeat())
    source = cached(initial, config.model, job.weight_cache, max(job.node_sizes))
    _fill(learner, source, job.resume_step)
    for name, part in learner.trained.items() if keeps_start(config) else ():
        learner.start[name] = source.read(name, part.start, part.stop).to("cpu", torch.float32, copy=True)

    start = dataclasses.replace(start, reshard=reshard)
    kept = KeptCheck(
        job, learner, dataclasses.replace(start, recomputed_blocks=planner.expected.recomputed_blocks)
    )
    plan, notices, learner.checked = checked_plan(job, learner, opened, start, planner, kept.earlier)
    kept.keep(learner.checked)
    if teacher:
        learner.teacher = Teacher(job, teacher, placement, ranks, heartbeat or Heartbeat())
        notices += _check_teacher(job, learner.teacher, teacher, learner, plan)
    model.eval()  # a new model is in training mode throughout, its own dropout included
    learner.follow(plan, in_lanes=sizes.suits_lanes)
    model.temperature = training_temperature(config)
    samples = samples_answers(config) or job.prompts  # which reads the frozen weights as they are stored
    if plan.fp8_products and plan.strategy == "fsdp" and placement.holds_frozen_whole and not samples:
        for weight in fp8.hold_frozen(skeleton.blocks):
            del backend.frozen[weight]
    hardware.after_loading(device)
    precise = always_in_fp32(skeleton.model) if plan.precision != "fp32" else []
    if precise and not job.resume_step:
        notices.append(
            f"Transformers keeps weights such as {precise[0]} in fp32, and this run computes with them "
            "rounded. Exports keep them in fp32."
        )
    return learner, notices


def _fill(learner: Learner, source: WeightSource, step: int) -> None:
    """Reads the weights, while one thread waits for the checkpoint and another for the devices to connect."""
    backend, names = learner.backend, learner.skeleton.parameter_names()
    with ThreadPoolExecutor(2, "loading") as threads:
        waits = [threads.submit(learner.read_checkpoint, step)] if step else []
        if learner.ranks.count > 1:
            waits.append(hardware.connect(learner.placement.device, threads))
        for parameter, part in (backend.frozen if step else backend.frozen | backend.trained).items():
            part.value.copy_(source.read(names[parameter][0], part.start, part.stop))
        for wait in waits:
            wait.result()
    backend.filled(step)


def _check_teacher(
    job: Job, teacher: Teacher, skeleton: Skeleton, student: Learner, plan: ExecutionPlan
) -> list[str]:
    """Has it run with its own blocks, on the student's micro-batches, in the fastest way that passes."""
    assert job.teacher is not None
    opened, tokens = OpenedModel(job.teacher.config.model), plan.micro_batch_tokens * plan.sequence
    subject = Subject(
        opened, teacher.model, skeleton.blocks, teacher.backend, student.placement, student.ranks, {}
    )
    own = ExecutionPlan(micro_batch_tokens=tokens, flash_3=plan.flash_3)
    check = StartupCheck(subject, own, job.longest)
    kernels, notices = check.by_losses()
    if skeleton.tower:
        kernels = check.for_images(skeleton.tower, kernels, notices)
    if not kernels.fused_head:
        raise ModelError(
            "objective.teacher: its output head is not a plain linear layer. If it is an adapter, merge it "
            "with rayft export --merge. Otherwise choose another teacher."
        )
    teacher.follow(kernels)
    return [f"The teacher: {notice}" for notice in notices]


def _precision(job: Job, ranks: Ranks, opened: OpenedModel, device: torch.device) -> str:
    models = [opened, OpenedModel(job.teacher.config.model)] if job.teacher else [opened]
    may_take_fp16 = hardware.has_fast_fp16(device) and all(suits_fp16(one.architecture) for one in models)
    bf16, fp16 = ranks.gather(hardware.has_fast_bf16(device), may_take_fp16).all(dim=1).tolist()
    return resolved_precision(job.config.model.precision, bf16, fp16)


def _backend_class(strategy: str, is_flat: bool) -> type:
    if is_flat:
        return FlatBackend
    if strategy == "zero3":
        from rayft.sharding.zero3 import Zero3Backend

        return Zero3Backend
    from rayft.sharding.fsdp import FsdpBackend

    return FsdpBackend


def parameter_groups(wrapper: Any, settings: OptimizerConfig) -> dict[str, ParamGroup]:
    """Each parameter's rate and decay, by name since a backend may replace the parameters."""
    return _groups(wrapper, trained_embeddings(wrapper.model), settings)


def _groups(
    model: nn.Module, embeddings: set[nn.Parameter], settings: OptimizerConfig
) -> dict[str, ParamGroup]:
    groups = {}
    for name, weight in model.named_parameters():
        factor = settings.lora_b_lr_factor if _LORA_B.search(name) else 1.0
        is_matrix = weight.ndim > 1 and not _NORM_OR_BIAS.search(plain_name(name))
        groups[name] = ParamGroup(
            settings.embedding_lr_factor if weight in embeddings else factor,
            settings.weight_decay if is_matrix or settings.decay_norms_and_biases else 0.0,
        )
    return groups
