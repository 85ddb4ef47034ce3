"""Runs that released versions wrote must resume and export for ever. Never change a folder in stored/."""

import json
import shutil
from pathlib import Path

import pytest

from rayft.config.loading import load_config
from rayft.data.feeding.feed import LocalFeed
from rayft.data.preparing.prepare import prepare
from rayft.export.exporting import export_run
from rayft.models.opened import OpenedModel
from rayft.run.live.opening import Opening
from rayft.run.vocabulary import vocabulary_for
from rayft.storage.location import open_folder
from rayft.tracking.log.runlog import RunLog
from tests.export.make_stored_runs import ROOT, replace_in_text_files
from tests.support.plain_loop import assert_same_steps, mean_loss
from tests.support.ranks import train_bare
from tests.support.runs import as_rows, command, contents, load_stock

STORED = Path(__file__).parent / "stored"
RUNS = sorted(path.parent.relative_to(STORED).as_posix() for path in STORED.glob("*/storage/*/config.yaml"))


def placed(name, tmp_path):
    """A copy of the run, with its model and data, and what is expected of it."""
    version, _, run = name.split("/")
    root = shutil.copytree(STORED / version, tmp_path / version)
    replace_in_text_files(root, {ROOT: str(root)})
    return tmp_path / name, json.loads((root / f"expected-{run}.json").read_text())


def logged_steps(folder):
    return RunLog(open_folder(str(folder))).steps()


def test_there_is_a_stored_run_of_each_backend():
    assert {"0.1/storage/fsdp", "0.1/storage/zero3"} <= set(RUNS)


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_resumes_to_the_plain_loops_losses(name, tmp_path):
    folder, expected = placed(name, tmp_path)
    config = load_config(folder / "config.yaml", ["train.stop_after_step=null"])
    data = prepare(config, vocabulary_for(OpenedModel(config.model)), on_cluster=False, notice=print)
    record, _ = Opening(config).record(data, {})  # refuses any changed digest
    assert record.resolved.run_id in (folder / "config.yaml").read_text()
    rows = as_rows(LocalFeed(data, config, 0, 1).train_shares(1, config.train.max_steps))
    resumed = train_bare(record.config, rows).steps
    assert_same_steps(logged_steps(folder) + resumed, expected["steps"])


@pytest.mark.parametrize("merge", [False, True])
@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_exports_to_its_logged_loss(name, merge, tmp_path):
    folder, expected = placed(name, tmp_path)
    export_run(folder, tmp_path / "out", merge=merge)
    loss = mean_loss(load_stock(tmp_path / "out"), expected["eval_rows"])
    assert loss == pytest.approx(logged_steps(folder)[-1]["eval_loss"], abs=1e-5)


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_has_a_status(name, tmp_path):
    status = json.loads(command("status", placed(name, tmp_path)[0], "--json").stdout)
    assert (status["state"], status["step"]) == ("paused", 3)


@pytest.mark.parametrize("file", ["config.yaml", "checkpoints/step-000003/manifest.json"])
def test_a_newer_format_is_refused_and_left_alone(file, tmp_path):
    folder, _ = placed("0.1/storage/fsdp", tmp_path)
    text = (folder / file).read_text()
    (folder / file).write_text(
        text.replace('format_version": 1', 'format_version": 99').replace(
            "format_version: 1", "format_version: 99"
        )
    )
    before = contents(folder)
    for words in (
        ["export", folder, tmp_path / "out"],
        ["generate", folder, "--prompt", "a"],
        ["eval", folder],
    ):
        result = command(*words)
        assert result.exit_code == 2
        assert "format 99, and this rayft reads up to" in result.stderr
    assert contents(folder) == before
