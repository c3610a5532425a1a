"""The wrapper that compiles, attaches and runs. Host and device have separate weights, as they really do."""

import copy
import math

import popdist
import torch
from torch.overrides import TorchFunctionMode

from tests.core.backends.ipu import audit

from .hardware import Error, machine
from .options import OutputMode, ShardedExecution


class _NoHalf(TorchFunctionMode):
    """torch 2.0.1 cannot multiply half-precision matrices on a CPU."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*(torch.float32 if arg is torch.float16 else arg for arg in args), **(kwargs or {}))


def _layout(inputs):
    return {name: (tensor.shape, tensor.dtype) for name, tensor in inputs.items()}


class PoplarExecutor:
    def __init__(self, model, options, optimizer):
        options.frozen = True
        self.model, self.options, self.optimizer = model, options.values, optimizer
        self._pieces, self._instance = options.micro_batches, popdist.getInstanceIndex()
        self.trace = self._device = None
        self._random = [self.options.get("randomSeed", 0)]
        if optimizer is None and self.options["gradientAccumulation"] != 1:
            raise Error("inference cannot accumulate gradients")

    def compile(self, **inputs):
        assert self._device is None, "already compiled"
        assert all(len(tensor) % self._pieces == 0 for tensor in inputs.values())
        self.inputs = _layout(inputs)
        try:
            self.trace = audit.Trace(self.model, {n: t[: len(t) // self._pieces] for n, t in inputs.items()}).run()
        except audit.Refused as refusal:
            raise Error(str(refusal)) from None
        self._check_graph()
        self._device = copy.deepcopy(self.model).float()
        self._half = any(p.dtype == torch.float16 for p in self.model.parameters())
        machine.compiled.append(self)
        if self.optimizer:
            self._build_optimizer()
        if "useOfflineIpuTarget" not in self.options:
            self.attachToDevice()

    def _check_graph(self):
        options, stages = self.options, self.trace.stages
        strategy = options.get("setExecutionStrategy")
        if strategy and [name for name, _ in stages] != list(strategy.names):
            raise Error("the blocks are not the stages that the options name")
        ipus = [0, *(ipu for _, ipu in stages)]
        depth = 1 + sum(a != b for a, b in zip(ipus, ipus[1:]))
        have, need = ("gradientAccumulation", 2 * depth - 1) if self.optimizer else ("deviceIterations", depth)
        if not isinstance(strategy, ShardedExecution) and options[have] < need:
            raise Error(f"the pipeline needs {have} of at least {need}")
        if self.optimizer and len(self.trace.losses) != 1:
            raise Error(f"a graph needs one final loss, not {len(self.trace.losses)}")
        if self.optimizer and self.trace.losses[0].dtype != torch.float32:
            raise Error("the loss is not in float32")
        if options.get("useIpuModel"):
            location = options.get("setOptimizerLocation")
            off_chip = location and not location.values.get("useOnChipStorage", True)
            if options["replicationFactor"] > 1 or off_chip or "useOfflineIpuTarget" in options:
                raise Error("the IPU Model has no replicas, off-chip memory or offline target")
            assert not options.get("enableExecutableCaching")
        elif "useOfflineIpuTarget" not in options and (max(ipus) + 1) * options["replicationFactor"] > machine.ipus:
            raise Error("failed to acquire the IPUs")
        reserved = 2 ** math.ceil(math.log2((max(ipus) + 1) * options["replicationFactor"]))
        if reserved % options["replicationFactor"]:
            raise Error("the replicas do not divide the IPUs, which come in powers of two")
        if machine.compiler_error:
            raise Error(machine.compiler_error)

    def _build_optimizer(self):
        """Like PopART, it trains whatever needs a gradient, in a group or not."""
        groups = self.optimizer.param_groups
        group_of = {id(p): number for number, group in enumerate(groups) for p in group["params"]}
        self._groups = {n: group_of[id(p)] for n, p in self.model.named_parameters() if p.requires_grad}
        self._rates, self._state = self.optimizer.rates(), {}
        for name in self._groups:
            shape = self.model.get_parameter(name).shape
            self._state.update({f"Accl{k}___{name}": torch.zeros(shape) for k in (1, 2)})
            self._state[f"Step___{name}"] = torch.zeros(())
        self.optimizer.read_state = lambda: copy.deepcopy(self._state)

    def isCompiled(self):
        return self._device is not None

    def isAttachedToDevice(self):
        return machine.holders.get(self._instance) is self

    def attachToDevice(self):
        if not self.isCompiled() or "useOfflineIpuTarget" in self.options or self._instance in machine.holders:
            raise Error("cannot attach: not compiled, offline, or the IPUs are taken")
        machine.holders[self._instance] = self
        self.copyWeightsToDevice()

    def detachFromDevice(self):
        self.copyWeightsToHost()
        del machine.holders[self._instance]

    def destroy(self):
        if self.isAttachedToDevice():
            self.detachFromDevice()
        self._device = None

    def _need_device(self):
        if not self.isAttachedToDevice():
            raise Error("not attached to a device")

    def copyWeightsToHost(self):
        self._need_device()
        if not self.options.get("enableSyntheticData"):
            self.model.load_state_dict(self._device.state_dict())
            machine.weight_transfers += 1

    def copyWeightsToDevice(self):
        self._need_device()
        if not self.options.get("enableSyntheticData"):
            self._device.load_state_dict(self.model.state_dict())
            machine.weight_transfers += 1

    def load_state_dict(self, state):
        self.model.load_state_dict(state)
        if self.isAttachedToDevice():
            self.copyWeightsToDevice()

    @property
    def rng_state(self):
        assert self.isCompiled()
        return list(self._random)

    @rng_state.setter
    def rng_state(self, state):
        assert self.isCompiled() and type(state) is list and all(type(n) is int and n >= 0 for n in state)
        if len(state) not in (1, 1 + self.options["replicationFactor"]):
            raise Error("the random state has the wrong size for this device")
        self._random = list(state)

    def setOptimizer(self, optimizer):
        assert optimizer is self.optimizer
        self._need_device()
        for old, new in zip(self._rates, optimizer.rates()):
            if constant := [name for name in old if old[name] != new[name] and name not in optimizer.variable]:
                raise Error(f"{constant} were compiled as constants")
        self._rates = optimizer.rates()
        if optimizer.loaded is not None:
            assert _layout(optimizer.loaded) == _layout(self._state)
            self._state, optimizer.loaded = copy.deepcopy(optimizer.loaded), None

    def __call__(self, **inputs):
        self._need_device()
        if _layout(inputs) != self.inputs:
            raise Error("the inputs differ from those that the graph was compiled for")
        assert all(tensor.is_contiguous() and not tensor.requires_grad for tensor in inputs.values())
        widened = {name: t.float() if t.is_floating_point() else t for name, t in inputs.items()}
        pieces = [dict(zip(widened, piece)) for piece in zip(*(t.chunk(self._pieces) for t in widened.values()))]
        if self.optimizer is None:
            with torch.no_grad(), _NoHalf():
                return torch.cat([self._device(**piece) for piece in pieces])
        machine.calls.append((copy.deepcopy(inputs), self._rates[0]["lr"]))
        size = self._pieces // self.options["deviceIterations"]
        fault = "loss" if self.options.get("enableSyntheticData") else machine.sabotage(inputs)
        losses = torch.cat([self._step(pieces[at : at + size], fault) for at in range(0, self._pieces, size)])
        returns_all = self.options.get("outputMode") == OutputMode.All
        return losses if returns_all else losses[-self.options["replicationFactor"] :]

    def _step(self, pieces, fault):
        with _NoHalf():
            losses = torch.stack([self._device(**piece) for piece in pieces]) * (math.nan if fault == "loss" else 1)
        weights = [self._device.get_parameter(name) for name in self._groups]
        own = torch.autograd.grad(losses.mean() * (math.nan if fault else 1), weights)
        checked = self._half and self.options.get("enableFloatingPointExceptions")
        if checked and max(gradient.abs().max() for gradient in own) * self.optimizer.loss_scaling > 65504:
            raise Error("floating-point exception: overflow")
        gradients = [torch.stack(each).mean(0) for each in zip(*popdist.exchange(own))]
        if self.optimizer.max_grad_norm:
            norm = torch.stack([gradient.norm() for gradient in gradients]).norm()
            gradients = [gradient / (norm / self.optimizer.max_grad_norm).clamp(min=1) for gradient in gradients]
        seed = (sum(self._random) * 6364136223846793005 + 1442695040888963407) % 2**64
        self._random = [seed, *[seed >> 32] * self.options["replicationFactor"]]
        generator = torch.Generator().manual_seed(seed)
        for name, weight, gradient in zip(self._groups, weights, gradients):
            self._adamw(name, weight.data, gradient)
            if self.options.get("enableStochasticRounding"):
                weight.data *= 1 + (torch.rand(weight.shape, generator=generator) - 0.5) * 2**-10
            if self._half:
                weight.data = weight.data.half().float()
        return losses.detach()

    def _adamw(self, name, weight, gradient):
        rates = self._rates[self._groups[name]]
        first, second, step = (self._state[f"{slot}___{name}"] for slot in ("Accl1", "Accl2", "Step"))
        (beta1, beta2), count = rates["betas"], float(step.add_(1))
        first.lerp_(gradient, 1 - beta1)
        second.lerp_(gradient * gradient, 1 - beta2)
        change = first / (1 - beta1**count) / ((second / (1 - beta2**count)).sqrt() + 1e-8)
        weight -= rates["lr"] * (change + rates["weight_decay"] * weight)
