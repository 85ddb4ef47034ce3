"""What may differ when a run is continued. Anything that would change its mathematics may not."""

import dataclasses
import json

from rayft.config.sections import Config
from rayft.config.validation import flattened, plain
from rayft.data.preparing import first_edition
from rayft.data.store.prepared import LOCATION_KEYS
from rayft.edition import FIRST_EDITION
from rayft.engine.job import total_steps
from rayft.errors import ConfigError, SetupError
from rayft.run.record import RunRecord

_FREE = ["name", "storage", "parallel", "checkpoint", "mlflow", "wandb", "tensorboard", "k8s"]
_FREE += ["train.eval_every", "train.target_eval_loss", "train.patience", "train.stop_after_step"]
_JUDGED_BY_TOTAL = ("train.epochs", "train.max_steps")
_JUDGED_BY_CONTENT = (*LOCATION_KEYS, "model.chat_template", "lora.init_from")


def inheriting(config: Config, stored: RunRecord) -> Config:
    """The config with what the run resolved at its start: precision, the model's commit, experts."""
    model, earlier = config.model, stored.config.model
    if model.precision == "auto":
        model = dataclasses.replace(model, precision=earlier.precision)
    if model.name == earlier.name and model.revision in (None, stored.resolved.requested_revision):
        model = dataclasses.replace(model, revision=earlier.revision)
    lora, before = config.lora, stored.config.lora
    if lora and lora.init_from and lora.experts == "auto" and before and before.experts is False:
        lora = dataclasses.replace(lora, experts=False)
    return dataclasses.replace(config, model=model, lora=lora)


def check_settings(config: Config, stored: RunRecord, place: str) -> None:
    before, now = flattened(plain(stored.config)), flattened(plain(config))
    skipped = [*_FREE, *_JUDGED_BY_TOTAL, *_JUDGED_BY_CONTENT]
    if all(one.model.name.startswith(("/", "s3://")) for one in (config, stored.config)):
        skipped.append("model.name")  # a folder may move
    if (config.lora is None) != (stored.config.lora is None):
        _refuse(place, [f"lora: {'null -> on' if config.lora else 'on -> null'}"])
    differences = [
        f"{key}: {json.dumps(before.get(key))} -> {json.dumps(now.get(key))}"
        for key in {**before, **now}
        if before.get(key) != now.get(key) and not any(f"{key}.".startswith(f"{free}.") for free in skipped)
    ]
    per_epoch = stored.resolved.steps_per_epoch
    if (total := total_steps(config, per_epoch)) < (earlier := total_steps(stored.config, per_epoch)):
        differences += [
            f"{key}: {json.dumps(before[key])} -> {json.dumps(now[key])} "
            f"(from {earlier} steps to {total}; a run may only grow)"
            for key in _JUDGED_BY_TOTAL
            if before[key] != now[key]
        ]
    _refuse(place, differences)


def check_contents(record: RunRecord, stored: RunRecord, place: str) -> None:
    if stored.resolved.order_version != record.resolved.order_version:
        raise SetupError(
            f"The run in {place} orders its data by version {stored.resolved.order_version}, and this rayft "
            f"knows version {record.resolved.order_version}. Upgrade rayft."
        )
    before, now = stored.resolved.contents, record.resolved.contents
    changed = [key for key in before if before[key] != now.get(key)]
    relabelled = stored.resolved.edition == FIRST_EDITION and {"data.train", "data.eval"} & set(changed)
    _refuse(
        place,
        [
            f"{key}: its content has changed, from {before[key] or 'none'} to {now.get(key) or 'none'}"
            for key in changed
        ],
        f"\n{first_edition.LOST}" if relabelled else "",
    )


def growth_notice(record: RunRecord, stored: RunRecord) -> str | None:
    per_epoch = stored.resolved.steps_per_epoch
    earlier, total = total_steps(stored.config, per_epoch), total_steps(record.config, per_epoch)
    schedule, warmup = record.config.optimizer.schedule, record.config.optimizer.warmup_fraction
    if total == earlier or not (schedule in ("linear", "cosine") or warmup):
        return None
    return (
        f"The run grows from {earlier} to {total} steps. That reshapes the {schedule} schedule from here on, "
        f"so the result differs from a run planned for {total} steps from the start."
    )


def _refuse(place: str, differences: list[str], more: str = "") -> None:
    if differences:
        listed = "".join(f"  {line}\n" for line in differences)
        raise ConfigError(
            f"The run in {place} began with other settings or data:\n{listed}"
            f"Undo that to continue it, or add name=... to start a new run.{more}"
        )
