"""Fake CUDA tensors that really compute, where torch's own have no values and cannot go backwards without a driver.

They are CPU tensors whose storage has a mark. To maskwork they are on a GPU, and to torch's own code on the CPU.
What a GPU refuses is refused, and what would make the host wait can be forbidden. Streams are not imitated.
"""

import contextlib
import sys
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

CUDA = torch.device("cuda", 0)
_READS = {"item", "tolist", "__bool__", "__float__", "__int__", "__index__", "nonzero", "unique", "masked_select"}
_MAY_MIX = {"_has_compatible_shallow_copy_type", "__set__"}  # how a module moves its parameters


def _tensors(*things):
    return [thing for thing in tree_leaves(things) if isinstance(thing, Tensor)]


def _storage(tensor):
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor.untyped_storage()


def _place(tensor):
    if tensor.is_mkldnn:  # which has no storage to mark
        return "host"
    return "meta" if tensor.is_meta else getattr(_storage(tensor), "place", "host")


def _put(tensor, place):
    _storage(tensor).place = place
    return tensor


def _asked_by_maskwork():
    frame = sys._getframe()
    while frame.f_globals["__name__"] in (__name__, "torch.utils._device", "torch.overrides"):
        frame = frame.f_back
    return frame.f_globals["__name__"].startswith(("maskwork", "tests"))


class _Calls(TorchFunctionMode):
    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.__name__
        if name == "__get__":
            answers = {"device": CUDA, "is_cuda": True}
            known = func.__self__.__name__ in answers and _place(args[0]) == "gpu" and _asked_by_maskwork()
            return answers[func.__self__.__name__] if known else func(*args)
        if name == "pin_memory":
            return _put(args[0].clone(), "pinned")
        if name in ("to", "cpu"):
            return self._to(args[0], *(args[1:] if name == "to" else ["cpu"]), **kwargs)
        if kwargs.get("device") is not None and torch.device(kwargs["device"]).type == "cuda":
            if name in ("tensor", "as_tensor"):
                self._gpu.wait("a copy of Python's numbers")
            return _put(func(*args, **{**kwargs, "device": "cpu"}), "gpu")
        tensors = _tensors(args, kwargs)
        if any(_place(tensor) == "gpu" for tensor in tensors):
            assert name not in ("numpy", "__array__"), "NumPy cannot read a GPU's memory"
            by_mask = name == "__getitem__" and any(tensor.dtype == torch.bool for tensor in tensors[1:])
            if name in _READS or by_mask:
                self._gpu.wait(name)
            if name not in _MAY_MIX and any(tensor.ndim and _place(tensor) != "gpu" for tensor in tensors):
                assert name == "copy_", f"{name} got tensors on two devices"
                self._gpu.wait("copy_ between devices")
                return _put(func(*args, **kwargs), _place(args[0]))
        return func(*args, **kwargs)

    def _to(self, tensor, *args, copy=False, **kwargs):
        if args and isinstance(args[0], Tensor):
            args = (CUDA if _place(args[0]) == "gpu" else args[0].device, args[0].dtype, *args[1:])
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        there, dtype = _place(tensor) == "gpu", dtype or tensor.dtype
        if device is not None and device.type == "cuda" and not there:
            if not (non_blocking and _place(tensor) == "pinned"):
                self._gpu.wait("a copy to the device that is blocking or not pinned")
            return _put(tensor.to(dtype, copy=True), "gpu")
        if device is not None and device.type == "cpu" and there and _asked_by_maskwork():
            self._gpu.wait("a copy to the host")
            return _put(tensor.to(dtype, copy=True), "host")
        return tensor.to("meta" if device and device.type == "meta" else tensor.device, dtype, copy=copy)


class _Operators(TorchDispatchMode):
    """Below autograd, so it sees the backward pass too."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():
            result = func(*args, **kwargs)
            if any(_place(tensor) == "gpu" for tensor in _tensors(args, kwargs)):
                for tensor in _tensors(result) if func is not torch.ops.aten.copy_.default or args[0].ndim else ():
                    if _storage(tensor).nbytes() > self._gpu.largest_tensor:
                        raise torch.OutOfMemoryError("CUDA out of memory.")
                    _put(tensor, "gpu")
        if self._gpu.recording is not None and not (func.is_view or torch.Tag.inplace_view in func.tags):
            self._gpu.recording.append((func, args, kwargs, result))
        return result


class _Graph(list):
    """Like a real one, it repeats the same operators on the same memory, and runs none of the model's Python."""

    def replay(self):
        with torch.no_grad(), torch._C.DisableTorchFunction():
            for func, args, kwargs, result in self:
                for old, new in zip(_tensors(result), _tensors(func(*args, **kwargs))):
                    if _storage(old).data_ptr() != _storage(new).data_ptr():
                        old.copy_(new)


class Gpu(contextlib.ExitStack):
    largest_tensor = 2**24  # bytes; memory runs out above it
    recording = None
    _may_wait = True

    def __enter__(self):
        autocast, stream, self.recorded_in = torch.autocast, mock.Mock(), []
        answers = {
            "is_available": _asked_by_maskwork,
            "current_device": lambda: 0,
            "get_device_capability": lambda: (9, 0),
            "get_arch_list": lambda: ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"],
            "mem_get_info": lambda: (self.largest_tensor,) * 2,
            "Stream": mock.Mock,
            "current_stream": lambda: stream,
            "stream": contextlib.nullcontext,
            "CUDAGraph": _Graph,
            "graph_pool_handle": object,
            "graph": self._record,
        }
        self.enter_context(mock.patch.multiple(torch.cuda, **answers))
        self.enter_context(mock.patch.object(Tensor, "record_stream", lambda tensor, stream: None))
        self.enter_context(mock.patch("torch.autocast", lambda device, dtype: autocast("cpu", dtype)))
        self.enter_context(mock.patch("torch.compile", lambda function, **options: function))
        self.enter_context(_Operators(self))
        self.enter_context(_Calls(self))
        return self

    def wait(self, cause):
        if not self._may_wait:
            raise RuntimeError(f"The host is synchronizing with the device for {cause}.")

    def no_waits(self):
        return mock.patch.object(self, "_may_wait", False)

    @contextlib.contextmanager
    def _record(self, graph, pool, stream, capture_error_mode):
        self.recorded_in.append((pool, stream))
        with self.no_waits(), mock.patch.object(self, "recording", graph):
            yield
