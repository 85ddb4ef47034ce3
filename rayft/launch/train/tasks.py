"""The two things that a group of workers can be ordered to do."""

import dataclasses
import itertools
from collections.abc import Mapping

from rayft.config.sections import Config
from rayft.data.feeding.stream import RayFeed
from rayft.data.store.prepared import PreparedData
from rayft.engine import loop
from rayft.engine.job import Job, Outcome
from rayft.inference import scoring
from rayft.launch.train.worker import MailboxReporter
from rayft.run.model_checks import check_unchanged
from rayft.run.stored.snapshot import Snapshot


def train(
    data: PreparedData,
    contents: Mapping[str, str | None],
    job: Job,
    reporter: MailboxReporter,
    node_sizes: tuple[int, ...],
) -> Outcome:
    if reporter.rank in itertools.accumulate(node_sizes, initial=0):  # each node may have its own copy
        check_unchanged(job.config, job.edition, contents, with_adapter=job.resume_step == 0)
    feed = RayFeed(data, job.config, reporter.rank, sum(node_sizes))
    return loop.run(dataclasses.replace(job, node_sizes=node_sizes), feed, reporter)


def score(
    config: Config,
    snapshot: Snapshot,
    data: PreparedData,
    edition: int,
    reporter: MailboxReporter,
    node_sizes: tuple[int, ...],
) -> scoring.Losses:
    feed = RayFeed(data, config, reporter.rank, sum(node_sizes))
    return scoring.score(
        config, snapshot, feed, data.longest, edition, node_sizes, lambda: reporter.advance(0, "evaluation")
    )
