"""What may differ when a run is continued. Anything that would change its mathematics may not."""

import dataclasses
import json

from rayft.config.sections import Config, total_steps
from rayft.config.validation import flattened, plain
from rayft.data.store.prepared import LOCATION_KEYS
from rayft.errors import ConfigError, SetupError
from rayft.objectives.choice import objective_of
from rayft.run.inputs.functions import BEST_METRIC, REWARDS
from rayft.run.record import Resolved, RunRecord

EXECUTION = ["name", "storage", "parallel", "checkpoint", "mlflow", "wandb", "tensorboard", "k8s"]
_FREE = [
    *EXECUTION,
    "train.eval_every",
    "train.evals_per_epoch",
    "train.eval_samples",
    "train.eval_prompts",
    "train.best_metric",
    "sampling.cache_tokens",
    "train.target_eval_loss",
    "train.patience",
    "train.stop_after_step",
    "train.branch_digest",
]
_LONGEST_SHOWN = 200
_JUDGED_BY_TOTAL = ("train.epochs", "train.max_steps")
_JUDGED_BY_CONTENT = (*LOCATION_KEYS, "lora.init_from", "objective.loss", "objective.teacher", "rewards")


def with_history(resolved: Resolved, stored: Resolved) -> Resolved:
    """Adds to `resolved` what only the run's past can tell."""
    has_changed = stored.contents.get("data.eval") != resolved.contents.get("data.eval")
    is_comparable = stored.evaluation == resolved.evaluation
    return dataclasses.replace(
        resolved,
        run_id=stored.run_id,
        requested=stored.requested,
        parent=stored.parent,
        reference=None if has_changed else stored.reference,
        steps_on_other_data=stored.steps_on_other_data,
        first_eval=stored.first_eval or (None if is_comparable else stored.evaluation),
    )


def check_settings(config: Config, stored: RunRecord, place: str) -> None:
    skipped = [*_FREE, *_JUDGED_BY_TOTAL, *_JUDGED_BY_CONTENT]
    if objective_of(config).examples != "prompts":  # only evaluations sample
        skipped.append("sampling")
    if config.train.branch_from and stored.config.train.branch_from:  # judged by content
        skipped.append("train.branch_from")
    differences = changed_settings(config, stored.config, skipped)
    total = total_steps(config, stored.resolved.steps_per_epoch, stored.resolved.steps_on_other_data)
    if total < stored.total_steps:
        differences += [
            f"{line} (from {stored.total_steps} steps to {total}; a run may only grow)"
            for line in changed_settings(config, stored.config, [])
            if line.startswith(_JUDGED_BY_TOTAL)
        ]
    _refuse(place, differences)


def changed_settings(config: Config, earlier: Config, skipped: list[str]) -> list[str]:
    """A line for each setting that differs, but for the `skipped` keys and the ones below them."""
    if (config.lora is None) != (earlier.lora is None):
        return [f"lora: {'null -> on' if config.lora else 'on -> null'}"]
    if all(one.model.name.startswith(("/", "s3://")) for one in (config, earlier)):
        skipped = [*skipped, "model.name"]  # a folder may move
    before, now = flattened(plain(earlier)), flattened(plain(config))
    return [
        f"{key}: {_shown(before.get(key))} -> {_shown(now.get(key))}"
        for key in {**before, **now}
        if before.get(key) != now.get(key) and not any(f"{key}.".startswith(f"{free}.") for free in skipped)
    ]


def _shown(value: object) -> str:
    text = json.dumps(value)
    return text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}..."


def check_contents(record: RunRecord, stored: RunRecord, place: str, mends_rewards: bool = False) -> None:
    """A reward function that has ended the run may be mended, or the run could never go on."""
    if stored.resolved.order_version != record.resolved.order_version:
        raise SetupError(
            f"The run in {place} orders its data by version {stored.resolved.order_version}, and this rayft "
            f"knows version {record.resolved.order_version}. Upgrade rayft."
        )
    before, now = stored.resolved.contents, record.resolved.contents
    free = {"data.eval", BEST_METRIC, *[REWARDS] * mends_rewards}
    changed = [key for key in before | now if before.get(key) != now.get(key) and key not in free]
    lines = [
        f"{key}: its content has changed, from {before.get(key) or 'none'} to {now.get(key) or 'none'}"
        for key in changed
    ]
    _refuse(place, lines)


def growth_notice(record: RunRecord, stored: RunRecord) -> str | None:
    earlier, total = stored.total_steps, record.total_steps
    schedule, warmup = record.config.optimizer.schedule, record.config.optimizer.warmup_fraction
    if total == earlier or not (schedule in ("linear", "cosine") or warmup):
        return None
    return (
        f"The run grows from {earlier} to {total} steps. That reshapes the {schedule} schedule from here on, "
        f"so the result differs from a run planned for {total} steps from the start."
    )


def evaluation_notice(record: RunRecord, stored: RunRecord) -> str | None:
    if record.resolved.eval_data == stored.resolved.eval_data:
        return None
    kept = " The best checkpoint on the earlier data is kept." * bool(
        record.config.checkpoint.keep_best and stored.resolved.contents.get("data.eval")
    )
    if not record.resolved.contents.get("data.eval"):
        return f"The run had evaluation data, and now has none. To go on evaluating, give data.eval.{kept}"
    if record.resolved.contents["data.eval"] == stored.resolved.contents.get("data.eval"):
        return (
            "train.best_metric, or how it is measured, has changed. The best step and train.patience count "
            f"from here on.{kept.replace('on the earlier data', 'so far')}"
        )
    return (
        "The evaluation data has changed. Losses on different data cannot be compared, so each data has "
        f"its own best step, and train.patience counts from here on.{kept}"
    )


def _refuse(place: str, differences: list[str]) -> None:
    if differences:
        listed = "".join(f"  {line}\n" for line in differences)
        raise ConfigError(
            f"The run in {place} began with other settings or data:\n{listed}"
            "Undo that to continue it, or add name=... to start a new run."
        )
