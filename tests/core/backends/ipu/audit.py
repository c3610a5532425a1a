"""Traces a module as PopTorch's dispatcher does, on tensors without values, and refuses what would not compile."""

import collections
import copy
import threading
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten

_LINES = Path(__file__).with_name("poptorch-ops.txt").read_text().splitlines()
SUPPORTED = {name for line in _LINES if not line.startswith("#") for name in line.split()}
# Most decompositions happen before a dispatch mode looks. torch makes these two only for a device without a kernel.
DECOMPOSED = {"_to_copy": ("empty_strided", "copy_"), "scalar_tensor": ("empty", "fill_")}
VALUE_DEPENDENT = {"_local_scalar_dense", "item", "nonzero", "masked_select", "_unique2", "unique_dim"}
PRODUCTS = {"mm", "addmm", "bmm", "baddbmm"}
LOSSES = {"mse_loss", "l1_loss", "smooth_l1_loss", "nll_loss_forward"}
NARROWED = {torch.int64: torch.int32, torch.float64: torch.float32}

_thread = threading.local()


class Refused(Exception):
    pass


def current():
    """The trace that is being made, if any."""
    return getattr(_thread, "trace", None)


class Trace(TorchDispatchMode):
    def __init__(self, module, inputs):
        super().__init__()
        self._module = copy.deepcopy(module).to("meta")
        self._inputs = {name: t.to(NARROWED.get(t.dtype, t.dtype)).to("meta") for name, t in inputs.items()}
        self._weights = {id(t): name for name, t in self._module.state_dict(keep_vars=True).items()}
        self._half = any(p.dtype == torch.float16 for p in module.parameters())
        self._losses = {}
        self._made = {}  # by id: the tensor, the stage that made it, and the tensors that it was made from
        self.operators = set()
        self.stages = []  # (name, IPU), in the order in which they begin
        self.ipu_of = {}  # by the name of a parameter or buffer
        self.checkpoints = 0

    def run(self):
        _thread.trace = self
        try:
            with self:
                self.output = self._module(**self._inputs)
        finally:
            _thread.trace = None
        self._check_flow()
        return self

    def _check_flow(self):
        """Over the operations that lead to the output; the others are dead, and PopTorch drops them."""
        readers, frontier = collections.defaultdict(set), tree_flatten(self.output)[0]
        while frontier:
            _, stage, sources = self._made[id(frontier.pop())]
            frontier += [source for source in sources if id(source) in self._made and id(source) not in readers]
            for source in sources:
                readers[id(source)].add(stage)
                if id(source) in self._made and stage - self._made[id(source)][1] > 1:
                    raise Refused(f"a tensor skips the stage before {self.stages[stage - 1][0]}, and would not be kept")
        for name, tensor in self._inputs.items():
            if len(readers[id(tensor)]) != 1:
                raise Refused(f"the input {name} is used in {len(readers[id(tensor)])} stages, and needs exactly one")

    @property
    def losses(self):
        """Those that feed no other."""
        return [tensor for tensor, fed in self._losses.values() if fed is None]

    def mark_loss(self, tensor):
        """A loss absorbs the ones that it was computed from."""
        ancestors, frontier = set(), [tensor.grad_fn]
        while frontier:
            node = frontier.pop()
            if node is not None and node not in ancestors:
                ancestors.add(node)
                frontier += [parent for parent, _ in node.next_functions]
        for key, (other, _) in self._losses.items():
            if other.grad_fn in ancestors:
                self._losses[key] = other, tensor
        self._losses[id(tensor)] = tensor, None

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        tensors = [value for value in tree_flatten((args, kwargs))[0] if isinstance(value, torch.Tensor)]
        if not any(t.is_meta for t in tensors) and kwargs.get("device") != torch.device("meta"):
            return func(*args, **kwargs)  # arithmetic on the host, which only makes constants
        self._check_operator(name, tensors, kwargs)
        self._check_operands(name, tensors)
        if name == "clamp_max" or (name == "clamp" and args[1] is None):
            self._check_clamped(args[0])
        result = func(*args, **kwargs)
        for made in tree_flatten(result)[0]:
            self._made.setdefault(id(made), (made, len(self.stages), tensors))
        if name in LOSSES:
            loss = tree_flatten(result)[0][0]
            self._losses[id(loss)] = loss, None
        return result

    def _check_operator(self, name, tensors, kwargs):
        reads_mask = name == "index" and any(t.dtype == torch.bool for t in tensors[1:])
        if name in VALUE_DEPENDENT or reads_mask or kwargs.get("device") == torch.device("cpu"):
            raise Refused(f"{name} makes a shape or a branch depend on values")
        self.operators.add(name)
        if not all(part in SUPPORTED or part.rstrip("_") in SUPPORTED for part in DECOMPOSED.get(name, [name])):
            raise Refused(f"{name} is not an operator that PopTorch supports")
        if name == "gelu" and kwargs.get("approximate") != "tanh":
            raise Refused("the exact gelu would be compiled as its tanh approximation")

    def _check_clamped(self, tensor):
        """Without a lower bound, PopTorch takes the only output of what made the tensor (ArithmeticOps.cpp)."""
        if id(tensor) in self._weights or any(tensor is given for given in self._inputs.values()):
            raise Refused("an input or a weight cannot be clamped without a lower bound")

    def _check_operands(self, name, tensors):
        ipu = self.stages[-1][1] if self.stages else 0
        for tensor in tensors:
            weight = self._weights.get(id(tensor))
            if weight and self.ipu_of.setdefault(weight, ipu) != ipu:
                raise Refused(f"{weight} is shared between IPUs {self.ipu_of[weight]} and {ipu}")
            if not tensor.is_meta and not (name == "_to_copy" and tensor.is_contiguous()):
                raise Refused(f"{name} gets a host tensor; constants must be contiguous, and moved to the device")
            if not tensor.numel():
                raise Refused(f"{name} gets an empty tensor")
            if tensor.dtype == torch.uint8 and name != "_to_copy":
                raise Refused(f"{name} gets bytes, which must be cast first")
            if self._half and name in PRODUCTS and tensor.dtype != torch.float16:
                raise Refused(f"{name} is a float32 product in a half-precision model")
