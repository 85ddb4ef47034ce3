"""The trained model's weights one at a time, with any adapter folded in. All arithmetic is in fp32."""

import torch

from rayft.config.sections import Config
from rayft.models.experts import update_factors
from rayft.models.names import TOKEN_ROWS, is_transposed
from rayft.models.precision import working_dtype
from rayft.models.quantized import always_in_fp32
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
        adapter = skeleton.adapter
        self.adapted = (
            {*(f"{layer}.weight" for layer in adapter.targets), *adapter.experts} if adapter else set()
        )
        self._precise = always_in_fp32(skeleton.model)
        self.used: set[str] = set()  # the trained tensors that have gone into a value
        # In a sample of the adapted weights: what the adapter changed, and what casting changed again.
        self.update_squares = self.error_squares = 0.0

    def value(self, name: str) -> torch.Tensor:
        weight, layer = self._own(name), name.removesuffix(".weight")
        if (rows := f"{layer}.{TOKEN_ROWS}") in self._first_names:
            assert self._skeleton.adapter is not None
            weight = weight.float()
            weight[self._skeleton.adapter.token_ids] = self._own(rows)
        if name in self.adapted:
            weight = weight.float().contiguous()
            sample = weight.view(-1)[:: max(1, weight.numel() // _MEASURED_ELEMENTS) | 1]
            before = sample.clone()
            self._fold_into(weight, layer)
            self.update_squares += (sample - before).square().sum().item()
            self.error_squares += (sample.to(self._dtype) - sample).square().sum().item()
        return weight.to(torch.float32 if name in self._precise else self._dtype)

    def _own(self, alias: str) -> torch.Tensor:
        if alias in self._skeleton.quantized:  # the adapter was trained to fit these, rounding and all
            return self._initial.dequantized(alias, self._working_dtype)
        name = self._first_names[alias]
        if name not in self._trained:
            return self._initial.whole(name)
        self.used.add(name)
        return self._trained.whole(name)

    def _fold_into(self, weight: torch.Tensor, layer: str) -> None:
        assert self._skeleton.adapter is not None
        if on_experts := self._skeleton.adapter.experts.get(layer):
            a, b = (self._own(f"{on_experts.owner}.lora_{part}.weight") for part in "AB")
            weight.baddbmm_(*update_factors(on_experts.experts, a, b), alpha=on_experts.scaling)
            return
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
