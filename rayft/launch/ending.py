"""How an attempt ends: finished, paused, interrupted or failed."""

import contextlib
from collections.abc import Iterator

from rayft.checkpoint.manifest import Progress
from rayft.errors import ConfigError, DamagedCheckpointError, Interrupted, RayftError, TrainingError
from rayft.export.final import write_final
from rayft.export.model_files import Spread
from rayft.launch.policy.faults.failures import Cause, failure_from
from rayft.launch.signals import Signals
from rayft.models.opened import OpenedModel
from rayft.run.lease import LeaseLostError
from rayft.run.live.attempt import Attempt
from rayft.run.live.ledger import check_can_continue
from rayft.run.live.result import Result
from rayft.run.stored.snapshot import is_whole
from rayft.storage.folder import Folder
from rayft.tracking.log import history
from rayft.tracking.log.events import Start
from rayft.tracking.log.runlog import LogLine, RunLog


def refuse_a_broken_folder(folder: Folder) -> None:
    """A finished run needs no checkpoint. Hold the lease."""
    events = RunLog(folder).events()
    end = history.ending(events)
    if not (end and end.state == "finished" and is_whole(folder / "final")):
        check_can_continue(folder, events)


def already_finished(attempt: Attempt) -> Result | None:
    """By the logs, so that deleting a finished run's checkpoints does not start it again."""
    steps, events = attempt.tracker.log.steps(), attempt.tracker.log.events()
    start, end, final = history.last_event(events, Start), history.ending(events), attempt.folder / "final"
    if not (end and end.state == "finished" and is_whole(final)):
        return None
    progress = _logged_progress(end.step, steps).on(attempt.record.resolved.eval_data)
    stays_finished = end.declared and start and start.total_steps == attempt.total_steps
    if not stays_finished and attempt.reason_to_finish(progress) is None:
        if attempt.ledger.store.steps():
            return None
        raise ConfigError(
            f"{attempt.folder} is finished and its checkpoints are gone, so it cannot grow. Start a run "
            f"under another name from {final}, with lora.init_from or model.name."
        )
    attempt.console.say(
        f"{attempt.folder} is already finished, at step {end.step}: there is nothing to train.\n"
        f"The result is in {final}. To go on, {_how_to_go_on(end.cause)}; for a new run, set name."
    )
    metrics = steps[-1] if steps else {}  # a branch may have taken no step
    return Result(state="finished", step=end.step, run=attempt.folder.uri, final=final.uri, metrics=metrics)


def _logged_progress(step: int, steps: list[LogLine]) -> Progress:
    evaluated = next((line for line in reversed(steps) if "eval_loss" in line), {})
    eval_loss = evaluated["eval_loss"] if evaluated.get("step") == step else None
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
            raise Cause(failure, [], []).as_error() from error
        raise


def conclusion(
    attempt: Attempt, model: OpenedModel, signals: Signals, spread: Spread | None = None
) -> Result | None:
    """How the run ends, or None while there are steps to take."""
    ledger, final = attempt.ledger, None
    if ledger.latest and (cause := attempt.reason_to_finish(attempt.progress)) is not None:
        attempt.lease.check()
        try:
            write_final(
                attempt.record, model, ledger.store, ledger.latest, final := attempt.folder / "final", spread
            )
        except DamagedCheckpointError as error:
            attempt.lease.check()  # a successor's retention looks like damage
            if not ledger.store.confirms(ledger.step, error.piece):
                raise TrainingError(
                    f"A node misread a checkpoint that is whole for the driver: {error}. "
                    "Check the nodes' mounts, then run the same command again."
                ) from None
            ledger.discard(ledger.step, str(error))
            ledger.rewind()
            return conclusion(attempt, model, signals, spread)
        attempt.end("finished", cause, final.uri)
    elif signals.received:
        raise Interrupted(signals.cause, signals.received)
    elif attempt.has_arrived():
        attempt.end("paused", "reached train.stop_after_step")
    else:
        return None
    steps = attempt.tracker.log.steps()
    return Result(
        state="finished" if final else "paused",
        step=ledger.step,
        run=attempt.folder.uri,
        final=final.uri if final else None,
        metrics=steps[-1] if steps else {},
    )
