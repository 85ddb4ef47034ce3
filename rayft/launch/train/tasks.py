"""The two things that a group of workers can be ordered to do."""

import dataclasses

from rayft.config.sections import Config
from rayft.data.feeding.stream import RayFeed
from rayft.data.store.prepared import PreparedData
from rayft.engine import loop
from rayft.engine.job import Job, Outcome
from rayft.inference import scoring
from rayft.launch.train.worker import MailboxReporter
from rayft.run.stored.snapshot import Snapshot


def train(job: Job, data: PreparedData, reporter: MailboxReporter, node_sizes: tuple[int, ...]) -> Outcome:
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
