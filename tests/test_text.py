"""No form of a password survives, and what is no secret does."""

import pytest
from typer.testing import CliRunner

from rayft.cli.app import app
from rayft.text import aligned, without_secrets


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("at postgresql://me:a/b+c==@db:5432/mlflow.", "at postgresql://***@db:5432/mlflow."),
        ("https://me:12/a@b?c#d@host/x", "https://***@host/x"),
        ("https://me@corp.example:a/b@host", "https://***@host"),
        ("redis://:a/b@host https://token@host", "redis://***@host https://***@host"),
        ("'mssql://db/x?PWD=it's;odd&driver=y'", "'mssql://db/x?PWD=***&driver=y'"),
        ("mssql:///?odbc_connect=UID%3Dme%3BPWD%3Dabc", "mssql:///?odbc_connect=***"),
        ("mysql://db/x?passwd=abc&sig=def", "mysql://db/x?passwd=***&sig=***"),
        ("s3://bucket/runs/a@b:c@d, http://mlflow:5000 and me@corp.example", None),
        ("hf://datasets/org/name@main/a.csv?workflowType=machine_learning", None),
    ],
)
def test_an_address_loses_its_credentials_and_nothing_else(text, shown):
    assert without_secrets(text) == (shown or text)


@pytest.mark.parametrize(
    ("name", "hidden"),
    [
        *((name, True) for name in ("PGPASSWORD", "MYSQL_PWD", "DB_PASS", "WANDB_API_KEY")),
        ("OLDPWD", False),
        ("AWS_WEB_IDENTITY_TOKEN_FILE", False),
    ],
)
def test_a_secret_variables_value_is_hidden(monkeypatch, name, hidden):
    monkeypatch.setenv(name, "open/sesame")
    assert ("open/sesame" not in without_secrets("it is open/sesame")) == hidden


@pytest.mark.parametrize(
    "setting",
    [
        "mlflow.uri=https://me:sesame sesame@host",
        "mlflow.uri=postgresql://me:a@sesame/x@db/mlflow",
        f"mlflow.uri=['https://me:sesame{'x' * 80}@host']",
        "mlflow.uri=file://me:a/sesame@host",
    ],
)
def test_an_error_about_an_address_does_not_show_its_password(setting):
    result = CliRunner().invoke(app, ["train", "model.name=a", "data.train=b", setting])
    assert result.exit_code == 2
    assert "mlflow.uri" in result.stderr
    assert "sesame" not in result.output


def test_columns_line_up_under_wide_characters_and_cells_are_neither_markup_nor_wrapped():
    long = "word " * 50 + "end"
    assert aligned([["日本", "[bold]a"], ["abc", long]]) == f"  日本  [bold]a\n  abc   {long}"
