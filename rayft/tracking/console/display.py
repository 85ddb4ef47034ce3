"""What the console shows of a run while it trains and when it ends."""

import math
import os
import shlex
import sys
import time
from pathlib import Path

from rayft.best_metric import is_evaluated, is_rewarded
from rayft.storage.folder import Folder
from rayft.text import aligned, first_line, printable
from rayft.tracking.console import wording
from rayft.tracking.console.terminal import PLAIN_INTERVAL_S, Console
from rayft.tracking.log import history
from rayft.tracking.log.events import (
    CheckpointDamaged,
    End,
    Event,
    Failed,
    LogLine,
    MemoryBackoff,
    Saved,
    Waiting,
    Workers,
)

_REDRAW_INTERVAL_S = 0.1
_SAVE_LINE_INTERVAL_S = 60.0
_WARNINGS = (Failed, CheckpointDamaged, MemoryBackoff)

Rows = list[tuple[str, str]]


class TrainingDisplay:
    def __init__(self, console: Console, folder: Folder, total_steps: int, has_images: bool = False) -> None:
        self._console, self._folder, self._total_steps = console, folder, total_steps
        self._has_images = has_images
        self._recent: list[LogLine] = []
        self._step_shown_at = self._save_shown_at = -math.inf
        self._step_unshown = False
        self._last_waiting: str | None = None
        self._unsaid: tuple[str, Rows, Rows] | None = None  # the summary's headline, outcome and advice
        self._places_said: Rows = []

    def step(self, metrics: LogLine) -> None:
        self._recent = history.recent_steps([*self._recent, metrics])
        self._step_unshown, self._last_waiting = True, None
        self._show_step(always=is_evaluated(metrics) or metrics["step"] == self._total_steps)

    def tick(self) -> None:
        if self._console.is_terminal:
            self._show_step(always=False)

    def event(self, event: Event) -> None:
        line = wording.describe_event(event)
        if isinstance(event, Workers):
            self._step_shown_at = -math.inf
            self._step_unshown = False
        if line is None or line == self._last_waiting:
            return
        if isinstance(event, Waiting):
            self._last_waiting = line
        if isinstance(event, Saved):
            if time.monotonic() - self._save_shown_at < _SAVE_LINE_INTERVAL_S:
                return
            self._save_shown_at = time.monotonic()
        (self._console.warn if isinstance(event, _WARNINGS) else self._console.say)(line)

    def end(self, end: End, steps: list[LogLine], events: list[Event]) -> None:
        """Prepare the summary, which `summarise` prints."""
        if not self._console.is_terminal:
            self._show_step(always=True)
        self._step_unshown = False
        self._console.close()
        headline = f"{end.state.capitalize()} at step {end.step} of {self._total_steps}"
        # The cause of a failure or an interruption follows in full, as the error.
        cause = "" if end.state in ("failed", "interrupted") else first_line(end.cause)
        headline += f": {cause}." if cause else "."
        self._unsaid = headline, _outcome(end, steps, events), _advice(end, self._folder, self._has_images)

    def summarise(self, places: Rows) -> None:
        """Print the summary with those places in MLflow. After that, print only places that are new."""
        if self._unsaid:
            headline, outcome, advice = self._unsaid
            self._console.say(f"\n{headline}\n{aligned([*outcome, *places, *advice])}")
        elif new := [place for place in places if place not in self._places_said]:
            self._console.say("\n".join(f"{label}: {place}" for label, place in new))
        self._unsaid, self._places_said = None, places

    def _show_step(self, *, always: bool) -> None:
        interval = _REDRAW_INTERVAL_S if self._console.is_terminal else PLAIN_INTERVAL_S
        if not self._step_unshown or (not always and time.monotonic() - self._step_shown_at < interval):
            return
        self._step_unshown, self._step_shown_at = False, time.monotonic()
        metrics = self._recent[-1]
        label = f"step {metrics['step']}/{self._total_steps}"
        places = {key: 4 for key in metrics if key == "loss" or key.partition("/")[0] == "eval_loss"}
        places |= {key: 2 for key in metrics if key.endswith("rewards/accuracies")}
        parts = [f"{key} {wording.metric(metrics[key], places[key])}" for key in places]
        if is_rewarded(metrics):
            parts = [f"reward {metrics['reward']:.3f}", f"length {metrics['completions/mean_length']:.1f}"]
        rewards = [key for key in metrics if key.partition("/")[0] == "eval_reward"]
        if len(rewards) == 2:  # the sum of a lone reward would only repeat it
            del rewards[0]
        parts += [f"{key} {wording.metric(metrics[key], 3)}" for key in rewards]
        if speed := history.tokens_per_s(self._recent):
            parts.append(f"{speed:,.0f} tokens/s")
        if left := history.seconds_left(self._recent, self._total_steps):
            parts.append(f"{wording.duration(left)} left")
        if is_evaluated(metrics) or not self._console.is_terminal:
            self._console.say("  ".join([label, *parts]))
        self._console.bar(label, metrics["step"] / max(self._total_steps, 1), "  ".join(parts))


def _outcome(end: End, steps: list[LogLine], events: list[Event]) -> Rows:
    rows = []
    if sampled := list(filter(is_rewarded, steps)):
        rows.append(("Sampled", f"reward {_from_first_to_last(sampled, 'reward')}"))
    elif steps:
        rows.append(("Loss", _loss_summary(steps)))
    if rewarded := [step for step in steps if "eval_reward" in step]:
        rows.append(("Reward", _from_first_to_last(rewarded, "eval_reward")))
    if end.time_to_target_s is not None:
        rows.append(("Target", f"reached in {wording.duration(end.time_to_target_s)}"))
    if end.goodput is not None:
        rows.append(("Goodput", f"{end.goodput:.0%} of the time was spent on useful training"))
    kept = history.kept_checkpoints(events)
    if end.final:
        rows.append(("Result", _short_location(end.final)))
    elif kept:
        rows.append(("Saved", _short_location(kept[-1].uri)))
    return rows


def _advice(end: End, folder: Folder, has_images: bool) -> Rows:
    run = shlex.quote(_short_location(folder.uri))
    if end.state == "finished":
        return [
            ("Next", f"rayft generate {run}{' --image FILE' * has_images} --prompt 'Your text'"),
            ("", f"rayft export {run} merged-model --merge"),
        ]
    command = end.state == "paused" and _command_without_the_pause()
    return [("Next", command or wording.HOW_TO_CONTINUE[end.state]), ("", f"rayft status {run}")]


def _command_without_the_pause() -> str | None:
    """This process's `rayft train` command, if it has one that can be shown as it was typed."""
    is_job = "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ  # which has to be submitted again
    if is_job or (Path(sys.argv[0]).name, *sys.argv[1:2]) != ("rayft", "train"):
        return None
    words = [word for word in sys.argv[1:] if not word.startswith("train.stop_after_step=")]
    command = shlex.join(["rayft", *words, "train.stop_after_step=null"])
    return command if command.isprintable() and printable(command) == command else None


def _from_first_to_last(steps: list[LogLine], key: str) -> str:
    ends = {step["step"]: step[key] for step in (steps[-1], steps[0])}
    return ", from ".join(f"{wording.metric(one, 3)} at step {at}" for at, one in ends.items())


def _loss_summary(steps: list[LogLine]) -> str:
    text = wording.metric(steps[-1].get("loss"))
    if len(steps) > 1:
        text += f", from {wording.metric(steps[0].get('loss'))} at step {steps[0]['step']}"
    if evaluated := [step for step in steps if "eval_loss" in step]:
        text += f"; eval_loss {wording.metric(evaluated[-1]['eval_loss'])} at step {evaluated[-1]['step']}"
    return text


def _short_location(uri: str) -> str:
    """A path below the working directory, relative to it. Any other location as it is."""
    try:
        relative = str(Path(uri).relative_to(Path.cwd()))
    except (ValueError, OSError):
        return uri
    return f"./{relative}" if relative.startswith(("-", "~")) else relative
