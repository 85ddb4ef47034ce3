"""The driver's loop: look, let supervision decide, and carry out its orders."""

import contextlib
import secrets
import signal
from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

from rayft.checkpoint.store import UnseenShardError
from rayft.data.feeding.feed import source_rows
from rayft.engine.job import Job
from rayft.errors import RayftError, SetupError, Stop
from rayft.launch.policy import orders
from rayft.launch.policy.capacity import LeastThatFit
from rayft.launch.policy.failures import Failure, failure_from, first_cause, may_pass
from rayft.launch.policy.orders import ClusterSeen, Confirmed, RunSeen, ShardsUnseen
from rayft.launch.policy.recovery import remembered_backoffs
from rayft.launch.policy.sizing import Supply, sizing_notices
from rayft.launch.policy.supervision import Supervision
from rayft.process import CLOCK, Clock, Signals
from rayft.run.live.attempt import Attempt
from rayft.tracking.log.events import Event, Notice, Stopping

POLL_S = 0.1
_STORAGE_PAUSES_S = (1, 2, 4, 8, 15, 15, 15)


class Cluster(Protocol):
    weight_cache: str

    def look(self) -> ClusterSeen:
        """Return what can be seen at present, without waiting for a node or an actor."""

    def start(self, order: orders.StartGroup, job: Job, /) -> None: ...

    def carry_out(self, order: orders.ClusterOrder) -> None: ...


class Supervisor:
    def __init__(
        self,
        attempt: Attempt,
        signals: Signals,
        cluster: Cluster,
        supply: Supply,
        least_that_fit: LeastThatFit,
        clock: Clock = CLOCK,
    ) -> None:
        self._attempt, self._signals, self._cluster, self._clock = attempt, signals, cluster, clock
        self._tracker, self._ledger = attempt.tracker, attempt.ledger
        backoffs = remembered_backoffs(attempt.config, attempt.tracker.log.events())
        self._notices = sizing_notices(attempt.config, supply)
        if backoffs:
            self._notices += [
                "Memory ran out earlier, so the reduced settings stay until a `parallel` setting changes."
            ]
        self._supervision = Supervision(attempt.config, supply, least_that_fit, attempt.last_step, backoffs)
        self._answers: list[object] = []
        self._group_id = ""
        self._report: str | None = None
        self._raised: BaseException | None = None  # by `on_step`

    def run(self) -> None:
        """Supervise until the last checkpoint is where training should end, or a signal has been obeyed.

        It also returns if the workers were past the step at which `on_step` raised Stop, and could not save
        it. Another supervisor then trains up to that step from the last checkpoint.
        """
        for notice in self._notices:
            self._carry_out(Notice(cause=notice))
        while self._supervision.group or not (self._attempt.has_arrived() or self._signals.received):
            self._with_retries(self._attempt.lease.check)
            self._tracker.tick()
            for order in self._supervision.decide(self._look(), self._run_seen(), self._clock.now()):
                self._carry_out(order)
            if self._raised is not None and self._workers_are_done():
                break
            self._clock.sleep(POLL_S)
        if self._raised is not None and not isinstance(self._raised, Stop):
            raise self._raised
        if self._raised is not None and not (self._attempt.has_arrived() or self._signals.received):
            steps = f"{self._ledger.step + 1} to {self._attempt.last_step}"
            self._carry_out(
                Notice(cause=f"The workers were past the step to stop at, and redo steps {steps}.")
            )

    def _look(self) -> ClusterSeen:
        seen = self._cluster.look()
        for node in seen.nodes:
            if node.agent and node.agent.report and node.agent.report.usage:
                self._tracker.node_usage(node.name, node.agent.report.usage)
        return seen

    def _workers_are_done(self) -> bool:
        group = self._supervision.group
        if group and group.outcome and not self._attempt.has_arrived():  # all that they saved was too late
            self._carry_out(orders.Rewind())
            return True
        return group is None

    def _run_seen(self) -> RunSeen:
        signals, answers, self._answers = self._signals, self._answers, []
        return RunSeen(
            saved=self._attempt.progress,
            has_arrived=self._attempt.has_arrived(),
            signal=signals.cause or (None if self._raised is None else "on_step raised."),
            # A hurried save is of the last finished step, which most likely is still the one to stop at.
            must_hurry=signals.received not in (None, signal.SIGINT) or isinstance(self._raised, Stop),
            is_impatient=signals.impatient,
            answers=answers,
        )

    def _carry_out(self, order: orders.Order) -> None:
        self._with_retries(self._attempt.lease.check)
        match order:
            case orders.LogStep(metrics):
                if (raised := self._attempt.log_step(metrics)) is not None:
                    self._raised = raised
            case Stopping() if not self._signals.received:
                pass  # for `on_step`, which does not interrupt the run
            case Stopping():
                self._tracker.event(order)
                self._attempt.console.say("Finishing the step and saving. Ctrl-C again leaves at once.")
                self._with_retries(self._tracker.flush)  # SIGKILL may follow before there is an end to record
            case Event():
                self._tracker.event(order)
            case orders.Commit(parts) if parts[0].progress.step > self._attempt.last_step:
                pass  # of a step after a Stop
            case orders.Commit(parts):
                try:
                    self._with_retries(lambda: self._ledger.commit(parts))
                except UnseenShardError as error:
                    self._answers.append(ShardsUnseen(error.indexes, str(error)))
            case orders.KeepPrecision(precision):
                self._with_retries(lambda: self._attempt.keep_precision(precision))
            case orders.Confirm(failure):
                self._with_retries(lambda: self._answers.append(Confirmed(self._meets_too(failure))))
            case orders.Rewind():
                self._with_retries(self._ledger.rewind)
                with contextlib.suppress(OSError):  # retention comes to it in time
                    self._ledger.store.remove_unfinished(self._group_id)
            case orders.ReportFailure(event, tracebacks):
                self._report = self._attempt.keep_failure_report(tracebacks)
                self._carry_out(replace(event, details=self._report))
            case orders.GiveUp(RayftError() as error):
                raise error
            case orders.GiveUp(cause, reason) if not isinstance(cause, RayftError):
                where = (
                    f"Full tracebacks: {self._report}" if self._report and cause.first.kind != "input" else ""
                )
                raise cause.as_error(rows_at_fault(self._attempt, cause.first), reason, where)
            case orders.StartGroup():
                self._group_id = secrets.token_hex(4)
                job = self._attempt.job(self._group_id, order.memory_backoffs, self._cluster.weight_cache)
                self._cluster.start(order, job)
            case _ if isinstance(order, orders.ClusterOrder):
                self._cluster.carry_out(order)

    def _meets_too(self, failure: Failure) -> bool:
        if failure.kind == "disk":
            return self._attempt.disk_is_full()
        if failure.kind == "input":
            return failure.error_name == "ModelError" and self._attempt.base_has_changed()
        if is_damaged := self._ledger.store.confirms(self._ledger.step, failure.piece):
            self._ledger.discard(self._ledger.step, failure.text)
        return is_damaged

    def _with_retries(self, action: Callable[[], None]) -> None:
        """Retry the action while a network disk fails for a moment. The workers go on meanwhile."""
        for pause_s in (*_STORAGE_PAUSES_S, None):
            try:
                self._attempt.lease.check()  # each time: another driver may have taken over in a pause
                action()
                return
            except (OSError, SetupError) as error:
                if (failure := failure_from(error, None, self._ledger.step)).kind == "disk":
                    raise first_cause([failure], {}).as_error() from error
                if pause_s is None or self._signals.impatient or not may_pass(error):
                    raise
                self._clock.sleep(pause_s)


def rows_at_fault(attempt: Attempt, failure: Failure) -> str:
    if failure.kind != "not finite":
        return ""
    rows = source_rows(
        attempt.data, attempt.config, failure.step - attempt.record.resolved.steps_on_other_data
    )
    return f"The step's rows: {', '.join(rows[:64])}{f' and {len(rows) - 64} more' if rows[64:] else ''}."
