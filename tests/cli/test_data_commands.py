"""`rayft data preview` and `rayft data prepare`."""

import json
import re

import pytest
from transformers import LlamaConfig
from typer.testing import CliRunner

from rayft.cli.data import app
from rayft.config.loading import config_from_arguments
from rayft.data.feeding.feed import LocalFeed
from rayft.models.opened import OpenedModel
from rayft.run.inputs.vocabulary import vocabulary_for
from tests.data.samples import prepared_for, vocabulary, write

ROWS = [{"question": f"q{number} [bold]\x1b[2J", "answer": f"a{number}"} for number in range(5)]


@pytest.fixture
def settings(tmp_path):
    """A model folder that has no weights."""
    LlamaConfig(vocab_size=vocabulary().size).save_pretrained(tmp_path / "model")
    vocabulary().tokenizer.save_pretrained(tmp_path / "model")
    data = write(tmp_path / "t.jsonl", ROWS)
    return [f"model.name={tmp_path}/model", f"data.train={data}", f"storage={tmp_path}/runs"]


def run(*arguments, **environment):
    return CliRunner().invoke(app, arguments, env=environment, catch_exceptions=False)


def test_preview_json_is_exactly_what_training_reads(settings, tmp_path):
    result = run("preview", *settings, "--json")
    assert not (tmp_path / "runs").exists()
    config = config_from_arguments([*settings, "data.shuffle=false"], None)
    (share,) = LocalFeed(
        prepared_for(config, vocabulary_for(OpenedModel(config.model))), config, 0, 1
    ).train_batches(1, 1)
    expected = [{"input_ids": e.input_ids.tolist(), "labels": e.labels.tolist()} for (e,) in share.examples]
    assert [json.loads(line) for line in result.stdout.splitlines()] == expected
    assert "5 rows of" in result.stderr and "question/answer" in result.stderr
    assert (
        run("preview", *settings, "--json", "--rows", "2").stdout.splitlines()
        == result.stdout.splitlines()[:2]
    )


def test_preview_marks_targets_and_shows_control_characters_as_text(settings):
    shown = run("preview", *settings, "--rows", "1", NO_COLOR="1").stdout
    assert "user\nq0 [bold]\\x1b[2J<|im_end|>\n<|im_start|>assistant\n[[a0<|im_end|>]]\n" in shown
    assert "q1" not in shown
    assert "Examples: 5. Tokens: 180, of which 8.3% are targets." in shown


def test_preview_colours_targets_on_a_terminal(settings):
    shown = run("preview", *settings, FORCE_COLOR="1", TERM="xterm", NO_COLOR=None).stdout
    assert "\x1b[1;32ma0<|im_end|>\x1b[0m" in shown


@pytest.mark.parametrize("command", ["preview", "prepare"])
def test_a_bad_row_exits_2_with_its_place(settings, tmp_path, command):
    write(tmp_path / "t.jsonl", [*ROWS, {"question": "q"}])
    result = run(command, *settings)
    assert result.exit_code == 2
    assert result.stderr.startswith(f"error: {tmp_path}/t.jsonl:6: it has no column 'answer'")


def test_prepare_starts_no_cluster_when_the_cache_is_whole(settings, monkeypatch):
    settings.append("data.max_length=99")
    config = config_from_arguments(settings, None)
    prepared_for(config, vocabulary_for(OpenedModel(config.model)))
    monkeypatch.setattr("rayft.launch.cluster.connection.Connection", None)
    assert "Already prepared" in run("prepare", *settings).stdout


def test_preview_shows_both_sides_of_a_pair_and_its_json_can_be_trained_on(settings, tmp_path):
    write(tmp_path / "t.jsonl", [{"prompt": "q", "chosen": "yes", "rejected": "no"}])
    settings.append("objective.name=dpo")
    shown = run("preview", *settings, NO_COLOR="1").stdout
    assert re.search(r"(?s)chosen:\n.*\[\[yes<\|im_end\|>\]\].*rejected:\n.*\[\[no<\|im_end\|>\]\]", shown)
    printed = run("preview", *settings, "--json").stdout
    keys = ["input_ids", "labels"]
    assert {name: list(side) for name, side in json.loads(printed).items()} == {
        "chosen": keys,
        "rejected": keys,
    }
    (tmp_path / "t.jsonl").write_text(printed)
    assert run("preview", *settings, "--json").stdout == printed


def test_preview_gives_every_warning_that_prepare_gives(settings, tmp_path):
    evaluation = write(tmp_path / "e.jsonl", [ROWS[0], {"question": "q", "answer": "a" * 99}])
    settings += [f"data.eval={evaluation}", "data.max_length=64"]
    config, notices = config_from_arguments(settings, None), []
    prepared_for(config, vocabulary_for(OpenedModel(config.model)), notices)
    warnings = [text for text in notices if "read as" not in text]
    shown = run("preview", *settings).stderr
    assert len(warnings) == 2 and all(text in shown for text in warnings)
