"""The trained model's weights one at a time, with any adapter folded in. All arithmetic is in fp32."""

import math

import torch

from rayft.config.sections import Config
from rayft.models.lora import is_transposed
from rayft.models.precision import working_dtype
from rayft.models.skeleton import Skeleton
from rayft.models.weights.initial import InitialWeights
from rayft.storage.weight_source import WeightSource

_MEASURED_ELEMENTS = 1 << 16


class MergedWeights:
    def __init__(self, config: Config, skeleton: Skeleton, trained: WeightSource, dtype: torch.dtype) -> None:
        self._skeleton, self._trained, self._dtype = skeleton, trained, dtype
        self._initial = InitialWeights(config, skeleton)
        self._working_dtype = working_dtype(config.model.precision)
        self._first_names = {alias: name for name, aliases in skeleton.names.items() for alias in aliases}
        self._update_squares = self._error_squares = 0.0
        self.adapted = (
            {f"{layer}.weight" for layer in skeleton.adapter.targets} if skeleton.adapter else set()
        )

    @property
    def rounding_error(self) -> float:
        """What casting has changed in the adapted weights, relative to what the adapter changed in them."""
        return math.sqrt(self._error_squares / self._update_squares) if self._update_squares else 0.0

    def value(self, name: str) -> torch.Tensor:
        if name not in self.adapted:
            return self._own(name).to(self._dtype)
        weight = self._own(name).float().contiguous()
        sample = weight.view(-1)[:: max(1, weight.numel() // _MEASURED_ELEMENTS) | 1]
        before = sample.clone()
        self._fold_into(weight, name.removesuffix(".weight"))
        self._update_squares += (sample - before).square().sum().item()
        self._error_squares += (sample.to(self._dtype) - sample).square().sum().item()
        return weight.to(self._dtype)

    def _own(self, alias: str) -> torch.Tensor:
        if alias in self._skeleton.quantized:  # the adapter was trained to fit these, rounding and all
            return self._initial.dequantized(alias, self._working_dtype)
        name = self._first_names[alias]
        return (self._trained if name in self._trained else self._initial).whole(name)

    def _fold_into(self, weight: torch.Tensor, layer: str) -> None:
        assert self._skeleton.adapter is not None
        if f"{layer}.lora_embedding_A" in self._first_names:
            parts, transposed = ("lora_embedding_B", "lora_embedding_A"), True
        else:
            parts = ("lora_B.weight", "lora_A.weight")
            transposed = is_transposed(self._skeleton.model.get_submodule(layer).base_layer)
        by_output = weight.T if transposed else weight
        b, a = (self._own(f"{layer}.{part}") for part in parts)
        by_output.addmm_(b, a, alpha=self._skeleton.adapter.scaling)
        if (magnitude := f"{layer}.lora_magnitude_vector") in self._first_names:
            by_output.mul_((self._own(magnitude) / by_output.norm(dim=1))[:, None])
