"""From a config to a run that is fit to train: every check that needs no cluster, cheapest first."""

import contextlib
import dataclasses
import functools
import json
import secrets

from rayft.config.data import storable
from rayft.config.sections import Config, TrainConfig
from rayft.data.preparing.prepare import check_sources, is_prepared, prepare
from rayft.data.store.prepared import PreparedData
from rayft.edition import EDITION
from rayft.errors import ConfigError
from rayft.models.files.hub import hub_commit
from rayft.models.forward.limits import check_length, check_sharing
from rayft.models.opened import OpenedModel
from rayft.models.tokenizer import chat_template_text
from rayft.objectives.choice import objective_notices
from rayft.run.live.branching import Parent, open_parent
from rayft.run.live.continuation import (
    carried_on,
    check_contents,
    check_settings,
    evaluation_notice,
    growth_notice,
    inheriting,
)
from rayft.run.live.samples import Samples
from rayft.run.model_checks import check_model
from rayft.run.paths import with_absolute_paths
from rayft.run.record import Resolved, RunRecord, read_record
from rayft.run.vocabulary import vocabulary_for
from rayft.storage.checkpoint_paths import begun_steps, committed_steps
from rayft.storage.folder import Folder
from rayft.storage.location import open_folder
from rayft.tracking.console.terminal import Console
from rayft.tracking.log.runlog import RunLog


def earlier_record(folder: Folder) -> RunRecord | None:
    """The stored run, if it ever took a step: until then there is nothing that a change could spoil."""
    record = read_record(folder)
    if record is None and set(folder.children()) & {"checkpoints", "final", "metrics.jsonl", "events.jsonl"}:
        raise ConfigError(f"{folder} holds results but no config.yaml. Move it away, or use another name.")
    # A branch whose first checkpoint is only half copied begins again.
    saved = committed_steps(folder) if record and record.config.train.branch_from else begun_steps(folder)
    return record if record and (saved or RunLog(folder).steps()) else None


class Opening:
    def __init__(self, config: Config, until_copied: contextlib.ExitStack | None = None) -> None:
        """A branch's first checkpoint is held in its parent's folder until that stack is closed."""
        config = with_absolute_paths(config)
        self.folder = folder = open_folder(config.storage) / config.name
        self._requested_revision = config.model.revision
        if stored := earlier_record(folder):
            config = inheriting(config, stored)
            check_settings(config, stored, folder.uri)
        self.parent: Parent | None = None  # until its checkpoint is this run's
        if config.train.branch_from and not stored:
            self.parent = open_parent(config.train.branch_from, folder)
            if until_copied is not None:  # now, since the checks below may download a model
                until_copied.enter_context(self.parent.held())
            config = inheriting(config, stored := self.parent.record)
            self.parent.check_settings(config)
        # Pinned to a commit and to the template's text, the record outlives a moved branch or file.
        template = config.model.chat_template and chat_template_text(config.model.chat_template)
        model = dataclasses.replace(config.model, revision=hub_commit(config.model), chat_template=template)
        self._as_given = dataclasses.replace(config, model=model)  # its data may be Python objects
        self.config = dataclasses.replace(self._as_given, data=storable(config.data))
        _check_evaluation(self.config)
        self.model = OpenedModel(model, stored.resolved.edition if stored else EDITION)
        self._vocabulary = vocabulary_for(self.model)
        check_sources(self._as_given, self._vocabulary)
        self._checked = check_model(self.config, self.model)
        self.config = dataclasses.replace(self.config, lora=self._checked.lora)

    def needs_cluster(self) -> bool:
        return not is_prepared(self._as_given, self._vocabulary)

    def prepare_data(self, console: Console) -> PreparedData:
        progress = functools.partial(console.progress, "Tokenizing")
        data = prepare(
            self._as_given, self._vocabulary, on_cluster=True, notice=console.say, progress=progress
        )
        check_length(self._checked.skeleton.model, data.longest)
        check_sharing(self._checked.skeleton.model, data.longest, self.config.parallel.sequence)
        return data

    def samples(self, data: PreparedData) -> Samples | None:
        return Samples(self.config, data, self.model.tokenizer) if self.config.train.eval_samples else None

    def record(self, data: PreparedData, packages: dict[str, str]) -> tuple[RunRecord, list[str]]:
        """The run's record, and notices about how it differs from the stored one. Hold the lease."""
        resolved = Resolved(
            run_id=secrets.token_hex(16),
            requested_revision=self._requested_revision,
            contents={
                **self._checked.contents,
                "data.train": data.train_digest,
                "data.eval": data.eval_digest,
            },
            order_version=data.order_version,
            steps_per_epoch=data.steps_per_epoch(self.config.train.batch_size),
            data_format=data.format,
            end_of_turn_ids=list(data.end_of_turn_ids),
            packages=packages,
            edition=self.model.edition,
        )
        stored = earlier_record(self.folder)  # again: another driver may have been at it meanwhile
        if stored is None and self.parent:
            return self.parent.branch(RunRecord(self.config, resolved))
        self.parent = None
        if stored is None:
            return RunRecord(self.config, resolved), self._checked.skeleton.notices + objective_notices(
                self.config
            )
        record = RunRecord(inheriting(self.config, stored), carried_on(resolved, stored.resolved))
        check_settings(record.config, stored, self.folder.uri)
        check_contents(record, stored, self.folder.uri)
        before = stored.resolved.packages
        changed = [
            f"{name} {before[name]} -> {now}"
            for name, now in packages.items()
            if before.get(name, now) != now
        ]
        notices = [
            growth_notice(record, stored),
            evaluation_notice(record, stored),
            changed and f"Package versions have changed: {', '.join(changed)}.",
        ]
        return record, [notice for notice in notices if notice]


def _check_evaluation(config: Config) -> None:
    if config.data.eval is None and config.data.eval_fraction is None:
        for key in ("target_eval_loss", "patience", "eval_every", "evals_per_epoch", "eval_samples"):
            if getattr(config.train, key) != (off := getattr(TrainConfig, key)):
                raise ConfigError(
                    f"train.{key} is set, but there is no evaluation data. "
                    f"Give data.eval or data.eval_fraction, or set train.{key}={json.dumps(off)}."
                )
