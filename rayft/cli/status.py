"""`rayft status`."""

import dataclasses
import json
import shutil
import sys
import time
from typing import Annotated

import typer

from rayft.cli.arguments import JsonFlag
from rayft.cli.output import errors_as_exit_codes
from rayft.errors import SetupError
from rayft.redaction import printable
from rayft.storage.folder import Folder
from rayft.storage.location import open_folder

_WIDEST_CURVE = 80
_MOST_SUGGESTIONS = 10


def command(
    run: Annotated[
        str, typer.Argument(metavar="RUN", help="A run's folder or s3:// URI.", show_default=False)
    ],
    as_json: JsonFlag = False,
) -> None:
    """Show how a run is doing, or how it ended.

    Example: rayft status runs/support-bot
    """
    with errors_as_exit_codes():
        try:
            print(_report(open_folder(run), as_json))
        except OSError as error:
            raise SetupError(
                f"Cannot read {run}: {error}. RUN is a run's folder, such as runs/default."
            ) from None


def _report(folder: Folder, as_json: bool) -> str:
    from rayft.run.lease import live_driver
    from rayft.run.record import read_record
    from rayft.tracking.runlog import RunLog
    from rayft.tracking.summary import summarise
    from rayft.tracking.summary_text import summary_text

    driver = live_driver(folder)  # before the logs, or a run that ends in between would look dead
    if driver is None:
        _check_is_run(folder)
    read_record(folder)  # refuses a format newer than this version knows
    log = RunLog(folder)
    events, steps, now = log.events(), log.steps(), time.time()
    summary = summarise(
        folder, steps, events, driver=f"{driver.host}:{driver.pid}" if driver else None, now=now
    )
    if as_json:
        return json.dumps(dataclasses.asdict(summary), indent=2)
    width = min(shutil.get_terminal_size().columns, _WIDEST_CURVE)
    encoding = sys.stdout.encoding or "utf-8"
    text = summary_text(summary, steps, now=now, width=width, ascii_only="utf" not in encoding.lower())
    return printable(text).encode(encoding, "backslashreplace").decode(encoding)


def _check_is_run(folder: Folder) -> None:
    if _is_run(folder):
        return
    inside = [f"{folder}/{name}" for name in folder.children()[:100] if _is_run(folder / name)]
    remedy = "RUN is <storage>/<name>, such as runs/default."
    if inside:
        remedy = "It holds these:\n" + "\n".join(f"  {run}" for run in inside[:_MOST_SUGGESTIONS])
    raise SetupError(f"There is no run at {folder}. {remedy}")


def _is_run(folder: Folder) -> bool:
    return folder.exists("config.yaml") or folder.exists("events.jsonl")
