"""The pretended GPU: it runs each operation on shapes alone, and keeps account. CPU tensors stay real."""

import functools
import math
import sys
import weakref

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

import rayft
from tests.support.rehearsal.arithmetic import flops_of
from tests.support.rehearsal.scenario import Kernel, Step
from tests.support.rehearsal.shapes import Shapes, is_on_device, tensors_in

aten = torch.ops.aten
_NO_KERNEL = ("empty", "_unsafe_view", "detach", "lift_fresh", "record_function", "set_", "resize_")
# The package by its whole path: a clone's folder, which holds the libraries too, is usually named rayft.
_SHOWN = (f"{rayft.__path__[0]}/", "/transformers/", "/peft/", "/fsdp/", "/deepspeed/", "/bitsandbytes/")


class DeviceMismatch(BaseException):
    """Not an Exception, which the start-up check would take for a reason to fall back."""


def calling_line() -> str:
    """The innermost line of rayft or of a library above PyTorch's core."""
    frame = sys._getframe(1)
    while frame and not (name := _shown_name(frame.f_code.co_filename)):
        frame = frame.f_back
    return f"{name}:{frame.f_lineno}" if frame else "?"


@functools.cache
def _shown_name(path):
    is_ours = "/tests/support/" in path or path.endswith("compiled.py")
    return not is_ours and any(part in path for part in _SHOWN) and path.rpartition("/")[2]


class PretendedGpu(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.shapes = Shapes()
        self.step, self.held_bytes = Step(), 0
        self._storages, self._fusing, self._is_busy = {}, False, False
        self._edges = []  # of the documents in the pass, as last sent to the device

    def next_step(self):
        finished, self.step = self.step, Step(peak_bytes=self.held_bytes)
        return finished

    def wait(self):
        self.step.waits.append(calling_line())
        self._is_busy = False

    def exchange_between_hosts(self):
        if not self._is_busy:
            self.step.idle_exchanges.append(calling_line())

    def hold(self, storage):
        key = storage._cdata
        if key not in self._storages:
            weakref.finalize(storage, self._release, key)
        self.held_bytes += storage.nbytes() - self._storages.get(key, 0)
        self._storages[key] = storage.nbytes()
        if self.held_bytes > self.step.peak_bytes:
            self.step.peak_bytes, self.step.peak_line = self.held_bytes, calling_line()

    def _release(self, key):
        self.held_bytes -= self._storages.pop(key)

    def as_one_kernel(self, function, *args, reads=1):
        """Compiled code reads its arguments and writes its results, and holds nothing in between."""
        self._fusing = True
        try:
            result = function(*args)
        finally:
            self._fusing = False
        self.launch(f"compiled {function.__name__}", tensors_in(args) * reads, tensors_in(result), 0)
        return result

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operation is torch.ops.prim.device.default and isinstance(args[0], FakeTensor):
            return torch.device("meta") if self.shapes.mode.in_kernel_invocation else args[0].fake_device
        if DTensor in types:
            return NotImplemented
        inputs, target = tensors_in(args, *kwargs.values()), kwargs.get("device")
        if not any(map(is_on_device, inputs)) and not (target and target.type == "cuda"):
            return operation(*args, **kwargs)
        if operation is aten._local_scalar_dense.default:
            self.wait()
            return args[0].dtype == torch.bool or (1.0 if args[0].is_floating_point() else 1)
        if operation in (aten.copy_.default, aten._to_copy.default):
            if (result := self._transfer(operation, args, kwargs)) is not None:
                return result
        elif any(not is_on_device(one) and one.ndim for one in inputs) and "index" not in str(operation):
            raise DeviceMismatch(f"{operation} was given tensors of two devices at {calling_line()}")
        result = self.shapes.result_of(operation, args, kwargs)
        name = operation.overloadpacket.__name__
        if not (self._fusing or operation.is_view or operation.namespace in ("prim", "c10d")):
            outputs = [one for one in tensors_in(result) if is_on_device(one)]
            read = tensors_in(args)  # with what rayft's own kernels write, which they are handed
            self.launch(name, read, outputs, flops_of(name, args, self._edges))
        return result

    def _transfer(self, operation, args, kwargs):
        """The result of a copy between host and device, or None. The host gets zeros."""
        into = args[0] if operation is aten.copy_.default else None
        source = args[0] if into is None else args[1]
        target = (kwargs.get("device") or source.device) if into is None else into.device
        if is_on_device(source) == (target.type == "cuda"):
            return None
        if source.numel() and not (kwargs.get("non_blocking") or args[2:] == (True,)):
            self.wait()
        if target.type == "cpu" and into is None:
            zero = torch.zeros((), dtype=kwargs.get("dtype") or source.dtype).expand(source.shape)
            return zero.clone() if source.numel() < 1 << 20 else zero
        if source.dtype == torch.int32 and source.ndim == 1 and into is None and source[0] == 0:
            self._edges = source.tolist()
        return into

    def launch(self, name, inputs, outputs, flops):
        for tensor in outputs:
            self.hold(tensor.untyped_storage())
        if not any(part in name for part in _NO_KERNEL):
            self._is_busy = True
            moved = sum(map(_distinct_bytes, inputs + outputs))
            if name in ("embedding", "index", "index_select", "gather"):  # they read only what they pick
                moved = 2 * sum(map(_distinct_bytes, outputs))
            if name == "all_gather_copy_in":  # it fills only this worker's part of the gathered buffer
                moved = 2 * _distinct_bytes(outputs[0])
            self.step.kernels.append(Kernel(name, calling_line(), flops, moved))


def _distinct_bytes(tensor):
    sizes = zip(tensor.shape, tensor.stride(), strict=True)
    return math.prod(size for size, stride in sizes if stride) * tensor.itemsize
