import pytest

from rayft.config.loading import load_config
from rayft.errors import ConfigError, SetupError
from rayft.run.inputs.resolving import inheriting
from rayft.run.live.continuation import check_settings, growth_notice
from rayft.run.record import Resolved, RunRecord, read_record
from rayft.storage.location import LocalFolder

BASE = ["model.name=org/model", "data.train=/data/a.jsonl", "train.epochs=2", "optimizer.lr=2e-4"]
RESOLVED = Resolved("id", {}, {"data.train": "abc"}, 1, 10, "messages", [2])


def record(*settings):
    return RunRecord(load_config(None, [*BASE, *settings]), RESOLVED)


STORED = record("model.precision=bf16", "model.revision=0123abc")


def continued(*settings):
    config = inheriting(record(*settings).config, STORED)
    check_settings(config, STORED, "runs/a")
    return config


def test_a_run_keeps_the_precision_and_commit_that_it_resolved():
    assert continued().model == STORED.config.model


def test_execution_settings_locations_and_a_longer_run_are_accepted():
    settings = ["parallel.workers=3", "parallel.strategy=zero3", "checkpoint.keep=5", "mlflow.experiment=b"]
    settings += [
        "train.eval_every=3",
        "train.target_eval_loss=1",
        "train.stop_after_step=4",
        "train.max_steps=25",
    ]
    assert continued(*settings, "data.train=/moved/a.jsonl").train.max_steps == 25


@pytest.mark.parametrize(
    ("setting", "difference"),
    [
        ("seed=1", "seed: 0 -> 1"),
        ("lora=null", "lora: on -> null"),
        ("model.precision=fp32", '"bf16" -> "fp32"'),
        ("model.revision=v2", '"0123abc" -> "v2"'),
        ("model.name=org/other", '"org/model" -> "org/other"'),
        ("model.overrides.rope_theta=5", "model.overrides.rope_theta: null -> 5"),
        ("train.batch_size=8", "train.batch_size: 32 -> 8"),
        ("optimizer.betas=[0.9,0.95]", "[0.9, 0.999] -> [0.9, 0.95]"),
        ("data.shuffle=false", "data.shuffle: true -> false"),
        ("train.epochs=1", "from 20 steps to 10"),
    ],
)
def test_a_change_to_the_mathematics_is_refused_with_the_difference(setting, difference):
    with pytest.raises(ConfigError) as caught:
        continued(setting)
    assert difference in str(caught.value)


def test_growing_gets_a_notice_only_when_it_reshapes_the_schedule():
    assert "from 20 to 30 steps" in growth_notice(record("train.epochs=3"), record())
    constant = "optimizer.schedule=constant"
    assert growth_notice(record("train.epochs=3", constant), record(constant)) is None


def test_the_record_reads_back_and_is_itself_a_config_file(tmp_path):
    stored = record("name=007", "optimizer.lr=1e-5", "data.prefix=null: ", "parallel.workers=[1,4]")
    stored.write(LocalFolder(tmp_path))
    assert read_record(LocalFolder(tmp_path)) == stored
    assert load_config(tmp_path / "config.yaml") == stored.config


def test_credentials_reach_neither_the_record_nor_mlflows_parameters(tmp_path):
    stored = record("mlflow.uri=postgresql://ann:hunter2@db/mlflow", "k8s.env.MY_SETTING=hunter2")
    stored.write(LocalFolder(tmp_path))
    assert "hunter2" not in (tmp_path / "config.yaml").read_text() + str(stored.parameters())


def test_a_newer_format_is_refused(tmp_path):
    STORED.write(LocalFolder(tmp_path))
    path = tmp_path / "config.yaml"
    path.write_text(path.read_text().replace("format_version: 4", "format_version: 99"))
    with pytest.raises(SetupError, match="Upgrade rayft"):
        read_record(LocalFolder(tmp_path))


def test_a_run_stored_before_quantize_base_existed_continues_unquantized(tmp_path):
    STORED.write(LocalFolder(tmp_path))
    path = tmp_path / "config.yaml"
    before, key, after = path.read_text().partition("  quantize_base: null\n")
    assert key
    path.write_text(before + after)
    older = read_record(LocalFolder(tmp_path))
    check_settings(STORED.config, older, "runs/a")
    with pytest.raises(ConfigError, match=r'lora\.quantize_base: null -> "nf4"'):
        check_settings(inheriting(record("lora.quantize_base=nf4").config, older), older, "runs/a")
