"""Bad input ends `rayft train` with one short message, before Ray starts or anything is stored."""

import subprocess
import sys

import pytest
import ray
from typer.testing import CliRunner

from rayft.cli.app import app
from tests.support.tiny import save_model, tiny_settings, token_rows, write_rows


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    save_model(folder / "model")
    write_rows(folder / "train.jsonl", token_rows(4))
    (folder / "broken.jsonl").write_text('{"text": "a"}\n{"text": "b"}\n{"text": "c\n{"text": "d"}\n')
    return folder


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("optimizer.warmup_step=3", ["Unknown key", "optimizer.warmup_steps"]),
        ("lora.targets=[query]", ["lora.targets", "'query'", "q_proj"]),
        ("data.train=broken.jsonl", ["broken.jsonl:3", "not valid JSON"]),
        ("data.train=missing.jsonl", ["data.train", "missing.jsonl"]),
        ("model.name=./missing", ["model.name", "no folder"]),
        ("model.name=nobody/no-such-model", ["model.name", "hub id"]),
        ("train.target_eval_loss=1", ["no evaluation data", "data.eval"]),
        ("mlflow.uri=mlruns", ["mlflow.uri", "sqlite:"]),
        ("storage=train.jsonl/runs", ["storage", "cannot write"]),
    ],
)
def test_it_exits_2_with_the_cause_and_no_traceback(folder, tmp_path, monkeypatch, setting, words):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("Ray was started"))
    result = CliRunner().invoke(app, ["train", *tiny_settings("model", tmp_path, "train.jsonl"), setting])
    assert result.exit_code == 2, result.output
    assert all(word in result.output for word in words), result.output
    assert len(result.output.splitlines()) < 30
    assert "Traceback" not in result.output
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("arguments", [["--help"], ["train", "modle.name=x"]])
def test_help_and_a_config_error_import_none_of_the_large_libraries(arguments):
    command = [sys.executable, "-X", "importtime", "-c", "from rayft.cli.app import main; main()", *arguments]
    lines = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "ray", "mlflow", "pyarrow"}


@pytest.mark.parametrize(
    "command",
    [
        "train",
        "doctor",
        "plan",
        "k8s",
        "status",
        "eval",
        "generate",
        "export",
        "data preview",
        "data prepare",
    ],
)
def test_every_commands_help_has_an_example(command):
    assert f"rayft {command}" in " ".join(
        CliRunner().invoke(app, [*command.split(), "--help"]).output.partition("Example")[2].split()
    )


def test_the_shell_completes_commands():
    completing = {"_RAYFT_COMPLETE": "complete_bash", "COMP_WORDS": "rayft d", "COMP_CWORD": "1"}
    assert sorted(CliRunner().invoke(app, prog_name="rayft", env=completing).output.split()) == [
        "data",
        "doctor",
    ]


def test_another_trainers_folder_is_left_alone(folder, tmp_path):
    (theirs := tmp_path / "tiny" / "checkpoints" / "step-000100").mkdir(parents=True)
    result = CliRunner().invoke(
        app, ["train", *tiny_settings(folder / "model", tmp_path, folder / "train.jsonl")]
    )
    assert (result.exit_code, "use another name" in result.output, theirs.exists()) == (2, True, True)
