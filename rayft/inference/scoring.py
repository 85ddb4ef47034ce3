"""The scores of the base model and of a snapshot, on one rank of a process group, sharded as in training."""

from dataclasses import dataclass
from typing import Any

import torch

from rayft.batch import Feed
from rayft.engine.evaluation import evaluate
from rayft.engine.job import Heartbeat, Job, Reporter
from rayft.engine.loading import load
from rayft.engine.ranks import Ranks
from rayft.engine.reference import ReferenceLogprobs
from rayft.errors import damage_explained
from rayft.models.opened import OpenedModel
from rayft.models.skeleton import build_skeleton
from rayft.run.snapshot import Snapshot, trained_weights


@dataclass(frozen=True)
class BeforeAndAfter:
    """Each has an evaluation's metrics, without `eval_` before their names."""

    base: dict[str, Any]
    trained: dict[str, Any]


def score(job: Job, snapshot: Snapshot, feed: Feed, reporter: Reporter | None = None) -> BeforeAndAfter:
    """The job begins at step 0, so the model is loaded once: until it takes the snapshot, it is the base."""
    learner, _ = load(job, Ranks(), heartbeat := Heartbeat(reporter))
    if learner.objective.uses_reference and not learner.objective.uses_rewards:
        learner.reference = ReferenceLogprobs(by_target=bool(job.loss))
        for batch in feed.eval_batches():
            learner.add_to_reference(batch)
        learner.reference.share(learner.ranks, 0)
    base = evaluate(job, learner, feed, heartbeat)
    skeleton = build_skeleton(OpenedModel(job.config.model), job.config.lora, with_files=True)
    with (
        learner.overwriting(),
        torch.no_grad(),
        damage_explained(),
        trained_weights(snapshot, skeleton) as trained,
    ):
        for name, part in learner.trained.items():
            part.value.copy_(trained.read(name, part.start, part.stop))
    return BeforeAndAfter(base, evaluate(job, learner, feed, heartbeat))
