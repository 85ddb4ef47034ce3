"""Parameter names as checkpoints and adapters hold them, free of PEFT's wrappers."""

import re

from torch import nn

_WRAPPING = re.compile(r"\.base_layer(?=\.)|(?<=lora_magnitude_vector)\.default\.weight|(?<=_[AB])\.default")


def plain_name(name: str) -> str:
    return _WRAPPING.sub("", name)


def parameter_names(model: nn.Module) -> dict[nn.Parameter, list[str]]:
    names: dict[nn.Parameter, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(plain_name(name))
    return names


def named_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    """Each parameter once, under its first name."""
    return {aliases[0]: parameter for parameter, aliases in parameter_names(model).items()}
