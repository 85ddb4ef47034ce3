"""The driver's side of the mirror, which feeds the run's logs to the tracking backends in `mirror_process`.

In a thread, their libraries would change this process's logging and environment, hold the interpreter for
seconds while they import, and could not be stopped in the middle of a request.
"""

import contextlib
import dataclasses
import json
import os
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import IO

from rayft.config.sections import Config
from rayft.errors import RayftError, SetupError
from rayft.process import python_running
from rayft.storage.folder import Folder
from rayft.text import printable, without_secrets
from rayft.tracking.backends.mlflow.address import MlflowLink, read_link, tracking_uri, write_link
from rayft.tracking.backends.protocol import BACKENDS, DatasetUsed, ResultFiles, RunInfo
from rayft.tracking.console.terminal import Console
from rayft.tracking.log.events import End, Event, LogLine, Start
from rayft.tracking.log.runlog import RunLog

CLOSE_WAIT_S = 60.0
INTERRUPTED_CLOSE_WAIT_S = 15.0
_RESTART_INTERVAL_S = 60.0
_PATIENCE_S = 3.0
_FIXED_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ENABLE_ASYNC_LOGGING": "false",  # it drops what it cannot deliver
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # the process retries, after it has looked at what arrived
}
_DEFAULT_ENVIRONMENT = {"MLFLOW_HTTP_REQUEST_TIMEOUT": "20", "WANDB_ERROR_REPORTING": "false"}


def optional_backends(config: Config) -> list[str]:
    """The backends besides MLflow that the config asks for. Refuses one whose package is missing."""
    switches = {"wandb": config.wandb.project, "tensorboard": config.tensorboard}
    chosen = [name for name, is_on in switches.items() if is_on]
    for name in chosen:
        if not find_spec(name):
            raise SetupError(
                f"The config asks for {BACKENDS[name].title}, which is not installed. Run: pip install {name}"
            )
    return chosen


def run_info(
    config: Config, folder: Folder, run_id: str, parameters: dict[str, str], datasets: Sequence[DatasetUsed]
) -> RunInfo:
    tags = {**config.mlflow.tags, **_ray_job_tags()}
    return RunInfo(
        name=config.name,
        run_id=run_id,
        folder=folder.uri,
        storage=config.storage,
        parameters={key: without_secrets(str(value)) for key, value in parameters.items()},
        wandb_project=config.wandb.project,
        wandb_entity=config.wandb.entity,
        mlflow_uri=tracking_uri(config) or "",
        experiment=config.mlflow.experiment,
        register_as=config.mlflow.register_as,
        tags={key: without_secrets(value) for key, value in tags.items()},
        script=printable(sys.argv[0]),  # without its arguments, which may hold a password
        datasets=list(datasets),
        upload_limit_gb=config.mlflow.upload_limit_gb,
        overrides=config.model.overrides,
        template_arguments=config.model.template_arguments,
        prefix=config.data.prefix,
    )


def _ray_job_tags() -> dict[str, str]:
    """The id by which `ray job logs` knows this driver, if it was submitted as a job."""
    job = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")).get("metadata", {})
    return {"rayft.ray_job_id": job["job_submission_id"]} if "job_submission_id" in job else {}


class Mirror:
    """Only `close` waits for a backend, and nothing raises because of one."""

    def __init__(
        self,
        info: RunInfo,
        optional: list[str],
        folder: Folder,
        log: RunLog,
        console: Console,
        results: Callable[[], list[ResultFiles]],
    ) -> None:
        self._info, self._folder, self._log = info, folder, log
        self._console, self._results = console, results
        self._backends = ["mlflow", *optional] if info.mlflow_uri else optional
        self._process: _Process | None = None
        self._problems: dict[str, str | None] = {}  # by backend
        self._link = MlflowLink(info.mlflow_uri) if info.mlflow_uri else None
        self._registered: str | None = None
        self._usage: dict[str, dict[str, float]] = {}
        self._attempt_began = self._was_interrupted = False
        if not info.mlflow_uri:
            console.warn(
                "MLflow is off, because its default sqlite file cannot live on object storage. The run's "
                "logs hold everything: set mlflow.uri, now or later, and the same command delivers them."
            )
        if self._backends:
            self._start()

    def step(self, metrics: LogLine) -> None:
        self._send({"steps": [metrics]})

    def event(self, event: Event) -> None:
        self._was_interrupted |= isinstance(event, End) and event.state == "interrupted"
        self._attempt_began |= isinstance(event, Start)
        self._send({"events": [event.as_line()], "training": self._attempt_began})

    def cut_back(self, step: int) -> None:
        self._send({"cut_back": step})

    def node_usage(self, node: str, usage: dict[str, float]) -> None:
        """A node repeats its figures until it has new ones."""
        if usage != self._usage.get(node):
            self._usage[node] = usage
            self._send({"usage": {node: usage}})

    def places(self) -> list[tuple[str, str]]:
        """Where a person finds the run in MLflow, and its result in the registry, each with a label."""
        self._take_replies()
        places = {"MLflow": self._link and self._link.where_to_look(), "Registry": self._registered}
        return [(label, place) for label, place in places.items() if place]

    def tick(self) -> None:
        self._take_replies()
        if self._process and self._process.ended and self._process.age_s() > _RESTART_INTERVAL_S:
            self._start()

    def close(self) -> None:
        try:
            self._take_replies()
            if self._process and self._process.ended:
                self._start()
            if self._process:
                self._wait_for_delivery(self._process)
                self._report_delivery()
        finally:
            self.abandon()

    def abandon(self) -> None:
        process, self._process = self._process, None
        if process:
            process.stop()

    def _start(self) -> None:
        self.abandon()
        try:
            self._process = _Process(self._backends)
        except OSError as error:
            for name in self._backends:
                self._console.warn(f"{self._title(name)} is off, because its process did not start: {error}")
            return
        self._send({"backends": self._backends, "info": dataclasses.asdict(self._info)})
        events = [event.as_line() for event in self._log.events()]
        self._send({"steps": self._log.steps(), "events": events, "training": self._attempt_began})

    def _send(self, message: LogLine) -> None:
        if self._process:
            self._process.send(message)

    def _take_replies(self) -> None:
        while self._process and (reply := self._process.reply(timeout_s=0)):
            self._handle(reply)

    def _handle(self, reply: LogLine, *, closing: bool = False) -> None:
        if "link" in reply:
            self._link = MlflowLink(self._info.mlflow_uri, **reply["link"])
            with contextlib.suppress(OSError, RayftError):
                if read_link(self._folder) != self._link:
                    write_link(self._folder, self._link)
        self._registered = reply.get("registered", self._registered)
        if "notice" in reply:
            self._console.say(reply["notice"])
        if "warning" in reply:
            self._console.warn(reply["warning"])
        if "problem" in reply:
            name, problem = reply["backend"], reply["problem"]
            if problem and not self._problems.get(name) and not closing:
                self._console.warn(
                    f"{self._title(name)} is not taking data: {problem}. Training goes on, "
                    "and what is missing will be delivered when it does."
                )
            elif self._problems.get(name) and not problem:
                self._console.say(f"{BACKENDS[name].title} has caught up.")
            self._problems[name] = problem

    def _wait_for_delivery(self, process: "_Process") -> None:
        """The backends finish side by side, and each has its own time limit."""
        wait_s = INTERRUPTED_CLOSE_WAIT_S if self._was_interrupted else CLOSE_WAIT_S
        results = self._results_to_log()
        process.send({"close": True, "results": results})
        began, told = time.monotonic(), False
        limits_s = dict.fromkeys(self._backends, wait_s)  # of those that have not finished
        while limits_s and not process.ended:
            reply = process.reply(timeout_s=0.1)
            waited = time.monotonic() - began
            if reply and (name := reply["backend"]) in limits_s:
                self._handle(reply, closing=True)
                if "upload_s" in reply:
                    limits_s[name] = waited + reply["upload_s"] + wait_s
                if reply.get("closed"):
                    del limits_s[name]
            for name in [name for name, limit_s in limits_s.items() if waited >= limit_s]:
                self._problems[name] = f"it did not finish within {limits_s.pop(name):.0f}s"
            if limits_s and waited > _PATIENCE_S and not told:
                titles = ", ".join(BACKENDS[name].title for name in limits_s)
                longer = ", and longer while a model is uploaded" if results else ""
                self._console.say(f"Waiting up to {wait_s:.0f}s for {titles}{longer}.")
                told = True

    def _results_to_log(self) -> list[ResultFiles]:
        if self._was_interrupted or "mlflow" not in self._backends:
            return []
        try:
            return self._results()
        except (OSError, RayftError) as error:
            self._console.warn(f"MLflow does not get the run's results, which cannot be listed: {error}")
            return []

    def _report_delivery(self) -> None:
        for name, problem in self._problems.items():
            if problem:
                self._console.warn(
                    f"{self._title(name)} does not have the whole run: {problem}. Nothing is lost: "
                    "run the same command again to deliver the rest."
                )

    def _title(self, name: str) -> str:
        return f"MLflow at {self._info.mlflow_uri}" if name == "mlflow" else BACKENDS[name].title


class _Process:
    """The mirror's process, behind two queues so that neither pipe can block the driver."""

    def __init__(self, backends: list[str]) -> None:
        self.ended = False
        self._backends, self._began = backends, time.monotonic()
        self._messages: queue.SimpleQueue[LogLine | None] = queue.SimpleQueue()
        self._replies: queue.SimpleQueue[LogLine | None] = queue.SimpleQueue()
        self._child = subprocess.Popen(
            python_running("rayft.tracking.mirror_process"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**_DEFAULT_ENVIRONMENT, **os.environ, **_FIXED_ENVIRONMENT},
            start_new_session=True,  # Ctrl-C is for the driver; the child leaves when its input closes
        )
        for work, pipe in ((self._write, self._child.stdin), (self._read, self._child.stdout)):
            threading.Thread(target=work, args=(pipe,), name="rayft-tracking", daemon=True).start()

    def age_s(self) -> float:
        return time.monotonic() - self._began

    def send(self, message: LogLine) -> None:
        if not self.ended:
            self._messages.put(message)

    def reply(self, timeout_s: float) -> LogLine | None:
        try:
            reply = self._replies.get(timeout=timeout_s)
        except queue.Empty:
            return None
        self.ended = reply is None
        return reply

    def stop(self) -> None:
        self._messages.put(None)
        self._child.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(timeout=5)

    def _write(self, pipe: IO[bytes]) -> None:
        with contextlib.suppress(OSError), pipe:
            while (message := self._messages.get()) is not None:
                pipe.write(json.dumps(message).encode() + b"\n")
                pipe.flush()

    def _read(self, pipe: IO[bytes]) -> None:
        with pipe:
            for line in pipe:
                with contextlib.suppress(ValueError):  # what a start-up hook of Python's may print
                    if isinstance(reply := json.loads(line), dict) and "backend" in reply:
                        self._replies.put(reply)
        problem = "the process that delivers to it ended"
        for name in self._backends:
            self._replies.put({"backend": name, "problem": problem, "closed": True})
        self._replies.put(None)
