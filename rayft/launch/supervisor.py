"""The driver's loop: order a group of workers, record what it does, and replace it when need be."""

import contextlib
import dataclasses
import functools
import secrets
import signal
import time
from dataclasses import dataclass
from typing import Any

from rayft.checkpoint.parts import ShardWritten
from rayft.data.feeding.feed import source_rows
from rayft.engine.job import Job, Message, Planned, Ready, StepDone
from rayft.launch.cluster.capacity import Capacity
from rayft.launch.cluster.nodes import NodePool
from rayft.launch.policy.failures import Cause, Failure, first_cause, smaller_passes_could_help
from rayft.launch.policy.hangs import HangWatch
from rayft.launch.policy.memory_backoff import backoff_event, remembered_backoffs
from rayft.launch.policy.retries import Retries
from rayft.launch.signals import Signals
from rayft.launch.train import tasks
from rayft.launch.train.group import Group
from rayft.launch.train.trainer import POLL_S, TrainRun
from rayft.run.live.attempt import Attempt
from rayft.tracking.log.events import Failed, Notice, Recovered, Resized, Stopping, Workers

_RESTARTS_OF_GOOD_WORK = 2


@dataclass(frozen=True)
class _Gap:
    """The time between one group's last step and the next one's first."""

    since: float
    cause: str
    failed: bool
    workers: int
    step: int


class Supervisor:
    def __init__(self, attempt: Attempt, signals: Signals) -> None:
        self._attempt = attempt
        self._signals = signals
        self._tracker, self._ledger = attempt.tracker, attempt.ledger
        self._pool = NodePool(attempt.config, (attempt.folder.uri, attempt.lease.file))
        self._capacity = Capacity(attempt.config, self._pool, attempt.tracker.event)
        self._train = TrainRun(attempt.config.name, self._pool, self._capacity.wanted, self._on_message)
        self._retries = Retries(attempt.config.parallel.max_failures)
        self._backoffs = remembered_backoffs(attempt.config, attempt.tracker.log.events())
        self._group: Group | None = None
        self._gap: _Gap | None = None
        self._restart_s = 0.0
        self._last_step_at = time.monotonic()
        self._notices: set[str] = set()
        self._signal_answered = False

    def run(self) -> None:
        """Returns when the last checkpoint is where training should end, or a signal has been obeyed."""
        if self._backoffs:
            kept = "Memory ran out earlier, so the smaller budget stays until a `parallel` setting changes."
            self._tracker.event(Notice(cause=kept))
        with contextlib.closing(self._pool):
            self._capacity.check_at_start()
            with self._signals.deferred(), self._train:
                while self._group or not (self._attempt.has_arrived() or self._signals.received):
                    self._look_once()
                    time.sleep(POLL_S)

    def _look_once(self) -> None:
        self._attempt.lease.check()
        self._tracker.tick()
        group = self._group
        if group:
            self._capacity.refresh(group.chosen, replacing=bool(group.stop_cause), is_steady=group.is_steady)
        else:
            self._capacity.refresh({})
        controller_error = self._train.controller_error()  # first, or a normal end could pass for one
        if group:
            self._attend(group)
        elif chosen := self._capacity.nodes_to_start():
            self._order(chosen)
        if controller_error and not self._attempt.has_arrived():
            raise controller_error

    def _order(self, chosen: dict[str, int]) -> None:
        attempt, data = self._attempt, self._attempt.data
        job = Job(
            config=attempt.config,
            run_uri=attempt.folder.uri,
            steps_per_epoch=attempt.record.resolved.steps_per_epoch,
            longest=data.longest,
            has_eval=bool(data.eval_examples),
            resume_step=self._ledger.step,
            group_id=secrets.token_hex(4),
            node_sizes=(),  # known once Ray Train has given out the ranks
            memory_backoffs=self._backoffs,
            edition=attempt.record.resolved.edition,
            end_ids=tuple(attempt.record.resolved.end_of_turn_ids),
        )
        task = functools.partial(tasks.train, job, data)
        self._group = self._train.start(chosen, task, job.resume_step, HangWatch(self._restart_s or None))

    def _attend(self, group: Group) -> None:
        self._train.hear(group)
        if group.outcome:
            self._close(group, group.stop_cause or "", failed=False)
        elif self._signals.impatient or (self._signals.received and group.stepping_since is None):
            self._close(group, "", failed=False)
        elif group.is_unplaced:
            self._capacity.could_not_place(group.chosen)
            self._group = None
        elif self._train.has_failed(group):
            self._recover(group)
        elif self._signals.received and not self._signal_answered:
            self._signal_answered = True
            self._train.stop(group, "a signal", hurry=self._signals.received == signal.SIGTERM)
            # SIGKILL may follow before there is an end to record.
            self._tracker.event(Stopping(step=group.step, cause=self._signals.cause))
            self._tracker.flush()
            self._attempt.console.say("Finishing the step and saving. Ctrl-C again leaves at once.")
        elif group.stop_cause:
            return
        elif node := self._capacity.draining_node(group.chosen):
            self._train.stop(group, f"node {node} is being drained", hurry=True)
        elif group.step_s is not None:
            seconds_left = (self._attempt.last_step - group.step) * group.step_s
            if reason := self._capacity.reason_to_grow(group.chosen, seconds_left, self._restart_s):
                self._train.stop(group, reason, hurry=False)

    def _on_message(self, group: Group, message: Message) -> None:
        self._attempt.lease.check()
        match message:
            case Planned():
                group.planned = message
            case Ready():
                self._on_ready(group, message)
            case StepDone(metrics):
                self._on_step(group, metrics)
            case ShardWritten() if parts := group.parts.add(message):
                self._ledger.commit(parts)
                self._retries.progressed()

    def _on_ready(self, group: Group, ready: Ready) -> None:
        group.stepping_since = time.monotonic()
        self._restart_s = group.stepping_since - group.ordered
        self._attempt.keep_precision(ready.precision)
        for notice in ready.notices:
            if notice not in self._notices:
                self._notices.add(notice)
                self._tracker.event(Notice(cause=notice))
        choices = dataclasses.asdict(ready)
        del choices["notices"]
        cause = self._gap.cause if self._gap else "start"
        nodes = list(group.names.values())
        self._tracker.event(Workers(step=group.step, workers=group.size, nodes=nodes, cause=cause, **choices))

    def _on_step(self, group: Group, metrics: dict[str, Any]) -> None:
        if gap := self._gap:
            self._gap = None
            seconds, redone = time.monotonic() - gap.since, gap.step - group.step
            cost: dict[str, Any] = {"cause": gap.cause, "seconds": seconds, "steps_redone": redone}
            if gap.failed:
                self._tracker.event(Recovered(step=group.step, **cost))
            if gap.workers != group.size or not gap.failed:
                self._tracker.event(
                    Resized(step=group.step, from_workers=gap.workers, to_workers=group.size, **cost)
                )
        self._last_step_at = time.monotonic()
        group.note_step(metrics["step"], metrics["step_s"])
        self._tracker.step(metrics)

    def _close(self, group: Group, cause: str, *, failed: bool) -> None:
        if group.outcome is None:
            self._pool.end_workers(group.chosen)
        self._attempt.lease.check()
        self._group = None
        self._gap = self._gap or _Gap(self._last_step_at, cause, failed, group.size, group.step)
        if failed and not self._gap.failed:
            self._gap = dataclasses.replace(self._gap, cause=cause, failed=True)
        self._ledger.rewind()

    def _recover(self, group: Group) -> None:
        failures = self._train.diagnose(group)
        cause = first_cause(failures, group.node_of_rank())
        if cause.first.kind == "damaged":
            if self._ledger.store.confirms(self._ledger.step, cause.first.piece):
                self._ledger.discard(self._ledger.step, cause.first.text)
                self._close(group, "a damaged checkpoint", failed=True)
                return
            text = f"A worker misread a checkpoint that is whole for the driver: {cause.first.text}."
            cause = dataclasses.replace(
                cause, first=dataclasses.replace(cause.first, kind="error", text=text)
            )
        self._close(group, cause.first.text.partition("\n")[0], failed=True)
        if (
            group.stepping_since
            and self._last_step_at - group.stepping_since > _RESTARTS_OF_GOOD_WORK * self._restart_s
        ):
            self._retries.ran_well()
        self._judge(group, cause, failures)

    def _judge(self, group: Group, cause: Cause, failures: list[Failure]) -> None:
        details = "".join(
            f"--- rank {one.rank}, step {one.step}: {one.text}\n{one.details}\n" for one in failures
        )
        self._tracker.event(
            Failed(
                step=cause.first.step,
                cause=cause.first.text,
                ranks=cause.ranks,
                nodes=cause.nodes,
                steps_redone=group.step - self._ledger.step,
                details=(report := self._attempt.keep_failure_report(details)),
            )
        )
        spare = self._capacity.spare_nodes()
        helps = smaller_passes_could_help(cause.first, self._pool.resource)
        verdict = self._retries.after(
            cause, set(spare), helps and bool(group.planned and group.planned.can_back_off)
        )
        if not verdict.retry:
            where = f"Full tracebacks: {report}" if report and cause.first.kind != "input" else ""
            raise cause.as_error(self._rows_at_fault(cause.first), verdict.reason, where)
        if verdict.back_off and group.planned:
            self._backoffs += 1
            self._tracker.event(
                backoff_event(self._attempt.config, cause.first.step, self._backoffs, group.planned)
            )
        if verdict.avoid_node:
            minutes = self._pool.ban(spare[verdict.avoid_node]) / 60
            left_out = f"Node {verdict.avoid_node} keeps failing, so it is left out for {minutes:g} minutes."
            self._tracker.event(Notice(cause=left_out))

    def _rows_at_fault(self, failure: Failure) -> str:
        if failure.kind != "not finite":
            return ""
        rows = source_rows(self._attempt.data, self._attempt.config, failure.step)
        return f"The step's rows: {', '.join(rows[:64])}{f' and {len(rows) - 64} more' if rows[64:] else ''}."
