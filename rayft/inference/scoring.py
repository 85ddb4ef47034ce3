"""The loss of the base model and of a snapshot, on one rank of a process group, sharded as in training."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from rayft.batch import Feed
from rayft.config.sections import Config
from rayft.engine.assembly import Assembly, assemble, let_go_of_weights
from rayft.engine.job import Job
from rayft.engine.ranks import Ranks
from rayft.engine.step.passes import Passes
from rayft.engine.step.reference import Reference
from rayft.models.opened import OpenedModel
from rayft.models.skeleton import Skeleton, build_skeleton
from rayft.run.stored.snapshot import Snapshot
from rayft.run.stored.trained import trained_weights
from rayft.storage.faults import damage_explained


@dataclass(frozen=True)
class Losses:
    """Each has `loss`, and the objective's other metrics."""

    base: dict[str, float]
    trained: dict[str, float]


def score(
    config: Config,
    snapshot: Snapshot,
    feed: Feed,
    longest: int,
    edition: int,
    node_sizes: tuple[int, ...],
    advance: Callable[[], None],
) -> Losses:
    """The model is loaded once: before its first step it is the base model."""
    ranks = Ranks()
    job = Job(
        config=config,
        run_uri=snapshot.uri,
        steps_per_epoch=1,
        longest=longest,
        has_eval=True,
        resume_step=0,
        group_id="eval",
        node_sizes=node_sizes,
        edition=edition,
    )
    opened = OpenedModel(config.model, edition)
    assembly = assemble(job, ranks, opened=opened)[0]
    passes = Passes(assembly, ranks, reference := Reference())
    for share in feed.eval_shares() if assembly.objective.uses_reference else ():
        passes.add_to_reference(share, advance)
    reference.share(ranks, 0)
    base = passes.evaluate(feed.eval_shares(), advance)
    _take(assembly, build_skeleton(opened, config.lora, with_files=True), snapshot)
    return Losses(base, passes.evaluate(feed.eval_shares(), advance))


@torch.no_grad()
def _take(assembly: Assembly, skeleton: Skeleton, snapshot: Snapshot) -> None:
    let_go_of_weights(assembly)
    with damage_explained(), trained_weights(snapshot, skeleton) as trained:
        for name, part in assembly.trained.items():
            part.value.copy_(trained.read(name, part.start, part.stop))
    assembly.backend.filled(snapshot.step)
