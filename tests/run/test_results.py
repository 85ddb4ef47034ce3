"""A result is written once, `final/` shows the latest, and nothing else in the run's folder is lost."""

import hashlib
import itertools
import json
import shutil
from pathlib import Path
from unittest import mock

import pytest

import rayft
from rayft.errors import ConfigError, SetupError
from rayft.export import full_model
from rayft.export.final import keep_earlier_final, write_final, write_result
from rayft.run.lease import FencedFolder
from rayft.run.results import read_result, resolve_final, results_of
from rayft.run.stored_run import open_run
from rayft.storage.location import open_folder
from tests.support.bare_driver import train_without_ray
from tests.support.plain_loop import mean_loss
from tests.support.runs import contents, load_stock
from tests.support.tiny import tiny_settings, token_rows, write_rows

HELD_OUT = token_rows(7, seed=1)
WEIGHTS, MANIFEST, LIST = "adapter_model.safetensors", "rayft-result.json", ".rayft-files.json"
PATIENT = ["train.max_steps=40", "train.patience=2", "optimizer.lr=3e-2", "checkpoint.keep_best=false"]

on_both = pytest.mark.parametrize("storage", ["disk", "s3"], indirect=True)


class Killed(BaseException):
    pass


@pytest.fixture
def storage(request, tmp_path):
    on_s3 = getattr(request, "param", "disk") == "s3"
    return open_folder(request.getfixturevalue("s3").new_uri() if on_s3 else str(tmp_path / "runs"))


@pytest.fixture
def run(storage):
    return storage / "tiny"


@pytest.fixture
def train(llama, storage, run, tmp_path):
    """Returns the result, and each step's evaluation loss."""
    rows = write_rows(tmp_path / "train.jsonl", token_rows(8))
    settings = [
        *tiny_settings(llama, storage, rows),
        f"data.eval={write_rows(tmp_path / 'eval.jsonl', HELD_OUT)}",
    ]
    settings += ["train.eval_every=1", "checkpoint.every_steps=1", "checkpoint.keep=1"]

    def train(*more):
        result, _ = train_without_ray(*settings, "checkpoint.keep_best=false", *more)
        return result, logged_losses(run)

    return train


@pytest.fixture
def loss_in(tmp_path):
    """What stock code makes of a model's folder."""

    def loss_in(folder):
        place = tmp_path / "loaded"
        shutil.rmtree(place, ignore_errors=True)
        put(open_folder(str(place)), read_all(open_folder(str(folder))))
        return pytest.approx(mean_loss(load_stock(place), HELD_OUT), rel=1e-5)

    return loss_in


def logged_losses(run):
    return {
        line["step"]: line["eval_loss"] for line in map(json.loads, run.read("metrics.jsonl").splitlines())
    }


def read_all(folder, *but):
    return {name: folder.read(name) for name in folder.files() if name not in but}


def put(folder, files):
    for name, content in files.items():
        folder.write(name, content)


def checkpoints(run):
    return [
        int(name[5:11]) for name in sorted((run / "checkpoints").files()) if name.endswith("manifest.json")
    ]


def as_an_earlier_release_left_it(run):
    (run / "results").delete_all()
    run.delete(f"final/{LIST}")
    events = [json.loads(line) for line in run.read("events.jsonl").splitlines()]
    lines = ({key: value for key, value in one.items() if not key.startswith("result")} for one in events)
    run.write("events.jsonl", "".join(json.dumps(line) + "\n" for line in lines).encode())


@on_both
@pytest.mark.slow
def test_a_run_that_grows_keeps_its_first_result_that_checkpoint_and_the_users_file(
    train, run, loss_in, tmp_path
):
    first, _ = train("train.max_steps=2")
    assert (first.final, first.result) == (f"{run}/final", f"{run}/results/step-000002")
    assert resolve_final(f"{run}/final/") == first.result == rayft.status(run.uri).result
    published = read_all(run / "results/step-000002")
    assert read_all(run / "final", LIST) == read_all(run / "results/step-000002", MANIFEST)
    put(run, {"final/scores.json": b"mine", "final/notes/a.txt": b"mine too"})

    second, losses = train("train.max_steps=5")

    assert read_all(run / "results/step-000002") == published
    assert (losses[2], losses[5]) == (loss_in(first.result), loss_in(second.final))
    assert (run.read("final/scores.json"), run.read("final/notes/a.txt")) == (b"mine", b"mine too")
    assert (resolve_final(second.final), checkpoints(run)) == (f"{run}/results/step-000005", [2, 5])
    assert (run / "checkpoints").children() == ["step-000002", "step-000005"]
    assert [(one.step, one.eval_loss) for one in results_of(run)] == [(2, losses[2]), (5, losses[5])]
    (run / "checkpoints").delete_all()
    rayft.export_run(run.uri, tmp_path / "out", step=2)
    assert losses[2] == loss_in(tmp_path / "out")


@on_both
def test_the_manifest_has_the_hash_of_every_file_of_a_sharded_model(train, run, loss_in, monkeypatch):
    monkeypatch.setattr(full_model, "FILE_BYTES", 30_000)
    result, losses = train("train.max_steps=1", "lora=null")
    files = read_all(open_folder(result.result), MANIFEST)
    assert sum(name.endswith(".safetensors") for name in files) > 1
    assert json.loads(run.read(f"results/step-000001/{MANIFEST}"))["files"] == {
        name: {"size": len(content), "sha256": hashlib.sha256(content).hexdigest()}
        for name, content in files.items()
    }
    assert read_all(run / "final", LIST) == files
    assert losses[1] == loss_in(result.final)


def test_an_edit_in_final_reaches_no_result_and_ends_the_binding(lora_run, tmp_path):
    run = lora_run.copied(tmp_path)
    write_final(folder := open_folder(str(run)), results_of(folder)[0])
    before = contents(run / "results")
    (tmp_path / "current").symlink_to(run / "final")
    assert resolve_final(str(tmp_path / "current")) == f"{run}/results/step-000004"
    with (run / "final" / WEIGHTS).open("r+b") as file:
        file.seek(-4, 2)
        file.write(b"edit")
    assert contents(run / "results") == before
    assert read_result(folder / "final") is None
    for location in (f"{run}/final", str(run), "someone/final"):
        assert resolve_final(location) == location


@pytest.mark.parametrize("name", ["vocab.json", "chat_template.json", "additional_chat_templates/a.jinja"])
def test_a_file_added_to_final_is_an_edit_if_a_loader_reads_it(lora_run, tmp_path, name):
    run = open_folder(str(lora_run.copied(tmp_path)))
    write_final(run, results_of(run)[0])
    run.write(f"final/{name}", b"{}")
    assert resolve_final(f"{run}/final") == f"{run}/final"


def test_a_result_of_a_later_format_is_refused(tmp_path):
    (tmp_path / MANIFEST).write_text('{"format_version": 2}')
    with pytest.raises(SetupError, match="Upgrade rayft"):
        read_result(open_folder(str(tmp_path)))


@on_both
@pytest.mark.slow
def test_an_earlier_releases_final_becomes_a_result_before_it_is_replaced(train, run, loss_in, tmp_path):
    train("train.max_steps=2")
    as_an_earlier_release_left_it(run)
    run.write("final/model_mine.safetensors", b"mine")
    before = read_all(run / "final")
    assert (train("train.max_steps=2")[0].result, resolve_final(f"{run}/final")) == (None, f"{run}/final")

    result, losses = train("train.max_steps=4")

    assert read_all(run / "results/step-000002", MANIFEST) == before
    assert (run.read("final/model_mine.safetensors"), checkpoints(run)) == (b"mine", [2, 4])
    assert losses[4] == loss_in(result.final)
    (run / "checkpoints").delete_all()
    rayft.export_run(run.uri, tmp_path / "out", step=2)
    assert losses[2] == loss_in(tmp_path / "out")


@on_both
@pytest.mark.slow
def test_a_kill_before_the_end_is_logged_leaves_each_step_its_own_weights(train, run, loss_in, tmp_path):
    train("train.max_steps=2")
    with mock.patch("rayft.run.live.attempt.Attempt.end", side_effect=Killed), pytest.raises(Killed):
        train("train.max_steps=4")
    losses = logged_losses(run)
    (run / "checkpoints").delete_all()
    for step in (2, 4):
        rayft.export_run(run.uri, tmp_path / "out", step=step, force=True)
        assert losses[step] == loss_in(tmp_path / "out")
    as_an_earlier_release_left_it(run)
    with pytest.raises(ConfigError, match=r"kept steps: 4\."):
        rayft.export_run(run.uri, tmp_path / "old", step=2)


@on_both
@pytest.mark.slow
def test_stopped_at_any_change_a_finish_shows_nothing_partly_and_can_be_repeated(lora_run, storage):
    """The run has step 4 in a `final/` of an earlier release, and finishes with step 2."""
    stored = open_run(lora_run.uri)
    snapshot, old = stored.snapshot(2, print), read_all(stored.folder / "final", LIST)
    logs = {name: stored.folder.read(name) for name in ("events.jsonl", "metrics.jsonl")}

    def finish(run, lives):
        def check():
            if next(lives, None) is None:
                raise Killed

        keep_earlier_final(fenced := FencedFolder(run, check), stored.record)
        write_final(fenced, write_result(fenced, stored.record, stored.model, snapshot))

    def new_run(name):
        put(run := storage / name, logs | {f"final/{name}": content for name, content in old.items()})
        return run

    finish(unbroken := new_run("unbroken"), lives := itertools.count())
    expected = {4: old, 2: read_all(unbroken / "results/step-000002", MANIFEST)}
    assert expected[2][WEIGHTS] != old[WEIGHTS]
    for count in range(0, next(lives), 1 if storage.local_path else 5):
        with pytest.raises(Killed):
            finish(run := new_run(str(count)), iter(range(count)))
        whole = results_of(run)
        for result in whole:
            assert read_all(open_folder(result.uri), MANIFEST, ".rayft-unfinished") == expected[result.step]
        shown = read_all(run / "final", LIST)
        assert shown in expected.values() or "adapter_config.json" not in shown
        assert shown == old or 4 in [result.step for result in whole]
        finish(run, itertools.count())
        marks = [name for name in run.files() if name.endswith(".rayft-unfinished")]
        assert read_all(run, *marks) == read_all(unbroken)


def test_what_a_killed_finish_left_is_removed_but_no_folder_of_the_users(train, run):
    train("train.max_steps=1")
    with mock.patch("rayft.run.results.StoredResult.write", side_effect=Killed), pytest.raises(Killed):
        train("train.max_steps=2")
    (partial := run.path / f"final/.{WEIGHTS}.0123abcd.partial").write_text("half")
    run.write("results/step-000003/mine.txt", b"mine")
    with pytest.raises(SetupError, match=r"step-000003 is there but is not a whole result"):
        train("train.max_steps=3")
    (run.path / "results/step-000003").rename(run.path / "results/mine")
    assert train("train.max_steps=3")[0].result_step == 3
    assert (run / "results").children() == ["mine", "step-000001", "step-000003"]
    assert (run.read("results/mine/mine.txt"), partial.exists()) == (b"mine", False)


def test_a_step_that_was_trained_again_does_not_pass_for_its_old_result(lora_run, tmp_path):
    run = lora_run.copied(tmp_path)
    stored = open_run(run)
    other = stored.snapshot(3, print)
    as_step_4 = type(other)(other.uri, 4, other.eval_loss, other.manifest)
    with pytest.raises(SetupError, match="Step 4 has been trained again"):
        write_result(stored.folder, stored.record, stored.model, as_step_4)


def test_a_deleted_final_comes_back_without_any_checkpoint(train, run):
    first, _ = train("train.max_steps=1")
    before = read_all(run / "final")
    for part in ("final", "checkpoints"):
        (run / part).delete_all()
    assert train("train.max_steps=1")[0] == first
    assert read_all(run / "final") == before


def test_the_targets_of_links_are_untouched_when_a_run_grows(train, run, loss_in, tmp_path):
    train("train.max_steps=2", "checkpoint.keep=2")
    (elsewhere := tmp_path / "elsewhere").mkdir()
    for part in ("final", "checkpoints/step-000001"):
        (run.path / part).symlink_to((run.path / part).rename(elsewhere / Path(part).name))
    before = contents(elsewhere)
    result, losses = train("train.max_steps=4")
    assert contents(elsewhere) == before
    assert (run / "checkpoints").children() == ["step-000002", "step-000004"]
    assert losses[4] == loss_in(result.final)


@on_both
@pytest.mark.slow
def test_a_run_out_of_patience_gives_its_best_step_also_a_second_time(train, run, loss_in, tmp_path):
    result, losses = train(*PATIENT, "train.patience=1")
    best = min(losses, key=losses.get)
    assert (result.step, result.result_step) == (best + 1, best)
    assert losses[best] == loss_in(result.final)
    assert rayft.export_run(run.uri, tmp_path / "out").step == best
    assert losses[best] == loss_in(tmp_path / "out")
    assert rayft.generate(run.uri, "a", max_new_tokens=1).step == best
    assert train(*PATIENT, "train.patience=1")[0] == result
    published = read_all(run / "results")

    train(*PATIENT, "train.patience=9", f"train.stop_after_step={best + 2}")
    assert rayft.export_run(run.uri, tmp_path / "paused").step == best + 2
    again, _ = train(*PATIENT, "train.patience=2")
    assert (again.step, again.result, read_all(run / "results")) == (best + 2, result.result, published)
    assert losses[best] == loss_in(again.final)

    later, losses = train(*PATIENT, "train.patience=4")
    assert best < later.result_step == min(losses, key=losses.get)
    assert losses[later.result_step] == loss_in(later.final)
    assert checkpoints(run) == [best, best + 1, best + 2, later.result_step, later.step]


def test_with_its_best_checkpoint_damaged_a_run_out_of_patience_says_so_and_gives_the_next(
    train, run, loss_in, capsys
):
    with mock.patch("rayft.launch.ending.write_result", side_effect=Killed), pytest.raises(Killed):
        train(*PATIENT, "checkpoint.keep=2")
    best = checkpoints(run)[0]
    [shard] = run.path.glob(f"checkpoints/step-{best:06d}/shard-*")
    content = bytearray(shard.read_bytes())
    content[8 + int.from_bytes(content[:8], "little")] ^= 1
    shard.write_bytes(content)
    result, losses = train(*PATIENT, "checkpoint.keep=2")
    assert result.result_step == min(best + 1, best + 2, key=losses.get)
    assert losses[result.result_step] == loss_in(result.final)
    assert "The best step's checkpoint is gone or damaged" in "".join(capsys.readouterr())
