"""`rayft.status`: how a run is doing, from its folder alone. It needs neither Ray nor torch."""

import os
import time

from rayft.errors import SetupError
from rayft.run.lease import live_driver
from rayft.run.record import read_record
from rayft.storage.folder import Folder
from rayft.storage.location import open_folder
from rayft.tracking.log.runlog import RunLog
from rayft.tracking.summary.run_summary import RunSummary, summarise

_MOST_SUGGESTIONS = 10


def status(run: str | os.PathLike[str]) -> RunSummary:
    """The state of the run in that folder or at that URI, whether it is live or has ended."""
    return summary_and_losses(os.fspath(run))[0]


def summary_and_losses(run: str) -> tuple[RunSummary, list[tuple[int, float]]]:
    try:
        folder = open_folder(run)
        driver = live_driver(folder)  # before the logs, or a run that ends in between would look dead
        if driver is None:
            _check_is_run(folder)
        read_record(folder)  # refuses a format newer than this version knows
        digest, address = RunLog(folder).digest(), f"{driver.host}:{driver.pid}" if driver else None
        return summarise(folder, digest, driver=address, now=time.time()), digest.steps.losses()
    except OSError as error:
        raise SetupError(
            f"Cannot read {run}: {error}. RUN is a run's folder, such as runs/default."
        ) from None


def _check_is_run(folder: Folder) -> None:
    if is_run(folder):
        return
    inside = [f"{folder}/{name}" for name in folder.children()[:100] if is_run(folder / name)]
    remedy = "RUN is <storage>/<name>, such as runs/default."
    if inside:
        remedy = "It holds these:\n" + "\n".join(f"  {run}" for run in inside[:_MOST_SUGGESTIONS])
    raise SetupError(f"There is no run at {folder}. {remedy}")


def is_run(folder: Folder) -> bool:
    return folder.exists("config.yaml") or folder.exists("events.jsonl")
