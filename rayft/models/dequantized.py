"""A checkpoint that was published quantized, read as plain numbers with its own library's code."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

from rayft.errors import ModelError
from rayft.models.quantized import quantizer
from rayft.models.tensor_files import TensorFiles
from rayft.storage.tensors import WeightSource

_ELEMENTS_AT_ONCE = 1 << 24


class _Dequantized(WeightSource):
    """Reads a quantized tensor as a row of units that can each be undone alone."""

    def __init__(self, files: TensorFiles, settings: dict[str, Any]) -> None:
        self._files, self._settings = files, settings
        self._units: dict[str, int] = {}  # elements in a unit, by the quantized tensor's name
        self.shapes: dict[str, tuple[int, ...]] = dict(files.shapes)
        for key in files.shapes:
            self._note(key)

    @abstractmethod
    def _note(self, key: str) -> None:
        """Enter the tensor that this key is the mark of, if any, in place of its stored parts."""

    @abstractmethod
    def _undo(self, name: str, first: int, end: int) -> torch.Tensor: ...

    def read(self, name: str, start: int, stop: int) -> torch.Tensor:
        if name not in self._units:
            return self._files.read(name, start, stop)
        unit, found = self._units[name], torch.empty(stop - start)
        step, end = max(1, _ELEMENTS_AT_ONCE // unit), math.ceil(stop / unit)
        for first in range(start // unit, end, step):
            values, at = self._undo(name, first, min(first + step, end)).flatten(), first * unit
            low, high = max(start, at), min(stop, at + len(values))
            found[low - start : high - start] = values[low - at : high - at]
        return found

    def _rows(self, key: str, first: int, end: int) -> torch.Tensor:
        count, *rest = self._files.shapes[key]
        size = math.prod(rest)
        return self._files.read(key, first * size, min(end, count) * size).view(-1, *rest)


class _Mxfp4(_Dequantized):
    """Reads MXFP4, in which a unit is an expert."""

    def _note(self, key: str) -> None:
        name = key.removesuffix("_blocks")
        if name != key and f"{name}_scales" in self.shapes:
            experts, outputs, groups, width = self.shapes.pop(key)
            del self.shapes[f"{name}_scales"]
            self.shapes[name] = (experts, groups * width * 2, outputs)
            self._units[name] = math.prod(self.shapes[name][1:])

    def _undo(self, name: str, first: int, end: int) -> torch.Tensor:
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        blocks, scales = (self._rows(f"{name}_{part}", first, end) for part in ("blocks", "scales"))
        values: torch.Tensor = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        return values


class _Fp8(_Dequantized):
    """Reads FP8, in which a unit is the rows that share their scales, or an expert."""

    def _scales_key(self, name: str) -> str | None:
        layer = name.removesuffix(".weight")
        keys = (f"{name}_scale_inv", f"{layer}.scale", f"{layer}.qscale_weight")
        return next((key for key in keys if key in self._files), None)

    def _note(self, key: str) -> None:
        dtype, shape = self._files.entries[key].dtype, self._files.shapes[key]
        if key.endswith(("activation_scale", ".qscale_act")):
            del self.shapes[key]
        elif dtype in (torch.float8_e4m3fn, torch.float8_e5m2, torch.int8):
            if (scales := self._scales_key(key)) is None or len(shape) not in (2, 3):
                raise ModelError(
                    f"model.name: {key} is stored in 8 bits, without scales that rayft can read."
                )
            del self.shapes[scales]
            self.shapes[key] = shape = (*shape[:-1], shape[-1] * (2 if dtype == torch.int8 else 1))  # 4 bits
            self._units[key] = math.prod(shape[1:]) * (self._block(key)[0] if len(shape) == 2 else 1)

    def _block(self, name: str) -> tuple[int, int]:
        sizes, grid = self.shapes[name][-2:], self._files.shapes[str(self._scales_key(name))][-2:]
        if len(grid) < 2:
            return sizes[0], sizes[1]
        # The config's blocks may overhang the matrix.
        stated = self._settings.get("weight_block_size") or sizes
        rows, columns = (
            block if math.ceil(size / block) == count else size // count
            for size, count, block in zip(sizes, grid, stated, strict=True)
        )
        return rows, columns

    def _undo(self, name: str, first: int, end: int) -> torch.Tensor:
        """Dequantizes with a private method of transformers, which takes whole blocks."""
        from transformers.integrations.finegrained_fp8 import Fp8Dequantize

        key, (rows, columns) = str(self._scales_key(name)), self._block(name)
        height = rows if len(self.shapes[name]) == 2 else 1
        codes = self._rows(name, first * height, end * height)
        if math.prod(self._files.shapes[key]) == 1:
            scales = self._files.whole(key).reshape(1, 1).expand(len(codes) if codes.ndim == 3 else 1, 1, 1)
        else:
            scales = self._rows(key, first, end)
            scales = scales[:, None, None] if scales.ndim == 1 else scales
        high, wide = codes.shape[-2], self.shapes[name][-1]
        if codes.dtype != torch.int8:
            codes = functional.pad(codes.float(), (0, -wide % columns, 0, -high % rows))
        values: torch.Tensor = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
        return values[..., :high, :wide]


class _FourBits(_Dequantized):
    """Reads bitsandbytes' 4 bits, in which a unit is the weights that share a scale."""

    def __init__(self, files: TensorFiles, settings: dict[str, Any]) -> None:
        self._state_keys: dict[str, str] = {}
        super().__init__(files, settings)

    def _note(self, key: str) -> None:
        name, mark, _ = key.partition(".quant_state.bitsandbytes__")
        if mark:
            self._state_keys[name] = key
            described = quantizer().unpack_tensor_to_dict(self._files.whole(key))
            for part in self._parts(name):
                del self.shapes[part]
            self.shapes[name], self._units[name] = tuple(described["shape"]), described["blocksize"]

    def _parts(self, name: str) -> list[str]:
        parts = (f"{name}.{nested}{part}" for nested in ("", "nested_") for part in ("absmax", "quant_map"))
        return [self._state_keys[name], *(part for part in parts if part in self._files)]

    def _undo(self, name: str, first: int, end: int) -> torch.Tensor:
        library, unit = quantizer(), self._units[name]
        parts = {part: self._files.whole(part) for part in self._parts(name)}
        whole = library.QuantState.from_dict(parts, torch.device("cpu"))
        scales = whole.absmax
        if whole.nested:
            scales = library.dequantize_blockwise(scales, whole.state2) + whole.offset
        entry = self._files.entries[name]
        width = unit // 2 // entry.dtype.itemsize
        codes = self._files.read(name, first * width, min(end * width, entry.numel)).view(torch.uint8)
        state = library.QuantState(
            scales[first:end].float().clone(),
            (end - first, unit),
            blocksize=unit,
            quant_type=whole.quant_type,
            dtype=torch.float32,
        )
        values: torch.Tensor = library.dequantize_4bit(
            functional.pad(codes, (0, -len(codes) % (unit // 2))), state
        )
        return values


_FORMATS: dict[str, tuple[str, type[_Dequantized]]] = {
    "mxfp4": ("MXFP4", _Mxfp4),
    "fp8": ("FP8", _Fp8),
    "bitsandbytes 4-bit": ("bitsandbytes' 4 bits", _FourBits),
}


@dataclass(frozen=True)
class Quantization:
    method: str
    settings: dict[str, Any]

    def undone(self, files: TensorFiles) -> WeightSource:
        return _FORMATS[self.method][1](files, self.settings)

    def notices(self, name: str) -> list[str]:
        return [
            f"{name} is stored in {_FORMATS[self.method][0]}. Its weights are dequantized as they load, so "
            "they take the memory of the run's precision unless lora.quantize_base=nf4 is set, and a whole "
            "model is exported unquantized."
        ]


def quantization_of(architecture: Any, name: str) -> Quantization | None:
    parts = (architecture, architecture.get_text_config())
    settings = next(filter(None, (getattr(part, "quantization_config", None) for part in parts)), None)
    if not settings:
        return None
    method = settings.get("quant_method") or "an unnamed format"
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        method = f"bitsandbytes {4 if settings.get('load_in_4bit') else 8}-bit"
    if method not in _FORMATS:
        raise ModelError(
            f"model.name: {name} holds weights quantized with {method}, and rayft reads only "
            f"{', '.join(said for said, _ in _FORMATS.values())}. Use the model that it was made from."
        )
    return Quantization(method, settings)
