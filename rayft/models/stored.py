"""A pretrained model's weights, read a slice at a time under the names that the model uses."""

import copy
import functools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from rayft.models.tensor_files import TensorFiles
from rayft.storage.weight_source import WeightSource

_COMPARED_AT_ONCE = 1 << 22


@dataclass
class _Conversion:
    """Stored tensors that transformers joins, splits or permutes on loading, such as a layer's experts."""

    converter: Any
    first_name: str
    sources: list[tuple[str, str]] = field(default_factory=list)  # key, and the pattern that it matched


class StoredWeights(WeightSource):
    """A tensor that only converting would show is taken to have the model's shape."""

    def __init__(self, model: Any, files: TensorFiles) -> None:
        self._model = model
        self._files = files
        self._keys, self._conversions = _match_keys_as_transformers_does(model, files.entries)
        expected = model.state_dict()
        self.shapes = {name: tuple(expected[name].shape) for name in self._conversions if name in expected}
        self.shapes |= {name: files.shapes[key] for name, key in self._keys.items()}
        self._last_converted: dict[str, torch.Tensor] = {}

    def read(self, name: str, start: int, stop: int) -> torch.Tensor:
        if name in self._keys:
            return self._files.read(self._keys[name], start, stop)
        return self.whole(name).reshape(-1)[start:stop]

    def whole(self, name: str) -> torch.Tensor:
        if name in self._keys:
            return self._files.whole(self._keys[name])
        if name not in self._last_converted:
            self._last_converted = self._convert(self._conversions[name])
        return self._last_converted.pop(name)

    def equal(self, first: str, second: str) -> bool:
        shape = self.shapes[first]
        if not {first, second} <= self._keys.keys() or shape != self.shapes[second]:
            return torch.equal(self.whole(first), self.whole(second))
        numel = torch.Size(shape).numel()
        spans = ((at, min(at + _COMPARED_AT_ONCE, numel)) for at in range(0, numel, _COMPARED_AT_ONCE))
        return all(torch.equal(self.read(first, *span), self.read(second, *span)) for span in spans)

    def _convert(self, conversion: _Conversion) -> dict[str, torch.Tensor]:
        converter = copy.deepcopy(conversion.converter)
        for key, pattern in conversion.sources:
            converter.add_tensor(
                conversion.first_name, key, pattern, functools.partial(self._files.whole, key)
            )
        results = converter.convert(conversion.first_name, model=self._model, config=self._model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}


def _match_keys_as_transformers_does(
    model: Any, keys: Iterable[str]
) -> tuple[dict[str, str], dict[str, _Conversion]]:
    """Uses transformers' conversion tables, which are not public."""
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    expected, prefix = model.state_dict(), model.base_model_prefix
    plain: dict[str, str] = {}
    conversions: dict[str, _Conversion] = {}
    for key in sorted(keys, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, expected)
        if name not in expected and key in expected:
            name, pattern = key, None
        if name not in expected:
            continue
        if pattern is None:
            plain[name] = key
            continue
        converter = by_pattern[pattern]
        conversion = conversions.setdefault(name, _Conversion(converter, name))
        conversion.sources.append((key, pattern))
        for target in converter.target_patterns[1:]:
            conversions[name.replace(converter.target_patterns[0], target)] = conversion
    return plain, conversions
