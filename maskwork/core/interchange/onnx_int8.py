"""An ONNX model's matrix products in 8-bit integers, by onnxruntime's own dynamic quantisation."""

from __future__ import annotations

import logging
import statistics
import time
from pathlib import Path
from typing import Iterable, NamedTuple

import numpy as np


class Trial(NamedTuple):
    """Of one model file, on some samples."""

    size: int  # in bytes
    milliseconds: float  # for a sample
    outputs: np.ndarray


def quantise(model: Path, samples: Iterable[np.ndarray]) -> tuple[Trial, Trial]:
    """Replace the file. Gives the model before and after, on the pixels of `samples`, which they take in turns."""
    import onnx
    import onnxruntime
    from onnxruntime.quantization import QuantType, quantize_dynamic

    graph, smaller = onnx.load(str(model)), model.with_suffix(".int8")
    in_blocks = [node.name for node in graph.graph.node if node.op_type == "MatMul" and "blocks." in node.name]
    logging.disable(logging.WARNING)  # it advises on every layer, through the root logger
    try:
        # Weights of 7 bits cannot overflow on processors without VNNI, and the model may be run on one.
        quantize_dynamic(
            graph,
            smaller,
            ["MatMul"],
            True,
            reduce_range=True,
            weight_type=QuantType.QInt8,
            nodes_to_quantize=in_blocks,
        )
    finally:
        logging.disable(logging.NOTSET)
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # or each would slow the other's turn
    sessions = [onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"]) for path in (model, smaller)]
    runs: list[list[tuple[float, np.ndarray]]] = [[], []]
    for pixels in samples:
        for session, own in zip(sessions, runs):
            started, (output,) = time.perf_counter(), session.run(None, {"pixels": pixels[None]})
            own.append((1000 * (time.perf_counter() - started), output[0]))
    before, after = (
        Trial(path.stat().st_size, statistics.median(took for took, _ in own), np.stack([output for _, output in own]))
        for path, own in zip((model, smaller), runs)
    )
    smaller.replace(model)
    return before, after
