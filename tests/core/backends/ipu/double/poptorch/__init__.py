"""A test double of PopTorch 3.4: the calls that maskwork makes, with the real library's rules and its traps.

It computes on the host in float32. Where PopTorch would only warn, or go wrong in silence, it raises.
"""

# ruff: noqa: F401 - these are its public names
from tests.core.backends.ipu import audit

from . import optim
from .executor import PoplarExecutor
from .hardware import Error, machine
from .loader import DataLoader, DataLoaderMode, SharingStrategy
from .options import (
    MeanReductionStrategy,
    Options,
    OutputMode,
    PipelinedExecution,
    ReductionType,
    ShardedExecution,
    TensorLocationSettings,
)

__version__ = "3.4.0-double"


def ipuHardwareIsAvailable(num_ipus=1):
    return num_ipus <= machine.ipus


def trainingModel(model, options, optimizer):
    return PoplarExecutor(model, options, optimizer)


def inferenceModel(model, options):
    return PoplarExecutor(model, options, None)


class Block:
    @staticmethod
    def start(user_id=None, ipu_id=None):
        assert isinstance(user_id, str) and type(ipu_id) is int
        if trace := audit.current():
            trace.stages.append((user_id, ipu_id))


def recomputationCheckpoint(tensor):
    if trace := audit.current():
        trace.checkpoints += 1
    return tensor.clone()


def nop(tensor):
    return tensor.clone()


def identity_loss(x, reduction):
    loss = {"mean": x.mean, "sum": x.sum, "none": x.clone}[reduction]()
    if trace := audit.current():
        trace.mark_loss(loss)
    return loss
