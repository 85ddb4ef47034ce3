"""From a job to a sharded model that holds its weights and is ready to step."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from rayft.checkpoint.manifest import Progress
from rayft.checkpoint.shards import CheckpointReader
from rayft.checkpoint.store import CheckpointStore
from rayft.engine.allocator import reuse_freed_memory
from rayft.engine.device import current_device, free_memory_bytes, has_fast_bf16
from rayft.engine.job import Job, Planned, Ready
from rayft.engine.probe import Probe
from rayft.engine.ranks import Ranks
from rayft.engine.weight_cache import cached
from rayft.errors import ModelError
from rayft.memory.budget import Budget, choose_budget, longest_example
from rayft.memory.sizes import sizes_of
from rayft.models.forward.wrapper import ModelWrapper
from rayft.models.names import parameter_names
from rayft.models.opened import OpenedModel
from rayft.models.precision import DTYPES, resolved_precision
from rayft.models.skeleton import Skeleton, build_skeleton
from rayft.models.weights.end_tokens import untrained_end_notices
from rayft.models.weights.initial import InitialWeights
from rayft.sharding.backend import Backend, Placement, Slice
from rayft.storage.location import open_folder


@dataclass(frozen=True)
class Assembly:
    model: ModelWrapper
    backend: Backend
    placement: Placement
    budget: Budget
    trained: dict[str, Slice]
    skeleton: Skeleton
    allows_lanes: bool


def assemble(
    job: Job,
    ranks: Ranks,
    tell: Callable[[Planned], None] = lambda _: None,
    opened: OpenedModel | None = None,
) -> tuple[Assembly, Progress, Ready]:
    config, device = job.config, current_device()
    precision = resolved_precision(config.model.precision, ranks.all(has_fast_bf16(device)))
    shard_count = math.gcd(*job.node_sizes) if config.parallel.hybrid else ranks.count
    placement = Placement(
        device, DTYPES[precision], ranks.rank, ranks.count, shard_count, config.parallel.offload
    )

    opened = opened or OpenedModel(config.model, job.edition)
    skeleton = build_skeleton(opened, config.lora, placement.dtype, with_files=True)
    initial = InitialWeights(config, skeleton, device)
    initial.load_buffers()
    free_bytes = int(ranks.gather(free_memory_bytes(device, max(job.node_sizes))).min())
    sizes, longest = sizes_of(skeleton), longest_example(config.data, opened.framing, job.longest)
    budget, can_back_off = choose_budget(
        config.parallel,
        sizes,
        placement,
        longest,
        free_bytes,
        job.memory_backoffs,
        math.ceil(config.train.batch_size / ranks.count) * longest,
    )
    tell(Planned(budget.micro_batch_tokens, budget.recomputed_blocks, can_back_off))
    placement = dataclasses.replace(placement, reshard=budget.reshard)

    model = ModelWrapper(skeleton.model, skeleton.blocks, budget.recomputed_blocks)
    backend = _backend_class(config.parallel.strategy)(model, skeleton.blocks, placement, config.optimizer)
    names = parameter_names(skeleton.model)
    trained = {names[parameter][0]: part for parameter, part in backend.trained.items()}
    progress = _restore(job, skeleton, trained) if job.resume_step else Progress()
    source = cached(initial, job.weight_cache, max(job.node_sizes))
    for parameter, part in (backend.frozen if job.resume_step else backend.frozen | backend.trained).items():
        part.value.copy_(source.read(names[parameter][0], part.start, part.stop))
    backend.filled(progress.step)

    path, notices = Probe(model, backend, placement, ranks, job.longest).choose(skeleton.blocks)
    if precision == "fp8" and not path.fused:
        raise ModelError(f"model.precision=fp8 needs rayft's own blocks. {' '.join(notices)} Use bf16.")
    model.take(dataclasses.replace(path, fp8=precision == "fp8"))
    if ranks.rank == 0 and not job.resume_step:
        notices += untrained_end_notices(opened, skeleton, job.end_ids)
    if device.type == "cpu":
        reuse_freed_memory()
    ready = Ready(
        precision=precision,
        path=str(path),
        micro_batch_tokens=budget.micro_batch_tokens,
        activation_checkpointing=budget.recomputed_blocks > 0,
        notices=notices,
        recomputed_blocks=budget.recomputed_blocks,
        reshard=budget.reshard,
        fused_blocks=path.fused,
    )
    lanes = device.type == "cpu" and backend.gathers_at_once and sizes.suits_lanes
    lanes = lanes and path.fused and path.head is not None
    return Assembly(model, backend, placement, budget, trained, skeleton, lanes), progress, ready


def _backend_class(strategy: str) -> type:
    if strategy == "zero3":
        from rayft.sharding.zero3 import Zero3Backend

        return Zero3Backend
    from rayft.sharding.fsdp import FsdpBackend

    return FsdpBackend


@torch.no_grad()
def _restore(job: Job, skeleton: Skeleton, trained: dict[str, Slice]) -> Progress:
    store = CheckpointStore(open_folder(job.run_uri))
    manifest = store.checked(job.resume_step)
    saved = {(name, parameter.shape) for name, parameter in manifest.parameters.items()}
    if different := saved ^ {(name, skeleton.shapes[name]) for name in trained}:
        raise ModelError(
            f"{store.folder(job.resume_step)} and the model disagree about {min(different)[0]}. "
            "Use the package versions in the run's config.yaml, or start a run under another name."
        )
    with CheckpointReader(store.folder(job.resume_step), manifest) as reader:
        reader.fill(
            (name, kind, part.start, tensor)
            for name, part in trained.items()
            for kind, tensor in part.tensors.items()
        )
    return manifest.progress
