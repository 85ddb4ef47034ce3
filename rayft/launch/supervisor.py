"""The driver's loop: order a group of workers, record what it does, and replace it when need be."""

import contextlib
import dataclasses
import secrets
import signal
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import ray
from ray import cloudpickle

from rayft.checkpoint.parts import ShardWritten
from rayft.data.feeding.feed import source_rows
from rayft.engine.job import Job, Planned, Ready, StepDone
from rayft.errors import TrainingError
from rayft.launch.train import trainer
from rayft.launch.cluster.capacity import Capacity
from rayft.launch.policy.failures import Cause, Failure, first_cause, smaller_passes_could_help
from rayft.launch.train.group import LONGEST_PAUSE_S, Group
from rayft.launch.policy.hangs import HangWatch
from rayft.launch.cluster.local import drives_a_local_cluster
from rayft.launch.train.mailbox import CLOSED, HURRY, STOP, Mailbox
from rayft.launch.messages import GroupOrder, Ended, GroupBroke, Placed
from rayft.launch.cluster.nodes import NodePool
from rayft.launch.policy.memory_backoff import remembered_retreats, retreat_event
from rayft.launch.policy.retries import Retries
from rayft.launch.signals import Signals
from rayft.run.live.attempt import Attempt

_POLL_S = 0.1
_WAIT_FOR_ECHOES_S = 0.3
_WAIT_FOR_REPORT_S = LONGEST_PAUSE_S + 1.0  # the controller may have just begun a pause
_WAIT_FOR_RAY_TRAIN_S = 20.0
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
    def __init__(self, session: Attempt, signals: Signals) -> None:
        self._session = session
        self._signals = signals
        self._tracker, self._ledger = session.tracker, session.ledger
        self._pool = NodePool(session.config, session.folder.uri, session.lease.file)
        self._capacity = Capacity(session.config, self._pool, session.tracker)
        self._retries = Retries(session.config.parallel.max_failures)
        self._retreats = remembered_retreats(session.config, session.tracker.log.events())
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        self._mailbox: Any = ray.remote(num_cpus=0, label_selector=here)(Mailbox).remote(
            drives_a_local_cluster()
        )
        self._group: Group | None = None
        self._gap: _Gap | None = None
        self._attempts = 0
        self._restart_s = 0.0
        self._last_step_at = time.monotonic()
        self._train_error: Exception | None = None
        self._notices: set[str] = set()
        self._signal_answered = False

    def run(self) -> None:
        """Returns when the last checkpoint is where training should end, or a signal has been obeyed."""
        if self._retreats:
            kept = "Memory ran out earlier, so the smaller budget stays until a `parallel` setting changes."
            self._tracker.event("notice", cause=kept)
        with self._ray_train() as train_thread:
            while self._group or not (self._session.has_arrived() or self._signals.received):
                self._session.lease.check()
                self._tracker.tick()
                self._capacity.refresh(self._group)
                train_has_ended = not train_thread.is_alive()
                if self._group:
                    self._attend(self._group)
                elif chosen := self._capacity.nodes_to_start():
                    self._order(chosen)
                if train_has_ended and not self._session.has_arrived():
                    raise TrainingError(
                        f"Ray Train's controller ended: {self._train_error}\n"
                        "The same command continues the run."
                    )
                self._pause()

    def _pause(self) -> None:
        """A signal ends it."""
        for _ in range(max(1, round(self._group.pause_s / _POLL_S)) if self._group else 1):
            time.sleep(_POLL_S)
            if self._signals.received:
                return

    @contextlib.contextmanager
    def _ray_train(self) -> Iterator[threading.Thread]:
        def fit() -> None:
            # `auto` takes what is there, and asks the autoscaler for nothing more.
            wanted = 1 if self._session.config.parallel.workers == "auto" else self._capacity.range.most
            try:
                trainer.fit(self._mailbox, self._pool.resource, wanted)
            except Exception as error:
                self._train_error = error

        thread = threading.Thread(target=fit, daemon=True)
        try:
            self._capacity.check_at_start()
            self._signals.can_wait = True
            thread.start()
            yield thread
        finally:
            with contextlib.suppress(ray.exceptions.RayError):
                self._mailbox.order.remote(CLOSED)
                if self._group:
                    self._pool.end_workers(self._group.chosen)
                if thread.is_alive():
                    thread.join(_WAIT_FOR_RAY_TRAIN_S)
                self._pool.dismiss(self._pool.nodes.values())
                ray.kill(self._mailbox)
            self._signals.can_wait = False

    def _order(self, chosen: dict[str, int]) -> None:
        session, data = self._session, self._session.data
        job = Job(
            config=session.config,
            run_uri=session.folder.uri,
            steps_per_epoch=session.record.resolved.steps_per_epoch,
            longest=data.longest,
            has_eval=bool(data.eval_examples),
            resume_step=self._ledger.step,
            attempt=secrets.token_hex(4),
            node_sizes=(),  # known once Ray Train has given out the ranks
            retreats=self._retreats,
        )
        self._attempts += 1
        node_ids = [node_id for node_id, count in chosen.items() for _ in range(count)]
        task = cloudpickle.dumps((job, data))
        attempt = GroupOrder(
            self._attempts, node_ids, self._pool.threads(chosen), task, self._pool.python(chosen)
        )
        self._mailbox.order_attempt.remote(attempt)
        names = {node_id: self._pool.nodes[node_id].name for node_id in chosen}
        self._group = Group(chosen, names, job.resume_step, HangWatch(self._restart_s or None))

    def _attend(self, group: Group) -> None:
        hung = self._read_mail(group)
        node_is_gone = group.chosen.keys() - self._pool.nodes.keys()
        if group.outcome:
            self._close(group, group.stop_cause or "", failed=False)
        elif self._signals.impatient or (self._signals.received and group.stepping_since is None):
            self._close(group, "", failed=False)
        elif group.broke and group.broke.unplaced:
            self._capacity.could_not_place(group)
            self._group = None
        elif group.failures or group.broke or hung or node_is_gone:
            self._recover(group, hung)
        elif self._signals.received and not self._signal_answered:
            self._signal_answered = True
            self._stop(group, "a signal", hurry=self._signals.received == signal.SIGTERM)
            # SIGKILL may follow before there is an end to record.
            self._tracker.event("stopping", step=group.step, cause=self._signals.cause)
            self._tracker.flush()
            self._session.console.say("Finishing the step and saving. Ctrl-C again leaves at once.")
        elif group.stop_cause:
            return
        elif node := self._capacity.draining_node(group):
            self._stop(group, f"node {node} is being drained", hurry=True)
        elif reason := self._capacity.reason_to_grow(
            group, self._session.last_step - group.step, self._restart_s
        ):
            self._stop(group, reason, hurry=False)

    def _stop(self, group: Group, cause: str, *, hurry: bool) -> None:
        """Hurry when the workers may be killed before their step is done."""
        group.stop_cause = cause
        for order in (STOP, HURRY) if hurry else (STOP,):
            self._mailbox.order.remote(order)

    def _read_mail(self, group: Group) -> list[Failure]:
        """Returns the signs of a hang."""
        messages, pulses = ray.get(self._mailbox.collect.remote(group.pause_s))
        self._session.lease.check()
        for message in map(cloudpickle.loads, messages):
            match message:
                case Placed(workers):
                    group.workers = workers
                    self._pool.watch(workers)
                case Planned():
                    group.planned = message
                case Ready():
                    self._on_ready(group, message)
                case StepDone(metrics):
                    self._on_step(group, metrics)
                case ShardWritten() if parts := group.parts.add(message):
                    self._ledger.commit(parts)
                    self._retries.progressed()
                case Ended(rank, outcome):
                    group.ended[rank] = outcome
                case Failure():
                    group.failures.append(message)
                case GroupBroke():
                    group.broke = group.broke or message
        return group.hangs.failures(pulses)

    def _on_ready(self, group: Group, ready: Ready) -> None:
        group.stepping_since = time.monotonic()
        self._restart_s = group.stepping_since - group.ordered
        self._session.keep_precision(ready.precision)
        for notice in ready.notices:
            if notice not in self._notices:
                self._notices.add(notice)
                self._tracker.event("notice", cause=notice)
        choices = dataclasses.asdict(ready)
        del choices["notices"]
        cause = self._gap.cause if self._gap else "start"
        nodes = list(group.names.values())
        self._tracker.event(
            "workers", step=group.step, workers=group.size, nodes=nodes, cause=cause, **choices
        )

    def _on_step(self, group: Group, metrics: dict[str, Any]) -> None:
        if gap := self._gap:
            self._gap = None
            seconds, redone = time.monotonic() - gap.since, gap.step - group.step
            cost = {"step": group.step, "cause": gap.cause, "seconds": seconds, "steps_redone": redone}
            if gap.failed:
                self._tracker.event("recovered", **cost)
            if gap.workers != group.size or not gap.failed:
                self._tracker.event("resize", from_workers=gap.workers, to_workers=group.size, **cost)
        self._last_step_at = time.monotonic()
        group.note_step(metrics["step"], metrics["step_s"])
        self._tracker.step(metrics)

    def _close(self, group: Group, cause: str, *, failed: bool) -> None:
        if group.outcome is None:
            self._pool.end_workers(group.chosen)
        self._group = None
        self._gap = self._gap or _Gap(self._last_step_at, cause, failed, group.size, group.step)
        if failed and not self._gap.failed:
            self._gap = dataclasses.replace(self._gap, cause=cause, failed=True)
        self._ledger.rewind()

    def _recover(self, group: Group, hung: list[Failure]) -> None:
        time.sleep(_WAIT_FOR_ECHOES_S)
        dead = self._pool.dead_workers(group.chosen)
        self._read_mail(group)
        deadline = time.monotonic() + _WAIT_FOR_REPORT_S
        while any(dead.values()) and not group.broke and time.monotonic() < deadline:
            time.sleep(_POLL_S)  # only Ray Train's report tells whether Ray killed it for its memory
            self._read_mail(group)
        group.failures += hung
        failures = group.diagnosed(dead)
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
            "failure",
            step=cause.first.step,
            cause=cause.first.text,
            ranks=cause.ranks,
            nodes=cause.nodes,
            steps_redone=group.step - self._ledger.step,
            details=(report := self._session.keep_failure_report(details)),
        )
        spare = self._capacity.spare_nodes()
        helps = smaller_passes_could_help(cause.first, self._pool.resource)
        verdict = self._retries.after(
            cause, set(spare), helps and bool(group.planned and group.planned.can_retreat)
        )
        if not verdict.retry:
            where = f"Full tracebacks: {report}" if report and cause.first.kind != "input" else ""
            raise cause.as_error(self._rows_at_fault(cause.first), verdict.reason, where)
        if verdict.retreat and group.planned:
            self._retreats += 1
            fields = retreat_event(self._session.config, self._retreats, group.planned)
            self._tracker.event("retreat", step=cause.first.step, **fields)
        if verdict.avoid_node:
            minutes = self._pool.ban(spare[verdict.avoid_node]) / 60
            self._tracker.event(
                "notice",
                cause=f"Node {verdict.avoid_node} keeps failing, so it is left out for {minutes:g} minutes.",
            )

    def _rows_at_fault(self, failure: Failure) -> str:
        if failure.kind != "not finite":
            return ""
        rows = source_rows(self._session.data, self._session.config, failure.step)
        return f"The step's rows: {', '.join(rows[:64])}{f' and {len(rows) - 64} more' if rows[64:] else ''}."
