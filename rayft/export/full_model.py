"""Writing a whole transformers model one file at a time, so that memory stays near one file's size."""

import copy
import itertools
import json
import math
import operator
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch

from rayft.models.skeleton import Skeleton
from rayft.storage.folder import Folder
from rayft.storage.tensor_file import write_tensors

FILE_BYTES = 2 << 30
_BLOCK = re.compile(r".*?\.\d+\.")


def write_full_model(
    skeleton: Skeleton,
    value: Callable[[str], torch.Tensor],
    adapted: Collection[str],
    dtype: torch.dtype,
    out: Folder,
    small: Path,
) -> None:
    """Weights go to `out`; `config.json` and the index go to `small`, for the caller to write last.

    `skeleton` has no adapters. `adapted` names the weights that no longer equal those tied to them.
    """
    model, stored = skeleton.model, skeleton.stored
    saved = model.state_dict()
    buffers = {name: buffer for name, buffer in model.named_buffers() if name in saved}
    untied = _has_broken_tie(model, adapted)
    # One flag covers all of a model's ties, so without it every name needs a tensor of its own.
    shapes = {
        alias: shape
        for name, shape in skeleton.shapes.items()
        for alias in skeleton.names[name][: None if untied else 1]
    }
    files = _divided(shapes, dtype)
    weight_map: dict[str, str] = {}
    total = 0
    for number, names in enumerate(files, start=1):
        tensors = {name: value(name).to(dtype) for name in names}
        if number == len(files):
            tensors |= {
                name: stored.whole(name) if stored and name in stored else own
                for name, own in buffers.items()
            }
        tensors = _in_published_layout(model, tensors)
        file_name = (
            f"model-{number:05d}-of-{len(files):05d}.safetensors" if files[1:] else "model.safetensors"
        )
        with out.open_write(file_name) as file:
            write_tensors(file, tensors, {"format": "pt"})
        weight_map |= dict.fromkeys(tensors, file_name)
        total += sum(tensor.nbytes for tensor in tensors.values())
        del tensors
    if files[1:]:
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (small / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    architecture = copy.deepcopy(model.config)
    architecture.architectures, architecture.dtype = [type(model).__name__], dtype
    if untied:
        architecture.tie_word_embeddings = architecture.get_text_config().tie_word_embeddings = False
    architecture.save_pretrained(small)


def _has_broken_tie(model: Any, adapted: Collection[str]) -> bool:
    return any(
        any(name in adapted for name in pair) or operator.is_not(*map(model.get_parameter_or_buffer, pair))
        for pair in model.get_expanded_tied_weights_keys(all_submodels=True).items()
    )


def _divided(shapes: dict[str, tuple[int, ...]], dtype: torch.dtype) -> list[list[str]]:
    """A block stays in one file, since its tensors may be joined on the way out."""
    files: list[list[str]] = []
    room = 0
    for _, group in itertools.groupby(
        shapes, lambda name: match[0] if (match := _BLOCK.match(name)) else name
    ):
        names = list(group)
        size = sum(math.prod(shapes[name]) for name in names) * dtype.itemsize
        if size > room:
            files.append([])
            room = FILE_BYTES
        files[-1] += names
        room -= size
    return files


def _in_published_layout(model: Any, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """What `save_pretrained` does, by a function that is not public: other programs expect that layout."""
    from transformers.core_model_loading import revert_weight_conversion

    reverted: dict[str, torch.Tensor] = revert_weight_conversion(model, tensors)
    return reverted
