"""Runs the model.onnx beside this file, on the pixels that maskwork would give it: `python predict.py FILE...`.
With `--output FOLDER` before the files, a model of masks writes them there.

It needs numpy, Pillow and onnxruntime. TIFF needs tifffile and imagecodecs, 16-bit colour PNG imagecodecs, DICOM
pydicom, and video av. A file that it cannot read as maskwork does raises a ValueError that says why.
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
from typing import Any, Callable, Iterator, NamedTuple

import numpy as np
import onnxruntime
from PIL import Image

HERE = Path(__file__).resolve().parent
FACTS = json.loads((HERE / "model.json").read_bytes())
CHANNELS, BANDS, RANGES, DEPTH = (FACTS[key] for key in ("channels", "bands", "pixel_range", "pixel_depth"))
IS_RGB = CHANNELS == 3 and not BANDS and not RANGES
BY_PILLOW = IS_RGB and DEPTH == "high_byte"  # such a model was trained on Pillow's reading, wherever it has one
VIDEO = runpy.run_path(str(HERE / "video.py")) if "frames" in FACTS else {}
TILES = runpy.run_path(str(HERE / "tiles.py")) if FACTS["tile"] or "mask_values" in FACTS else {}
FORMATS = ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "PPM", "GIF", "AVIF"]
ORIENTATION, NO_DATA = 274, 42113  # tags of EXIF and TIFF
PILLOWS_COMPRESSIONS = (1, 2, 3, 4, 5, 6, 7, 8, 32771, 32773, 32809, 32946, 34925)  # of TIFF


class Picture(NamedTuple):
    values: np.ndarray  # upright, [height, width, bands]
    alpha: bool = False  # whether the last band is one
    missing: float | None = None  # the value that stands for no data
    plain: bool = False  # whether it is ordinary 8-bit RGB, which is resized before anything else


def predict(path: str | Path) -> dict[str, Any]:
    """The `class` or `labels`, with their `probability` and all `probabilities`; a `mask` with its `areas`; or else
    `values` or `features`.
    """
    if not TILES:
        return _answer(_run(preprocess(path)))
    with _refusing(path):
        picture = _in_range(_read(Path(path)))
    size = picture.values.shape[:2]
    outputs = ((tile, _run(_of_tile(picture, tile))) for tile in TILES["tiles_of"](size, FACTS))
    if "mask_values" not in FACTS:
        return _answer(np.mean([output for _, output in outputs], axis=0))
    classes, values = TILES["classes_of"](size, outputs, len(FACTS["classes"])), np.array(FACTS["mask_values"])
    kind = np.int32 if values.min() < 0 or values.max() > 65535 else np.uint16 if values.max() > 255 else np.uint8
    areas = np.bincount(classes.ravel(), minlength=len(values)).tolist()
    return {"mask": values.astype(kind)[classes], "areas": dict(zip(FACTS["classes"], areas))}


def preprocess(path: str | Path) -> np.ndarray:
    """The graph's input for one file: float32 [channels, (frames,) height, width], from 0 to 255.

    For a model that works on tiles, it is the inputs for all of them, with one more axis in front.
    """
    with _refusing(path):
        if VIDEO:
            frames = VIDEO["middle_clip"](Path(path), FACTS, _read, functools.partial(Picture, plain=True))
            return _as_input(np.stack([_pixels(_in_range(frame), _view) for frame in frames]))
        picture = _in_range(_read(Path(path)))
        if FACTS["tile"]:
            return np.stack([_of_tile(picture, tile) for tile in TILES["tiles_of"](picture.values.shape[:2], FACTS)])
        return _as_input(_pixels(picture, _view))


@contextlib.contextmanager
def _refusing(path: str | Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # decoders raise many kinds
        raise ValueError(f"Cannot use {path}: {str(error).rstrip('.')}.") from error


def _as_input(pixels: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(np.moveaxis(pixels, -1, 0), np.float32)


def _of_tile(picture: Picture, tile: Any) -> np.ndarray:
    """An image that is smaller than a tile is filled up with its mirror image."""
    part = picture._replace(values=picture.values[tile.rows, tile.columns])
    pixels = _pixels(part, lambda values: values if values.shape[:2] == tile.size else _resized(values, *tile.size))
    missing = [(0, wanted - side) for wanted, side in zip(FACTS["input_size"], tile.size)]
    return _as_input(np.pad(pixels, [*missing, (0, 0)], "symmetric"))


def _run(pixels: np.ndarray) -> np.ndarray:
    return _session().run(None, {"pixels": pixels[None]})[0][0]


@functools.lru_cache(maxsize=None)
def _session() -> onnxruntime.InferenceSession:
    return onnxruntime.InferenceSession(str(HERE / "model.onnx"), providers=["CPUExecutionProvider"])


def _answer(output: np.ndarray) -> dict[str, Any]:
    if FACTS["output"] == "features":
        return {"features": output.tolist()}
    if FACTS["output"] == "values":
        return {"values": dict(zip(FACTS["names"], output.tolist()))}
    classes, logits = FACTS["classes"], output.astype(float)
    if FACTS["multi_label"]:  # the probability is that every decision is right
        odds, labels = np.exp(-np.logaddexp(0, -logits)), [name for name, x in zip(classes, logits) if x > 0]
        answer = {"labels": labels, "probability": float(np.maximum(odds, 1 - odds).prod())}
    else:
        odds = np.exp(logits - np.logaddexp.reduce(logits))
        answer = {"class": classes[odds.argmax()], "probability": float(odds.max())}
    return {**answer, "probabilities": dict(zip(classes, odds.tolist()))}


def _view(values: np.ndarray) -> np.ndarray:
    """Resizes until the picture covers a size, and takes the centre. A very long picture first loses its ends."""
    if FACTS["eval_view"] == "whole":
        return _resized(values, *FACTS["input_size"])
    (tall, wide), (height, width), (h, w) = FACTS["resize_to_cover"], FACTS["input_size"], values.shape[:2]
    rows, columns = min(h, 4 * math.ceil(w * tall / wide)), min(w, 4 * math.ceil(h * wide / tall))
    values = values[(h - rows) // 2 :, (w - columns) // 2 :][:rows, :columns]
    values = _resized(values, max(tall, wide * rows // columns), max(wide, tall * columns // rows))
    top, left = round((values.shape[0] - height) / 2), round((values.shape[1] - width) / 2)
    return values[top : top + height, left : left + width]


def _resized(values: np.ndarray, height: int, width: int) -> np.ndarray:
    """Antialiased and bicubic. Bytes get torch's arithmetic, from which Pillow's differs by a level or two."""
    for new in (width, height):
        values = np.ascontiguousarray(values.swapaxes(0, 1))
        old, stretch = len(values), max(len(values) / new, 1)
        centres = (np.arange(new)[:, None] + 0.5) * (old / new)
        taps = np.floor(centres - 2 * stretch + 0.5).astype(int) + np.arange(math.ceil(4 * stretch))
        d = np.minimum(abs(taps + 0.5 - centres) / stretch, 2)
        weights = np.where(d < 1, (1.5 * d - 2.5) * d * d + 1, ((2.5 - 0.5 * d) * d - 4) * d + 2)
        weights[(taps < 0) | (taps >= old)] = 0
        weights /= weights.sum(1, keepdims=True)
        if is_bytes := values.dtype == np.uint8:  # the weights have 16 bits, and each pass is rounded
            unit = 2 ** min(22, math.floor(math.log2(32767.5 / weights.max())))
            weights = np.trunc(weights * unit + np.copysign(0.5, weights)) / unit
        sums = np.stack([np.einsum("t,twc->wc", w, values.take(t, 0, mode="clip")) for w, t in zip(weights, taps)])
        values = np.floor(sums + 0.5).clip(0, 255).astype(np.uint8) if is_bytes else sums
    return values


def _band_count(picture: Picture) -> int:
    bands = picture.values.shape[2]
    return bands - (picture.alpha and not BANDS and bands != CHANNELS)  # or else the alpha is data


def _in_range(picture: Picture) -> Picture:
    """The part of the model's pixel profile that depends on the whole file."""
    values, missing, count = picture.values, picture.missing, _band_count(picture)
    if max(BANDS) >= count if BANDS else count != CHANNELS and {count, CHANNELS} != {1, 3}:
        raise ValueError(f"it has {count} band(s), and the model takes {BANDS or CHANNELS}")
    if values.dtype == np.uint8 or not (RANGES and DEPTH in ("deep", "any")):  # no range is for deep values
        is_scaled = values.dtype != np.uint8 and DEPTH == "8_bit"
        values, missing = _by_own_range(values, count, missing) if is_scaled else _by_type(picture), None
    return picture._replace(values=values, missing=missing)


def _pixels(picture: Picture, view: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """[height, width, channels], through the rest of the profile."""
    (values, _, missing, plain), count = picture, _band_count(picture)
    ranges = RANGES if values.dtype != np.uint8 or DEPTH != "deep" else None
    if IS_RGB and not plain:
        values, plain = _rgb(Image.fromarray(values[:, :, 0] if values.shape[2] == 1 else values)), True
    colours = view(values) if plain else values[:, :, :count]
    levels = _floats(colours[:, :, BANDS or slice(None)], missing if ranges else None)
    if levels.shape[2] == 3 and CHANNELS == 1:
        levels = (levels * np.array([0.299, 0.587, 0.114], np.float32)).sum(2, keepdims=True)
    levels = _on_scale(levels, ranges) if ranges else levels
    if not plain:
        cover = _cover(values[:, :, count:]) if count < values.shape[2] else 1
        levels = view(levels * cover + 255 * (1 - cover))
    levels = levels.clip(0, 255).astype(np.float16) if RANGES else levels.clip(0, 255).round()
    return np.broadcast_to(levels, (*levels.shape[:2], CHANNELS))


def _floats(values: np.ndarray, missing: float | None) -> np.ndarray:
    """With NaN for no data."""
    with np.errstate(over="ignore"):
        floats = values.astype(np.float32)
        floats[(abs(floats) > 1e30) | (floats == np.float32(np.nan if missing is None else missing))] = np.nan
    return floats


def _on_scale(floats: np.ndarray, ranges: list[list[float]]) -> np.ndarray:
    low, high = np.array(ranges).T
    return np.nan_to_num((floats - low.astype(np.float32)) * (255 / (high - low)).astype(np.float32)).clip(0, 255)


def _cover(alpha: np.ndarray) -> np.ndarray:
    opaque = 1 if alpha.dtype.kind == "f" else np.iinfo(alpha.dtype).max
    return np.nan_to_num(alpha.astype(np.float32) / np.float32(opaque)).clip(0, 1)


def _by_own_range(values: np.ndarray, count: int, missing: float | None) -> np.ndarray:
    """As bytes: from 0 to the first usual top that holds the values to within 5%, or else from lowest to highest."""
    floats = _floats(values, missing)
    known = floats[:, :, BANDS or slice(count)]
    known = known[np.isfinite(known) & ~np.isin(known, (-9999, -32767, -32768, -99999))]
    low, high = (float(known.min()), float(known.max())) if known.size else (0.0, 0.0)
    tops = [1] * (values.dtype.kind == "f") + [255, 1023, 4095, 16383, 65535]
    top = next((top for top in tops if high <= 1.05 * top), 0)
    low, high = (0, top) if top and low >= -0.05 * top else (low, high if high > low else low + abs(low))
    levels = _on_scale(floats, [[low, high]])
    if count < values.shape[2]:
        levels[:, :, count:] = 255 * _cover(values[:, :, count:])
    return levels.round().astype(np.uint8)


def _by_type(picture: Picture) -> np.ndarray:
    """As bytes: the high byte of 16 bits, and floats from 0 to 1, or to 255 if any is above 1. No data is black."""
    values = picture.values
    if picture.missing is not None:
        values = values.copy()
        colours = values[:, :, : values.shape[2] - picture.alpha]
        gone = colours == picture.missing
        colours[gone.all(2) if gone.shape[2] == 3 and values.dtype == np.uint8 else gone] = 0
    if values.dtype.kind != "f":
        return values if values.dtype == np.uint8 else (values.astype(np.int64).clip(0, 65535) >> 8).astype(np.uint8)
    values = np.nan_to_num(values)
    return np.round(values.clip(0, 255) * (255 if values.max() <= 1 else 1)).astype(np.uint8)


def _rgb(image: Image.Image) -> np.ndarray:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image.convert("RGB"))


def _upright(values: np.ndarray, orientation: int) -> np.ndarray:
    values = values[:: -1 if orientation in (3, 4, 6, 7) else 1, :: -1 if orientation in (2, 3, 7, 8) else 1]
    return values.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else values


def _read(path: Path) -> Picture:
    """The content decides, never the suffix."""
    data = path.read_bytes()
    if data[128:132] == b"DICM":
        return _read_dicom(data)
    if data.startswith(b"\x93NUMPY"):
        return _read_npy(data)
    return _read_tiff(data) if data[:4] in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+") else _read_image(data)


def _read_image(data: bytes) -> Picture:
    Image.init()
    try:
        image = Image.open(io.BytesIO(data), formats=[name for name in FORMATS if name in Image.OPEN])
    except Image.UnidentifiedImageError:
        raise ValueError("it is damaged, or is not an image in a known format") from None
    image.load()  # first, since that turns a TIFF upright and drops its tag
    segments = [part for name, part in getattr(image, "applist", ()) if name == "APP1" and image.mode != "CMYK"]
    xmp = re.search(rb'tiff:Orientation(?:="|>)([1-8])', b"".join(segments))  # Pillow 10 misses that of a JPEG
    orientation = int(xmp[1]) if xmp else 1
    with contextlib.suppress(Exception):  # broken metadata does not spoil a picture
        orientation = image.getexif().get(ORIENTATION, orientation)
    if not BY_PILLOW and (ppm := re.match(rb"P6(?:(?:\s|#[^\n]*\n)+(\d+)){3}\s", data)) and int(ppm[1]) > 255:
        raise ValueError("this script does not read colour PPM of more than 8 bits; save it as PNG or TIFF")
    if not BY_PILLOW and image.format == "PNG" and data[24] == 16 and data[25]:  # Pillow would cut it to 8 bits
        import imagecodecs

        values = _upright(imagecodecs.png_decode(data), orientation if b"eXIf" in data else 1)
        return Picture(values, alpha=values.shape[2] in (2, 4))
    if image.mode in ("LA", "RGBA"):
        return Picture(_upright(np.asarray(image), orientation), alpha=True)
    if image.mode.startswith(("I", "F")):
        values, clear = _upright(np.asarray(image)[:, :, None], orientation), image.info.get("transparency")
        return Picture(np.where(values == clear, 65535, values)) if BY_PILLOW else Picture(values, missing=clear)
    return Picture(_upright(_rgb(image), orientation), plain=True)


def _band_axis(first: int, middle: int, last: int) -> int:
    """The end that differs from a square picture, or else the shorter end."""
    by_square = (first == middle) != (middle == last) and min(first, last) > 4
    return 0 if (middle == last if by_square else first < last) else 2


def _read_npy(data: bytes) -> Picture:
    values = np.load(io.BytesIO(data), allow_pickle=False)
    while values.ndim > 3 and len(values) == 1:
        values = values[0]
    if values.dtype.kind not in "buif" or values.ndim not in (2, 3) or not values.size:
        raise ValueError(f"an image is real numbers on two or three axes, and this is {values.dtype} {values.shape}")
    values = values[:, :, None] if values.ndim == 2 else np.moveaxis(values, _band_axis(*values.shape), 2)
    return Picture(values * np.uint8(255) if values.dtype == bool else values)


def _read_tiff(data: bytes) -> Picture:
    """Pages are bands where the file says so. Otherwise the first is used."""
    import tifffile

    with tifffile.TiffFile(io.BytesIO(data)) as file:
        page: Any = file.pages[0]
        kind, bits, bands, missing = int(page.photometric), page.bitspersample, page.samplesperpixel, None
        if BY_PILLOW and bands <= 6:
            with contextlib.suppress(Exception):
                return _read_image(data)
        with contextlib.suppress(TypeError, ValueError):
            value = float(page.tags.valueof(NO_DATA))
            missing = value if (0 <= value < 2**bits if page.dtype.kind in "bu" else math.isfinite(value)) else None
        series = file.series[0] if file.pages.is_multipage or page.is_imagej or page.is_shaped else page
        axes = series.axes if series.size > page.size and kind <= 3 else ""
        if (file.imagej_metadata or {}).get("channels", 1) > bands and "C" not in axes:
            raise ValueError("it lacks some of the channels that ImageJ wrote")
        is_stack = ("C" in axes and "S" not in axes) or (axes == "QYX" and kind != 3)
        suits_pillow = page.compression in PILLOWS_COMPRESSIONS and data[:4] != b"MM\0+"
        alpha = tuple(page.extrasamples[-1:]) in ((1,), (2,))
        if suits_pillow and not is_stack and missing is None and page.imagedepth == 1 and bits in (1, 2, 4, 8):
            is_plain = bands == 1 if bits < 8 else bands == (3 if kind == 2 else 1) and page.dtype == "u1" and not axes
            is_odd = (kind == 5 and alpha) or (kind == 6 and page.compression == 1)  # Pillow misreads these
            if (kind > 2 and not is_odd) or (kind <= 2 and is_plain):  # above 2 are palettes, CMYK and the like
                return _read_image(data)
        if not (kind in (1, 2) or (kind == 3 and is_stack)) or bits not in range(8, 65) or page.dtype.kind not in "uif":
            details = f"photometric {getattr(page.photometric, 'name', kind)}, {bits} bits, {page.dtype}"
            raise ValueError(f"this script does not read such TIFF ({details}); save it as grey or RGB")
        if is_stack:
            values = np.moveaxis(series.asarray(), axes.index("C") if "C" in axes else _band_axis(*series.shape), -1)
            values = values[(0,) * (values.ndim - 3)]
        else:
            values = page.asarray().reshape(page.shaped)[:, 0]  # planes, rows, columns, interleaved bands
            values = np.moveaxis(values[..., 0], 0, 2) if len(values) > 1 else values[0]
        return Picture(_upright(values, page.tags.valueof(ORIENTATION, 1)), alpha and bands in (2, 4), missing)


def _read_dicom(data: bytes) -> Picture:
    """The first frame, in its modality's units, with bright meaning high."""
    import pydicom

    file = pydicom.dcmread(io.BytesIO(data))
    kind, is_new = file.get("PhotometricInterpretation"), hasattr(pydicom, "pixels")
    if kind in (None, "PALETTE COLOR") or (kind.startswith("YBR_FULL") and not is_new):
        raise ValueError(f"this script does not read DICOM whose PhotometricInterpretation is {kind}")
    if file.get("ModalityLUTSequence"):
        raise ValueError("this script does not read DICOM that has a ModalityLUTSequence")
    syntax = file.file_meta.TransferSyntaxUID
    is_jpeg_2000 = syntax.endswith((".4.90", ".4.91")) and (file.BitsStored <= 8 or file.SamplesPerPixel == 1)
    if syntax.is_compressed and not (is_jpeg_2000 or syntax.endswith((".4.50", ".2.5"))):  # baseline JPEG, and RLE
        raise ValueError(f"this script does not read DICOM in {syntax.name}; decompress it first")
    stored = pydicom.pixels.pixel_array(file, index=0) if is_new else file.pixel_array
    values = stored = stored[0] if not is_new and int(file.get("NumberOfFrames") or 1) > 1 else stored
    if file.SamplesPerPixel > 1:
        return Picture(stored)
    if kind == "MONOCHROME1":
        values = (2**file.BitsStored - 1 if stored.dtype.kind == "u" else -1) - stored
    groups = [item for of in ("PerFrame", "Shared") for item in file.get(f"{of}FunctionalGroupsSequence", [])[:1]]
    scaling = next((item for group in groups for item in group.get("PixelValueTransformationSequence", [])), file)
    slope, intercept = float(scaling.get("RescaleSlope") or 1), float(scaling.get("RescaleIntercept") or 0)
    if (slope, intercept) != (1, 0):
        values = values.astype(np.float32) * slope + intercept
    if isinstance(padding := file.get("PixelPaddingValue"), int) and values.dtype != np.uint8:
        ends = np.array([padding, file.get("PixelPaddingRangeLimit", padding)]).astype(stored.dtype)
        values = np.where((ends.min() <= stored) & (stored <= ends.max()), np.float32(np.nan), values)
    return Picture(values[:, :, None])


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
