"""One run in Weights & Biases, under the rayft run's id."""

import os
import shutil
import tempfile
from pathlib import Path

import wandb

from rayft.storage.location import open_folder
from rayft.tracking.boards.board import Target
from rayft.tracking.log.runlog import LogLine


class Opened:
    def __init__(self, target: Target) -> None:
        root = os.environ.get("WANDB_DIR") or open_folder(target.folder).local_path or tempfile.gettempdir()
        # This process has no output, code or machine that would say anything about the training.
        settings = wandb.Settings(console="off", save_code=False, x_disable_stats=True, symlink=False)
        self._run = wandb.init(
            id=target.run_id,
            resume="allow",
            project=target.project,
            entity=target.entity,
            name=target.name,
            dir=root,
            settings=settings,
        )
        self._run.config.update(target.parameters, allow_val_change=True)
        self.last_step = max(self._run.step - 1, 0)
        self.link = self._run.url if not self._run.offline else None
        if (
            self._run.offline
        ):  # it cannot be resumed, so it gets every step again and replaces the earlier one
            own = Path(self._run.sync_dir)
            for earlier in set(own.parent.glob(f"offline-run-*-{target.run_id}")) - {own}:
                shutil.rmtree(earlier, ignore_errors=True)

    def write(self, step: int, time: float, numbers: dict[str, float]) -> None:
        self._run.log({**numbers, "_timestamp": time}, step=step, commit=True)

    def flush(self) -> None:
        """W&B's own process sends, and retries."""

    def close(self, end: LogLine | None) -> None:
        if end:
            self._run.summary.update({"rayft.state": end["state"], "goodput": end["goodput"]})
        self._run.finish(exit_code=0 if end and end["state"] in ("finished", "paused") else 1)
