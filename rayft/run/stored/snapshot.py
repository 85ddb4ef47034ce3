"""Choosing which of a run's saved states to use: a checkpoint, or `final/` once that one is gone."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from rayft.checkpoint.manifest import Manifest
from rayft.checkpoint.store import CheckpointStore, best_step
from rayft.errors import ConfigError, DamagedCheckpointError, SetupError
from rayft.storage.folder import Folder
from rayft.tracking.log.events import End
from rayft.tracking.log.runlog import RunLog

# Of a model's folder. Written last and removed first, so a folder that has one of these is whole.
CONFIGS = ("adapter_config.json", "config.json")
StepChoice = int | Literal["best"] | None


@dataclass(frozen=True)
class Snapshot:
    uri: str
    step: int
    eval_loss: float | None
    manifest: Manifest | None  # None for `final/`
    eval_data: str = ""  # as in Progress


def checkpoint_snapshot(store: CheckpointStore, manifest: Manifest) -> Snapshot:
    step, progress = manifest.step, manifest.progress
    return Snapshot(store.folder(step).uri, step, progress.eval_loss, manifest, progress.eval_data)


def is_whole(out: Folder) -> bool:
    return any(out.exists(name) for name in CONFIGS)


def final_snapshot(run: Folder) -> Snapshot | None:
    log = RunLog(run)
    ends = [event.step for event in log.events() if isinstance(event, End) and event.state == "finished"]
    if not (ends and is_whole(run / "final")):
        return None
    line = next((line for line in log.steps() if line["step"] == ends[-1]), {})
    return Snapshot((run / "final").uri, ends[-1], line.get("eval_loss"), None, line.get("eval_data", ""))


def choose_snapshot(run: Folder, step: StepChoice, notice: Callable[[str], None]) -> Snapshot:
    """By default the latest. A checkpoint goes before `final/`, which may hold rounded weights."""
    store, final, damaged = CheckpointStore(run), final_snapshot(run), {}
    kept = {final.step: final} if final else {}
    for number in store.steps():
        try:
            kept[number] = checkpoint_snapshot(store, store.checked(number))
        except DamagedCheckpointError as error:
            damaged[number] = f"The checkpoint of step {number} is damaged: {error}."
        except FileNotFoundError:  # a live run has just removed it
            continue
    if not kept:
        lack = f"{run} has no usable checkpoint. Wait for one, or continue the run with rayft train."
        raise SetupError("\n".join([*damaged.values(), lack]))
    choices = f"Give one of the kept steps: {', '.join(map(str, sorted(kept)))}."
    if isinstance(step, int):
        if step not in kept:
            raise ConfigError(f"{damaged.get(step, f'{run} has no checkpoint of step {step}.')} {choices}")
        return kept[step]
    if step not in (None, "best"):
        raise ConfigError(f"The step is {step!r}, but must be a number or best. {choices}")
    evaluated = max((at for at, one in kept.items() if one.eval_loss is not None), default=max(kept))
    comparable = {at: one.eval_loss for at, one in kept.items() if one.eval_data == kept[evaluated].eval_data}
    chosen = max(kept) if step is None else best_step(comparable)
    if chosen is None:
        raise ConfigError(f"No kept step of {run} was evaluated, so none is the best. {choices}")
    if kept[chosen].eval_data != kept[max(kept)].eval_data:
        notice(f"Step {chosen} is the best on evaluation data that the run no longer uses.")
    for number, fault in damaged.items():
        if step == "best" or number > chosen:
            notice(f"{fault} Using step {chosen}.")
    return kept[chosen]
