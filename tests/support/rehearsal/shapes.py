"""The results of operations on pretended tensors. PyTorch's fake mode finds each once, since it is slow."""

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager

aten = torch.ops.aten
CUDA = torch.device("cuda", 0)


def tensors_in(*values):
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, tuple | list):
            found += tensors_in(*value)
    return found


def is_on_device(tensor):
    return isinstance(tensor, FakeTensor) and tensor.fake_device.type == "cuda"


def _described(value):
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype, is_on_device(value)
    if isinstance(value, tuple | list):
        return tuple(map(_described, value))
    return float if isinstance(value, float) else value


class Shapes:
    def __init__(self):
        self.mode = FakeTensorMode(allow_non_fake_inputs=True)
        self._recipes = {}

    def result_of(self, operation, args, kwargs):
        if operation.is_view and is_on_device(args[0]):
            with in_kernel_invocation_manager(self.mode):
                views = operation(*args, **kwargs)
            return list(map(self._on_device, views)) if isinstance(views, list) else self._on_device(views)
        if torch.Tag.inplace_view in operation.tags or operation.namespace in ("c10d", "fsdp"):
            return self._found(operation, args, kwargs)
        key = operation, _described(args), _described(list(kwargs.items()))
        inputs = tensors_in(*args, *kwargs.values())
        if key in self._recipes:
            return self._recipes[key](inputs)
        result = self._found(operation, args, kwargs)
        if (recipe := self._recipe(result, inputs)) and key[2] == _described(list(kwargs.items())):
            self._recipes[key] = recipe
        return result

    def _found(self, operation, args, kwargs):
        with self.mode:
            # Without CUDA these have no shape functions, only definitions by many small steps.
            if operation is aten._fused_rms_norm.default:
                rows = args[0]
                return rows.new_empty(rows.shape), rows.new_empty(*rows.shape[:-1], 1, dtype=torch.float32)
            if operation is aten._fused_rms_norm_backward.default:
                return torch.empty_like(args[1]), torch.empty_like(args[4]) if args[5][1] else None
            return operation(*args, **kwargs)

    def _recipe(self, result, inputs):
        """What makes such a result from other inputs of these shapes, if anything simple does."""
        if isinstance(result, tuple | list):
            kind, parts = type(result), [self._recipe(part, inputs) for part in result]
            return all(parts) and (lambda others: kind([part(others) for part in parts]))
        if not isinstance(result, torch.Tensor):
            return lambda _: result
        for at, tensor in enumerate(inputs):
            if tensor is result:
                return lambda others, at=at: others[at]
            if tensor.untyped_storage()._cdata == result.untyped_storage()._cdata:
                return None
        shape, stride, dtype = result.shape, result.stride(), result.dtype
        return is_on_device(result) and (
            lambda _: self._on_device(torch.empty_strided(shape, stride, dtype=dtype, device="meta"))
        )

    def _on_device(self, meta):
        return meta if isinstance(meta, FakeTensor) else FakeTensor(self.mode, meta, CUDA)
