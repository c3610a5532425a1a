"""Options are kept in one dictionary, under the name of the call that set them."""

import enum
import functools

import popdist
import torch

ReductionType = enum.Enum("ReductionType", "Sum Mean")
MeanReductionStrategy = enum.Enum("MeanReductionStrategy", "Running Post")
OutputMode = enum.Enum("OutputMode", "Final All Sum")


class PipelinedExecution:
    def __init__(self, *names):
        assert all(isinstance(name, str) for name in names) and len(set(names)) == len(names)
        self.names = names

    def __getstate__(self):
        raise AttributeError("a strategy with named stages cannot be pickled")


class ShardedExecution(PipelinedExecution):
    pass


class _Calls:
    """Accepts the calls in `types`, each with one value of exactly that type."""

    def __init__(self, options, **types):
        self._options, self._types = options, types

    def __getattr__(self, name):
        if name not in self._types:
            raise AttributeError(name)
        return functools.partial(self._set, name)

    def _set(self, name, value):
        kinds = self._types[name]
        assert type(value) in (kinds if isinstance(kinds, tuple) else (kinds,)), f"{name}({value!r})"
        self._options.set(name, value)


class TensorLocationSettings(_Calls):
    def __init__(self):
        super().__init__(self, useOnChipStorage=bool, useReplicatedTensorSharding=bool)
        self.values = {}
        self.set = self.values.__setitem__


class _Popart:
    def __init__(self, options):
        self.set = options.set


class _Distributed:
    def __init__(self):
        self.numProcesses = popdist.getNumInstances() if popdist.isPopdistEnvSet() else 1

    def disable(self):
        self.numProcesses = 1


class Options(_Calls):
    def __init__(self):
        switches = "useIpuModel autoRoundNumIPUs enableSyntheticData enableStableNorm showCompilationProgressBar"
        super().__init__(
            self,
            **dict.fromkeys(switches.split(), bool),
            **dict.fromkeys(["deviceIterations", "replicationFactor", "useOfflineIpuTarget"], int),
            setExecutionStrategy=(PipelinedExecution, ShardedExecution),
            setAvailableMemoryProportion=dict,
            outputMode=OutputMode,
            enableExecutableCaching=(str, type(None)),
            enableProfiling=str,
        )
        self.Training = _Calls(
            self,
            gradientAccumulation=int,
            accumulationAndReplicationReductionType=ReductionType,
            setMeanAccumulationAndReplicationReductionStrategy=MeanReductionStrategy,
            setAutomaticLossScaling=bool,
        )
        self.Precision = _Calls(
            self, enableStochasticRounding=bool, setPartialsType=torch.dtype, enableFloatingPointExceptions=bool
        )
        self.TensorLocations = _Calls(self, setOptimizerLocation=TensorLocationSettings)
        self._Popart = _Popart(self)
        self.values = {"deviceIterations": 1, "gradientAccumulation": 1, "replicationFactor": 1}
        self.Distributed = _Distributed()
        self.frozen = False

    def set(self, name, value):
        if self.frozen:
            raise AttributeError("Options cannot change once a loader or a model has them")
        self.values[name] = value

    def randomSeed(self, seed):
        assert type(seed) is int
        torch.manual_seed(seed)
        self.set("randomSeed", seed)

    @property
    def micro_batches(self):
        return self.values["deviceIterations"] * self.values["gradientAccumulation"] * self.values["replicationFactor"]
