"""ONNX: a whole model from pixels of 0 to 255, for any batch size, checked against onnxruntime as it is written.

Beside it go its facts, and a script that makes those pixels from a file.
"""

from __future__ import annotations

import inspect
import shutil
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from maskwork.core.methods.base import Method
from maskwork.core.models.forms import matmul_attention, select_by_gather
from maskwork.errors import RunFailed, UserError
from maskwork.files import write_json
from maskwork.lazy import is_installed

FILE = "model.onnx"
_SCRIPTS = Path(__file__).with_name("onnx_scripts")
_OPSET = 17
_TOLERANCE = 1e-3  # as a share of the largest output, or of 1


class _FromPixels(nn.Module):
    def __init__(self, method: Method) -> None:
        super().__init__()
        self.method = method

    def forward(self, pixels: Tensor) -> Tensor:
        return self.method({"pixels": pixels})


def require_onnx() -> None:
    if not (is_installed("onnx") and is_installed("onnxruntime")):
        raise UserError("The format onnx needs onnx and onnxruntime. Install them with `pip install 'maskwork[onnx]'`.")


@torch.no_grad()
def write_onnx(method: Method, folder: Path, facts: dict[str, Any]) -> float:
    """`facts` name the `output`, and say what it means.

    Returns the largest difference between onnxruntime's outputs and ours, on batches of other sizes.
    """
    import onnxruntime

    encoder, generator = method.spec.encoder, torch.Generator().manual_seed(0)
    shape = (encoder.channels, *([encoder.frames] if encoder.video else []), *encoder.input_size)
    traced, *others = (255 * torch.rand(count, *shape, generator=generator) for count in (2, 1, 3))
    model, output = _FromPixels(method).eval(), facts["output"]
    wanted = [model(pixels) for pixels in others]
    method.use_forms(select_by_gather, matmul_attention)
    # The tracing exporter is the one that every supported torch has.
    options: dict[str, Any] = {"dynamo": False} if "dynamo" in inspect.signature(torch.onnx.export).parameters else {}
    folder.mkdir()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of sizes that become constants, as all but the batch's should
        axes = {name: {0: "batch"} for name in ("pixels", output)}
        torch.onnx.export(
            model,
            (traced,),
            str(folder / FILE),
            input_names=["pixels"],
            output_names=[output],
            dynamic_axes=axes,
            opset_version=_OPSET,
            **options,
        )
    session = onnxruntime.InferenceSession(str(folder / FILE), providers=["CPUExecutionProvider"])
    found = torch.cat([torch.from_numpy(session.run(None, {"pixels": pixels.numpy()})[0]) for pixels in others])
    difference = float((found - torch.cat(wanted)).abs().max())
    if not difference <= _TOLERANCE * max(1.0, float(found.abs().max())):
        raise RunFailed(f"onnxruntime's outputs differ from the model's by {difference:.2g}, so nothing was written.")
    write_json(
        folder / "model.json",
        {
            **facts,
            "resize_to_cover": encoder.resized_size,
            "channels": encoder.channels,
            **encoder.model_dump(include={"input_size", "bands", "pixel_range", "pixel_depth", "eval_view", "tile"}),
            **(encoder.model_dump(include={"frames", "frame_stride", "fps"}) if encoder.video else {}),
        },
    )
    for script in ("predict.py", *["video.py"] * encoder.video, *["tiles.py"] * bool(encoder.tile or method.is_dense)):
        shutil.copyfile(_SCRIPTS / script, folder / script)
    return difference
