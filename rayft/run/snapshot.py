"""Choosing and reading one of a run's saved states: a checkpoint, or a result once that one is gone."""

import contextlib
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from rayft.best_metric import cost_of
from rayft.checkpoint.manifest import CheckpointManifest
from rayft.checkpoint.shards import CheckpointReader
from rayft.checkpoint.store import CheckpointStore, best_step
from rayft.errors import ConfigError, DamagedCheckpointError, ModelError, SetupError
from rayft.models.prior_adapter import adapter_keys
from rayft.models.skeleton import Skeleton
from rayft.models.stored import StoredWeights
from rayft.models.tensor_files import TensorFiles
from rayft.run.results import FINAL, is_whole, read_file_list, results_of, weight_files
from rayft.storage.folder import Folder
from rayft.storage.location import open_folder
from rayft.storage.tensors import Renamed, WeightSource
from rayft.tracking.log import history
from rayft.tracking.log.events import End, LogLine
from rayft.tracking.log.runlog import RunLog

_STEP_IN_CARD = re.compile(rb"^\| Step \| (\d+) of ", re.MULTILINE)
StepChoice = int | Literal["best"] | None


@dataclass(frozen=True)
class Snapshot:
    uri: str
    step: int
    eval_loss: float | None
    manifest: CheckpointManifest | None  # None for a result or `final/`
    eval_data: str = ""  # as in Progress


def checkpoint_snapshot(store: CheckpointStore, manifest: CheckpointManifest) -> Snapshot:
    step, progress = manifest.step, manifest.progress
    return Snapshot(store.folder(step).uri, step, progress.eval_loss, manifest, progress.eval_data)


def final_snapshot(run: Folder) -> Snapshot | None:
    """A finished run's `final/`, which may be all that it has."""
    final, log = run / FINAL, RunLog(run)
    if not is_whole(final):
        return None
    events, listed = log.events(), read_file_list(final)
    ends = [event for event in events if isinstance(event, End) and event.state == "finished"]
    if not ends or (listed and listed.step not in history.finished_steps(events)):
        return None
    # A kill may have come between `final/` and the end's event, so the folder's own word goes first.
    step = listed.step if listed else _step_in_card(final) or ends[-1].result_step or ends[-1].step
    line = next((line for line in log.steps() if line["step"] == step), {})
    return Snapshot(final.uri, step, line.get("eval_loss"), None, line.get("eval_data", ""))


def _step_in_card(final: Folder) -> int | None:
    stated = final.exists("README.md") and _STEP_IN_CARD.search(final.read("README.md"))
    return int(stated[1]) if stated else None


def kept_snapshots(run: Folder, skipped: Collection[int] = ()) -> tuple[dict[int, Snapshot], dict[int, str]]:
    """The whole checkpoints and results by step, and the faults of the damaged checkpoints.

    A checkpoint goes before its result, which may hold rounded weights, unless it is among the `skipped`.
    """
    store, damaged = CheckpointStore(run), {}
    kept = {
        one.step: Snapshot(one.uri, one.step, one.eval_loss, None, one.eval_data) for one in results_of(run)
    }
    for step in sorted(set(store.steps()) - set(skipped)):
        try:
            kept[step] = checkpoint_snapshot(store, store.checked(step))
        except DamagedCheckpointError as error:
            damaged[step] = f"The checkpoint of step {step} is damaged: {error}."
        except FileNotFoundError:  # a live run has just removed it
            continue
    return kept, damaged


def choose_snapshot(run: Folder, step: StepChoice, notice: Callable[[str], None]) -> Snapshot:
    """The snapshot of that step. The default is a finished run's result, or else the latest step."""
    kept, damaged = kept_snapshots(run)
    if final := final_snapshot(run):
        kept.setdefault(final.step, final)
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
    log = RunLog(run)
    end = history.ending(log.events())
    if step == "best":
        # While a run is live, or after a kill, its log may be ahead of its checkpoints.
        best = _best([line for line in log.steps() if end or line["step"] <= max(kept)], kept)
        if best is None:
            raise ConfigError(f"No step of {run} was evaluated, so none is the best. {choices}")
        if best not in kept:
            lack = damaged.get(best, "Its checkpoint is gone.")
            raise ConfigError(f"The best step of {run} is {best}. {lack} {choices}")
        if kept[best].eval_data != kept[max(kept)].eval_data:
            notice(f"Step {best} is the best on evaluation data that the run no longer uses.")
        return kept[best]
    if end and end.result_step is not None and end.result_step != end.step:
        if end.result_step not in kept:
            raise ConfigError(f"The result of {run} is step {end.result_step}, which is gone. {choices}")
        return kept[end.result_step]
    for number, fault in damaged.items():
        if number > max(kept):
            notice(f"{fault} Using step {max(kept)}.")
    return kept[max(kept)]


def costs_of(lines: Sequence[LogLine], kept: Mapping[int, Snapshot]) -> dict[int, tuple[float | None, str]]:
    """Each step's cost by `train.best_metric`, and what it was measured on. A result knows only its loss."""
    costs = {step: (one.eval_loss, one.eval_data) for step, one in kept.items()}
    costs |= {line["step"]: (cost_of(line), line.get("eval_data", "")) for line in lines}
    saved = {step: one.manifest.progress for step, one in kept.items() if one.manifest}
    return costs | {step: (progress.cost, progress.eval_data) for step, progress in saved.items()}


def _best(lines: Sequence[LogLine], kept: Mapping[int, Snapshot]) -> int | None:
    """The best step on the data that was evaluated last, whether it is kept or not."""
    costs = costs_of(lines, kept)
    last = max((step for step, (cost, _) in costs.items() if cost is not None), default=max(costs))
    return best_step({step: cost for step, (cost, data) in costs.items() if data == costs[last][1]})


@contextlib.contextmanager
def trained_weights(snapshot: Snapshot, skeleton: Skeleton) -> Iterator[WeightSource]:
    """A snapshot's parameters, under the skeleton's names. They must be just those that it trains."""
    folder = open_folder(snapshot.uri)
    with contextlib.ExitStack() as stack:
        found: WeightSource
        if snapshot.manifest:
            found = stack.enter_context(CheckpointReader(folder, snapshot.manifest))
        elif skeleton.adapter:
            keys = adapter_keys((files := _files(folder)).shapes, skeleton)
            found = Renamed(files, {name: keys[name] for name in skeleton.trainable if name in keys})
        else:
            found = Renamed(
                StoredWeights(skeleton.model, _files(folder)), {name: name for name in skeleton.trainable}
            )
        if different := set(found.shapes.items()) ^ {
            (name, skeleton.shapes[name]) for name in skeleton.trainable
        }:
            raise ModelError(
                f"{folder} and the model disagree about {min(different)[0]}. "
                "Use the model and the package versions that the run's config.yaml names."
            )
        yield found


def _files(folder: Folder) -> TensorFiles:
    names = weight_files(folder.files(), folder.read)
    try:
        return TensorFiles((folder, name) for name in names if name.endswith(".safetensors"))
    except ModelError as error:
        raise DamagedCheckpointError(f"{folder} is damaged. {str(error).rpartition('. ')[0]}") from None
