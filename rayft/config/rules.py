"""Settings that are each valid but cannot go together."""

import math
import re
import unicodedata
from collections.abc import Iterator

from rayft.config.data import listed
from rayft.config.sections import Config, as_rewards
from rayft.errors import ConfigError

_RUN_NAME = re.compile(r"\w[\w .+@=,()-]{0,99}(?<![ .])")
_SET_NAME = re.compile(r"[\w-]{1,64}")
_TAG_NAME = re.compile(r"(?!rayft\.)\w[\w :-]*([./]\w[\w :-]*)*")


def check_combinations(config: Config) -> None:
    for fault in _faults(config):
        raise ConfigError(fault)


def _faults(config: Config) -> Iterator[str]:
    # To `re` a combining mark is no letter: an accent as macOS stores it, or a vowel of Hindi or Thai.
    letters = "".join("a" if unicodedata.category(one)[0] == "M" else one for one in config.name)
    if not _RUN_NAME.fullmatch(letters) or config.name.startswith("mlflow.db"):
        yield (
            f"name is {config.name!r}, which cannot name a run's folder. Use up to 100 letters, digits, "
            "spaces and . _ - + @ = , ( ), beginning with a letter or digit."
        )
    for key, text in (("storage", config.storage), ("model.name", config.model.name)):
        if not text.strip():
            yield f"{key} is empty. Give it a value."
    for key, place in (("storage", config.storage), ("train.branch_from", config.train.branch_from or "")):
        if "://" in place and not place.startswith(("s3://", "file://")):
            yield f"{key} begins with {place.partition('://')[0]}://. Use a folder or an s3:// URI."
    if not config.model.pretrained and config.lora is not None:
        yield "model.pretrained=false with LoRA would leave random weights frozen. Add lora=null."
    if config.lora is not None and config.lora.targets == ():
        yield "lora.targets is empty. Name some modules, use all-linear, or set lora=null."
    if config.lora is not None and config.lora.quantize_base and config.model.precision == "fp8":
        yield "lora.quantize_base does not go with model.precision=fp8. Use bf16, or lora.quantize_base=null."
    yield from _evaluation_faults(config)
    yield from _reward_faults(config)
    yield from _tag_faults(config.mlflow.tags)
    if config.optimizer.warmup_steps and config.optimizer.warmup_fraction:
        yield (
            "optimizer.warmup_steps and optimizer.warmup_fraction are both set. "
            "Set optimizer.warmup_steps=0 or optimizer.warmup_fraction=null."
        )
    if config.optimizer.min_lr_fraction and config.optimizer.schedule == "constant":
        yield "optimizer.min_lr_fraction does nothing under a constant schedule. Leave it out."
    if config.optimizer.lora_b_lr_factor != 1 and config.lora is None:
        yield "optimizer.lora_b_lr_factor does nothing under lora=null. Leave it out."
    if config.model.train_vision and config.parallel.offload:
        yield "model.train_vision keeps the tower's optimizer on the device. Set parallel.offload=false."
    if config.parallel.hybrid and config.parallel.strategy != "fsdp":
        yield "parallel.hybrid works with FSDP only. Set parallel.strategy=fsdp or parallel.hybrid=false."
    workers = config.parallel.workers
    if isinstance(workers, tuple) and workers[0] > workers[1]:
        yield f"parallel.workers is {list(workers)}, but the minimum comes first: {sorted(workers)}."
    degree = config.parallel.sequence
    if isinstance(degree, int) and isinstance(workers, int) and workers % degree:
        yield (
            f"parallel.sequence is {degree}, which does not divide parallel.workers={workers}: workers split "
            "examples in groups of equal size. Change one of them, or set parallel.sequence=auto."
        )
    if (
        isinstance(degree, int)
        and isinstance(workers, tuple)
        and workers[1] // degree * degree < min(workers)
    ):
        yield (
            f"parallel.sequence is {degree}, and parallel.workers={list(workers)} holds no multiple of it: "
            "workers split examples in groups of equal size. Change one, or set parallel.sequence=auto."
        )


def _evaluation_faults(config: Config) -> Iterator[str]:
    train = config.train
    if train.eval_every and train.evals_per_epoch:
        yield "train.eval_every and train.evals_per_epoch are both set. Set one of them to null."
    if train.patience and not (train.eval_every or train.evals_per_epoch):
        yield (
            "train.patience counts evaluations, and only the last step has one. "
            "Set train.eval_every or train.evals_per_epoch."
        )
    if any(source.name is not None for source in listed(config.data.train)):
        yield "data.train has a name, which only evaluation data takes. A hub dataset's subset is `config`."
    for source in listed(config.data.eval):
        if source.name is not None and not _SET_NAME.fullmatch(source.name):
            yield (
                f"data.eval has the name {source.name!r}, which cannot be part of a metric's. "
                "Use up to 64 letters, digits, _ and -."
            )


def _reward_faults(config: Config) -> Iterator[str]:
    rewards = as_rewards(config.rewards)
    names = [reward.title for reward in rewards]
    for at, (reward, name) in enumerate(zip(rewards, names, strict=True)):
        how = f"{{function: {reward.function}, name: NAME}}"
        if not math.isfinite(reward.weight):
            yield f"rewards[{at}].weight is {reward.weight}, but must be a finite number."
        if not _SET_NAME.fullmatch(name):
            yield (
                f"rewards[{at}] is {reward.function!r}, named {name!r}. Write it as file.py:function, or as "
                f"{how} with up to 64 letters, digits, _ and -."
            )
        if name in names[:at]:
            yield f"Two rewards are named {name}. Write one of them as {how}."
    if config.train.eval_prompts and not rewards:
        yield "train.eval_prompts does nothing without rewards. To see answers, set train.eval_samples."
    sets = dict.fromkeys(source.name for source in listed(config.data.eval) if source.name)
    metrics = ["eval_loss", *(f"eval_loss/{name}" for name in sets)]
    metrics += ["eval_reward", *(f"eval_reward/{name}" for name in names)] if rewards else []
    if config.train.best_metric not in (None, *metrics):
        yield (
            f"train.best_metric is {config.train.best_metric!r}, which this run does not measure. Choose one "
            f"of {', '.join(metrics)}{'' if rewards else ', or give rewards'}."
        )


def _tag_faults(tags: dict[str, str]) -> Iterator[str]:
    for name in tags:
        if len(name) > 200 or not _TAG_NAME.fullmatch(name):
            yield (
                f"mlflow.tags has the name {name!r}, which MLflow or rayft cannot take. "
                "Use up to 200 letters, digits, spaces and _ - . : /, and do not begin with `rayft.`."
            )
