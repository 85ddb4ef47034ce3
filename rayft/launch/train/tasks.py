"""The two things that a group of workers can be ordered to do."""

import dataclasses
import itertools

from rayft.data.feeding.stream import RayFeed
from rayft.data.store.prepared import PreparedData
from rayft.engine import loop
from rayft.engine.job import Job, Outcome
from rayft.inference import scoring
from rayft.launch.train.worker import MailboxReporter
from rayft.run.inputs.content import Inputs
from rayft.run.inputs.teacher import check_teacher_unchanged
from rayft.run.snapshot import Snapshot


def train(
    data: PreparedData,
    inputs: Inputs,
    job: Job,
    reporter: MailboxReporter,
    node_sizes: tuple[int, ...],
) -> Outcome:
    _check_on_each_node(inputs, job, reporter.rank, node_sizes)
    feed = RayFeed(data, job.config, reporter.rank, sum(node_sizes))
    return loop.run(dataclasses.replace(job, node_sizes=node_sizes), feed, reporter)


def score(
    data: PreparedData,
    inputs: Inputs,
    snapshot: Snapshot,
    job: Job,
    reporter: MailboxReporter,
    node_sizes: tuple[int, ...],
) -> scoring.BeforeAndAfter:
    _check_on_each_node(inputs, job, reporter.rank, node_sizes)
    feed = RayFeed(data, job.config, reporter.rank, sum(node_sizes))
    return scoring.score(dataclasses.replace(job, node_sizes=node_sizes), snapshot, feed, reporter)


def _check_on_each_node(inputs: Inputs, job: Job, rank: int, node_sizes: tuple[int, ...]) -> None:
    """Check the inputs on each node's first rank, since each node may have its own copy of the model."""
    if rank in itertools.accumulate(node_sizes, initial=0):
        inputs.check(job.config)
        if job.teacher:
            check_teacher_unchanged(job.teacher)
