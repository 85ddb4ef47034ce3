"""`rayft.train` with its real checks, logs and endings, but on bare ranks, and with MLflow only if named."""

import contextlib
import dataclasses
import functools
import secrets
from unittest import mock

import torch.distributed as dist

import rayft
from rayft.checkpoint.manifest import ShardCollector, ShardWritten
from rayft.data.feeding.feed import LocalFeed
from rayft.data.preparing.executors import LOCAL
from rayft.engine import loop
from rayft.engine.job import StepDone
from tests.support.clusters import read_lines
from tests.support.ranks import QueueReporter, on_ranks


def train_without_ray(*settings, workers=1, on_step=None, file=None):
    """Returns the result and the logged steps."""
    with (
        without_services(),
        mock.patch("rayft.launch.driver._supervise", functools.partial(_supervise, workers)),
    ):
        result = rayft.train(rayft.load_config(file, settings), on_step=on_step)
    return result, read_lines(f"{result.run}/metrics.jsonl")


@contextlib.contextmanager
def without_services():
    with (
        mock.patch("rayft.launch.cluster.connection.Connection"),
        mock.patch("rayft.launch.driver.check_this_machine"),
        mock.patch("rayft.launch.driver._spread", lambda _, __, write: [write(0, 1)]),
        mock.patch("rayft.data.preparing.prepare.executor_for", lambda _: LOCAL),
        mock.patch("rayft.tracking.mirror.tracking_uri", lambda config: config.mlflow.uri),
    ):
        yield


def _supervise(workers, attempt, *_):
    collector = ShardCollector()

    def hear(message):
        if isinstance(message, StepDone):
            attempt.log_step(message.metrics)
        elif isinstance(message, ShardWritten):
            parts = collector.add(message)
            if parts and parts[0].progress.step <= attempt.last_step:  # the ranks do not hear of a Stop
                attempt.ledger.commit(parts)

    job = dataclasses.replace(attempt.job(secrets.token_hex(4), 0, None), node_sizes=(workers,))
    on_ranks(workers, _work, job, attempt.data, on_message=hear)
    attempt.ledger.rewind()


def _work(send, job, data):
    return loop.run(
        job, LocalFeed(data, job.config, dist.get_rank(), dist.get_world_size()), QueueReporter(send)
    )
