"""From a config to a run that is fit to train: every check that needs no cluster, cheapest first."""

import contextlib
import dataclasses
import functools
import json
import secrets

from rayft.batch import Prompt
from rayft.config.data import storable
from rayft.config.sections import Config, TrainConfig
from rayft.data.feeding.feed import LocalFeed
from rayft.data.preparing.executors import JoinCluster
from rayft.data.preparing.prompts import eval_prompts
from rayft.data.store.prepared import PreparedData
from rayft.errors import ConfigError, RewardError
from rayft.models.forward.limits import check_length, check_sequence_parallel
from rayft.models.hub import hub_commit
from rayft.models.opened import OpenedModel
from rayft.models.skeleton import check_may_begin
from rayft.models.tokenizer import chat_template_text, names_a_file
from rayft.objectives.choice import check_objective, objective_of, with_samples
from rayft.run.inputs.content import Inputs, adapter_of, fingerprints_of, hashes_of, with_inputs
from rayft.run.inputs.examples import RunExamples
from rayft.run.inputs.functions import LOSS, REWARDS, checked_loss, checked_rewards, reward_contents
from rayft.run.inputs.init_from import check_same_base
from rayft.run.inputs.model_checks import check_model, check_takes_images, with_experts_settled
from rayft.run.inputs.resolving import inheriting, input_paths, requested, with_absolute_paths, with_defaults
from rayft.run.inputs.teacher import (
    check_teacher_reads,
    check_teacher_sees,
    checked_teacher,
    teacher_contents,
    with_teacher_pinned,
)
from rayft.run.inputs.vocabulary import vocabulary_for, with_data_defaults, with_lengths
from rayft.run.live.branching import ParentRun, check_same_parent, open_parent
from rayft.run.live.continuation import (
    check_contents,
    check_settings,
    evaluation_notice,
    growth_notice,
    with_history,
)
from rayft.run.record import Resolved, RunRecord, read_record
from rayft.storage.checkpoint_paths import begun_steps, committed_steps, sampled_steps
from rayft.storage.folder import Folder
from rayft.storage.location import open_folder
from rayft.tracking.console.terminal import Console
from rayft.tracking.log import history
from rayft.tracking.log.runlog import RunLog


def earlier_record(folder: Folder) -> RunRecord | None:
    """The stored run, if it took or sampled a step: until then there is nothing that a change could spoil."""
    record = read_record(folder)
    parts = {"checkpoints", "results", "final", "samples", "metrics.jsonl", "events.jsonl"}
    if record is None and parts & set(folder.children()):
        raise ConfigError(f"{folder} holds results but no config.yaml. Move it away, or use another name.")
    # A branch whose first checkpoint is only half copied begins again.
    saved = committed_steps(folder) if record and record.config.train.branch_from else begun_steps(folder)
    return record if record and (saved or RunLog(folder).steps() or sampled_steps(folder)) else None


class Opening:
    def __init__(self, config: Config, until_copied: contextlib.ExitStack | None = None) -> None:
        """A branch's first checkpoint is held in its parent's folder until that stack is closed."""
        config = with_absolute_paths(config)
        if config.model.chat_template and names_a_file(config.model.chat_template):
            config = _with_template_text(config)
        self.folder = folder = open_folder(config.storage) / config.name
        self.parent: ParentRun | None = None  # until its checkpoint is this run's
        stored, home = earlier_record(folder), folder
        self.loss, self._loss_digest = checked_loss(config)
        self.rewards = checked_rewards(config)
        if stored is None and config.train.branch_from:
            self.parent = open_parent(config.train.branch_from, folder)
            if until_copied is not None:  # now, since the checks below may download a model
                until_copied.enter_context(self.parent.held())
            stored, home = self.parent.record, self.parent.run
        given = with_absolute_paths(config, input_paths(stored)) if stored else config
        if stored:
            config = self._following(stored, given)
            adapter = adapter_of(config)
            config = _pinned(_with_inputs_found(config, Inputs(home, stored)))
            config = with_lengths(config, OpenedModel(config.model)) if self.parent else config
        else:
            config = _pinned(with_defaults(config))
            adapter = adapter_of(config)
            config = with_data_defaults(config, OpenedModel(config.model))
        self.model = OpenedModel(config.model)
        _check_evaluation(config)
        if self.parent:
            check_objective(config)
        self.examples = RunExamples(
            config, vocabulary_for(self.model), home, stored, is_branch=bool(self.parent)
        )
        self._notices = [] if stored else check_same_base(config)
        self._skeleton = check_model(config, self.model, has_begun=stored is not None)
        self.teacher = checked_teacher(config, self.model, stored)
        if self.parent:
            self.parent.check_trains_the_same(self._skeleton)
        if not stored:
            check_may_begin(self._skeleton, config.model.pretrained)
            config = with_experts_settled(config, self._skeleton)
        self._as_given = config  # its data may be Python objects, and its adapter the run's own copy
        config = with_inputs(config, config.model.name, adapter)
        self._requested = requested(given, config)
        objective = dataclasses.replace(config.objective, loss=self.loss and self.loss.name)
        rewards = tuple(reward for reward, _ in self.rewards.functions) if self.rewards else ()
        self.config = dataclasses.replace(
            config, data=storable(config.data), objective=objective, rewards=rewards
        )
        self._fingerprints, self._hashes = fingerprints_of(self._as_given), hashes_of(self._as_given)

    def _following(self, stored: RunRecord, given: Config) -> Config:
        """The config with what it inherits from its own record or its parent's, if it may differ so."""
        config = inheriting(given, stored)
        if self.parent:
            config = with_teacher_pinned(config)
            self.parent.check_settings(config)
        else:
            config = _with_template_text(config)
            check_settings(config, stored, self.folder.uri)
            check_same_parent(config, stored, self.folder)
        return config

    def needs_cluster(self) -> bool:
        return self.examples.needs_cluster()

    def prepare_data(self, console: Console) -> PreparedData:
        progress = functools.partial(console.progress, "Tokenizing")
        data = self.examples.prepare(
            on_cluster=not self.config.parallel.in_process, notice=console.say, progress=progress
        )
        self.examples.check(data)
        longest = with_samples(self.config, data.longest)
        check_length(self._skeleton.model, longest)
        if self.teacher:
            check_teacher_reads(self.teacher, longest)
        if data.has_images:
            check_takes_images(self._as_given, self.model)
            if self.teacher:
                check_teacher_sees(self.teacher, self.model)
        elif self.config.model.train_vision and not (self.config.lora and self.config.lora.init_from):
            raise ConfigError(
                "model.train_vision is true, but the data has no images. Leave that setting out."
            )
        check_sequence_parallel(self._skeleton.model, longest, self.config.parallel.sequence)
        if self.rewards and objective_of(self.config).uses_rewards:
            (first,) = LocalFeed(data, self.config, 0, 1).train_batches(1, 1)
            self.rewards.check([one.prompt for (one,) in first.examples if one.prompt])
        return data

    def prompts(self, data: PreparedData, join_cluster: JoinCluster = None) -> list[Prompt]:
        """Those that are answered at each evaluation."""
        train = self.config.train
        if not data.eval_examples or not (self.rewards or train.eval_samples):
            return []
        most = train.eval_prompts if self.rewards else train.eval_samples
        prompts = eval_prompts(self._as_given, vocabulary_for(self.model), data, most, join_cluster)
        if self.rewards:
            self.rewards.check(prompts)
        return prompts

    def record(self, data: PreparedData, packages: dict[str, str]) -> tuple[RunRecord, list[str]]:
        """The run's record, and notices about how it differs from the stored one. Hold the lease."""
        resolved = Resolved(
            run_id=secrets.token_hex(16),
            requested=self._requested,
            contents={
                **self._fingerprints,
                **({LOSS: self._loss_digest} if self.loss else {}),
                **reward_contents(self.config, self.rewards),
                **(teacher_contents(self.teacher) if self.teacher else {}),
                "data.train": data.train_digest,
                "data.eval": data.eval_digest,
            },
            order_version=data.order_version,
            steps_per_epoch=data.steps_per_epoch(self.config.train.batch_size),
            data_format=data.format,
            end_of_turn_ids=list(data.end_of_turn_ids),
            packages=packages,
            files=self._hashes,
            shards=[dataclasses.asdict(origin) for origin in data.origins],
        )
        stored = earlier_record(self.folder)  # again: another driver may have been at it meanwhile
        if stored is None and self.parent:
            return self.parent.branch(RunRecord(self.config, resolved))
        self.parent = None
        if stored is None:
            return RunRecord(self.config, resolved), self._skeleton.notices + self._notices
        record = RunRecord(inheriting(self.config, stored), with_history(resolved, stored.resolved))
        check_settings(record.config, stored, self.folder.uri)
        is_mended = record.resolved.contents.get(REWARDS) != stored.resolved.contents.get(REWARDS)
        check_contents(record, stored, self.folder.uri, is_mended and _was_ended_by_a_reward(self.folder))
        before = stored.resolved.packages
        changed = [
            f"{name} {before[name]} -> {now}"
            for name, now in packages.items()
            if before.get(name, now) != now
        ]
        notices = [
            *stored.resolved.notices,
            is_mended and "The rewards have changed. Steps that were already sampled keep the earlier ones.",
            growth_notice(record, stored),
            evaluation_notice(record, stored),
            changed and f"Package versions have changed: {', '.join(changed)}.",
        ]
        return record, [notice for notice in notices if notice]

    def keep_inputs(self, record: RunRecord) -> OpenedModel:
        """Copy the base's small files and the starting adapter into the run. Hold the lease."""
        inputs = Inputs(self.folder, record)
        inputs.keep(self._as_given)
        return inputs.opened_model(record.config.model)


def _was_ended_by_a_reward(folder: Folder) -> bool:
    end = history.ending(RunLog(folder).events())
    return end is not None and end.state == "failed" and end.cause.startswith(RewardError.start)


def _with_inputs_found(config: Config, inputs: Inputs) -> Config:
    """The base and the adapter may have moved with the runs that hold them."""
    base, adapter = inputs.model(config.model.name, with_tokenizer=True), adapter_of(config)
    return with_inputs(config, base, adapter and inputs.adapter(adapter))


def _pinned(config: Config) -> Config:
    """Pinned to a commit and to the template's text, the record outlives a moved branch or file."""
    model = dataclasses.replace(config.model, revision=hub_commit(config.model))
    return _with_template_text(dataclasses.replace(config, model=model))


def _with_template_text(config: Config) -> Config:
    template = config.model.chat_template and chat_template_text(config.model.chat_template)
    return dataclasses.replace(config, model=dataclasses.replace(config.model, chat_template=template))


def _check_evaluation(config: Config) -> None:
    uses_rewards = objective_of(config).uses_rewards
    asks_for_loss = config.train.target_eval_loss is not None or "eval_loss" in (
        config.train.best_metric or ""
    )
    if uses_rewards and asks_for_loss:
        raise ConfigError(
            f"objective.name={config.objective.name} is evaluated by its rewards, and has no eval_loss. "
            "Leave out train.target_eval_loss, and give train.best_metric a reward."
        )
    if config.data.eval is None and config.data.eval_fraction is None:
        if config.rewards and not uses_rewards:
            raise ConfigError(
                "rewards score the answers to evaluation prompts, but there is no evaluation data. "
                "Give data.eval or data.eval_fraction, or set rewards=[]."
            )
        keys = ("target_eval_loss", "patience", "eval_every", "evals_per_epoch", "eval_samples")
        for key in (*keys, "eval_prompts", "best_metric"):
            if getattr(config.train, key) != (off := getattr(TrainConfig, key)):
                raise ConfigError(
                    f"train.{key} is set, but there is no evaluation data. "
                    f"Give data.eval or data.eval_fraction, or set train.{key}={json.dumps(off)}."
                )
