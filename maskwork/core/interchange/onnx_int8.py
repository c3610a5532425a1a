"""An ONNX model's matrix products in 8-bit integers, by onnxruntime's own dynamic quantisation."""

from __future__ import annotations

import logging
import time
from pathlib import Path
from typing import TYPE_CHECKING, Iterable

import numpy as np

from maskwork.core.interchange.onnx_format import files_of
from maskwork.errors import UserError
from maskwork.files import scratch_folder

if TYPE_CHECKING:
    import onnx

_MOST_IN_ONE_FILE = 2**31 - 2**26  # bytes of weights: protobuf's limit, less room for the graph


def require_quantiser() -> None:
    import onnxruntime

    if tuple(map(int, onnxruntime.__version__.split(".")[:2])) < (1, 18):
        raise UserError(
            f"--quantize needs onnxruntime 1.18 or later, and this is {onnxruntime.__version__}. Upgrade it with "
            "`pip install 'onnxruntime>=1.18'`."
        )


def quantise(model: Path, samples: Iterable[np.ndarray]) -> tuple[dict[str, float], np.ndarray, np.ndarray]:
    """Replace the model's files. Gives the sizes and the times for a sample, and the outputs before and after.

    The two models take the pixels of `samples` in turns.
    """
    import onnxruntime

    with scratch_folder(model.parent.parent) as scratch:
        sizes = {"float32_bytes": sum(path.stat().st_size for path in files_of(model))}
        original = scratch / "float32" / model.name
        original.parent.mkdir()
        for path in files_of(model):
            path.rename(original.with_name(path.name))
        _write_quantised(original, model, scratch / "whole-batch.onnx")
        sizes["bytes"] = sum(path.stat().st_size for path in files_of(model))
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # or each would slow the other's turn
        sessions = [onnxruntime.InferenceSession(str(p), options, ["CPUExecutionProvider"]) for p in (original, model)]
        times, outputs = [], []
        for pixels in samples:
            for session in sessions:
                started = time.perf_counter()
                outputs.append(session.run(None, {"pixels": pixels[None]})[0][0])
                times.append(1000 * (time.perf_counter() - started))
    took = {"milliseconds": float(np.median(times[1::2])), "float32_milliseconds": float(np.median(times[::2]))}
    return {**sizes, **took}, np.stack(outputs[::2]), np.stack(outputs[1::2])


def _write_quantised(original: Path, target: Path, between: Path) -> None:
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    nodes = onnx.load(str(original), load_external_data=False).graph.node
    in_blocks = [node.name for node in nodes if node.op_type == "MatMul" and "blocks." in node.name]
    logging.disable(logging.WARNING)  # it advises on every layer, through the root logger
    logging.root.addHandler(placeholder := logging.NullHandler())  # which would otherwise get a handler for good
    try:
        # Weights of 7 bits cannot overflow on processors without VNNI, and the model may be run on one.
        options = {"per_channel": True, "reduce_range": True, "use_external_data_format": True}
        quantize_dynamic(original, between, ["MatMul"], nodes_to_quantize=in_blocks, **options)
    finally:
        logging.disable(logging.NOTSET)
        logging.root.removeHandler(placeholder)
    model = onnx.load(str(between))
    is_large = sum(len(tensor.raw_data) for tensor in model.graph.initializer) > _MOST_IN_ONE_FILE
    _take_samples_in_turn(model.graph)
    onnx.save(model, str(target), save_as_external_data=is_large, location=f"{target.name}.data")


def _take_samples_in_turn(graph: onnx.GraphProto) -> None:
    """A product scales its input by the range of the whole tensor, so the graph becomes a loop over single samples."""
    from onnx import TensorProto, helper

    (given,), results = graph.input, [result.name for result in graph.output]
    inner = {name: f"{name}/of_one" for name in (given.name, *results)}
    for names in (own for node in graph.node for own in (node.input, node.output)):
        names[:] = [inner.get(name, name) for name in names]
    nodes = [
        helper.make_node("Constant", [], ["sample/axis"], value_ints=[0]),
        helper.make_node("Unsqueeze", ["sample/in", "sample/axis"], [inner[given.name]]),
        *graph.node,
        *(helper.make_node("Squeeze", [inner[name], "sample/axis"], [f"sample/{name}"]) for name in results),
    ]
    shape = [side.dim_value for side in given.type.tensor_type.shape.dim[1:]]
    sample = helper.make_tensor_value_info("sample/in", TensorProto.FLOAT, shape)
    ends = [helper.make_tensor_value_info(f"sample/{name}", TensorProto.FLOAT, None) for name in results]
    body = helper.make_graph(nodes, "sample", [sample], ends)
    del graph.node[:], graph.value_info[:]
    graph.node.append(helper.make_node("Scan", [given.name], results, body=body, num_scan_inputs=1))
