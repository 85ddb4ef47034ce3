"""What MLflow is told of a run's data, read back with its own resolver."""

import json
from pathlib import Path

import mlflow.data
from mlflow.entities import Dataset

from rayft.config.data import DataConfig, Source
from rayft.data.preparing.prepare import prepare
from rayft.data.store.prepared import PreparedData, ShardSet
from rayft.framing import Framing
from rayft.models.opened import OpenedModel
from rayft.run.inputs.vocabulary import vocabulary_for
from rayft.run.live.tracked import tracked_datasets
from tests.support.tiny import tiny_config, token_rows, write_rows


def source_of(used):
    return mlflow.data.get_source(Dataset(used.name, used.digest, used.source_type, used.source))


def prepared_datasets(llama, folder, *settings):
    config = tiny_config(llama, folder / "runs", *settings)
    data = prepare(config, vocabulary_for(OpenedModel(config.model)), on_cluster=False, notice=len)
    return {used.name: used for used in tracked_datasets(config.data, data)}


def test_files_get_their_names_their_counts_and_a_source_that_loads(llama, tmp_path):
    (folder := tmp_path / "data").mkdir()
    a, b, c = (
        write_rows(folder / f"{name}.jsonl", token_rows(n, seed=n))
        for name, n in zip("abc", (9, 5, 3), strict=True)
    )

    mixed = prepared_datasets(
        llama, tmp_path, f"data.train=[{{path: {a}, weight: 2}}, {b}]", f"data.eval={{path: {c}, name: hard}}"
    )
    assert {
        name: (json.loads(one.profile)["num_rows"], one.context, source_of(one).load())
        for name, one in mixed.items()
    } == {
        "data/a.jsonl": (9, "training", a),
        "data/b.jsonl": (5, "training", b),
        "hard": (3, "evaluation", c),
    }
    joined = prepared_datasets(llama, tmp_path, f"data.train=[{a}, {b}]")
    assert [json.loads(one.profile)["with_other_sources"]["num_rows"] for one in joined.values()] == [14, 14]
    split = prepared_datasets(llama, tmp_path, f"data.train={folder}/*.jsonl", "data.eval_fraction=0.5")
    assert list(split) == ["data/*.jsonl", "data/*.jsonl (held out)"]
    assert sum(json.loads(one.profile)["num_rows"] for one in split.values()) == 17
    assert {Path(source_of(one).load()) for one in split.values()} == {folder}

    write_rows(a, token_rows(9, seed=1))
    changed = prepared_datasets(llama, tmp_path, f"data.train=[{{path: {a}, weight: 2}}, {b}]")
    assert [changed[name].digest == mixed[name].digest for name in changed] == [False, True]


def test_s3_the_hub_and_rows_from_python_are_sources_that_mlflow_knows():
    on_hub = Source(path="org/sums", config="main", split="train[:10%]", revision="abc", weight=1)
    config = DataConfig(train=("s3://bucket/rows/train.jsonl", on_hub, "python:list"))
    sets = tuple(ShardSet(f"cache-{number}", "kept", 4, 40, ()) for number in range(3))
    data = PreparedData(sets, (4, 4, 4), (), Framing(), "text", 10, "", None, ())
    in_s3, hub, code = map(source_of, tracked_datasets(config, data))
    assert (type(in_s3).__name__, in_s3.uri) == ("S3ArtifactDatasetSource", "s3://bucket/rows/train.jsonl")
    assert (hub.path, hub.config_name, hub.split, hub.revision) == ("org/sums", "main", "train[:10%]", "abc")
    assert type(code).__name__ == "CodeDatasetSource"
