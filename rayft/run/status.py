"""`rayft status`: how one run or a storage's runs are doing. It needs neither Ray nor torch."""

import json
import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

from rayft.best_metric import USUAL_METRIC, cost, is_rewarded
from rayft.config.loading import RECORD_KEY
from rayft.config.validation import flattened
from rayft.errors import InputError, SetupError, storage_errors
from rayft.run.lease import live_driver
from rayft.run.record import RunRecord, read_record
from rayft.storage.checkpoint_paths import checkpoint_name, committed_steps, result_name
from rayft.storage.folder import Folder
from rayft.storage.location import open_folder
from rayft.tracking.backends.mlflow.address import read_link
from rayft.tracking.log import history
from rayft.tracking.log.digest import Digest, StepTotals
from rayft.tracking.log.events import Event, Failed, LogLine, Recovered, Start, Waiting, Workers
from rayft.tracking.log.runlog import RunLog

_MOST_SUGGESTIONS = 10
_NOT_COMPARED = ("name", "storage", "k8s", "mlflow", "wandb", "tensorboard", RECORD_KEY)
_READS_AT_ONCE = 16


@dataclass(frozen=True)
class PastFailure:
    time: float
    step: int | None
    cause: str
    ranks: list[int]
    nodes: list[str]
    steps_redone: int | None
    seconds: float | None
    """Until the next finished step, if there has been one."""
    phases: dict[str, float] = field(default_factory=dict)
    """Where those seconds went, in order."""


@dataclass(frozen=True)
class WorkerSpan:
    first_step: int
    last_step: int
    workers: int


@dataclass(frozen=True)
class KeptCheckpoint:
    step: int
    uri: str
    bytes: int | None


@dataclass(frozen=True)
class RunSummary:
    """A run at one moment, live or ended. Its fields are `rayft status --json`."""

    run: str
    state: str
    """starting, running, waiting, recovering, dead, finished, paused, interrupted or failed."""
    cause: str | None
    driver: str | None
    """`host:pid` of the live driver."""
    updated: float | None
    step: int
    total_steps: int | None
    seconds_left: float | None
    loss: float | None
    eval_loss: float | None
    tokens_per_s: float | None
    goodput: float | None
    workers: list[WorkerSpan]
    failures: list[PastFailure]
    checkpoints: list[KeptCheckpoint]
    final: str | None
    mlflow: str | None
    result: str | None = None
    """The folder in `results/` that `final` is a copy of."""
    reward: float | None = None
    """Of the last step's samples, if the run trains on rewards."""
    eval_reward: float | None = None


def summarise(folder: Folder, digest: Digest, *, driver: str | None, now: float) -> RunSummary:
    steps, events = digest.steps.recent, digest.current.events
    start, end = history.last_event(events, Start), history.ending(events)
    state, cause = _state(steps, events, live=driver is not None)
    total_steps = start.total_steps if start else None
    updated = max([step["time"] for step in steps[-1:]] + [event.time for event in events[-1:]], default=None)
    link = read_link(folder)
    return RunSummary(
        run=folder.uri,
        state=state,
        cause=cause or None,
        driver=driver,
        updated=updated,
        step=steps[-1]["step"] if steps else 0,
        total_steps=total_steps,
        seconds_left=history.seconds_left(steps, total_steps) if driver and total_steps and not end else None,
        loss=steps[-1].get("loss") if steps else None,
        eval_loss=digest.steps.eval_loss,
        reward=steps[-1]["reward"] if steps and is_rewarded(steps[-1]) else None,
        eval_reward=digest.steps.eval_reward,
        tokens_per_s=history.tokens_per_s(steps),
        goodput=end.goodput if end else _goodput(digest.steps, now if driver else updated),
        workers=[WorkerSpan(*span) for span in digest.steps.spans],
        failures=_failures(events),
        checkpoints=_kept_checkpoints(folder, events),
        final=f"{folder}/final" if end and end.final else None,
        result=f"{folder}/{result_name(end.result_step)}" if end and end.result_step else None,
        mlflow=link.where_to_look() if link else None,
    )


def _state(steps: Sequence[LogLine], events: Sequence[Event], *, live: bool) -> tuple[str, str | None]:
    if end := history.ending(events):
        return end.state, end.cause
    if not live and (signalled := history.stopping(events)):
        return "interrupted", signalled.cause
    if not live:
        return "dead", "its driver is gone and recorded no end"
    latest = history.last_event(events, Start, Waiting, Failed, Workers, Recovered)
    if latest is None:
        return "starting", None
    stepped_since = bool(steps) and steps[-1]["time"] > latest.time
    if stepped_since or isinstance(latest, Workers | Recovered):
        return "running", None
    if isinstance(latest, Start):
        return "starting", None
    return "waiting" if isinstance(latest, Waiting) else "recovering", latest.cause


def _goodput(steps: StepTotals, until: float | None) -> float | None:
    """Of an attempt that has not recorded its own."""
    if steps.first_step_began is None or until is None or (elapsed := until - steps.first_step_began) <= 0:
        return None
    return min(steps.busy_s / elapsed, 1.0)


def _failures(events: Sequence[Event]) -> list[PastFailure]:
    failures: list[PastFailure] = []
    seconds, phases = None, dict[str, float]()
    for event in reversed(events):
        if isinstance(event, Recovered | Start):
            seconds, phases = (event.seconds, event.phases) if isinstance(event, Recovered) else (None, {})
        elif isinstance(event, Failed):
            failures.append(
                PastFailure(
                    event.time,
                    event.step,
                    event.cause,
                    event.ranks,
                    event.nodes,
                    event.steps_redone,
                    seconds,
                    phases,
                )
            )
    return failures[::-1]


def _kept_checkpoints(folder: Folder, events: Sequence[Event]) -> list[KeptCheckpoint]:
    """By what is in the folder: a killed driver may not have recorded its last save or removal."""
    records, kept = history.saved_checkpoints(events), []
    for step in committed_steps(folder):
        record = records.get(step)
        if record is None or record.state != "damaged":
            kept.append(
                KeptCheckpoint(step, f"{folder}/{checkpoint_name(step)}", record.bytes if record else None)
            )
    return kept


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


@dataclass(frozen=True)
class ListedRun:
    """One run in a listing. Its fields are an item of `rayft status STORAGE --json`."""

    name: str
    run: str
    state: str
    cause: str | None
    step: int = 0
    total_steps: int | None = None
    loss: float | None = None
    best_eval_loss: float | None = None
    best_step: int | None = None
    best_metric: str = USUAL_METRIC
    best_value: float | None = None
    """Of `best_metric`. It is also `best_eval_loss`, if that is the metric."""
    settings: dict[str, Any] = field(default_factory=dict)
    """The settings in which the runs differ."""


def runs_in(storage: str) -> list[ListedRun]:
    """The runs in that storage, with the best first. A folder that is itself a run has none."""
    folder = open_folder(storage)
    with storage_errors(f"read {folder}"), ThreadPoolExecutor(_READS_AT_ONCE) as threads:
        names = [] if is_run(folder) else folder.children()
        runs = [run for run in threads.map(lambda name: _listed(folder / name, name), names) if run]
    seen: dict[str, set[str]] = {}
    for run in runs:
        for key, value in run.settings.items():
            seen.setdefault(key, set()).add(json.dumps(value))
    runs = [
        replace(run, settings={key: value for key, value in run.settings.items() if len(seen[key]) > 1})
        for run in runs
    ]
    return sorted(
        runs,
        key=lambda run: (
            run.best_value is None,
            run.best_metric,
            cost(run.best_metric, run.best_value),
            run.name,
        ),
    )


def _listed(folder: Folder, name: str) -> ListedRun | None:
    try:
        if not is_run(folder):
            return None
        driver, record = live_driver(folder), read_record(folder)
        digest = RunLog(folder).digest()
    except (OSError, InputError) as error:  # one such run should not hide the others
        return ListedRun(name, folder.uri, "unreadable", str(error))
    summary = summarise(folder, digest, driver=driver.host if driver else None, now=time.time())
    metric = digest.steps.best_metric
    best = cost(metric, digest.steps.best_cost)  # which undoes itself
    return ListedRun(
        name=name,
        run=folder.uri,
        state=summary.state,
        cause=summary.cause,
        step=summary.step,
        total_steps=summary.total_steps,
        loss=summary.loss,
        best_eval_loss=best if metric == USUAL_METRIC else None,
        best_metric=metric,
        best_value=best,
        best_step=digest.steps.best_step,
        settings=_settings(record) if record else {},
    )


def _settings(record: RunRecord) -> dict[str, Any]:
    values = {key: value for key, value in record.values().items() if key not in _NOT_COMPARED}
    sources = {f"data.{key}": values["data"].pop(key) for key in ("train", "eval")}  # whole, in any form
    return {**flattened(values), **sources, "lora": values["lora"] is not None}
