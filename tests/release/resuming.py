"""The one place where these tests use rayft's internals. Port it when they move."""

import torch.distributed as dist

import rayft
from rayft.data.feeding.feed import LocalFeed
from rayft.data.preparing.prepare import prepare
from rayft.engine import loop
from rayft.engine.job import Job, StepDone
from rayft.run.live.opening import Opening
from rayft.run.vocabulary import vocabulary_for
from rayft.tracking.console.terminal import Console
from tests.support.ranks import QueueReporter


def resume_on_this_rank(_, run):
    """Continue as `rayft train RUN/config.yaml` does, without Ray. Rank 0 returns the new steps' metrics."""
    config = rayft.load_config(run / "config.yaml", ["train.stop_after_step=null"])
    opening, messages = Opening(config), []
    if opening.needs_cluster():
        prepare(opening.config, vocabulary_for(opening.model), on_cluster=False, notice=print)
    data = opening.prepare_data(Console())
    record, _ = opening.record(data, {})  # refuses any changed setting or digest
    assert record.resolved.run_id in (run / "config.yaml").read_text()
    job = Job(
        config=record.config,
        run_uri=opening.folder.uri,
        steps_per_epoch=record.resolved.steps_per_epoch,
        longest=data.longest,
        has_eval=bool(data.eval_examples),
        resume_step=rayft.status(run).step,
        group_id="resumed",
        edition=record.resolved.edition,
        node_sizes=(dist.get_world_size(),),
    )
    feed = LocalFeed(data, record.config, dist.get_rank(), dist.get_world_size())
    loop.run(job, feed, QueueReporter(messages.append))
    return [message.metrics for message in messages if isinstance(message, StepDone)]


def notices_of_opening(run):
    """What is said of the data when the run is continued. Refuses what `rayft train` would."""
    opening, notices = Opening(rayft.load_config(run / "config.yaml")), []
    data = prepare(opening.config, vocabulary_for(opening.model), on_cluster=False, notice=notices.append)
    opening.record(data, {})
    return notices
