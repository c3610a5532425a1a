"""From settings to PopTorch's options."""

from __future__ import annotations

import copy
from pathlib import Path

import poptorch
import torch

from maskwork.config.schema.tasks import ExecutionConfig, TrainConfig
from maskwork.core.backends.base import Group
from maskwork.core.backends.ipu.placement import is_pipelined, reserved_ipus, stages_of
from maskwork.core.methods.base import Method
from maskwork.files import default_cache_dir

# Values of PopART's enumerations, which PopTorch takes as integers.
_RECOMPUTE_NOTHING, _RECOMPUTE_STANDARD, _RECOMPUTE_PIPELINE = 0, 1, 3
_OVERLAP_UPDATES_SAVING_MEMORY = 3


def training_options(method: Method, config: TrainConfig, group: Group, graph: str) -> poptorch.Options:
    options = _shared_options(method, config, group)
    options.deviceIterations(config.device_iterations)
    options.enableSyntheticData(config.synthetic_data)
    with torch.random.fork_rng(devices=[]):  # PopTorch seeds torch as well
        options.randomSeed(config.seed)
    options.Training.gradientAccumulation(config.gradient_accumulation_count)
    options.Training.accumulationAndReplicationReductionType(poptorch.ReductionType.Mean)
    options.Training.setMeanAccumulationAndReplicationReductionStrategy(poptorch.MeanReductionStrategy.Running)
    if config.precision == "float16":
        options.Precision.enableStochasticRounding(config.stochastic_rounding)
        options.Precision.setPartialsType(torch.float16 if config.half_partials else torch.float32)
        options.Training.setAutomaticLossScaling(config.use_als)
    _save_memory(options, config)
    return _finished(options, config, graph)


def inference_options(
    method: Method, config: ExecutionConfig, group: Group, graph: str, iterations: int
) -> poptorch.Options:
    options = _shared_options(method, config, group)
    options.deviceIterations(iterations)
    return _finished(options, config, graph)


def executable_cache(config: ExecutionConfig) -> Path | None:
    """The simulator has no cache, and an executable that comes from one has no profile of its compilation."""
    if not config.executable_cache or config.device == "ipu_model" or config.profile:
        return None
    return (Path(config.cache_dir).expanduser() if config.cache_dir else default_cache_dir()) / "executables"


def _shared_options(method: Method, config: ExecutionConfig, group: Group) -> poptorch.Options:
    if group.replicas is None:
        options = poptorch.Options()
        options.replicationFactor(config.replica)
    else:
        import popdist.poptorch

        options = popdist.poptorch.Options(ipus_per_replica=reserved_ipus(config, 1))
    options.useIpuModel(config.device == "ipu_model")
    if config.compile_only and config.device == "ipu":
        options.useOfflineIpuTarget(config.ipu_version)
    options.autoRoundNumIPUs(True)
    strategy = poptorch.ShardedExecution if config.sharded else poptorch.PipelinedExecution
    options.setExecutionStrategy(strategy(*(stage.name for stage in stages_of(method, config))))
    shares = config.memory_proportion
    options.setAvailableMemoryProportion({f"IPU{i}": shares[i % len(shares)] for i in range(config.ipus or 1)})
    options.outputMode(poptorch.OutputMode.All)
    options.enableStableNorm(True)
    options.Precision.enableFloatingPointExceptions(config.fp_exceptions)
    cache = executable_cache(config)
    options.enableExecutableCaching(str(cache) if cache else None)
    options.showCompilationProgressBar(False)
    return options


def _save_memory(options: poptorch.Options, config: TrainConfig) -> None:
    recomputation = _RECOMPUTE_PIPELINE if is_pipelined(config) else _RECOMPUTE_STANDARD
    options._Popart.set("autoRecomputation", recomputation if config.recompute else _RECOMPUTE_NOTHING)
    if is_pipelined(config):
        options._Popart.set("accumulateOuterFragmentSettings.schedule", _OVERLAP_UPDATES_SAVING_MEMORY)
    location = poptorch.TensorLocationSettings()
    location.useOnChipStorage(not config.optimizer_offchip)
    location.useReplicatedTensorSharding(config.rts and config.replica != 1)
    options.TensorLocations.setOptimizerLocation(location)


def _finished(options: poptorch.Options, config: ExecutionConfig, graph: str) -> poptorch.Options:
    """The user's raw options win over ours. Profiling comes last, since it adds to their engine options."""
    for name, value in copy.deepcopy(config.popart_options).items():
        options._Popart.set(name, value)
    if config.profile:
        options.enableProfiling(str(Path(config.profile).expanduser() / graph))
    return options
