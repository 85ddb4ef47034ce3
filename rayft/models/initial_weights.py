"""The value that each parameter starts with, a slice at a time. It depends on seed and name alone."""

import hashlib
import math
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn

from rayft.config.sections import Config
from rayft.errors import ModelError
from rayft.models.classes import empty_model
from rayft.models.names import TOKEN_ROWS, is_transposed, plain_name
from rayft.models.prior_adapter import PriorAdapter
from rayft.models.quantized import QUANTIZED_PARTS
from rayft.models.skeleton import Skeleton
from rayft.storage.tensors import WeightSource


def derived_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8], "little") >> 1


class InitialWeights(WeightSource):
    """Each parameter's first value. Building one checks that all can be had, without reading them."""

    def __init__(self, config: Config, skeleton: Skeleton, device: torch.device | None = None) -> None:
        """`device` is where weights are quantized."""
        self._config, self._device = config, device
        self._skeleton = skeleton
        self.shapes = skeleton.shapes
        lora = config.lora
        self.prior = PriorAdapter(lora.init_from, skeleton) if lora and lora.init_from else None
        self._stored_names = self._find_stored() if skeleton.stored else {}

    def read(self, name: str, start: int, stop: int) -> torch.Tensor:
        stored = self._skeleton.stored
        if self.prior and name in self.prior:
            return self.prior.read(name, start, stop)
        if stored and (weight := self._quantized_from(name)):
            layer, part = self._skeleton.quantized[weight], name.rpartition(".")[2]
            return layer.quantized_part(part, start, stop, partial(stored.read, weight), self._device)
        if stored and name in self._stored_names and not self._has_grown(name):
            return stored.read(self._stored_names[name], start, stop)
        return self._computed(name).reshape(-1)[start:stop]

    def dequantized(self, weight: str, dtype: torch.dtype) -> torch.Tensor:
        """A quantized layer's weight, as a run in that type computes with it."""
        assert self._skeleton.stored is not None
        read = partial(self._skeleton.stored.read, weight)
        return self._skeleton.quantized[weight].as_quantized(read, dtype)

    def load_buffers(self) -> None:
        stored = self._skeleton.stored
        for name, buffer in self._skeleton.model.named_buffers():
            if stored and stored.shapes.get(plain_name(name)) == buffer.shape:
                buffer.copy_(stored.whole(plain_name(name)))

    def _quantized_from(self, name: str) -> str | None:
        """The weight whose codes or scales this parameter holds."""
        layer, _, part = name.rpartition(".")
        weights = (layer, f"{layer}.weight") if part in QUANTIZED_PARTS else ()
        return next((weight for weight in weights if weight in self._skeleton.quantized), None)

    def _find_stored(self) -> dict[str, str]:
        stored, model = self._skeleton.stored, self._config.model
        assert stored is not None
        wanted = {
            name: (aliases, self._skeleton.shapes[name])
            for name, aliases in self._skeleton.names.items()
            if ".lora_" not in name and not name.endswith(TOKEN_ROWS) and not self._quantized_from(name)
        }
        for name, layer in self._skeleton.quantized.items():
            wanted[name] = ([name], layer.dense_shape)
        found = {}
        for name, (aliases, needed) in wanted.items():
            alias = next((alias for alias in aliases if alias in stored), None)
            if alias is None:
                raise ModelError(
                    f"{model.name} has no weights for {name}. Check model.overrides and the model's "
                    "config.json, or start from random weights: set model.pretrained=false lora=null."
                )
            saved = stored.shapes[alias]
            grown = saved and model.add_tokens and saved[1:] == needed[1:] and saved[0] < needed[0]
            if saved != needed and not grown:
                raise ModelError(
                    f"{name} is {list(saved)} in {model.name}, but the config needs {list(needed)}. "
                    "Sizes can be overridden only for random weights: set model.pretrained=false lora=null."
                )
            found[name] = alias
        return found

    def _has_grown(self, name: str) -> bool:
        stored = self._skeleton.stored
        return bool(stored and stored.shapes[self._stored_names[name]] != self.shapes[name])

    def _computed(self, name: str) -> torch.Tensor:
        shape, stored = self._skeleton.shapes[name], self._skeleton.stored
        seed = derived_seed(self._config.seed, name)
        generator = torch.Generator().manual_seed(seed)
        if name.endswith("lora_A.weight"):  # PEFT's scheme
            return nn.init.kaiming_uniform_(torch.empty(shape), a=math.sqrt(5), generator=generator)
        if name.endswith("lora_embedding_B"):
            return torch.randn(shape, generator=generator)
        if name.endswith(("lora_B.weight", "lora_embedding_A")):
            return torch.zeros(shape)
        if name.endswith("lora_magnitude_vector"):
            return self._row_norms(name.rpartition(".")[0])
        if name.endswith(TOKEN_ROWS):
            return self._token_rows(name.removesuffix(f".{TOKEN_ROWS}"))
        if stored:  # an added token starts as the average token, which disturbs the model least
            rows = stored.whole(self._stored_names[name]).float()
            return torch.cat([rows, rows.mean(dim=0).expand(shape[0] - len(rows), *shape[1:])])
        return _drawn_by_model(self._untouched_model, name, seed)

    def _row_norms(self, layer: str) -> torch.Tensor:
        if f"{layer}.weight" in self._skeleton.quantized:
            return self.dequantized(f"{layer}.weight", torch.float32).norm(dim=1)
        transposed = is_transposed(self._skeleton.model.get_submodule(layer).base_layer)
        return self._weight_of(layer).float().norm(dim=0 if transposed else 1)

    def _token_rows(self, table: str) -> torch.Tensor:
        assert self._skeleton.adapter is not None
        return self._weight_of(table)[self._skeleton.adapter.token_ids]

    def _weight_of(self, layer: str) -> torch.Tensor:
        names = self._skeleton.names
        return self.whole(next(name for name, aliases in names.items() if f"{layer}.weight" in aliases))

    @cached_property
    def _untouched_model(self) -> Any:
        architecture = self._skeleton.model.config
        return empty_model(
            type(architecture).from_dict(architecture.to_dict()), torch.float32, prefer_text=True
        )


@torch.no_grad()
def _drawn_by_model(model: Any, name: str, seed: int) -> torch.Tensor:
    """Run transformers' private `_init_weights` with one real parameter; the meta ones draw nothing.

    It runs on the parameter's module and then on each ancestor, since some rescale their children.
    """
    from transformers import PreTrainedModel

    *path, attribute = name.split(".")
    chain = [model.get_submodule(".".join(path[:depth])) for depth in range(len(path) + 1)]
    placeholder = getattr(chain[-1], attribute)
    setattr(chain[-1], attribute, nn.Parameter(torch.full(placeholder.shape, torch.nan)))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        for depth in reversed(range(len(chain))):
            owner = next(
                module for module in reversed(chain[: depth + 1]) if isinstance(module, PreTrainedModel)
            )
            owner._init_weights(chain[depth])
    value: torch.Tensor = getattr(chain[-1], attribute).detach()
    setattr(chain[-1], attribute, placeholder)
    if value.isnan().any():
        raise ModelError(f"This model has no scheme for the initial value of {name}. Use pretrained weights.")
    return value
