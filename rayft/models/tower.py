"""A model's vision tower with its projector, run apart from the language model, on one image at a time.

So an image's features do not depend on what else is in a micro-batch, and no tile of padding is computed.
"""

import copy
import functools
import inspect
import itertools
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from rayft.batch import Image
from rayft.images import Processor, as_png

CACHE_BYTES = 256 << 20
_THREADS = 4
_MOST_SIZES = 8  # numbers in an input that describes an image's shape


@dataclass(frozen=True)
class Features:
    """What the language model is given of one image."""

    # Each has a row for each token. The first replaces embeddings, and any others are added in early blocks.
    tables: list[torch.Tensor]
    sizes: dict[str, torch.Tensor]  # such as `image_grid_thw`, on the host
    as_output: Callable[[list[list[torch.Tensor]]], Any]  # puts tables back into the model's own form

    @property
    def nbytes(self) -> int:
        return sum(table.nbytes for table in self.tables)


class Tower:
    def __init__(self, model: Any, parts: list[str], processor: Processor) -> None:
        """`parts` names its modules in the model."""
        self._model, self._parts, self.processor = model, parts, processor
        self.module: Any = tower_of(model, parts).eval()  # it never has dropout
        for layer in self.module.modules():
            if isinstance(layer, nn.Conv2d) and layer.in_channels == 3 and layer.kernel_size == layer.stride:
                layer.register_forward_hook(_with_channels_last)
        self.image_token_id: int = model.config.image_token_id
        # For each image of a pass: its tables, and the copies of them that gather the gradients.
        self.awaiting_backward: list[tuple[list[torch.Tensor], list[torch.Tensor]]] = []
        self._recent: OrderedDict[str, Features] = OrderedDict()
        self._recent_bytes, self._lock = 0, threading.Lock()
        self._threads = ThreadPoolExecutor(_THREADS, "images")  # they start when they are first used

    @property
    def is_trained(self) -> bool:
        return any(weight.requires_grad for weight in self.module.parameters())

    def take_out(self) -> None:
        """Hides it from whatever walks the model's modules, as backends do. The model can still call it."""
        loose = [name for name, _ in self.module.named_parameters() if not _is_below(name, self._parts)]
        for name in (*self._parts, *loose):
            path, _, leaf = name.rpartition(".")
            part = getattr(owner := self._model.get_submodule(path), leaf)
            delattr(owner, leaf)
            vars(owner)[leaf] = part

    def features(self, images: Iterable[Image]) -> dict[Image, Features]:
        """Of each distinct one. A frozen tower remembers the most recent."""
        distinct = dict.fromkeys(images)
        with self._lock:
            found = {one: self._recent[one.digest] for one in distinct if one.digest in self._recent}
        for image, inputs in self._processed(one for one in distinct if one not in found):
            found[image] = self._encoded(inputs)
        if not self.is_trained:
            self._remember(found)
        return found

    def model_inputs(self, images: Sequence[Features]) -> dict[str, Any]:
        """For those images, in the order of their tokens."""
        tables = [list(parts) for parts in zip(*(one.tables for one in images), strict=True)]
        sizes = self.on_device(joined_sizes(images))
        return {**sizes, "mm_encoder_outputs": {"image": images[0].as_output(tables)}}

    def on_device(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        weight = next(self.module.parameters())
        return {
            name: one.to(weight.device, weight.dtype if one.is_floating_point() else None, non_blocking=True)
            if isinstance(one, torch.Tensor)
            else one
            for name, one in inputs.items()
        }

    def patches_per_token(self) -> float:
        """How many places the tower computes for each token that the language model gets."""
        image = trial_image()
        values = max(one.numel() for one in self.processor.inputs([image]).values() if torch.is_tensor(one))
        layers = (nn.Conv2d, nn.Conv3d), nn.Linear
        first = next(one for kind in layers for one in self.module.modules() if isinstance(one, kind))
        return float(values / first.weight[0].numel() / self.processor.ids(image).count(self.image_token_id))

    def _processed(self, images: Iterable[Image]) -> Iterator[tuple[Image, dict[str, Any]]]:
        """Threads decode and scale the next few meanwhile. One alone would keep a GPU waiting."""
        waiting = deque[tuple[Image, Future[dict[str, Any]]]]()
        coming = ((one, self._threads.submit(self.processor.inputs, [one])) for one in images)
        waiting.extend(itertools.islice(coming, _THREADS))
        while waiting:
            image, inputs = waiting.popleft()
            waiting.extend(itertools.islice(coming, 1))
            yield image, inputs.result()

    def _remember(self, found: Mapping[Image, Features]) -> None:
        with self._lock:
            for image, features in found.items():
                self._recent_bytes += 0 if image.digest in self._recent else features.nbytes
                self._recent[image.digest] = features
                self._recent.move_to_end(image.digest)
            while self._recent_bytes > CACHE_BYTES:
                self._recent_bytes -= self._recent.popitem(last=False)[1].nbytes

    def _encoded(self, inputs: Mapping[str, Any]) -> Features:
        encode = self.module.base_model.get_image_features
        output = encode(**self.on_device(taken_by(encode, inputs)), return_dict=True)
        own, deepstack = output.pooler_output, getattr(output, "deepstack_features", None)
        sizes = {
            name: one
            for name, one in taken_by(self._model.forward, inputs).items()
            if torch.is_tensor(one) and one.numel() <= _MOST_SIZES
        }
        form = type(output), getattr(own, "ndim", None), deepstack is not None
        tables = [_as_table(parts) for parts in (own, *(deepstack or ()))]
        return Features(tables, sizes, functools.partial(_as_output, *form))


def joined_sizes(images: Sequence[Features]) -> dict[str, torch.Tensor]:
    return {name: torch.cat([one.sizes[name] for one in images]) for name in images[0].sizes}


def taken_by(function: Callable[..., Any], inputs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: one for name, one in inputs.items() if name in inspect.signature(function).parameters}


def trial_image() -> Image:
    """Wide, so that rows and columns cannot be mixed up, and so that it makes few tiles."""
    import PIL.Image

    noise = np.random.default_rng(0).integers(256, size=(4, 16, 3), dtype=np.uint8)
    return as_png(PIL.Image.fromarray(noise).resize((256, 64), PIL.Image.Resampling.BICUBIC))


def _with_channels_last(_: nn.Module, __: Any, patches: torch.Tensor) -> torch.Tensor:
    """SigLIP transposes its patches into rows. Left in that layout, they are copied for every layer norm."""
    return patches.contiguous(memory_format=torch.channels_last)


def _as_table(parts: Any) -> torch.Tensor:
    return torch.cat([part.reshape(-1, part.shape[-1]) for part in parts])


def _as_output(kind: Any, axes: int | None, has_deepstack: bool, tables: list[list[torch.Tensor]]) -> Any:
    own, *deepstack = tables
    joined = own if axes is None else torch.cat(own).view(*[1] * (axes - 2), -1, own[0].shape[-1])
    return kind(pooler_output=joined, **({"deepstack_features": deepstack} if has_deepstack else {}))


def _is_below(name: str, parts: list[str]) -> bool:
    return any(name.startswith(f"{part}.") for part in parts)


def tower_of(module: nn.Module, parts: list[str]) -> nn.Module:
    """A shallow copy with only those modules, under the same names. It sets two private tables of torch's."""

    def children() -> Iterator[tuple[str, nn.Module]]:
        for name, child in module.named_children():
            below = [part.removeprefix(f"{name}.") for part in parts if _is_below(part, [name])]
            if name in parts or below:
                yield name, tower_of(child, below) if below else child

    view = copy.copy(module)
    vars(view).update(_modules=dict(children()), _parameters=dict(module.named_parameters(recurse=False)))
    return view
