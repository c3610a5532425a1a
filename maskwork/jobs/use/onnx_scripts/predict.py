"""Runs the model.onnx beside this file, on the pixels that maskwork would give it: `python predict.py FILE...`.
With `--output FOLDER` before the files, a model of masks writes them there.

For ordinary 8-bit images it needs only numpy, Pillow and onnxruntime. Other files, such as deep or many-band images,
DICOM and video, are decoded by maskwork, which must then be installed. A file that it cannot use raises a ValueError.
"""

from __future__ import annotations

import contextlib
import functools
import io
import json
import math
import re
import runpy
import sys
from pathlib import Path
from typing import Any, Callable, Iterator

import numpy as np
import onnxruntime
from PIL import Image

HERE = Path(__file__).resolve().parent
FACTS = json.loads((HERE / "model.json").read_bytes())
TILES = runpy.run_path(str(HERE / "tiles.py")) if FACTS["tile"] or "mask_values" in FACTS else {}
FORMATS = ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "PPM", "GIF", "AVIF"]
BITS, COLOURS, DESCRIPTION, ORIENTATION, SIGNS, DEPTH, NO_DATA = 258, 262, 270, 274, 339, 32997, 42113  # TIFF's tags


def predict(path: str | Path) -> dict[str, Any]:
    """The outputs of `maskwork predict` by their names, and for masks the `mask`; or else an encoder's `features`."""
    summary: dict[str, Any] = {}
    with _refusing(path):
        size, crop = _open(path)
        outputs = _outputs(_inputs(size, crop), summary)
        if "mask_values" in FACTS:
            answer = TILES["mask_of"](size, outputs, FACTS, getattr(crop, "gaps", None))
        else:
            answer = _answer(getattr(np, FACTS["over_tiles"])([output for _, output in outputs], axis=0))
    return {**answer, "unfamiliar": bool(_session("unfamiliar.onnx").run(None, summary)[0])} if summary else answer


def preprocess(path: str | Path) -> np.ndarray:
    """The graph's input for one file: float32 [channels, (frames,) height, width], from 0 to 255.

    For a model that works on tiles, it is the inputs for all of them, with one more axis in front.
    """
    with _refusing(path):
        inputs = [pixels for _, pixels in _inputs(*_open(path))]
    return np.stack(inputs) if FACTS["tile"] else inputs[0]


@contextlib.contextmanager
def _refusing(path: str | Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # decoders raise many kinds, and maskwork's name the file already
        reason = str(error).rstrip(".")
        raise ValueError(f"{reason}." if reason.startswith("Cannot") else f"Cannot use {path}: {reason}.") from error


@functools.lru_cache(maxsize=None)
def _session(name: str) -> onnxruntime.InferenceSession:
    return onnxruntime.InferenceSession(str(HERE / name), providers=["CPUExecutionProvider"])


def _outputs(inputs: Iterator[tuple[Any, np.ndarray]], means: dict[str, Any]) -> Iterator[tuple[Any, np.ndarray]]:
    """Each tile with the graph's first output. `means` gets the mean of its `summary`, if it has one."""
    for count, (tile, pixels) in enumerate(inputs, 1):
        output, *summaries = (one[0] for one in _session("model.onnx").run(None, {"pixels": pixels[None]}))
        for summary in summaries:
            means["summary"] = means.get("summary", 0) + (summary - means.get("summary", 0)) / count
        yield tile, output


def _answer(raw: np.ndarray) -> dict[str, Any]:
    if "target" not in FACTS:
        return {"features": raw.tolist()}
    graph = _session("answer.onnx")
    return {output.name: _named(value) for output, value in zip(graph.get_outputs(), graph.run(None, {"raw": raw}))}


def _named(value: np.ndarray) -> Any:
    """A whole number is one of the model's names, and an array has a flag or a number for each of them."""
    names = FACTS.get("classes") or FACTS["names"]
    if value.ndim == 0:
        return names[value] if value.dtype == np.int64 else value.item()
    return [names[at] for at in np.flatnonzero(value)] if value.dtype == bool else dict(zip(names, value.tolist()))


def _inputs(size: tuple[int, int], crop: Callable) -> Iterator[tuple[Any, np.ndarray]]:
    """Each of the image's tiles with the graph's input. Most models have one input, and no tile."""

    def input_of(tile: Any) -> tuple[Any, np.ndarray]:
        pixels = np.moveaxis(crop(tile.box, tile.size) if tile else _view(size, crop), -1, 0)
        if tile:  # an image that is smaller than a tile is filled up with its mirror image
            missing = [(0, wanted - side) for wanted, side in zip(FACTS["input_size"], tile.size)]
            pixels = np.pad(pixels, [(0, 0), *missing], "symmetric")
        return tile, np.ascontiguousarray(pixels, np.float32)

    return map(input_of, TILES["tiles_of"](size, FACTS, getattr(crop, "tissue", None)) if TILES else [None])


def _view(size: tuple[int, int], crop: Callable) -> np.ndarray:
    """Resizes the image until it covers a size, and takes the centre. A very long image first loses its ends."""
    (tall, wide), (height, width), (h, w) = FACTS["resize_to_cover"], FACTS["input_size"], size
    if FACTS["eval_view"] == "whole":
        return crop((0, 0, h, w), (height, width))
    rows, columns = min(h, 4 * math.ceil(w * tall / wide)), min(w, 4 * math.ceil(h * wide / tall))
    tall, wide = max(tall, wide * rows // columns), max(wide, tall * columns // rows)
    top, left = round((tall - height) / 2), round((wide - width) / 2)
    pixels = crop(((h - rows) // 2, (w - columns) // 2, rows, columns), (tall, wide))
    return pixels[..., top : top + height, left : left + width, :]


def _open(path: str | Path) -> tuple[tuple[int, int], Callable]:
    """The upright size, and a function that resizes a box (top, left, height, width) to [(frames,) *size, channels]."""
    Path(path).stat()  # a missing file is no reason to ask for maskwork
    try:
        rgb = _read_ordinary(path)
    except Exception as reason:
        try:
            from maskwork.datasets import open_for_export
        except ImportError:
            raise ValueError(f"{reason}. Install maskwork to read more than ordinary 8-bit images") from None
        return open_for_export(str(path), FACTS)

    def crop(box: tuple[int, int, int, int], size: tuple[int, int]) -> np.ndarray:
        pixels = _resized(rgb[box[0] :, box[1] :][: box[2], : box[3]], *size)
        if FACTS["channels"] == 1:
            return (pixels * np.array([0.299, 0.587, 0.114], np.float32)).sum(2, keepdims=True).round()
        return pixels

    return (len(rgb), rgb.shape[1]), crop


def _read_ordinary(path: str | Path) -> np.ndarray:
    """Upright RGB, with transparency laid over white. It raises wherever Pillow's reading may not be maskwork's."""
    if FACTS["frames"] or FACTS["bands"] or FACTS["pixel_range"] or FACTS["channels"] not in (1, 3):
        raise ValueError("this model takes video, other bands than colour, or a pixel range")
    if FACTS["level"] or FACTS["glass"] == "skip":
        raise ValueError("this model takes slides")
    Image.init()
    with open(path, "rb") as file, Image.open(path, formats=[name for name in FORMATS if name in Image.OPEN]) as image:
        if not _is_ordinary(image, file.read(4096)):
            raise ValueError("its depth, bands, pages or tags need more than Pillow")
        image.load()  # first, since that turns a TIFF upright and drops its tag
        segments = [part for name, part in getattr(image, "applist", ()) if name == "APP1" and image.mode != "CMYK"]
        xmp = re.search(rb'tiff:Orientation(?:="|>)([1-8])', b"".join(segments))  # Pillow 10 misses that of a JPEG
        turn = int(xmp[1]) if xmp else 1
        with contextlib.suppress(Exception):  # broken metadata does not spoil an image
            turn = image.getexif().get(ORIENTATION, turn)
        white = Image.new("RGBA", image.size, "white") if image.has_transparency_data else None
        rgb = np.asarray((Image.alpha_composite(white, image.convert("RGBA")) if white else image).convert("RGB"))
    rgb = rgb[:: -1 if turn in (3, 4, 6, 7) else 1, :: -1 if turn in (2, 3, 7, 8) else 1]
    return rgb.swapaxes(0, 1) if turn in (5, 6, 7, 8) else rgb


def _is_ordinary(image: Any, head: bytes) -> bool:
    """Pillow cuts 16-bit colour to 8 bits without a word, and drops a TIFF's further bands, pages and tags."""
    if FACTS["channels"] == 1 and (image.format == "TIFF" or image.mode in ("LA", "RGBA")):
        return False  # for a grey model, maskwork may resize these as floats
    if image.format == "TIFF":
        tags, kind = image.tag_v2, (image.mode, image.tag_v2.get(COLOURS), image.tag_v2.get(BITS))
        is_bytes = kind in (("L", 1, (8,)), ("RGB", 2, (8, 8, 8))) and set(tags.get(SIGNS, [1])) == {1}
        is_said = re.search("images=|truncated|^Aperio", str(tags.get(DESCRIPTION)))
        is_stack = image.n_frames > 1 or DEPTH in tags or is_said
        return is_bytes and not (is_stack or NO_DATA in tags or head[128:132] == b"DICM")
    ppm = re.match(rb"P6(?:(?:\s|#[^\n]*\n)+(\d+)){3}\s", head)
    is_cut = (image.format == "PNG" and head[24] == 16) or (ppm and int(ppm[1]) > 255)
    return not (is_cut or image.mode.startswith(("I", "F")))


def _resized(values: np.ndarray, height: int, width: int) -> np.ndarray:
    """Antialiased and bicubic, in torch's arithmetic, from which Pillow's differs by a level or two."""
    if values.shape[:2] == (height, width):
        return values
    for new in (width, height):
        values = np.ascontiguousarray(values.swapaxes(0, 1))
        old, stretch = len(values), max(len(values) / new, 1)
        centres = (np.arange(new)[:, None] + 0.5) * (old / new)
        taps = np.floor(centres - 2 * stretch + 0.5).astype(int) + np.arange(math.ceil(4 * stretch))
        d = np.minimum(abs(taps + 0.5 - centres) / stretch, 2)
        weights = np.where(d < 1, (1.5 * d - 2.5) * d * d + 1, ((2.5 - 0.5 * d) * d - 4) * d + 2)
        weights[(taps < 0) | (taps >= old)] = 0
        weights /= weights.sum(1, keepdims=True)
        unit = 2 ** min(22, math.floor(math.log2(32767.5 / weights.max())))  # the weights have 16 bits
        weights = np.trunc(weights * unit + np.copysign(0.5, weights)) / unit
        sums = np.stack([np.einsum("t,twc->wc", w, values.take(t, 0, mode="clip")) for w, t in zip(weights, taps)])
        values = np.floor(sums + 0.5).clip(0, 255).astype(np.uint8)
    return values


def _save(mask: np.ndarray, path: Path) -> None:
    if path.exists() or mask.dtype == np.int32:
        raise ValueError(f"Cannot write {path}: {'it exists already' if path.exists() else 'PNG has no such values'}.")
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(mask).save(path)


def main(paths: list[str]) -> int:
    """Prints a line of JSON for each file. The status is 1 if any was refused."""
    folder, paths = (Path(paths[1]), paths[2:]) if paths[0] == "--output" and paths[2:] else (None, paths)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    status = 0
    for path in paths:
        try:
            answer = {key: value for key, value in predict(path).items() if key != "probabilities"}
            if (mask := answer.pop("mask", None)) is not None and folder:
                _save(mask, folder / f"{Path(path).stem}.png")
            print(json.dumps({"path": path, **answer}, ensure_ascii=False))
        except ValueError as error:
            print(error, file=sys.stderr)
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]) if sys.argv[1:] else __doc__)
