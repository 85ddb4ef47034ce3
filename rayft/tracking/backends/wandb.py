"""One run in Weights & Biases, under the rayft run's id."""

import os
import shutil
import tempfile
from pathlib import Path

import wandb

from rayft.storage.location import open_folder
from rayft.tracking.backends.protocol import Backlog, Reply, RunInfo, scalars
from rayft.tracking.log import history
from rayft.tracking.log.events import End


class WandbBackend:
    def __init__(self, info: RunInfo, reply: Reply) -> None:
        wandb.teardown(exit_code=1)  # or `init` would return the run that has just failed
        root = os.environ.get("WANDB_DIR") or open_folder(info.folder).local_path or tempfile.gettempdir()
        # This process has no output, code or machine that would say anything about the training.
        settings = wandb.Settings(console="off", save_code=False, x_disable_stats=True, symlink=False)
        self._run = wandb.init(
            id=info.run_id,
            resume="allow",
            project=info.wandb_project,
            entity=info.wandb_entity,
            name=info.name,
            dir=root,
            settings=settings,
        )
        self._run.config.update(info.parameters, allow_val_change=True)
        self._last_step = max(self._run.step - 1, 0)
        if self._run.offline:
            # It cannot be resumed, so it gets every step again and replaces the earlier one.
            own = Path(self._run.sync_dir)
            for earlier in set(own.parent.glob(f"offline-run-*-{info.run_id}")) - {own}:
                shutil.rmtree(earlier, ignore_errors=True)
        elif self._run.url:
            reply({"notice": f"Weights & Biases: {self._run.url}"})

    def deliver(self, backlog: Backlog) -> None:
        for line in backlog.take_steps():
            if line["step"] > self._last_step:  # a redone step keeps its first values
                self._run.log({**scalars(line), "_timestamp": line["time"]}, step=line["step"], commit=True)
                self._last_step = line["step"]
        if backlog.closing:
            self._finish(history.ending(backlog.current.events))

    def _finish(self, end: End | None) -> None:
        if end:
            self._run.summary.update({"rayft.state": end.state, "goodput": end.goodput})
        self._run.finish(exit_code=0 if end and end.state in ("finished", "paused") else 1)
