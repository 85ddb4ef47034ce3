"""Which trained parameters have a rate of their own, and which go without weight decay."""

import re
from typing import Any

from torch import nn

from rayft.config.sections import OptimizerConfig
from rayft.models.names import plain_name
from rayft.sharding.optimizer import Group

_LORA_B = re.compile(r"\.lora_(embedding_)?B\b")
_NORM_OR_BIAS = re.compile(r"(norm|bias)[^.]*(\.weight)?$", re.IGNORECASE)  # some have two dimensions


def trained_embeddings(model: Any) -> set[nn.Parameter]:
    """The tables of the token embeddings and the head, or the rows of them that are trained."""
    tables = model.get_input_embeddings(), model.get_output_embeddings()
    found = (getattr(table, name, None) for table in tables for name in ("weight", "token_rows"))
    return {weight for weight in found if weight is not None and weight.requires_grad}


def parameter_groups(wrapper: Any, settings: OptimizerConfig) -> dict[str, Group]:
    """By name, since a backend may replace the parameters. Call it while they have their shapes."""
    embeddings, groups = trained_embeddings(wrapper.model), {}
    for name, weight in wrapper.named_parameters():
        factor = settings.lora_b_lr_factor if _LORA_B.search(name) else 1.0
        is_matrix = weight.ndim > 1 and not _NORM_OR_BIAS.search(plain_name(name))
        groups[name] = Group(
            settings.embedding_lr_factor if weight in embeddings else factor,
            settings.weight_decay if is_matrix or settings.decay_norms_and_biases else 0.0,
        )
    return groups
