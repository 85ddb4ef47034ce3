"""Writing a whole transformers model one file at a time, so that memory stays near one file's size."""

import copy
import itertools
import json
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from rayft.models.skeleton import Skeleton
from rayft.storage.folder import Folder
from rayft.storage.tensor_file import write_tensors

_FILE_BYTES = 2 << 30
_BLOCK = re.compile(r".*?\.\d+\.")


def write_full_model(
    skeleton: Skeleton, value: Callable[[str], torch.Tensor], dtype: torch.dtype, out: Folder, small: Path
) -> None:
    """Weights go to `out`; `config.json` and the index go to `small`, for the caller to write last."""
    model, stored = skeleton.model, skeleton.stored
    saved = model.state_dict()
    buffers = {name: buffer for name, buffer in model.named_buffers() if name in saved}
    files = _divided(skeleton.shapes, dtype)
    weight_map, total = {}, 0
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
    if model.get_output_embeddings().weight is not model.get_input_embeddings().weight:
        architecture.tie_word_embeddings = False
    architecture.save_pretrained(small)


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
            room = _FILE_BYTES
        files[-1] += names
        room -= size
    return files


def _in_published_layout(model: Any, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """What `save_pretrained` does, by a function that is not public: other programs expect that layout."""
    from transformers.core_model_loading import revert_weight_conversion

    reverted: dict[str, torch.Tensor] = revert_weight_conversion(model, tensors)
    return reverted
