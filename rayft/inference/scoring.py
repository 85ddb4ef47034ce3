"""The scores of the base model and of a snapshot, on one rank of a process group, sharded as in training."""

from dataclasses import dataclass
from typing import Any

import torch

from rayft.batch import Feed
from rayft.engine.answers import answer_metrics
from rayft.engine.job import Heartbeat, Job, Reporter
from rayft.engine.loading import load
from rayft.engine.ranks import Ranks
from rayft.engine.reference import ReferenceLogprobs
from rayft.engine.rollouts import eval_batches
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

    def measured() -> dict[str, Any]:
        metrics = {} if learner.objective.uses_rewards else learner.evaluate(eval_batches(job, learner, feed))
        answered = answer_metrics(job, learner, heartbeat) if job.prompts else {}
        return metrics | {name.removeprefix("eval_"): value for name, value in answered.items()}

    if learner.objective.uses_reference and not learner.objective.uses_rewards:
        learner.reference = ReferenceLogprobs(by_target=bool(job.loss))
        for batch in feed.eval_batches():
            learner.add_to_reference(batch)
        learner.reference.share(learner.ranks, 0)
    base = measured()
    learner.let_go_of_weights()
    skeleton = build_skeleton(OpenedModel(job.config.model), job.config.lora, with_files=True)
    with torch.no_grad(), damage_explained(), trained_weights(snapshot, skeleton) as trained:
        for name, part in learner.trained.items():
            part.value.copy_(trained.read(name, part.start, part.stop))
    learner.backend.filled(snapshot.step)
    return BeforeAndAfter(base, measured())
