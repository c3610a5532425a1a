"""ONNX: a whole model from pixels of 0 to 255, for any batch size, checked against onnxruntime as it is written.

Beside it go its facts, and small graphs from its outputs to the named outputs of a prediction.
"""

from __future__ import annotations

import inspect
import warnings
from pathlib import Path
from typing import Any, Callable, Mapping

import torch
from torch import Tensor, nn

from maskwork.core.measure.familiar import Familiar
from maskwork.core.methods.base import Method
from maskwork.core.methods.supervised import Supervised
from maskwork.core.models.forms import matmul_attention, select_by_gather
from maskwork.errors import RunFailed, UserError
from maskwork.files import write_json
from maskwork.lazy import is_installed

FILE, _ANSWER, _UNFAMILIAR = "model.onnx", "answer.onnx", "unfamiliar.onnx"
_OPSET = 17
_TOLERANCE = 1e-3  # as a share of the largest output, or of 1
_FACTS = {"input_size", "bands", "pixel_range", "pixel_depth", "eval_view", "tile", "frames", "frame_stride", "fps"}
_FACTS |= {"level", "glass"}


class _Graph(nn.Module):
    """A function as a module, which holds the weights that it uses."""

    def __init__(self, function: Callable[[Tensor], Any], method: Method | None = None) -> None:
        super().__init__()
        self.forward, self.method = function, method

    def write(self, path: Path, example: Tensor, names: list[str], **options: Any) -> None:
        """`names` are those of the input, and then of the outputs."""
        if "dynamo" in inspect.signature(torch.onnx.export).parameters:
            options["dynamo"] = False  # the tracing exporter is the one that every supported torch has
        options.update(input_names=names[:1], output_names=names[1:], opset_version=_OPSET)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of sizes that become constants, as all but the batch's should
            torch.onnx.export(self.eval(), (example,), str(path), **options)


def require_onnx() -> None:
    if not (is_installed("onnx") and is_installed("onnxruntime")):
        raise UserError("The format onnx needs onnx and onnxruntime. Install them with `pip install 'maskwork[onnx]'`.")


def files_of(model: Path) -> list[Path]:
    """The graph and its weights. Past 2 GB, torch gives each tensor a file beside the graph, named as the tensor is."""
    others = _ANSWER, _UNFAMILIAR
    return [path for path in model.parent.iterdir() if path.name not in others and path.suffix not in (".json", ".py")]


@torch.no_grad()
def write_onnx(
    method: Method,
    folder: Path,
    facts: dict[str, Any],
    named: Callable[[Tensor], Mapping[str, Tensor]] | None = None,
    familiar: Familiar | None = None,
) -> float:
    """`facts` name the `output`, and say what it means. `named` gives a prediction's outputs from one sample's.

    That has a graph of its own, because the outputs of an image's tiles are averaged in between. So has the judgement
    of the `familiar`, for which the model gets a second output.

    Returns the largest difference between onnxruntime's outputs and ours, on batches of other sizes.
    """
    import onnxruntime

    encoder, generator = method.spec.encoder, torch.Generator().manual_seed(0)
    shape = (encoder.channels, *([encoder.frames] if encoder.video else []), *encoder.input_size)
    traced, *others = (255 * torch.rand(count, *shape, generator=generator) for count in (2, 1, 3))

    def outputs(pixels: Tensor) -> tuple[Tensor, ...]:
        if not (familiar and isinstance(method, Supervised)):
            return (method({"pixels": pixels}),)
        return method.predict_with_summary({"pixels": pixels})

    model, names = _Graph(outputs, method), ["pixels", facts["output"], *["summary"] * bool(familiar)]
    wanted = list(map(torch.cat, zip(*map(model, others))))
    method.use_forms(select_by_gather, matmul_attention)
    folder.mkdir()
    model.write(folder / FILE, traced, names, dynamic_axes={name: {0: "batch"} for name in names})
    if named:
        answer = _Graph(lambda raw: tuple(named(raw).values()))
        answer.write(folder / _ANSWER, wanted[0][0], ["raw", *named(wanted[0][0])])
    if familiar:
        judge = _Graph(lambda summary: familiar.is_unfamiliar(summary[None])[0])
        judge.write(folder / _UNFAMILIAR, wanted[1][0], ["summary", "unfamiliar"])
    session = onnxruntime.InferenceSession(str(folder / FILE), providers=["CPUExecutionProvider"])
    found = zip(*(map(torch.from_numpy, session.run(None, {"pixels": pixels.numpy()})) for pixels in others))
    differences = [float((torch.cat(theirs) - ours).abs().max()) for theirs, ours in zip(found, wanted)]
    for gap, ours in zip(differences, wanted):
        if not gap <= _TOLERANCE * max(1.0, float(ours.abs().max())):
            raise RunFailed(f"onnxruntime's outputs differ from the model's by {gap:.2g}, so nothing was written.")
    sizes = {"resize_to_cover": encoder.resized_size, "channels": encoder.channels}
    write_json(folder / "model.json", {**facts, **sizes, **encoder.model_dump(include=_FACTS)})
    return differences[0]
