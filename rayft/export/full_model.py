"""Writing a whole model's weights one file at a time, so that memory stays near one file's size."""

import functools
import itertools
import math
import operator
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import torch

from rayft.config.sections import Config
from rayft.models.experts import update_factors
from rayft.models.initial_weights import InitialWeights
from rayft.models.names import TOKEN_ROWS, is_transposed
from rayft.models.opened import OpenedModel
from rayft.models.precision import always_in_fp32, working_dtype
from rayft.models.skeleton import Skeleton, build_skeleton
from rayft.models.stored import published_layout
from rayft.run.snapshot import Snapshot, trained_weights
from rayft.storage.folder import Folder
from rayft.storage.hashing import FileHash, write_hashed
from rayft.storage.tensors import Shapes, WeightSource, write_tensors

FILE_BYTES = 2 << 30
_BLOCK = re.compile(r".*?\.\d+\.")
_MEASURED_ELEMENTS = 1 << 16


class MergedWeights:
    """The trained model's weights one at a time, with any adapter folded in. All arithmetic is in fp32."""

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


@dataclass(frozen=True)
class WrittenPart:
    class_name: str
    is_untied: bool
    left_out: set[str]  # the trained tensors that are in none of this part's files
    files: dict[str, str]  # by key
    hashes: dict[str, FileHash]  # by file
    total_bytes: int
    update_squares: float
    error_squares: float


@dataclass
class _File:
    names: list[str] = field(default_factory=list)  # the model's
    copied: list[str] = field(default_factory=list)  # keys of the base that the run had no use for


def write_weights(
    config: Config,
    opened: OpenedModel,
    snapshot: Snapshot,
    dtype: torch.dtype,
    out: Folder,
    part: int = 0,
    parts: int = 1,
) -> WrittenPart:
    """Writes every `parts`-th file of the model, under the base's own keys and with all of its tensors."""
    if not config.lora:  # of the base it needs only what was not trained
        opened = opened.without_download()
    saved = snapshot.manifest.parameters if snapshot.manifest and not config.lora else None
    skeleton = build_skeleton(opened, config.lora, dtype, with_files=True, saved=saved)
    plain = build_skeleton(opened, None, dtype, with_files=True) if config.lora else skeleton
    places: dict[str, str] = {}
    hashes: dict[str, FileHash] = {}
    total = 0
    with trained_weights(snapshot, skeleton) as trained:
        merged = MergedWeights(config, skeleton, trained, dtype)
        is_untied = _has_broken_tie(plain.model, merged.adapted)
        files = _divided(_own_shapes(plain, is_untied), _unused_shapes(plain, config), dtype)
        for number, file in list(enumerate(files, start=1))[part::parts]:
            tensors = _contents(file, plain, merged, dtype, with_buffers=number == len(files))
            name = f"model-{number:05d}-of-{len(files):05d}" if files[1:] else "model"
            name += ".safetensors"
            write = functools.partial(write_tensors, tensors=tensors, metadata={"format": "pt"})
            hashes[name] = write_hashed(out, name, write)
            places |= dict.fromkeys(tensors, name)
            total += sum(tensor.nbytes for tensor in tensors.values())
            del tensors, write
    left_out = set(skeleton.trainable) - merged.used
    squares = merged.update_squares, merged.error_squares
    return WrittenPart(type(plain.model).__name__, is_untied, left_out, places, hashes, total, *squares)


def _contents(
    file: _File, plain: Skeleton, merged: MergedWeights, dtype: torch.dtype, with_buffers: bool
) -> dict[str, torch.Tensor]:
    stored, tensors = plain.stored, {name: merged.value(name) for name in file.names}
    if with_buffers:
        for name, own in _buffers(plain.model).items():
            tensors[name] = stored.whole(name) if stored and name in stored else own
    if stored is None:
        return published_layout(plain.model, tensors)
    tensors = stored.as_stored(tensors)
    for key in file.copied:
        value = stored.files.whole(key)
        tensors[key] = value.to(dtype) if value.is_floating_point() else value
    return tensors


def _buffers(model: Any) -> dict[str, torch.Tensor]:
    saved = model.state_dict()
    return {name: buffer for name, buffer in model.named_buffers() if name in saved}


def _own_shapes(plain: Skeleton, is_untied: bool) -> Shapes:
    """The model's tensors to write. One flag covers all ties, so without it each name needs its own."""

    def written(aliases: list[str]) -> list[str]:
        in_base = [alias for alias in aliases if plain.stored and alias in plain.stored]
        return aliases if is_untied else (in_base or aliases)[:1]

    return {alias: shape for name, shape in plain.shapes.items() for alias in written(plain.names[name])}


def _unused_shapes(plain: Skeleton, config: Config) -> Shapes:
    """The base's tensors that the run did not use: towers, and extras that transformers does not load."""
    if plain.stored is None:
        return {}
    used = {key for name in plain.model.state_dict() for key in plain.stored.keys_of(name)}
    has_fewer_blocks = any(
        re.fullmatch(r"n(um)?_(\w+_)?layers?|\w+coder_layers", key) for key in config.model.overrides
    )
    cut_off = {_without_numbers(key) for key in used} if has_fewer_blocks else set()
    shapes = plain.stored.files.shapes
    return {key: shapes[key] for key in sorted(shapes.keys() - used) if _without_numbers(key) not in cut_off}


def _without_numbers(key: str) -> str:
    return re.sub(r"\d+", "", key)


def _has_broken_tie(model: Any, adapted: Collection[str]) -> bool:
    present = model.state_dict()
    return any(
        any(name in adapted for name in pair) or operator.is_not(*map(model.get_parameter_or_buffer, pair))
        for pair in model.get_expanded_tied_weights_keys(all_submodels=True).items()
        if all(name in present for name in pair)
    )


def _divided(own: Shapes, copied: Shapes, dtype: torch.dtype) -> list[_File]:
    """Divides the tensors into files. A block stays in one, since its tensors may be joined when written."""
    files: list[_File] = []
    room = 0
    for shapes in (own, copied):
        for _, group in itertools.groupby(
            shapes, lambda name: match[0] if (match := _BLOCK.match(name)) else name
        ):
            names = list(group)
            size = sum(math.prod(shapes[name]) for name in names) * dtype.itemsize
            if size > room:
                files.append(_File())
                room = FILE_BYTES
            (files[-1].names if shapes is own else files[-1].copied).extend(names)
            room -= size
    return files
