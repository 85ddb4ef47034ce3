"""From a config to its objective."""

from rayft.config.sections import Config
from rayft.objectives.dpo import Dpo
from rayft.objectives.ipo import Ipo
from rayft.objectives.kto import Kto
from rayft.objectives.objective import Objective
from rayft.objectives.orpo import Orpo
from rayft.objectives.sft import Sft
from rayft.objectives.simpo import Simpo

_OBJECTIVES: dict[str, type[Objective]] = {
    "sft": Sft,
    "dpo": Dpo,
    "ipo": Ipo,
    "simpo": Simpo,
    "orpo": Orpo,
    "kto": Kto,
}
# A usual learning rate, and the highest that passes without a word.
_LORA_RATES, _FULL_RATES = (1e-5, 1e-4), (1e-6, 1e-5)


def objective_of(config: Config) -> Objective:
    return _OBJECTIVES[config.objective.name](config.objective)


def objective_notices(config: Config) -> list[str]:
    name, (usual, highest) = config.objective.name, _LORA_RATES if config.lora else _FULL_RATES
    notices = []
    if name != "sft" and config.optimizer.lr > highest:
        notices.append(
            f"optimizer.lr={config.optimizer.lr:g} suits supervised tuning. Under {name} it tends to ruin "
            f"the model while the loss falls. Try optimizer.lr={usual:g}."
        )
    if _OBJECTIVES[name].uses_reference and config.lora and config.lora.dropout:
        notices.append("The reference has no dropout, so lora.dropout adds noise to every reward. Try 0.")
    if name == "kto" and config.train.batch_size == 1:
        notices.append("kto pairs each prompt with another example's answer. Raise train.batch_size above 1.")
    return notices
