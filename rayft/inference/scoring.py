"""The loss of the base model and of a snapshot, on one rank of a process group, sharded as in training."""

from dataclasses import dataclass

import torch
from torch.distributed.fsdp import FSDPModule

from rayft.batch import Feed
from rayft.config.sections import Config
from rayft.engine.assembly import Assembly, assemble
from rayft.engine.job import Job
from rayft.engine.passes import Passes
from rayft.engine.ranks import Ranks
from rayft.run.stored.faults import damage_explained
from rayft.run.stored.snapshot import Snapshot
from rayft.run.stored.trained import trained_weights
from rayft.models.skeleton import build_skeleton


@dataclass(frozen=True)
class Losses:
    base: float
    trained: float


def score(config: Config, snapshot: Snapshot, feed: Feed, longest: int, ranks_on_node: int) -> Losses:
    """The model is loaded once: before its first step it is the base model."""
    ranks = Ranks()
    job = Job(
        config=config,
        run_uri=snapshot.uri,
        steps_per_epoch=1,
        longest=longest,
        has_eval=True,
        resume_step=0,
        attempt="eval",
        node_sizes=(ranks_on_node,),
    )
    assembly = assemble(job, ranks)[0]
    passes = Passes(assembly, ranks)
    base = passes.evaluate(feed.eval_shares(), lambda: None)
    _take(assembly, config, snapshot)
    return Losses(base, passes.evaluate(feed.eval_shares(), lambda: None))


@torch.no_grad()
def _take(assembly: Assembly, config: Config, snapshot: Snapshot) -> None:
    # Both backends keep some weights gathered after a forward pass, and would go on using those.
    for module in assembly.model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
    assembly.backend.recover()
    shapes = {name: assembly.shapes[name] for name in assembly.trained}
    with damage_explained(), trained_weights(snapshot, build_skeleton(config), shapes) as trained:
        for name, part in assembly.trained.items():
            part.value.copy_(trained.read(name, part.start, part.stop))
    assembly.backend.filled(snapshot.step)
