"""From a config to its objective. Until one is asked for, this imports no torch."""

import dataclasses
import importlib
import sys
from typing import TYPE_CHECKING, get_args

from rayft.config.sections import Config, ObjectiveConfig, ObjectiveName
from rayft.errors import ConfigError

if TYPE_CHECKING:
    from rayft.objectives.objective import Objective

# The first scales the logged rewards.
_USED_BESIDE_OWN_LOSS = ("beta", "sft_weight", "scale_rewards", "teacher", "on_policy")
_USUAL_GROUP = 8


def objective_named(name: str) -> type["Objective"]:
    """That of `rayft/objectives/my_name.py` is the class `MyName` there."""
    module = importlib.import_module(f"rayft.objectives.{name}")
    kind: type[Objective] = getattr(module, "".join(map(str.capitalize, name.split("_"))))
    return kind


def objective_of(config: Config) -> type["Objective"]:
    """Its class, which declares what it needs."""
    return objective_named(config.objective.name).for_settings(config.objective)


def answers_per_prompt(config: Config) -> int:
    """In an evaluation. Greedy answers would all be equal."""
    return (config.sampling.per_prompt or 1) if config.sampling.temperature else 1


def best_metric(config: Config) -> str:
    return config.train.best_metric or ("eval_reward" if objective_of(config).uses_rewards else "eval_loss")


def samples_answers(config: Config) -> bool:
    """Whether the run's workers sample at all: to train, or at evaluations."""
    return bool(config.rewards or config.train.eval_samples or trains_on_samples(config))


def trains_on_samples(config: Config) -> bool:
    return objective_of(config).examples == "prompts"


def keeps_start(config: Config) -> bool:
    """Samples cannot be scored by a reference beforehand, so the learner keeps its first weights."""
    return objective_of(config).uses_reference and trains_on_samples(config)


def samples_per_prompt(config: Config) -> int:
    """How many sequences a step makes of each of its examples."""
    if not trains_on_samples(config):
        return 1
    return config.sampling.per_prompt or (_USUAL_GROUP if objective_of(config).uses_rewards else 1)


def training_temperature(config: Config) -> float:
    """Of the distribution that is sampled from, which is then also the one that is trained."""
    temperature = config.sampling.temperature
    return temperature if trains_on_samples(config) and temperature is not None else 1.0


def with_samples(config: Config, longest: int) -> int:
    """Tokens in the longest sequence that is trained on, given those in the data's longest."""
    if not trains_on_samples(config):
        return longest
    return min(longest + config.sampling.max_tokens, config.data.max_length or sys.maxsize)


def check_objective(config: Config) -> None:
    """Refuses settings that the objective would ignore, and a batch that it cannot learn from."""
    name, kinds = config.objective.name, {name: objective_named(name) for name in get_args(ObjectiveName)}
    for key, value in vars(config.objective).items():
        users = [other for other, kind in kinds.items() if key in kind.settings_used]
        if not users or value == (default := getattr(ObjectiveConfig, key)):
            continue
        if name not in users:
            raise ConfigError(
                f"objective.{key} does nothing under objective.name={name}. "
                f"Leave it out, or use {' or '.join(users)}."
            )
        if config.objective.loss and key not in _USED_BESIDE_OWN_LOSS:
            raise ConfigError(
                f"objective.{key} is part of the formula that objective.loss replaces. "
                f"Put it into your function, and set objective.{key}={default}."
            )
    if kinds[name].uses_teacher and not config.objective.teacher:
        raise ConfigError(f"objective.name={name} needs a model to learn from. Name it in objective.teacher.")
    if kinds[name].uses_baseline and config.train.batch_size == 1:
        raise ConfigError(
            f"objective.name={name} pairs each prompt with another example's answer. "
            "Raise train.batch_size above 1."
        )
    if config.objective.beta == 0 and not kinds[name].uses_rewards:
        raise ConfigError(f"objective.name={name} learns nothing with objective.beta=0. Leave it out.")
    if trains_on_samples(config):
        _check_sampling(config)


def check_framing(config: Config, is_causal: bool) -> None:
    if trains_on_samples(config) and not is_causal:
        raise ConfigError(
            f"objective.name={config.objective.name} trains causal models on their samples, and model.name "
            "is an encoder-decoder. Use another model, or objective.name=sft."
        )


def _check_sampling(config: Config) -> None:
    objective, uses_rewards = f"objective.name={config.objective.name}", objective_of(config).uses_rewards
    if uses_rewards and not config.rewards:
        raise ConfigError(
            f"{objective} learns from rewards, and there are none. Set rewards=[file.py:function]."
        )
    if uses_rewards and samples_per_prompt(config) == 1:
        raise ConfigError(
            f"{objective} compares the samples of each prompt. Raise sampling.per_prompt above 1."
        )
    if training_temperature(config) == 0:
        raise ConfigError(
            f"{objective} learns from random samples, and sampling.temperature=0 draws none. Leave it out: "
            "training then samples at 1, and evaluation is greedy."
        )


def with_learning_rate(config: Config) -> Config:
    if config.optimizer.lr is not None:
        return config
    objective = objective_of(config)
    # Random weights have nothing to lose, like a new adapter.
    rate = objective.lora_lr if config.lora or not config.model.pretrained else objective.full_lr
    return dataclasses.replace(config, optimizer=dataclasses.replace(config.optimizer, lr=rate))
