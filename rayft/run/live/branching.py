"""`train.branch_from`: the checkpoint that a new run begins at, and how the run may differ from its parent.

The checkpoint is copied. From then on the branch is a run like any other, and needs no parent.
"""

import contextlib
import dataclasses
import hashlib
import re
from dataclasses import dataclass

from rayft.checkpoint.manifest import CheckpointManifest, Progress
from rayft.checkpoint.store import CheckpointStore, pinned
from rayft.config.sections import Config
from rayft.engine.job import learning_rate
from rayft.errors import ConfigError, DamagedCheckpointError, InputError, storage_errors
from rayft.models.skeleton import Skeleton
from rayft.run.inputs.content import adapter_of
from rayft.run.live.continuation import EXECUTION, changed_settings
from rayft.run.record import RECORD, RunRecord, read_record
from rayft.storage.folder import Folder
from rayft.storage.location import open_folder

# All but the weights' meaning, and the model of step 0, which is the reference in preference tuning.
_FREE = [*EXECUTION, "data", "train", "optimizer", "objective", "lora.dropout", "lora.init_from"]
_FREE += ["rewards", "sampling"]
_FREE += ["model.own_dropout", "model.precision", "model.chat_template", "model.template_arguments"]
_FUSED_EXPERTS = re.compile(r"experts(\.base_layer)*\.lora_")
_LOW_RATE = 0.25  # of `optimizer.lr`


@dataclass(frozen=True)
class ParentRun:
    run: Folder
    record: RunRecord
    checkpoint: Folder
    manifest: CheckpointManifest

    @property
    def first_manifest(self) -> CheckpointManifest:
        """A branch finds its own best evaluation, and counts its own patience."""
        saved = self.manifest.progress
        progress = Progress(
            saved.step, loss_scale=saved.loss_scale, steps_at_this_scale=saved.steps_at_this_scale
        )
        return dataclasses.replace(self.manifest, progress=progress)

    def held(self) -> contextlib.AbstractContextManager[None]:
        """A parent that is still training, or starts again, does not remove the checkpoint meanwhile."""
        return pinned(self.run, self.manifest.step)

    def check_settings(self, config: Config) -> None:
        differences, earlier = changed_settings(config, self.record.config, _FREE), self.record.config
        if config.objective.name != earlier.objective.name:
            differences.append(f'objective.name: "{earlier.objective.name}" -> "{config.objective.name}"')
        if bool(adapter_of(config)) != bool(adapter_of(earlier)):
            differences.append(f"lora.init_from: {adapter_of(earlier)} -> {adapter_of(config)}")
        adds_dropout = config.lora and earlier.lora and config.lora.dropout and not earlier.lora.dropout
        if adds_dropout and any(map(_FUSED_EXPERTS.search, self.manifest.parameters)):
            differences.append("lora.dropout: the adapters on its routed experts take none")
        self._refuse(differences)

    def check_trains_the_same(self, skeleton: Skeleton) -> None:
        """`auto` may have chosen otherwise for a parent whose record does not say what it chose."""
        if different := set(skeleton.trainable) ^ self.manifest.parameters.keys():
            self._refuse([f"only one of them trains {min(different)}: see lora.dropout and lora.experts"])

    def branch(self, record: RunRecord) -> tuple[RunRecord, list[str]]:
        """The record with its place in the data, and notices about that."""
        before, now, step = self.record.resolved, record.resolved, self.manifest.step
        is_same = _order(record) == _order(self.record)
        skipped = before.steps_on_other_data if is_same else step
        record = RunRecord(
            record.config,
            dataclasses.replace(now, steps_on_other_data=skipped, parent=_digest(self.manifest)),
        )
        for key, last in (
            ("stop_after_step", record.config.train.stop_after_step),
            ("max_steps", record.total_steps),
        ):
            if last and last <= step:
                remedy = f"train.{key}" if getattr(record.config.train, key) else "train.epochs"
                raise ConfigError(
                    f"train.branch_from is at step {step}, and this run would end at step {last}. "
                    f"Steps count on from the parent's, so raise {remedy}."
                )
        notice = (
            f"The data, its order or the batch size is not the parent's, so step {step + 1} begins the first "
            f"epoch. The run ends at step {record.total_steps}."
        )
        return record, [*([] if is_same else [notice]), self._rate_notice(record, is_same)]

    def _rate_notice(self, record: RunRecord, has_same_order: bool) -> str:
        """States the first rate: a schedule spans the parent's steps, so a short branch gets its tail."""
        optimizer, step = record.config.optimizer, self.manifest.step
        share = _share_of_rate(record, step + 1)
        notice = (
            f"Step {step + 1} has a rate of {share * (optimizer.lr or 0):.3g}, {share:.0%} of optimizer.lr."
        )
        is_parents = has_same_order and share == _share_of_rate(self.record, step + 1)
        is_warming_up = _share_of_rate(record, step + 2) > share and step + 1 < record.total_steps
        if share >= _LOW_RATE or is_parents or is_warming_up:
            return notice
        others = "optimizer.warmup_fraction=null " * bool(optimizer.warmup_fraction)
        others += "optimizer.schedule=linear " * (optimizer.schedule == "step")
        return (
            f"{notice} The schedule counts from the parent's step 1. To begin at the full rate, "
            f"branch again under another name, with {others}optimizer.warmup_steps={step}."
        )

    def _refuse(self, differences: list[str]) -> None:
        if differences:
            listed = "".join(f"  {line}\n" for line in differences)
            raise ConfigError(
                f"train.branch_from: a branch keeps the model, adapter, objective and seed of {self.run}:\n"
                f"{listed}Undo that. Or export the checkpoint, and start from its weights with "
                "lora.init_from or model.name."
            )


def open_parent(checkpoint: str, own: Folder) -> ParentRun:
    """The run that holds the checkpoint, whose path is absolute."""
    run = open_folder(checkpoint.rpartition("/checkpoints/")[0] or checkpoint)
    with storage_errors(f"read {run}"):
        record, store = read_record(run), CheckpointStore(run)
        if run.uri == own.uri:
            raise ConfigError(
                f"train.branch_from is in {own}, this run's own folder. Give the branch another name."
            )
        if record is None:
            raise ConfigError(
                f"train.branch_from: there is no run at {run}. Give a checkpoint inside its run's folder, "
                "such as runs/default/checkpoints/step-000100."
            )
        kept = {store.folder(step).uri: step for step in store.steps()}
        choices = "".join(f"\n  {uri}" for uri in list(kept)[-10:]) or " none."
        if checkpoint not in kept:
            raise ConfigError(f"train.branch_from: {checkpoint} is not a checkpoint. That run has:{choices}")
        try:
            return ParentRun(run, record, open_folder(checkpoint), store.checked(kept[checkpoint]))
        except DamagedCheckpointError as error:
            raise ConfigError(f"train.branch_from is damaged: {error}. That run has:{choices}") from None


def check_same_parent(config: Config, stored: RunRecord, own: Folder) -> None:
    """A branch needs its parent no more. But a checkpoint that is named anew must be the one it began at."""
    given, began_at = config.train.branch_from, stored.config.train.branch_from
    if not (given and began_at):
        return
    if given == began_at and config.train.branch_digest == stored.resolved.parent:
        return
    now, before = _digest_at(given, own), stored.resolved.parent or _digest_at(began_at, own)
    if now != before if now and before else given.split("/")[-3:] != began_at.split("/")[-3:]:
        raise ConfigError(
            f"The run in {own} branched from what was then {began_at}, and train.branch_from={given} is "
            f"another checkpoint. To continue it, run `rayft train {own}/{RECORD}`. To start a new branch, "
            "add name=..."
        )


def _digest_at(checkpoint: str, own: Folder) -> str | None:
    with contextlib.suppress(InputError):
        return _digest(open_parent(checkpoint, own).manifest)
    return None


def _digest(manifest: CheckpointManifest) -> str:
    return hashlib.sha256(" ".join(file.header_sha256 for file in manifest.files).encode()).hexdigest()[:16]


def _share_of_rate(record: RunRecord, step: int) -> float:
    epoch = (step - record.resolved.steps_on_other_data - 1) // record.resolved.steps_per_epoch + 1
    return learning_rate(
        dataclasses.replace(record.config.optimizer, lr=1.0), step, record.total_steps, epoch
    )


def _order(record: RunRecord) -> tuple[object, ...]:
    """All that decides which examples a step has, but for the seed."""
    config, resolved = record.config, record.resolved
    return (
        resolved.contents["data.train"],
        resolved.order_version,
        config.data.shuffle,
        config.train.batch_size,
    )
