from types import SimpleNamespace

import pytest

from rayft.config.loading import load_config
from rayft.data.feeding.feed import LocalFeed
from rayft.data.preparing.prepare import prepare
from rayft.engine import loop
from rayft.models.opened import OpenedModel
from rayft.run.inputs.vocabulary import vocabulary_for
from tests.support.ranks import QueueReporter, train_bare
from tests.support.tiny import save_model, token_rows, write_rows


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    rows, eval_rows = token_rows(22), token_rows(7, seed=1)
    return SimpleNamespace(
        model=save_model(folder / "model"),
        rows=rows,
        eval_rows=eval_rows,
        train=write_rows(folder / "train.jsonl", rows),
        eval=write_rows(folder / "eval.jsonl", eval_rows),
    )


def run_on_prepared_data(send, job, _):
    import torch.distributed as dist

    data = prepare(
        job.config, vocabulary_for(OpenedModel(job.config.model)), on_cluster=False, notice=lambda _: None
    )
    return loop.run(
        job, LocalFeed(data, job.config, dist.get_rank(), dist.get_world_size()), QueueReporter(send)
    )


def undisturbed_steps(settings, inputs, storage, workers, last_step=None):
    """The same run from start to end, with no cluster to disturb."""
    pause = f"train.stop_after_step={last_step or 'null'}"
    config = load_config(None, [*settings, f"storage={storage}", pause, "checkpoint.every_steps=1000000"])
    eval_rows = inputs.eval_rows if config.data.eval else ()
    return train_bare(config, inputs.rows, workers, eval_rows, function=run_on_prepared_data).steps


def mlflow_runs(storage):
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{storage}/mlflow.db")
    return client, client.search_runs([client.get_experiment_by_name("rayft").experiment_id])
