"""Comparing the gradients of two backward passes, by a sample of each trained parameter's."""

import contextlib
import math
import re
from collections.abc import Iterator

import torch

from rayft.engine.ranks import Ranks
from rayft.sharding.backend import Backend, Slice

_SAMPLED = 2048
# Of all gradients' norm, added to each kind's own: that of a key's bias is nothing but rounding.
_FLOOR = 0.02
_STIRRING = 0.01


class Gradients:
    def __init__(self, backend: Backend, names: list[str], ranks: Ranks) -> None:
        """`names` are those of the backend's trained parameters, in order."""
        self._backend, self._ranks = backend, ranks
        self._kinds = [re.sub(r"\.\d+\.", ".*.", name) for name in names]

    def sample(self) -> list[torch.Tensor]:
        """Of what has accumulated, which is then forgotten."""
        # An odd step does not keep to one column.
        parts = [grad[:: len(grad) // _SAMPLED | 1] for grad in self._backend.gradients()]
        joined = torch.cat(parts).cpu().double()
        self._backend.discard_gradients()
        return list(joined.split([len(part) for part in parts]))

    def differing(
        self, found: list[torch.Tensor], expected: list[torch.Tensor], tolerance: float
    ) -> str | None:
        """A kind of parameter, such as every block's first norm, whose gradients differ. All ranks agree."""
        sums = {kind: torch.zeros(2, dtype=torch.float64) for kind in self._kinds}
        for kind, ours, theirs in zip(self._kinds, found, expected, strict=True):
            sums[kind] += torch.stack([ours - theirs, theirs]).square().sum(dim=1)
        errors, sizes = self._ranks.sum(torch.stack(list(sums.values()), dim=1)).sqrt()
        if not math.isfinite(sizes.sum()):
            return None  # fp16 overflowed in the model's own pass, so there is nothing to compare with
        close = errors <= tolerance * (sizes + _FLOOR * sizes.norm())
        return next((kind for kind, is_close in zip(sums, close, strict=True) if not is_close), None)


@contextlib.contextmanager
def stirred(backend: Backend, zeros: list[Slice]) -> Iterator[None]:
    """A new adapter's B is zero, which would hide any fault in the adapter but for B's own gradient."""
    for number, part in enumerate(zeros):
        generator = torch.Generator().manual_seed(number + part.start)
        part.value.copy_(torch.randn(len(part.value), generator=generator) * _STIRRING)
    if zeros:
        backend.filled(0)
    yield
    for part in zeros:
        part.value.zero_()
    if zeros:
        backend.filled(0)
