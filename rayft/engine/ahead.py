"""What a node can do for a run before it has workers, without a device or a process group.

The process that workers are forked from builds the model's skeleton, so that each inherits it together with
all that building it imports.
"""

import dataclasses
import math
from typing import Any

import torch

from rayft.config.sections import Config
from rayft.engine.device import has_fast_bf16
from rayft.engine.startup_check.kept import software_at_import
from rayft.engine.weight_cache import cached, files_stamp
from rayft.models.initial_weights import InitialWeights
from rayft.models.opened import OpenedModel
from rayft.models.precision import DTYPES, resolved_precision
from rayft.models.quantized import quantizer
from rayft.models.skeleton import Skeleton, build_skeleton

_CONVERTED_AT_ONCE = 1 << 24  # elements: a rank reads whole each cached piece that its slice touches

_built: tuple[tuple[Any, ...], Skeleton] | None = None


def build_ahead(config: Config, attempt: str, on_cpu: bool, small_folder: str, with_tower: bool) -> None:
    """`attempt` names the node's cache."""
    global _built
    software_at_import()
    dtype, lora = _likely_dtype(config, on_cpu), config.lora
    if lora and lora.quantize_base and not torch.accelerator.is_available():  # it would question the device
        quantizer()
    if config.model.name.startswith("s3://") or (lora and (lora.init_from or "").startswith("s3://")):
        # A connection to S3 would not survive a fork, so only the imports are had, from the node's copy.
        build_skeleton(OpenedModel(config.model, small=small_folder), None, dtype, with_tower=with_tower)
        return
    key = _key(config, attempt, dtype, with_tower)  # first, since the files may change while they are read
    if _built is None or _built[0] != key:
        opened = OpenedModel(config.model)
        _built = key, build_skeleton(opened, lora, dtype, with_files=True, with_tower=with_tower)


def skeleton_for(
    config: Config, attempt: str | None, opened: OpenedModel, dtype: torch.dtype, with_tower: bool = False
) -> Skeleton:
    """The one that was built ahead if it fits, or else a new one. Loading changes it, so it is given once."""
    global _built
    built, _built = _built, None
    if built and built[0] == _key(config, attempt, dtype, with_tower):
        return built[1]
    return build_skeleton(opened, config.lora, dtype, with_files=True, with_tower=with_tower)


def convert_ahead(config: Config, attempt: str, on_cpu: bool, with_tower: bool) -> None:
    """Fill the node's cache with the frozen weights that have to be quantized or dequantized."""
    opened = OpenedModel(config.model)
    if config.lora and (config.lora.quantize_base or opened.quantization):
        skeleton = skeleton_for(config, attempt, opened, _likely_dtype(config, on_cpu), with_tower)
        weights = cached(InitialWeights(config, skeleton), config.model, attempt, 1)
        trainable = set(skeleton.trainable)
        for name, shape in skeleton.shapes.items():
            for start in range(0, 0 if name in trainable else math.prod(shape), _CONVERTED_AT_ONCE):
                weights.read(name, start, min(start + _CONVERTED_AT_ONCE, math.prod(shape)))


def _likely_dtype(config: Config, on_cpu: bool) -> torch.dtype:
    """Asking a GPU would initialise it. After a wrong guess, workers build their own skeletons."""
    bf16 = not on_cpu or has_fast_bf16(torch.device("cpu"))
    return DTYPES[resolved_precision(config.model.precision, bf16)]


def _key(config: Config, attempt: str | None, dtype: torch.dtype, with_tower: bool) -> tuple[Any, ...]:
    """The setting for precision is left out, since the first group's choice replaces `auto`."""
    model = dataclasses.replace(config.model, precision="auto")
    return attempt, model, files_stamp(model), config.lora, dtype, with_tower
