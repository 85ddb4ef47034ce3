"""How an attempt ends: finished, paused, interrupted or failed, or declared finished by `rayft.finish`."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import cast

from rayft.best_metric import USUAL_METRIC, is_evaluated
from rayft.checkpoint.manifest import CheckpointManifest, Progress
from rayft.checkpoint.store import best_step
from rayft.engine.job import is_out_of_patience, reaches_target
from rayft.errors import (
    ConfigError,
    DamagedCheckpointError,
    Interrupted,
    RayftError,
    SetupError,
    TrainingError,
    storage_errors,
)
from rayft.export.final import keep_earlier_final, write_final, write_result
from rayft.export.model_files import Spread
from rayft.launch.policy.failures import RootCause, failure_from
from rayft.models.opened import OpenedModel
from rayft.objectives.choice import best_metric
from rayft.process import Signals
from rayft.run.inputs.content import adapter_of, with_inputs
from rayft.run.inputs.examples import RunExamples
from rayft.run.inputs.vocabulary import vocabulary_for
from rayft.run.lease import FencedFolder, Lease, LeaseLostError
from rayft.run.live.attempt import Attempt
from rayft.run.live.copies import claim
from rayft.run.live.ledger import check_can_continue
from rayft.run.record import RunRecord, read_record
from rayft.run.results import FINAL, Result, StoredResult, is_whole, result_at
from rayft.run.snapshot import Snapshot, checkpoint_snapshot, costs_of, kept_snapshots
from rayft.run.stored_run import Location, open_run
from rayft.storage.checkpoint_paths import committed_steps
from rayft.storage.folder import Folder
from rayft.tracking.console.quiet import quiet_libraries
from rayft.tracking.console.terminal import Console
from rayft.tracking.log import history
from rayft.tracking.log.events import End, Event, LogLine, Notice, Start
from rayft.tracking.log.runlog import RunLog


def finish(run: Location) -> Result:
    """Declare an interrupted, paused or failed run finished at its last checkpoint, and write its result.

    It needs neither the data nor a cluster.
    """
    signals, console = Signals(), Console()
    with signals.handled(), quiet_libraries(), contextlib.ExitStack() as stack:
        stack.callback(console.close)
        stored = open_run(run)
        lease = stack.enter_context(Lease(folder := stored.folder))
        refuse_a_broken_folder(folder)
        record = cast(RunRecord, read_record(folder))
        if record.config.storage != stored.config.storage:  # only this record leads to the old one
            RunExamples(stored.config, vocabulary_for(stored.model), folder, record, keys=()).keep_shards()
        claim(folder, lease)
        record = cast(RunRecord, read_record(folder))  # as it was written, since it is written again
        config = with_inputs(record.config, stored.config.model.name, adapter_of(record.config))
        attempt = Attempt(folder, lease, RunRecord(config, record.resolved), None, console, None)
        stack.callback(lambda: attempt.close(at_once=signals.impatient))
        if result := already_finished(attempt):
            return result
        if not committed_steps(folder):
            raise SetupError(f"{folder} has no checkpoint to finish at. Continue it with rayft train.")
        stored.check_base()
        with failure_recorded(attempt):
            attempt.begin()
            while result is None:  # again, from an earlier checkpoint, if this one proves damaged
                attempt.finish_at(attempt.ledger.step, "declared by rayft finish")
                result = conclusion(attempt, stored.model, signals)
        return result


def refuse_a_broken_folder(folder: Folder) -> None:
    """Raise if the run is unfinished and cannot continue. The caller must hold the lease."""
    events = RunLog(folder).events()
    if not _standing_finish(folder, events):
        check_can_continue(folder, events)


def _standing_finish(folder: Folder, events: Sequence[Event]) -> End | None:
    """Return the latest attempt's end, if it finished the run and its weights are still there."""
    end = history.ending(events)
    if end and end.state == "finished" and (is_whole(folder / FINAL) or _result_of(folder, end)):
        return end
    return None


def _result_of(folder: Folder, end: End) -> StoredResult | None:
    return None if end.result_step is None else result_at(folder, end.result_step)


def already_finished(attempt: Attempt) -> Result | None:
    """Return the result of a finished run.

    The logs decide, so that deleting its checkpoints does not start it again.
    """
    folder, steps, events = attempt.folder, attempt.tracker.log.steps(), attempt.tracker.log.events()
    if not (end := _standing_finish(folder, events)):
        return None
    start, result, final = history.last_event(events, Start), _result_of(folder, end), folder / FINAL
    progress = _logged_progress(end.step, steps).on(attempt.record.resolved.eval_data)
    stays_finished = end.declared and start and start.total_steps == attempt.total_steps
    reason = attempt.reason_to_finish(progress)
    if not stays_finished and reason is None:
        if attempt.ledger.store.steps():
            return None
        raise ConfigError(
            f"{folder} is finished and its checkpoints are gone, so it cannot grow. Start a run "
            f"under another name from {result.uri if result else final}, with lora.init_from or model.name."
        )
    if result and not is_whole(final):
        with storage_errors(f"write {final}"):
            write_final(FencedFolder(folder, attempt.lease.check), result)
    attempt.console.say(
        f"{folder} is already finished, at step {end.step}: there is nothing to train.\n"
        f"The result is in {final}. To go on, {_how_to_go_on(reason or '')}; for a new run, set name."
    )
    return Result(
        state="finished",
        step=end.step,
        run=folder.uri,
        final=final.uri,
        result=result.uri if result else None,
        result_step=end.result_step or end.step,
        metrics=steps[-1] if steps else {},  # a branch may have taken no step
    )


def _logged_progress(step: int, steps: list[LogLine]) -> Progress:
    evaluated = next((line for line in reversed(steps) if is_evaluated(line)), {})
    eval_loss = evaluated.get("eval_loss") if evaluated.get("step") == step else None
    return Progress(
        step,
        eval_loss,
        **{key: evaluated[key] for key in evaluated.keys() & {"evals_since_best", "eval_data"}},
    )


def _how_to_go_on(cause: str) -> str:
    if "train.patience" in cause:
        return "raise train.patience"
    if "train.target_eval_loss" in cause:
        return "lower train.target_eval_loss"
    return "raise train.epochs or train.max_steps"


@contextlib.contextmanager
def failure_recorded(attempt: Attempt) -> Iterator[None]:
    try:
        yield
    except LeaseLostError:
        raise
    except BaseException as error:
        failure, is_users = (
            failure_from(error, None, attempt.ledger.step),
            error is attempt.tracker.on_step.raised,
        )
        is_fault = isinstance(error, Exception) and not isinstance(error, Interrupted)
        with contextlib.suppress(OSError, RayftError):
            attempt.end("failed" if is_fault else "interrupted", "on_step raised " * is_users + failure.text)
        from_storage = failure.kind in ("disk", "storage") and isinstance(error, OSError)
        if not is_users and (from_storage or type(error).__module__.startswith("ray.")):
            raise RootCause(failure, [], []).as_error() from error
        raise


def conclusion(
    attempt: Attempt, model: OpenedModel, signals: Signals, spread: Spread | None = None
) -> Result | None:
    """End the attempt if it is time to, and return how it ended.

    While there are steps to take, return None.
    """
    ledger, result = attempt.ledger, None
    if ledger.latest and (cause := attempt.reason_to_finish(attempt.progress)) is not None:
        attempt.lease.check()
        run = FencedFolder(attempt.folder, attempt.lease.check)
        keep_earlier_final(run, attempt.record)
        snapshot = _step_to_give(attempt, ledger.latest)
        try:
            result = write_result(run, attempt.record, model, snapshot, spread)
        except DamagedCheckpointError as error:
            attempt.lease.check()  # a successor's retention looks like damage
            if not ledger.store.confirms(snapshot.step, error.piece):
                raise TrainingError(
                    f"A node misread a checkpoint that is whole for the driver: {error}. "
                    "Check the nodes' mounts, then run the same command again."
                ) from None
            ledger.discard(snapshot.step, str(error))
            ledger.rewind()
            return conclusion(attempt, model, signals, spread)
        write_final(run, result, None if attempt.config.lora else spread)
        attempt.end("finished", cause, result)
    elif signals.received:
        raise Interrupted(signals.cause, signals.received)
    elif attempt.has_arrived():
        attempt.end("paused", "reached train.stop_after_step")
    else:
        return None
    steps = attempt.tracker.log.steps()
    return Result(
        state="finished" if result else "paused",
        step=ledger.step,
        run=attempt.folder.uri,
        final=(attempt.folder / FINAL).uri if result else None,
        result=result.uri if result else None,
        result_step=result.step if result else None,
        metrics=steps[-1] if steps else {},
    )


def _step_to_give(attempt: Attempt, latest: CheckpointManifest) -> Snapshot:
    """Choose the result's step: the latest, or the best if the patience has run out."""
    config, progress = attempt.config, attempt.progress
    last = checkpoint_snapshot(attempt.ledger.store, latest)
    if not is_out_of_patience(config, progress) or reaches_target(config, progress.eval_loss):
        return last
    kept, _ = kept_snapshots(attempt.folder, attempt.ledger.set_aside)
    costs = costs_of(attempt.tracker.log.steps(), kept)
    comparable = (step for step in kept if step <= last.step and costs[step][1] == progress.eval_data)
    step = best_step({step: costs[step][0] for step in comparable})
    if step is None:
        return last
    is_best = costs[step][0] == progress.best_cost
    among = "" if is_best else " of those that are kept. The best step's checkpoint is gone or damaged"
    best = "lowest evaluation loss" if (metric := best_metric(config)) == USUAL_METRIC else f"best {metric}"
    attempt.tracker.event(Notice(cause=f"The result is step {step}, which has the {best}{among}."))
    return kept[step]
