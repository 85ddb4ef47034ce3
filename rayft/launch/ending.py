"""One driver's turn at a run, from the checks to the final model."""

import contextlib
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rayft.config.sections import Config
from rayft.errors import ConfigError, DamagedCheckpointError, Interrupted, RayftError
from rayft.export.final import is_whole, write_final
from rayft.launch.cluster.connection import connected
from rayft.launch.policy.failures import Cause, failure_from
from rayft.launch.fork.starting import ForkServer
from rayft.launch.signals import Signals
from rayft.environment.checks import environment
from rayft.run.directory import lasting_directory
from rayft.run.lease import Lease, LeaseLostError
from rayft.run.live.opening import Opening
from rayft.run.paths import with_absolute_paths
from rayft.run.live.result import Result
from rayft.run.live.attempt import Attempt
from rayft.storage.location import open_folder
from rayft.tracking.log import history
from rayft.tracking.console.terminal import Console


def take_turn(
    config: Config,
    console: Console,
    signals: Signals,
    server: ForkServer | None,
    on_step: Callable[[dict[str, Any]], None] | None,
) -> Result:
    config = with_absolute_paths(config)
    folder = open_folder(config.storage) / config.name
    opening = Opening(config, folder)
    with Lease(folder) as lease, contextlib.ExitStack() as stack:
        if lasting_directory() != Path.cwd():
            # Ray unpacks a job's working directory anew for each node that shares this machine.
            stack.enter_context(contextlib.chdir(tempfile.gettempdir()))

        @functools.cache
        def connect() -> None:
            stack.enter_context(connected(config, server))
            stack.enter_context(signals.handled())  # Ray has just put in a SIGTERM handler of its own

        if opening.needs_cluster():
            connect()
        data = opening.prepare_data(console)
        record, notices = opening.record(data, environment())
        session = Attempt(folder, lease, record, data, console, on_step)
        try:
            return _already_finished(session) or _advance(session, notices, connect, signals)
        finally:
            session.close(at_once=signals.impatient)


def _already_finished(session: Attempt) -> Result | None:
    """By the logs, so that deleting a finished run's checkpoints does not start it again."""
    steps = session.tracker.log.steps()
    end = history.ending(session.tracker.log.events())
    final = session.folder / "final"
    if not (steps and end and end.get("state") == "finished" and is_whole(final)):
        return None
    if not session.is_complete(steps[-1]["step"], steps[-1].get("eval_loss")):
        if session.ledger.store.steps():
            return None
        raise ConfigError(
            f"{session.folder} is finished and its checkpoints are gone, so it cannot grow. Start a run "
            f"under another name from {final}, with lora.init_from or model.name."
        )
    session.console.say(
        f"{session.folder} is already finished, at step {steps[-1]['step']}: there is nothing to train.\n"
        f"The result is in {final}. To go on, raise train.epochs or train.max_steps; for a new run, set name."
    )
    return Result(
        state="finished", step=steps[-1]["step"], run=session.folder.uri, final=final.uri, metrics=steps[-1]
    )


def _advance(session: Attempt, notices: list[str], connect: Callable[[], None], signals: Signals) -> Result:
    try:
        session.begin()
        for notice in notices:
            session.tracker.event("notice", cause=notice)
        while (result := _conclusion(session, signals)) is None:
            connect()
            from rayft.launch.supervisor import Supervisor  # Ray Train takes a second to import

            Supervisor(session, signals).run()
        return result
    except LeaseLostError:
        raise
    except Exception as error:
        failure = failure_from(error, None, session.ledger.step)
        with contextlib.suppress(OSError, RayftError):
            session.end("interrupted" if isinstance(error, Interrupted) else "failed", failure.text)
        if (failure.kind in ("disk", "storage") and isinstance(error, OSError)) or type(
            error
        ).__module__.startswith("ray."):
            raise Cause(failure, [], []).as_error() from error
        raise


def _conclusion(session: Attempt, signals: Signals) -> Result | None:
    """How the run ends, or None while there are steps to take."""
    ledger, final = session.ledger, None
    if ledger.latest and session.has_finished():
        session.lease.check()
        try:
            write_final(session.record, ledger.store, ledger.latest, final := session.folder / "final")
        except DamagedCheckpointError as error:
            session.lease.check()  # a successor's retention looks like damage
            ledger.discard(ledger.step, str(error))
            ledger.rewind()
            return _conclusion(session, signals)
        at_the_end = ledger.step >= session.total_steps
        session.end("finished", "" if at_the_end else "reached train.target_eval_loss", final.uri)
    elif signals.received:
        raise Interrupted(signals.cause, signals.received)
    elif session.has_arrived():
        session.end("paused", "reached train.stop_after_step")
    else:
        return None
    steps = session.tracker.log.steps()
    return Result(
        state="finished" if final else "paused",
        step=ledger.step,
        run=session.folder.uri,
        final=final.uri if final else None,
        metrics=steps[-1] if steps else {},
    )
