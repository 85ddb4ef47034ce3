"""One command's work on a run, from its `start` event to its `end`."""

import contextlib
import dataclasses
import errno
import json
import socket
import time
from collections.abc import Iterable
from typing import cast

from rayft.batch import Prompt
from rayft.checkpoint.manifest import Progress
from rayft.config.sections import Config, Precision, keeps_best
from rayft.data.store.prepared import PreparedData
from rayft.engine.job import Job, TeacherSource, reaches_target, reason_to_finish_early
from rayft.errors import InputError, RayftError, SetupError, Stop, StorageOutageError, storage_errors
from rayft.objectives.choice import with_samples
from rayft.rewards.scoring import Rewards
from rayft.run.inputs.content import Inputs
from rayft.run.lease import Lease
from rayft.run.live.branching import ParentRun
from rayft.run.live.ledger import Ledger
from rayft.run.live.tracked import tracked_datasets, tracked_results
from rayft.run.record import RECORD, RunRecord
from rayft.run.results import FINAL, StoredResult
from rayft.storage.folder import Folder
from rayft.text import without_secrets
from rayft.tracking.console.terminal import Console
from rayft.tracking.log import history
from rayft.tracking.log.events import End, EndState, Finishing, LogLine, Notice, Start
from rayft.tracking.tracker import Callback, Tracker
from rayft.user_code import UserFunction


class Attempt:
    _declared_cause: str | None = None  # why it is to finish at `last_step`, whatever the config says

    def __init__(
        self,
        folder: Folder,
        lease: Lease,
        record: RunRecord,
        data: PreparedData | None,
        console: Console,
        on_step: Callback | None,
        prompts: Iterable[Prompt] = (),
        loss: UserFunction | None = None,
        rewards: Rewards | None = None,
        teacher: TeacherSource | None = None,
    ) -> None:
        self.folder = folder
        self.lease = lease
        self.record = record
        self._data = data
        self._prompts, self._loss, self._rewards, self._teacher = tuple(prompts), loss, rewards, teacher
        self.console = console
        self.total_steps = record.total_steps
        self.last_step = min(record.config.train.stop_after_step or self.total_steps, self.total_steps)
        lease.check()  # tokenizing came first, and may have taken hours
        if not folder.exists(RECORD):  # before any log, or the folder would look like somebody else's
            record.write(folder)
        self.tracker = Tracker(
            record.config,
            folder,
            run_id=record.resolved.run_id,
            parameters=record.parameters(),
            total_steps=self.total_steps,
            console=console,
            on_step=on_step,
            datasets=tracked_datasets(record.config.data, data) if data else [],
            results=lambda: tracked_results(folder, self.record, self.tracker.log),
            has_images=bool(data and data.has_images),
        )
        retention = dataclasses.replace(record.config.checkpoint, keep_best=keeps_best(record.config))
        self.ledger = Ledger(folder, retention, self.tracker, lease.check)

    @property
    def config(self) -> Config:
        """The config as the workers get it."""
        return self.inputs.with_own_adapter(self.record.config)

    @property
    def inputs(self) -> Inputs:
        return Inputs(self.folder, self.record)

    @property
    def data(self) -> PreparedData:
        assert self._data is not None, "an attempt without data takes no step"
        return self._data

    @property
    def longest(self) -> int:
        return with_samples(self.config, self.data.longest)

    def begin(self, notices: Iterable[str] = (), parent: ParentRun | None = None) -> None:
        self.lease.check()
        self.record.write(self.folder)
        logged = max((line["step"] for line in self.tracker.log.steps()[-1:]), default=0)
        self.ledger.rewind()
        cause = "resume" if self.ledger.step or logged else "new run"
        if parent:
            self.tracker.event(Notice(cause=f"Branching from {parent.checkpoint}."))
            with storage_errors(f"copy {parent.checkpoint}"):
                self.ledger.adopt(parent.checkpoint, parent.first_manifest)
        step = self.ledger.step
        self.tracker.event(
            Start(
                step=step,
                total_steps=self.total_steps,
                host=socket.gethostname(),
                cause=cause,
                steps_redone=max(0, logged - step),
            )
        )
        for notice in notices:
            self.tracker.event(Notice(cause=notice))

    def adopt_declared_finish(self) -> None:
        """Takes over the finish of a command that was killed between a Stop and the end of `final/`."""
        declared = history.declared_finish(self.tracker.log.events(), self.total_steps)
        if declared and declared.step <= self.last_step:
            self.last_step, self._declared_cause = declared.step, declared.cause
            notice = (
                f"The run finishes at step {declared.step}, as an earlier command decided: {declared.cause}. "
                "To go on from there, raise train.epochs or train.max_steps."
            )
            self.tracker.event(Notice(cause=notice))

    @property
    def progress(self) -> Progress:
        """The progress of the last checkpoint."""
        latest = self.ledger.latest
        return (latest.progress if latest else Progress()).on(self.record.resolved.eval_data)

    def log_step(self, metrics: LogLine) -> BaseException | None:
        """Logs the step, unless it comes after a Stop, and returns what `on_step` raised."""
        raised = self.tracker.step(metrics) if metrics["step"] <= self.last_step else None
        if isinstance(raised, Stop):
            self.finish_at(metrics["step"], str(raised) or "stopped by on_step")
        return raised

    def finish_at(self, step: int, cause: str) -> None:
        self.last_step, self._declared_cause = step, cause
        self.tracker.event(Finishing(step=step, total_steps=self.total_steps, cause=cause))
        with contextlib.suppress(SetupError, StorageOutageError):  # the next commit tries again
            self.tracker.flush()

    def reason_to_finish(self, progress: Progress) -> str | None:
        """Why the run finishes here, or None. It is empty at the last step, which needs no words."""
        if progress.step >= self.total_steps:
            return ""
        declared = self._declared_cause if progress.step >= self.last_step else None
        return reason_to_finish_early(self.config, progress) or declared

    def has_finished(self) -> bool:
        return self.reason_to_finish(self.progress) is not None

    def has_arrived(self) -> bool:
        return self.has_finished() or self.ledger.step >= self.last_step

    def job(self, group_id: str, memory_backoffs: int, weight_cache: str | None) -> Job:
        """The job for the next group of workers."""
        resolved = self.record.resolved
        train = dataclasses.replace(self.config.train, stop_after_step=self.last_step)  # `finish_at` moves it
        return Job(
            config=dataclasses.replace(self.config, train=train),
            run_uri=self.folder.uri,
            steps_per_epoch=resolved.steps_per_epoch,
            longest=self.longest,
            has_eval=bool(self.data.eval_examples),
            resume_step=self.ledger.step,
            group_id=group_id,
            node_sizes=(),  # known once Ray Train has given out the ranks
            memory_backoffs=memory_backoffs,
            weight_cache=weight_cache,
            checks=f"{self.folder.uri.rpartition('/')[0]}/.checks",
            contents=json.dumps([resolved.contents, resolved.files], sort_keys=True),
            reference=resolved.reference,
            loss=self._loss,
            teacher=self._teacher,
            has_images=self.data.has_images,
            end_ids=self.data.end_of_turn_ids,
            steps_on_other_data=resolved.steps_on_other_data,
            eval_data=resolved.eval_data,
            prompts=self._prompts,
            rewards=self._rewards,
        )

    def keep_precision(self, precision: str) -> None:
        if self.config.model.precision == "auto":
            model = dataclasses.replace(self.config.model, precision=cast(Precision, precision))
            record = RunRecord(dataclasses.replace(self.record.config, model=model), self.record.resolved)
            self.lease.check()
            record.write(self.folder)
            self.record = record

    def disk_is_full(self) -> bool:
        try:
            self.folder.write(probe := f"{self.lease.file}.probe", bytes(1 << 20))
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                return True
            raise
        self.folder.delete(probe)
        return False

    def base_has_changed(self) -> bool:
        try:
            self.inputs.check(self.config)
        except InputError:
            return True
        return False

    def keep_failure_report(self, text: str) -> str | None:
        """Writes the report and returns where it is, unless the storage is what failed."""
        name = f"failures/{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}.log"
        with contextlib.suppress(OSError, SetupError, StorageOutageError):
            self.folder.write(name, without_secrets(text).encode(errors="replace"))
            return f"{self.folder}/{name}"
        return None

    def end(self, state: EndState, cause: str, result: StoredResult | None = None) -> None:
        self.lease.check()
        to_target_s = None
        if result and reaches_target(self.config, self.progress.eval_loss):
            steps = self.tracker.log.steps()
            to_target_s = steps[-1]["time"] - steps[0]["time"] + steps[0]["step_s"]
        self.tracker.event(
            End(
                state=state,
                step=self.ledger.step,
                cause=cause,
                goodput=self.tracker.goodput(),
                final=(self.folder / FINAL).uri if result else None,
                result=result.uri if result else None,
                result_step=result.step if result else None,
                time_to_target_s=to_target_s,
                declared=bool(result) and cause == self._declared_cause,
            )
        )

    def close(self, *, at_once: bool) -> None:
        try:
            self.lease.check()
            if at_once:
                self.tracker.flush()
        except (OSError, RayftError):
            at_once = True
        self.tracker.abandon() if at_once else self.tracker.close()
