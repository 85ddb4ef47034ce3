"""A run's `objective.loss` and `rewards`: loading them, and knowing them by their code."""

import dataclasses
import hashlib

import rayft.rewards
from rayft.config.sections import Config, as_rewards
from rayft.errors import ConfigError
from rayft.objectives.choice import best_metric, objective_of
from rayft.objectives.own_loss import OwnLoss
from rayft.rewards.scoring import Rewards
from rayft.run.record import RunRecord
from rayft.user_code import UserFunction

LOSS, REWARDS, BEST_METRIC = "objective.loss", "rewards", "train.best_metric"


def checked_loss(config: Config) -> tuple[UserFunction | None, str | None]:
    """The function and its digest, once it has passed its trial."""
    if not config.objective.loss:
        return None, None
    function = UserFunction.of(config.objective.loss, LOSS, "loss")
    loss = OwnLoss(function, objective_of(config))
    if not config.parallel.in_process:
        function.packed()
    return function, loss.digest()


def stored_loss(record: RunRecord) -> UserFunction | None:
    """The function that the record's config names, if it is the one that the run began with."""
    function, digest = checked_loss(record.config)
    if digest != record.resolved.contents.get(LOSS):
        raise ConfigError(
            f"{LOSS}: {record.config.objective.loss} is not the loss that the run began with. "
            f"Undo the change to it, or give the function as {LOSS}=FILE.py:FUNCTION."
        )
    return function


def checked_rewards(config: Config) -> Rewards | None:
    functions = []
    for reward in as_rewards(config.rewards):
        is_shipped = reward.function in rayft.rewards.__all__
        if isinstance(reward.function, str) and ":" not in reward.function and not is_shipped:
            raise ConfigError(
                f"rewards: {reward.function!r} is none of {', '.join(rayft.rewards.__all__)}. "
                "Write your own as file.py:function or module:function."
            )
        named = f"rayft.rewards:{reward.function}" if is_shipped else reward.function
        function = UserFunction.of(named, REWARDS, "reward function")
        if not config.parallel.in_process:
            function.packed()
        functions.append((dataclasses.replace(reward, function=str(reward.function)), function))
    return Rewards(functions) if functions else None


def reward_contents(config: Config, rewards: Rewards | None) -> dict[str, str | None]:
    """Digests for the run's record: of the rewards that train, and of what decides the best step."""
    codes = {
        reward.title: (reward.weight, function.code() or function.name)
        for reward, function in (rewards.functions if rewards else ())
    }
    contents: dict[str, str | None] = {REWARDS: _digest(codes)} if objective_of(config).uses_rewards else {}
    metric, sampling = best_metric(config), config.sampling
    kind, _, name = metric.partition("/")
    if kind == "eval_reward":
        how = sampling.max_tokens, sampling.temperature, sampling.per_prompt, config.train.eval_prompts
        contents[BEST_METRIC] = _digest(metric, codes[name][1] if name else codes, how)
    elif name:
        contents[BEST_METRIC] = _digest(metric)
    return contents


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
