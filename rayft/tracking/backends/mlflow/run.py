"""Bringing one MLflow run up to date with a rayft run. Every write can be repeated without harm."""

import contextlib
import dataclasses
import json
import math
import re
import time
from collections.abc import Iterator

from mlflow import MlflowClient, MlflowException
from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param, Run, RunTag
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.system_metrics.metrics.cpu_monitor import CPUMonitor
from mlflow.system_metrics.metrics.disk_monitor import DiskMonitor
from mlflow.system_metrics.metrics.network_monitor import NetworkMonitor

from rayft.config.loading import RECORD
from rayft.errors import RayftError
from rayft.storage.checkpoint_paths import CHECKPOINTS, checkpoint_name, manifest_name, steps_named
from rayft.storage.folder import Folder
from rayft.storage.location import open_folder
from rayft.text import first_line, without_secrets
from rayft.tracking.backends.mlflow.model import ModelWriter
from rayft.tracking.backends.mlflow.store import find_or_create_run, open_client
from rayft.tracking.backends.protocol import Backlog, Reply, ResultFiles, RunInfo, scalars
from rayft.tracking.console import wording
from rayft.tracking.log import history
from rayft.tracking.log.events import CheckpointRemoved, End, Event, Failed, LogLine, Saved, Start, Workers
from rayft.tracking.log.history import SavedCheckpoint
from rayft.tracking.log.runlog import EVENTS

_STATUS = {"finished": "FINISHED", "failed": "FAILED", "interrupted": "KILLED", "paused": "KILLED"}
_EVENTS_TAG = "rayft.events_until"
_CHECKPOINTS_TAG = "rayft.checkpoints_until"
_PERMANENT_TAG = "rayft.permanent_until_step"  # version 0.1 wrote folders that were to stay
_STEPS_PER_REQUEST = 50  # MLflow takes 1,000 values in a request
_SYSTEM_INTERVAL_S = 10.0
_FEW_EVENTS, _GROWTH = 1000, 1.25
_SAMPLES = "samples.json"
_LONGEST_KEY, _LONGEST_VALUE = 200, 5000
_REFUSALS = ("INVALID_PARAMETER_VALUE", "PERMISSION_DENIED", "ENDPOINT_NOT_FOUND")  # the last: MLflow 2


class MlflowBackend:
    """Good until its first error. A new one starts from what MLflow holds."""

    def __init__(self, info: RunInfo, reply: Reply) -> None:
        self._info, self._reply = info, reply
        self._client = open_client(info)
        self._run = find_or_create_run(self._client, info)
        self.run_id = self._run.info.run_id
        reply({"link": {"experiment_id": self._run.info.experiment_id, "run_id": self.run_id}})
        self._tags = dict(self._run.data.tags)
        self._status: tuple[str, int | None] = (self._run.info.status, self._run.info.end_time)
        self._metrics = MetricWriter(self._client, self._run)
        self._described = False
        self._folder = open_folder(info.folder)
        self._checkpoints = CheckpointFolders(self._client, self._run, self._folder)
        self._config_sent_after: list[Start | Workers] | None = None
        self._events_sent = 0
        self._samples: list[LogLine] = []
        self._refused: set[str] = set()

    def deliver(self, backlog: Backlog) -> None:
        """Metrics and state go first, so that trouble with the artifact store does not hold them up."""
        end = history.ending(backlog.current.events)
        if not self._described:
            self._write_parameters()
        self._metrics.write_steps(backlog.take_steps())
        if end:
            figures = {"goodput": end.goodput, "time_to_target_s": end.time_to_target_s}
            self._metrics.write_steps([{"step": end.step, "time": end.time, **figures}])
        elif backlog.training:
            self._metrics.sample_system()
        self._metrics.write_nodes(backlog.usage)
        backlog.usage.clear()
        self._write_state(backlog.current.events, end)
        with self._unless_refused("the run's files"):
            self._write_config(backlog.current.events)
            self._checkpoints.write(backlog.events)
            self._write_events(backlog)
            self._write_samples(backlog.samples)
        if not self._described and self._info.datasets:
            self._write_datasets()
        self._described = True
        if backlog.results:
            self._write_models(backlog.results)

    def _write_parameters(self) -> None:
        """A parameter cannot change, so one that differs in a later attempt is shown in a tag."""
        logged, new = self._run.data.params, []
        tags = {**self._info.tags, "rayft.folder": self._info.folder}
        for name, text in self._info.parameters.items():
            key, value = re.sub(r"[^\w. -]|\.(?=\.)", "_", name)[:_LONGEST_KEY], text[:_LONGEST_VALUE]
            if key not in logged:
                new.append(Param(key, value))
            elif value != logged[key] or f"rayft.current.{key}" in self._tags:
                tags[f"rayft.current.{key}"] = value
        if new:
            self._client.log_batch(self.run_id, params=list({param.key: param for param in new}.values()))
        self._write_tags(tags)

    def _write_state(self, events: list[Event], end: End | None) -> None:
        if signalled := history.stopping(events):  # `ray job stop` may leave no time for an end
            end = End(time=signalled.time, state="interrupted", step=signalled.step)
        failures = [event for event in events if isinstance(event, Failed)]
        tags = {"rayft.state": end.state if end else "running", "rayft.failures": str(len(failures))}
        if failures:
            tags["rayft.last_failure"] = wording.describe_event(failures[-1]) or ""
        if (workers := history.last_event(events, Workers)) and workers.precision:
            tags["rayft.precision"] = workers.precision
        if kept := history.kept_checkpoints(events):
            tags["rayft.checkpoint"] = f"{self._info.folder}/{checkpoint_name(kept[-1].step)}"
        if end and end.final:
            tags["rayft.final"] = f"{self._info.folder}/final"  # a copy's events name the original
        self._write_tags(tags)
        state = (_STATUS[end.state], int(end.time * 1000)) if end else ("RUNNING", None)
        if state != self._status:
            if end:
                self._client.set_terminated(self.run_id, *state)
            else:
                self._client.update_run(self.run_id, "RUNNING")
            self._status = state

    def _write_config(self, events: list[Event]) -> None:
        rewrites = [one for one in events if isinstance(one, Start | Workers)]  # each may follow one
        if rewrites != self._config_sent_after and (text := _text_of(self._folder, RECORD)):
            self._client.log_text(self.run_id, text, RECORD)
            self._config_sent_after = rewrites

    def _write_events(self, backlog: Backlog) -> None:
        """An artifact cannot be added to. So a mere save is no reason to send the whole file again, and a
        long one waits until it has grown by a good part, or the attempt ends."""
        current, count = backlog.current.events, len(backlog.events)
        news = (one for one in reversed(current) if not isinstance(one, Saved | CheckpointRemoved))
        if not (latest := next(news, None)) or repr(latest.time) == self._tags.get(_EVENTS_TAG):
            return
        is_ending = backlog.closing or history.ending(current) or history.stopping(current)
        if is_ending or count <= _FEW_EVENTS or count >= _GROWTH * self._events_sent:
            text = "".join(json.dumps(event.as_line()) + "\n" for event in backlog.events)
            self._client.log_text(self.run_id, text, EVENTS)
            self._write_tags({_EVENTS_TAG: repr(latest.time)})
            self._events_sent = count

    def _write_samples(self, rows: list[LogLine]) -> None:
        """As `log_table` would. But that only appends, and so could not be repeated."""
        if rows and rows != self._samples:
            columns = list(dict.fromkeys(key for row in rows for key in row))
            table = {"columns": columns, "data": [list(map(row.get, columns)) for row in rows]}
            self._client.log_text(self.run_id, json.dumps(table), _SAMPLES)
            self._write_tags({"mlflow.loggedArtifacts": json.dumps([{"path": _SAMPLES, "type": "table"}])})
            self._samples = list(rows)

    def _write_datasets(self) -> None:
        inputs = [
            DatasetInput(Dataset(*identity, profile=profile), [InputTag("mlflow.data.context", context)])
            for *identity, profile, context in self._info.datasets
        ]
        with self._unless_refused("the run's datasets"):
            self._client.log_inputs(self.run_id, inputs)  # MLflow skips those that it has

    def _write_models(self, results: list[ResultFiles]) -> None:
        models, logged = ModelWriter(self._client, self.run_id, self._info, self._reply), []
        for result in results:
            with self._unless_refused(f"the model of step {result.step}"):
                models.log(result)
                logged.append(result)
        if name := self._info.register_as:
            with self._unless_refused(f"the registered model {name!r}"):
                models.register(name, logged)

    def _write_tags(self, tags: dict[str, str]) -> None:
        tags = {key: value[:_LONGEST_VALUE] for key, value in tags.items()}
        if changed := [RunTag(key, value) for key, value in tags.items() if self._tags.get(key) != value]:
            self._client.log_batch(self.run_id, tags=changed)
            self._tags |= tags

    @contextlib.contextmanager
    def _unless_refused(self, what: str) -> Iterator[None]:
        """Warn of an error that waiting will not cure, such as no boto3 for the artifact store, and go on."""
        try:
            yield
        except (MlflowException, ImportError, PermissionError) as error:
            if isinstance(error, MlflowException) and error.error_code not in _REFUSALS:
                raise
            if what not in self._refused:
                self._refused.add(what)
                cause = first_line(error).partition(". Response body")[0]  # which is a page of HTML
                self._reply({"warning": f"MLflow did not take {what}: {cause}."})


class MetricWriter:
    """MLflow keeps every value that it is given, so each step is given once."""

    def __init__(self, client: MlflowClient, run: Run) -> None:
        self._client, self._run_id = client, run.info.run_id
        # Steps arrive in order, so a key's latest step tells all. Not so for evaluations, whose interval
        # may change between attempts.
        self._latest = {metric.key: metric.step for metric in run.data.to_proto().metrics}
        evaluations = client.get_metric_history(self._run_id, "eval_loss")
        self._evaluated = {metric.step for metric in evaluations}
        self._monitors = [CPUMonitor(), DiskMonitor(), NetworkMonitor()]
        self._sampled_at = -math.inf

    def write_steps(self, steps: list[LogLine]) -> None:
        for start in range(0, len(steps), _STEPS_PER_REQUEST):
            batch = [
                Metric(key, value, int(step.get("time", time.time()) * 1000), step["step"])
                for step in steps[start : start + _STEPS_PER_REQUEST]
                for key, value in scalars(step).items()
                if self._claim(key, step["step"])
            ]
            if batch:
                self._client.log_batch(self._run_id, metrics=batch)

    def sample_system(self) -> None:
        """Of this machine, under the names that MLflow's page for system metrics shows."""
        if time.monotonic() - self._sampled_at < _SYSTEM_INTERVAL_S:
            return
        self._sampled_at = time.monotonic()
        sample: dict[str, float] = {}
        for monitor in self._monitors:
            monitor.collect_metrics()
            sample |= monitor.aggregate_metrics()
            monitor.clear_metrics()
        self._write_system({"system": sample})

    def write_nodes(self, usage: dict[str, dict[str, float]]) -> None:
        """Under the names that MLflow gives the figures of a node."""
        self._write_system({"system/" + re.sub(r"[^\w.-]", "-", node): usage[node] for node in usage})

    def _write_system(self, samples: dict[str, dict[str, float]]) -> None:
        named = [{f"{prefix}/{key}": value for key, value in samples[prefix].items()} for prefix in samples]
        self.write_steps(
            [{"step": max(self._latest.get(key, -1) for key in one) + 1, **one} for one in named]
        )

    def _claim(self, key: str, step: int) -> bool:
        if key == "eval_loss":
            is_new = step not in self._evaluated
            self._evaluated.add(step)
        elif is_new := step > self._latest.get(key, -1):
            self._latest[key] = step
        return is_new


class CheckpointFolders:
    """A folder among the run's artifacts for each checkpoint that exists: its manifest and its location."""

    def __init__(self, client: MlflowClient, run: Run, folder: Folder) -> None:
        self._client, self._run_id, self._folder = client, run.info.run_id, folder
        self._artifact_uri, self._tags = run.info.artifact_uri, run.data.tags
        self._checkpoints: dict[int, SavedCheckpoint] = {}
        self._changes: dict[int, float] = {}  # by step, the time of its latest event, until that is delivered
        self._events_seen = 0
        # Version 0.1 noted how far it had delivered only for the events.
        self._delivered = float(self._tags.get(_CHECKPOINTS_TAG, self._tags.get(_EVENTS_TAG, 0)))
        self._present: set[int] | None = None  # the steps that have a folder
        self._permanent = 0

    def write(self, events: list[Event]) -> None:
        for event in events[self._events_seen :]:
            if changed := history.checkpoint_after(event, self._checkpoints):
                self._checkpoints[changed.step], self._changes[changed.step] = changed, event.time
        self._events_seen = len(events)
        if not self._changes:
            return
        if self._present is None:
            self._present = self._take_stock()
        for step, when in self._changes.items():
            checkpoint = self._checkpoints[step]
            is_stale = when > self._delivered and (step in self._present or checkpoint.state == "damaged")
            if checkpoint.state == "kept" or is_stale:
                self._present.add(step)
                self._write_folder(checkpoint)
        self._delivered = max([self._delivered, *self._changes.values()])
        self._client.set_tag(self._run_id, _CHECKPOINTS_TAG, repr(self._delivered))
        self._changes.clear()

    def _take_stock(self) -> set[int]:
        """Returns the steps that have a folder, and notes which of them are to stay."""
        listed = self._client.list_artifacts(self._run_id, CHECKPOINTS)
        present = set(steps_named(one.path.rpartition("/")[2] for one in listed))
        self._permanent = int(self._tags.get(_PERMANENT_TAG, max(present, default=0)))
        self._client.set_tag(self._run_id, _PERMANENT_TAG, str(self._permanent))
        self._client.set_tag(self._run_id, _CHECKPOINTS_TAG, repr(self._delivered))
        return present

    def _write_folder(self, checkpoint: SavedCheckpoint) -> None:
        step, name = checkpoint.step, checkpoint_name(checkpoint.step)
        if checkpoint.state == "kept" and (manifest := _text_of(self._folder, manifest_name(step))):
            self._client.log_text(self._run_id, manifest, manifest_name(step))
        # Also before a deletion, which some stores refuse without saying so.
        location = dataclasses.asdict(checkpoint) | {"uri": f"{self._folder}/{name}"}  # the run may be a copy
        self._client.log_dict(self._run_id, location, f"{name}/location.json")
        if checkpoint.state == "deleted" and step > self._permanent:
            with contextlib.suppress(Exception):  # each kind of store has errors of its own
                get_artifact_repository(self._artifact_uri).delete_artifacts(name)


def _text_of(folder: Folder, name: str) -> str | None:
    try:
        return without_secrets(folder.read(name).decode(errors="replace"))
    except (OSError, RayftError):
        return None
