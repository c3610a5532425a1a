"""From measured rates to the limit of a run, and the setting that would lift it."""

from __future__ import annotations

import math
from typing import Any, Mapping, Optional

from maskwork.datasets.decode import native
from maskwork.geometry import evaluation_resize
from maskwork.jobs.prepare.job import Job

Measured = Optional[Mapping[str, Any]]


def advise(job: Job, cores: int, data: Measured, step: Measured) -> dict[str, Any]:
    if data is None:
        return {"limit": "unknown: add --data_path to compare the loader", "advice": _for_device(job)}
    if step is None:
        limit = "unknown: `benchmark step` with this data compares the two"
        return {"limit": limit, "advice": _for_host(job, cores, data, 2)}
    shortfall = step["samples_per_s"] / data["samples_per_s"]
    if shortfall > 1:
        return {"limit": "host", "advice": _for_host(job, cores, data, shortfall)}
    return {"limit": "device", "advice": _for_device(job)}


def _for_host(job: Job, cores: int, data: Mapping[str, Any], shortfall: float) -> str:
    execution, encoder, has_files = job.execution, job.spec.encoder, job.data_path
    workers, largest = execution.workers, next(iter(data["time_shares"]))
    if execution.device != "cpu" and workers < cores - 1:
        return f"Raise --num_workers to {min(cores - 1, math.ceil(max(1, workers) * shortfall))}."
    if not native.cut_jpeg and has_files and not encoder.video:
        return f"The loader's C kernels are not built. {native.CURE}"
    if largest == "augmentation":
        return "Augmentation takes the most time: use a lighter --aa, such as rand-m9-n1-mstd0.5-inc1, or more cores."
    if largest == "masks":
        return "Masks take the most time: add --device_masks." if execution.masking == "matmul" else "Use more cores."
    if not has_files:
        return "Generating the data is the limit: --synthetic_data measures the device alone."
    if encoder.video:
        return "Decoding is the limit: store the videos smaller and with frequent key frames, or lower --frame_stride."
    side = max(evaluation_resize(encoder.input_size))
    return f"Shrink the files once with `maskwork pack DATA --output PACK --short_side {side}`, or add --memory_cache."


def _for_device(job: Job) -> str:
    execution, ideas = job.execution, []
    if execution.precision == "float32" and execution.device != "cpu":
        ideas.append("--precision auto")
    if execution.torch.activation_checkpointing:
        ideas.append("--no_activation_checkpointing, if memory allows")
    if execution.batch.accumulation > 1 and execution.device != "cpu":
        ideas.append("a larger --batch_size, if memory allows" if execution.on_ipu else "--batch_size auto")
    if execution.on_ipu:
        ideas.append("--pipeline auto, or more --device_iterations")
    elif execution.device == "cuda" and not execution.torch.compile:  # a CPU's time goes on products, as they are
        ideas.append("--compile")
    elif execution.device == "cuda" and not (execution.replays or execution.placement.pipeline):
        ideas.append("--cuda_graphs")
    if dict(job.method).get("decode_ratio") == 1:
        ideas.append("a fast recipe such as mae_base_fast, which changes the result")
    return f"Try {'; '.join(ideas)}." if ideas else "Only more devices or a smaller model would be faster."
