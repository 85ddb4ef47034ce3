"""A backend for a model that sees images: any backend for its language model, and the tower beside it.

Every rank holds the tower whole, so running it takes no collective, and ranks may have any number of images.
Of a trained tower only the optimizer is sharded, and its gradients are reduced once a step.
"""

from collections.abc import Mapping
from typing import Any

import torch

from rayft.config.sections import OptimizerConfig
from rayft.engine.ranks import Ranks
from rayft.models.tower import Tower
from rayft.sharding.backend import Backend, Placement, Slice, allocate
from rayft.sharding.flat import FlatBackend
from rayft.sharding.optimizer import ParamGroup


def add_frozen_tower(language: Backend, tower: Tower, placement: Placement) -> None:
    allocate(tower.module.parameters(), placement.device, frozen=placement.dtype, trained=placement.dtype)
    for weight in tower.module.to(placement.device).parameters():
        language.frozen[weight] = Slice(0, weight.numel(), {"value": weight.detach().view(-1)})


class WithTrainedTower:
    """A step without an image leaves the tower and its optimizer alone, as PyTorch's own would."""

    gathers_at_once = False

    def __init__(
        self,
        language: Backend,
        tower: Tower,
        placement: Placement,
        ranks: Ranks,
        optimizer: OptimizerConfig,
        groups: Mapping[str, ParamGroup],
    ) -> None:
        self._language, self._tower, self._ranks = language, tower, ranks
        self._flat = FlatBackend(tower.module, [], placement, optimizer, groups)
        self.frozen, self.trained = language.frozen, language.trained | self._flat.trained
        self.frozen.update(self._flat.frozen)
        self.steps_without_images, self._has_gradient = 0, False

    def filled(self, steps_taken: int) -> None:
        self._language.filled(steps_taken)
        self._flat.filled(steps_taken - self.steps_without_images)
        self._flat.gather()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._language.forward(*args, **kwargs)

    def recover(self) -> None:
        self._language.recover()
        self._forget()

    def backward(self, loss: torch.Tensor, last: bool = True) -> None:
        self._language.backward(loss, last)
        self._flat.take_stray_gradients()  # a model may also call its projector itself, as Ovis does
        while self._tower.awaiting_backward:
            pairs = zip(*self._tower.awaiting_backward.pop(), strict=True)
            if parts := [(table * end.grad).sum() for table, end in pairs if end.grad is not None]:
                self._flat.accumulate(torch.stack(parts).sum())
            self._has_gradient = True
        if last:
            self._has_gradient = not self._ranks.all(not self._has_gradient)
            self._flat.reduce()

    def gradients(self) -> list[torch.Tensor]:
        return self._language.gradients() + self._flat.gradients()

    def update(self, lr: float, factor: float) -> None:
        self._language.update(lr, factor)
        self.steps_without_images += not self._has_gradient
        if self._has_gradient:
            self._flat.update(lr, factor)
            self._flat.gather()
            self._has_gradient = False

    def discard_gradients(self) -> None:
        self._language.discard_gradients()
        self._forget()

    def _forget(self) -> None:
        self._flat.take_stray_gradients()
        self._flat.discard_gradients()
        self._tower.awaiting_backward.clear()
        self._has_gradient = False
