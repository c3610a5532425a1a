"""From settings to PopTorch's options."""

from __future__ import annotations

import copy
import os
from pathlib import Path
from typing import Any

import poptorch
import torch

from maskwork.config.resolving.execution import Execution
from maskwork.core.backends.base import Group
from maskwork.core.backends.ipu.placement import reserved_ipus, stages_of
from maskwork.core.methods.base import Method

# Values of PopART's enumerations, which PopTorch takes as integers.
_RECOMPUTE_NOTHING, _RECOMPUTE_STANDARD, _RECOMPUTE_PIPELINE = 0, 1, 3
_OVERLAP_UPDATES_SAVING_MEMORY = 3
# Those that Graphcore's pod runs have: the first saves memory, and the second outlasts a slow host.
_ENGINE_OPTIONS = {"opt.enableMultiAccessCopies": "false", "target.hostSyncTimeout": "3000"}


def training_options(method: Method, execution: Execution, group: Group, graph: str) -> poptorch.Options:
    options, config = _shared_options(method, execution, group), execution.ipu
    options.deviceIterations(config.device_iterations)
    options.enableSyntheticData(execution.synthetic)
    with torch.random.fork_rng(devices=[]):  # PopTorch seeds torch as well
        options.randomSeed(execution.seed)
    options.Training.gradientAccumulation(execution.batch.accumulation)
    options.Training.accumulationAndReplicationReductionType(poptorch.ReductionType.Mean)
    options.Training.setMeanAccumulationAndReplicationReductionStrategy(poptorch.MeanReductionStrategy.Running)
    if execution.precision == "float16":
        options.Precision.enableStochasticRounding(config.stochastic_rounding)
        options.Precision.setPartialsType(torch.float16 if config.half_partials else torch.float32)
        options.Training.setAutomaticLossScaling(config.use_als)
    _save_memory(options, execution)
    return _with_users_options(options, execution, graph)


def inference_options(
    method: Method, execution: Execution, group: Group, graph: str, iterations: int
) -> poptorch.Options:
    options = _shared_options(method, execution, group)
    options.deviceIterations(iterations)
    return _with_users_options(options, execution, graph)


def executable_cache(execution: Execution) -> Path | None:
    """The simulator has no cache, and an executable that comes from one has no profile of its compilation."""
    if not execution.ipu.executable_cache or execution.device == "ipu_model" or execution.ipu.profile:
        return None
    return execution.cache_dir / "executables"


def _shared_options(method: Method, execution: Execution, group: Group) -> poptorch.Options:
    config, placement = execution.ipu, execution.placement
    if group.replicas is None:
        options = poptorch.Options()
        options.replicationFactor(execution.batch.replicas)
    else:
        import popdist.poptorch

        options = popdist.poptorch.Options(ipus_per_replica=reserved_ipus(execution, 1))
    options.useIpuModel(execution.device == "ipu_model")
    if config.compile_only and execution.device == "ipu":
        options.useOfflineIpuTarget(config.ipu_version)
    options.autoRoundNumIPUs(True)
    strategy = poptorch.ShardedExecution if config.sharded else poptorch.PipelinedExecution
    options.setExecutionStrategy(strategy(*(stage.name for stage in stages_of(method, placement))))
    shares = config.memory_proportion
    options.setAvailableMemoryProportion({f"IPU{i}": shares[i % len(shares)] for i in range(placement.devices)})
    options.outputMode(poptorch.OutputMode.All)
    options.enableStableNorm(True)
    options.Precision.enableFloatingPointExceptions(config.fp_exceptions)
    cache = executable_cache(execution)
    options.enableExecutableCaching(str(cache) if cache else None)
    options.showCompilationProgressBar(False)
    return options


def _save_memory(options: poptorch.Options, execution: Execution) -> None:
    config, pipelined = execution.ipu, execution.placement.ipu_pipeline
    recomputation = _RECOMPUTE_PIPELINE if pipelined else _RECOMPUTE_STANDARD
    options._Popart.set("autoRecomputation", recomputation if config.recompute else _RECOMPUTE_NOTHING)
    if pipelined:
        options._Popart.set("accumulateOuterFragmentSettings.schedule", _OVERLAP_UPDATES_SAVING_MEMORY)
    location = poptorch.TensorLocationSettings()
    location.useOnChipStorage(not config.optimizer_offchip)
    location.useReplicatedTensorSharding(config.rts and execution.batch.replicas != 1)
    options.TensorLocations.setOptimizerLocation(location)


def _with_users_options(options: poptorch.Options, execution: Execution, graph: str) -> poptorch.Options:
    """The user's raw options win over ours. Profiling comes last, since it adds to their engine options."""
    config, stated = execution.ipu, os.environ.get("POPLAR_ENGINE_OPTIONS", "")
    raw: dict[str, Any] = copy.deepcopy(config.popart_options)
    if execution.device == "ipu":
        ours = {name: value for name, value in _ENGINE_OPTIONS.items() if name not in stated}
        raw["engineOptions"] = {**ours, **raw.get("engineOptions", {})}
    for name, value in raw.items():
        options._Popart.set(name, value)
    if config.profile:
        options.enableProfiling(str(Path(config.profile).expanduser() / graph))
    return options
