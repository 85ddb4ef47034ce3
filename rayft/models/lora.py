"""Putting PEFT's LoRA layers into a model."""

import difflib
import warnings
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.utils.weak import WeakTensorKeyDictionary

from rayft.config.sections import LoraConfig
from rayft.errors import ConfigError
from rayft.framing import framing_of

ADAPTER_KEY_PREFIX = "base_model.model."
_FUSED = "qkv_proj"
_FUSED_PARTS = ("q_proj", "k_proj", "v_proj")


@dataclass(frozen=True)
class Adapter:
    peft_config: Any  # as stock PEFT needs it to load the result
    targets: list[str]
    scaling: float


def add_adapter(model: Any, lora: LoraConfig, train_embeddings: bool) -> Adapter:
    import peft

    modules = dict(model.named_modules())
    targets, fused = _targets(model, modules, lora)
    whole = _modules_trained_whole(model, modules, lora, train_embeddings)
    if clash := [name for name in targets if any(f"{name}.".startswith(f"{other}.") for other in whole)]:
        raise ConfigError(
            f"{clash[0]} is both a LoRA target and trained in full (lora.train_modules, or the embeddings "
            "under model.add_tokens). Take it out of one of them."
        )
    settings = {
        "r": lora.r,
        "lora_alpha": int(lora.alpha) if lora.alpha == int(lora.alpha) else lora.alpha,
        "lora_dropout": lora.dropout,
        "use_rslora": lora.rslora,
        "use_dora": lora.dora,
        "target_modules": shortest_names(targets, modules),
        "task_type": framing_of(model.config).peft_task,
        "fan_in_fan_out": all(is_transposed(modules[name]) for name in targets),
    }
    try:
        with warnings.catch_warnings(action="ignore"), _bitsandbytes_hidden_from_peft():
            peft.inject_adapter_in_model(peft.LoraConfig(**settings), model, low_cpu_mem_usage=True)
    except ValueError as error:
        raise ConfigError(f"lora.targets: PEFT cannot adapt these modules: {error}") from error
    for name in whole:
        # PEFT's own wrapper would keep a frozen copy of each beside the trained one.
        modules[name].requires_grad_(True)
    for name in fused:
        _share_a([getattr(modules[name], part) for part in _FUSED_PARTS], lora.dropout)
    saved = peft.LoraConfig(**settings, modules_to_save=shortest_names(whole, modules) or None)
    return Adapter(saved, targets, lora.alpha / (lora.r**0.5 if lora.rslora else lora.r))


def _bitsandbytes_hidden_from_peft() -> AbstractContextManager[Any]:
    """Replaces private names of PEFT, which would import it in every run just to look for its layers."""
    absent: dict[str, Any] = dict.fromkeys(("is_bnb_available", "is_bnb_4bit_available"), lambda: False)
    return mock.patch.multiple("peft.tuners.lora.model", create=True, **absent)


def is_transposed(module: nn.Module) -> bool:
    """GPT-2's linear layers keep their weight as (in, out)."""
    from transformers.pytorch_utils import Conv1D

    return isinstance(module, Conv1D)


def shortest_names(chosen: list[str], every_name: Iterable[str]) -> list[str]:
    """Last name parts, as people write them, if those select exactly the chosen modules."""
    short = sorted({name.rpartition(".")[2] for name in chosen})
    return short if {name for name in every_name if name.endswith(tuple(short))} == set(chosen) else chosen


def _targets(model: Any, modules: dict[str, nn.Module], lora: LoraConfig) -> tuple[list[str], list[str]]:
    """The modules to adapt, and the attention layers whose q, k and v share one A."""
    linear = [
        name for name, module in modules.items() if isinstance(module, nn.Linear) or is_transposed(module)
    ]
    if lora.targets == "all-linear":
        head = model.get_output_embeddings()
        return [name for name in linear if modules[name] is not head and _is_called(name, modules)], []
    embeddings = [name for name, module in modules.items() if isinstance(module, nn.Embedding)]
    adaptable = linear if lora.dora else linear + embeddings
    targets, fused = [], []
    for wanted in lora.targets:
        if wanted == _FUSED and not _matching(wanted, linear):
            fused = [name for name in modules if all(f"{name}.{part}" in linear for part in _FUSED_PARTS)]
            targets += [f"{name}.{part}" for name in fused for part in _FUSED_PARTS]
            if fused:
                continue
        targets += _required("lora.targets", wanted, adaptable)
    return [name for name in modules if name in set(targets)], fused


def _is_called(name: str, modules: dict[str, nn.Module]) -> bool:
    """State-space mixers read these layers' weights directly, so an adapter on them would do nothing."""
    parent, _, leaf = name.rpartition(".")
    return not (leaf in ("out_proj", "dt_proj") and "Mixer" in type(modules[parent]).__name__)


def _modules_trained_whole(
    model: Any, modules: dict[str, nn.Module], lora: LoraConfig, train_embeddings: bool
) -> list[str]:
    with_weights = [
        name for name, module in modules.items() if name and any(True for _ in module.parameters())
    ]
    chosen = [
        name
        for wanted in lora.train_modules
        for name in _required("lora.train_modules", wanted, with_weights)
    ]
    roots = [modules[name] for name in chosen]
    if train_embeddings:
        roots += [model.get_input_embeddings(), model.get_output_embeddings()]
    trained = {parameter for module in roots for parameter in module.parameters()}
    # A module tied to a trained one is trained too, and the saved adapter must say so.
    found = [
        name for name in with_weights if name in chosen or trained & set(modules[name].parameters(False))
    ]
    return [name for name in found if not any(name.startswith(f"{other}.") for other in found)]


def _matching(wanted: str, names: list[str]) -> list[str]:
    return [name for name in names if name == wanted or name.endswith(f".{wanted}")]


def _required(key: str, wanted: str, names: list[str]) -> list[str]:
    if found := _matching(wanted, names):
        return found
    available = sorted({leaf for name in names if not (leaf := name.rpartition(".")[2]).isdigit()})
    near = difflib.get_close_matches(wanted, available, n=1)
    raise ConfigError(
        f"{key}: the model has no suitable module named {wanted!r}. It has: {', '.join(available)}."
        + (f" Did you mean {near[0]}?" if near else "")
    )


def _share_a(layers: list[Any], dropout: float) -> None:
    """One A and one dropout mask make three adapters equal to one on a fused projection."""
    shared_dropout = _SharedDropout(dropout)
    for layer in layers:
        layer.lora_A["default"].weight = layers[0].lora_A["default"].weight
        if dropout:
            layer.lora_dropout["default"] = shared_dropout


class _SharedDropout(nn.Dropout):
    """Gives the same result each time that it is handed the same tensor."""

    def __init__(self, probability: float) -> None:
        super().__init__(probability)
        self._dropped = WeakTensorKeyDictionary()

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if not self.training:
            return input
        if input not in self._dropped:
            self._dropped[input] = super().forward(input)
        dropped: torch.Tensor = self._dropped[input]
        return dropped
