"""A run goes on with its own shards, and `rayft data preview --step` shows what it trained on."""

import dataclasses
import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml

import rayft
from rayft.data.preparing import cache, parts
from rayft.data.reading.source_file import SourceFile
from rayft.inference.eval_inputs import EvalData, eval_config
from rayft.run.inputs import unnamed_shards
from rayft.run.live.opening import Opening
from rayft.run.record import read_record
from rayft.run.stored_run import open_run
from rayft.storage.location import open_folder
from rayft.tracking.console.terminal import Console
from tests.data.samples import write
from tests.release.folders import logged_steps, placed
from tests.support.bare_driver import train_without_ray
from tests.support.clusters import read_lines
from tests.support.runs import command
from tests.support.tiny import tiny_settings

SHAPE = """
from pathlib import Path

def shape(row):
    system = Path(__file__).with_name("system.txt").read_text()
    return None if row["prompt"] == "b0" else row | {"system": system}
"""


def rows(letter, count):
    return [{"prompt": f"{letter}{number}", "completion": str(number)} for number in range(count)]


@dataclasses.dataclass
class Project:
    folder: Path
    settings: list

    @property
    def run(self):
        return self.folder / "runs" / "tiny"

    @property
    def branch(self):
        return ["name=branch", f"train.branch_from={self.run}/checkpoints/step-000002"]

    def opened(self, *changes):
        """The data and the record with which training would go on, and the notices about the data."""
        opening = Opening(rayft.load_config(None, [*self.settings, "train.stop_after_step=null", *changes]))
        data = opening.prepare_data(Console())
        return data, opening.record(data, {})[0].resolved, opening.examples.notices

    def held_out(self, *changes):
        run = open_run(self.run)
        return EvalData(eval_config(run, changes), run).prepare(print, on_cluster=False)

    def as_an_earlier_release_left_it(self):
        values = yaml.safe_load((self.run / "config.yaml").read_text())
        del values["resolved"]["shards"]
        (self.run / "config.yaml").write_text(yaml.safe_dump(values))


@pytest.fixture(scope="module")
def paused(llama, tmp_path_factory):
    """A weighted mixture with a transform and held-out rows, after two steps."""
    folder = tmp_path_factory.mktemp("project")
    (folder / "shape.py").write_text(SHAPE)
    (folder / "system.txt").write_text("Be brief.")
    sources = [
        {"path": write(folder / "a.jsonl", rows("a", 8)), "weight": 1},
        {
            "path": write(folder / "b.jsonl", rows("b", 13)),
            "weight": 2,
            "transform": f"{folder}/shape.py:shape",
        },
    ]
    settings = [*tiny_settings(llama, folder / "runs", json.dumps(sources)), "data.eval_fraction=0.25"]
    settings += ["train.max_steps=6", "train.stop_after_step=2"]
    train_without_ray(*settings)
    return Project(folder, settings), shutil.copytree(folder, tmp_path_factory.mktemp("copy") / "project")


@pytest.fixture
def project(paused):
    project, copy = paused
    shutil.rmtree(project.folder)
    shutil.copytree(copy, project.folder)
    return project


@pytest.fixture
def began(project):
    return read_record(open_folder(str(project.run))).resolved


@pytest.fixture
def no_tokenizing(monkeypatch):
    """As under a later release, whose cache has other keys."""
    monkeypatch.setattr(cache, "CACHE_VERSION", 99)
    monkeypatch.setattr(parts, "tokenize", None)


def previewed(*arguments):
    result = command("data", "preview", "--json", *arguments)
    assert result.exit_code == 0, result.output
    return [json.loads(line) for line in result.stdout.splitlines()]


def batch_digest(examples):
    hashes = [hashlib.sha256(np.array(one["input_ids"], "<i8").tobytes()).digest()[:7] for one in examples]
    return hashlib.sha256(b"".join(one + b"\0" for one in hashes)).hexdigest()[:16]


def test_the_rows_left_out_are_counted_in_the_events(project):
    causes = [event.get("cause", "") for event in read_lines(project.run / "events.jsonl")]
    assert sum("1 row left out by the transform" in cause for cause in causes) == 1


def test_a_continued_run_needs_no_tokenizing_transform_file_or_cluster(
    project, began, no_tokenizing, monkeypatch
):
    project.opened()  # the files were just copied, and their hashes are noted anew
    (project.folder / "shape.py").write_text("raise SystemExit")
    monkeypatch.setattr(SourceFile, "open", None)
    assert not Opening(rayft.load_config(None, project.settings)).needs_cluster()
    _, resolved, notices = project.opened()
    assert (resolved.contents, resolved.shards, notices) == (began.contents, began.shards, [])


def test_changed_training_content_is_refused_unless_it_gives_the_same_tokens(project, began):
    write(project.folder / "a.jsonl", [row | {"note": "unused"} for row in rows("a", 8)])
    assert project.opened()[1].contents == began.contents
    write(project.folder / "a.jsonl", [row | {"completion": "other"} for row in rows("a", 8)])
    with pytest.raises(rayft.InputError, match=r"data\.train: its content has changed"):
        project.opened()


def test_a_run_does_without_a_source_that_is_gone(project, began, no_tokenizing):
    (project.folder / "a.jsonl").unlink()
    _, resolved, (notice,) = project.opened()
    assert (resolved.contents, resolved.shards) == (began.contents, began.shards)
    assert "cannot be found" in notice


def test_lost_shards_are_made_again_or_the_error_gives_a_way_on(project, began):
    shutil.rmtree(project.run.parent / ".shards")
    (project.folder / "system.txt").write_text("Go on at length.")
    with pytest.raises(rayft.InputError, match=r"(?s)is gone from .*rayft export"):
        project.opened()
    (project.folder / "system.txt").write_text("Be brief.")
    assert project.opened()[1].contents == began.contents


def test_a_run_in_another_storage_takes_its_shards_along(project, began, no_tokenizing, tmp_path):
    shutil.move(project.run, tmp_path / "tiny")
    data, resolved, _ = project.opened(f"storage={tmp_path}")
    assert resolved.contents == began.contents
    assert {Path(shards.cache).parent for shards in data.train + data.eval} == {tmp_path / ".shards"}
    shutil.rmtree(project.run.parent)
    assert project.opened(f"storage={tmp_path}")[0] == data


@pytest.mark.parametrize("few_tries", [0, 100])
def test_a_record_that_names_no_shards_finds_them_and_says_so(
    project, began, no_tokenizing, monkeypatch, few_tries
):
    monkeypatch.setattr(unnamed_shards, "_LAST_CACHE_VERSION", 99)
    monkeypatch.setattr(unnamed_shards, "_FEW_TRIES", few_tries)
    project.as_an_earlier_release_left_it()
    _, resolved, notices = project.opened()
    assert resolved.shards == [origin | {"rows": None} for origin in began.shards]
    assert notices == [unnamed_shards.NOTICE]


def test_eval_scores_the_runs_own_held_out_rows_or_refuses(project, began):
    write(project.folder / "a.jsonl", rows("new", 9) + rows("a", 8))
    assert project.held_out().eval_digest == began.contents["data.eval"]
    with pytest.raises(rayft.InputError, match="does not give the examples that the run held out"):
        project.held_out("data.train_on=all")
    shutil.rmtree(project.run.parent / ".shards")
    with pytest.raises(rayft.InputError, match="does not give the examples that the run held out"):
        project.held_out()
    write(project.folder / "a.jsonl", rows("a", 8))
    assert project.held_out().eval_digest == began.contents["data.eval"]


def test_a_branch_on_unchanged_data_keeps_its_parents_shards_and_place(project, began, no_tokenizing):
    _, resolved, _ = project.opened(*project.branch)
    assert (resolved.shards, resolved.steps_on_other_data) == (began.shards, 0)


def test_a_branch_calls_the_transform_and_never_holds_out_what_its_parent_trained_on(project):
    (project.folder / "shape.py").write_text("def shape(row):\n    return row | {'completion': 'other'}")
    with pytest.raises(rayft.InputError, match="may have trained on them"):
        project.opened(*project.branch, "data.eval_fraction=0.6")
    other = write(project.folder / "c.jsonl", rows("c", 8))
    for changes in ([f"data.train={other}"], ["data.eval_fraction=null", f"data.eval={other}"]):
        assert project.opened(*project.branch, *changes)[1].steps_on_other_data == 2


def test_preview_shows_a_steps_examples_with_their_lines(project, llama):
    planned = previewed(*project.settings, "name=unbegun", "--step", "2")
    (project.folder / "system.txt").write_text("Edited since.")
    shown = previewed(project.run / "config.yaml", "--step", "2")
    assert shown == planned
    assert batch_digest(shown) == logged_steps(project.run)[1]["batch_digest"]
    text = command("data", "preview", project.run / "config.yaml", "--step", "2").stdout
    for example, printed in zip(shown, text.split("\n\n"), strict=False):
        file, line = example["source"].split(":")
        assert printed.lstrip().startswith(f"{example['source']} ")
        assert read_lines(file)[int(line) - 1]["prompt"] in printed
    assert "ends at step 6" in command("data", "preview", *project.settings, "--step", "7").stderr


def test_preview_counts_a_branchs_steps_on_from_its_parents(project):
    other = write(project.folder / "c.jsonl", rows("c", 12))
    settings = [*project.settings, *project.branch, f"data.train={other}", "train.stop_after_step=3"]
    result, (step,) = train_without_ray(*settings)
    assert batch_digest(previewed(f"{result.run}/config.yaml", "--step", "3")) == step["batch_digest"]
    assert "begins at step 3" in command("data", "preview", *settings, "--step", "2").stderr


def test_preview_shows_the_steps_of_a_run_of_the_first_release(tmp_path):
    run, expected = placed("0.1-prepared/mixed_sources/storage/run", tmp_path)
    shown = previewed(run / "config.yaml", "--step", "5")
    assert batch_digest(shown) == expected["steps"][4]["batch_digest"]
