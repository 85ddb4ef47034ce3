"""A pretrained model's weights, read a slice at a time under the names that the model uses."""

import copy
import functools
import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from rayft.errors import ModelError
from rayft.storage.tensor_file import TensorEntry, as_bytes, read_elements, read_header

_COMPARED_AT_ONCE = 1 << 22
_SAMPLED_ELEMENTS = 4096


class TensorFiles:
    """The tensors in some safetensors files, by the names in those files."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._places: dict[str, tuple[Path, TensorEntry]] = {}
        for path in paths:
            try:
                with path.open("rb") as file:
                    header = read_header(file)
                if path.stat().st_size < header.file_size:
                    raise ValueError("it ends early")
            except ValueError as error:
                raise ModelError(f"Cannot read {path}: {error}. Download or save it again.") from None
            self._places.update({key: (path, entry) for key, entry in header.entries.items()})
        self.entries = {key: entry for key, (_, entry) in self._places.items()}

    def read(self, key: str, start: int, stop: int) -> torch.Tensor:
        path, entry = self._places[key]
        with path.open("rb", buffering=0) as file:
            return read_elements(file, entry, start, stop)

    def whole(self, key: str) -> torch.Tensor:
        entry = self.entries[key]
        return self.read(key, 0, entry.numel).view(entry.shape)

    def fingerprint(self) -> str:
        """A hash of every tensor's name, shape, start and end: it tells models apart without reading all."""
        digest = hashlib.sha256()
        for key, entry in sorted(self.entries.items()):
            digest.update(f"{key}{entry.shape}{entry.dtype}".encode())
            count = min(_SAMPLED_ELEMENTS, entry.numel)
            for start in (0, entry.numel - count):
                digest.update(as_bytes(self.read(key, start, start + count)))
        return digest.hexdigest()[:16]


@dataclass
class _Conversion:
    """Stored tensors that transformers joins, splits or permutes on loading, such as a layer's experts."""

    converter: Any
    first_name: str
    sources: list[tuple[str, str]] = field(default_factory=list)  # key, and the pattern that it matched


class StoredWeights:
    def __init__(self, model: Any, files: TensorFiles) -> None:
        self._model = model
        self._files = files
        self._keys, self._conversions = _match_keys_as_transformers_does(model, files.entries)
        self._last_converted: dict[str, torch.Tensor] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._keys or name in self._conversions

    def shape(self, name: str) -> tuple[int, ...] | None:
        """None where only converting would tell."""
        return self._files.entries[self._keys[name]].shape if name in self._keys else None

    def dtype(self, name: str) -> torch.dtype:
        key = self._keys[name] if name in self._keys else self._conversions[name].sources[0][0]
        return self._files.entries[key].dtype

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
        shape = self.shape(first)
        if shape is None or shape != self.shape(second):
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
