"""An ONNX model's matrix products in 8-bit integers, by onnxruntime's own dynamic quantisation."""

from __future__ import annotations

import logging
import time
from pathlib import Path
from typing import Iterable

import numpy as np


def quantise(model: Path, samples: Iterable[np.ndarray]) -> tuple[dict[str, float], np.ndarray, np.ndarray]:
    """Replace the file. Gives the sizes and the times for a sample, and the outputs before and after.

    The two models take the pixels of `samples` in turns.
    """
    import onnx
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic

    graph, smaller = onnx.load(str(model)), model.with_suffix(".int8")
    in_blocks = [node.name for node in graph.graph.node if node.op_type == "MatMul" and "blocks." in node.name]
    logging.disable(logging.WARNING)  # it advises on every layer, through the root logger
    try:
        # Weights of 7 bits cannot overflow on processors without VNNI, and the model may be run on one.
        quantize_dynamic(graph, smaller, ["MatMul"], per_channel=True, reduce_range=True, nodes_to_quantize=in_blocks)
    finally:
        logging.disable(logging.NOTSET)
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # or each would slow the other's turn
    sessions = [onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"]) for path in (model, smaller)]
    times, outputs = [], []
    for pixels in samples:
        for session in sessions:
            started = time.perf_counter()
            outputs.append(session.run(None, {"pixels": pixels[None]})[0][0])
            times.append(1000 * (time.perf_counter() - started))
    figures = {"bytes": smaller.stat().st_size, "float32_bytes": model.stat().st_size}
    took = {"milliseconds": float(np.median(times[1::2])), "float32_milliseconds": float(np.median(times[::2]))}
    smaller.replace(model)
    return {**figures, **took}, np.stack(outputs[::2]), np.stack(outputs[1::2])
