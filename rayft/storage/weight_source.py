"""The one way to ask for part of a tensor, wherever it comes from."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping

import torch

Shapes = Mapping[str, tuple[int, ...]]


class WeightSource(ABC):
    shapes: Shapes

    @abstractmethod
    def read(self, name: str, start: int, stop: int) -> torch.Tensor:
        """Elements of the flattened tensor, in whatever type they are stored."""

    def whole(self, name: str) -> torch.Tensor:
        return self.read(name, 0, math.prod(self.shapes[name])).view(self.shapes[name])

    def __contains__(self, name: str) -> bool:
        return name in self.shapes


class Renamed(WeightSource):
    """Some of a source's tensors. `keys` gives the source's name for each."""

    def __init__(self, source: WeightSource, keys: Mapping[str, str]) -> None:
        self._renamed, self._keys = source, keys
        self.shapes = {name: source.shapes[key] for name, key in keys.items() if key in source}

    def read(self, name: str, start: int, stop: int) -> torch.Tensor:
        return self._renamed.read(self._keys[name], start, stop)
