"""The script in an ONNX export: it gives maskwork's pixels and answers, or refuses the file."""

import importlib.util
import json
import os
import subprocess
import sys
from fractions import Fraction

import av
import imagecodecs
import numpy as np
import pytest
import torch
from PIL import Image

import maskwork
from maskwork.core.weights.model_file import write_model_file
from maskwork.datasets.decode import native
from maskwork.datasets.decode.base import BadFile
from maskwork.datasets.decode.images import open_picture
from maskwork.datasets.decode.profiles import through
from maskwork.datasets.decode.video.files import FrameFiles, VideoFile
from maskwork.datasets.transforms.clips import Clips
from maskwork.datasets.transforms.views import EvaluationViews
from maskwork.geometry import Shape
from tests.core.interchange.small import VIDEO, small_weights
from tests.datasets.sample_files import dicom, encode, noise, npy, scene, tiff


def channels(count, **changes):
    return {"mean": (0.5,) * count, "std": (0.25,) * count, **changes}


PROFILES = {
    "colour": {"input_size": (12, 20)},
    "whole": {"input_size": (12, 20), "eval_view": "whole"},
    "grey": channels(1),
    "range of 8 bits": {"pixel_range": ((10, 200), (0, 255), (50, 100))},
    "deep, bands": channels(2, pixel_depth="deep", pixel_range=((0, 4000), (200, 2000)), bands=(3, 1)),
}
WITHOUT_MASKWORK = """
import runpy, sys
sys.modules.update(dict.fromkeys(["maskwork", "torch", "tifffile", "imagecodecs", "pydicom", "av"]))
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def exported(folder, method="encoder", several=False, **changes):
    """The model's encoder and file, and the script as a module."""
    weights = small_weights(method, **{"depth": 1, **changes})
    if several:
        weights = weights._replace(spec=weights.spec.replace(target="labels"))
        weights.tensors["head.bias"] = torch.tensor([2.0, -3.0, 2.0])
    write_model_file(folder / "ours.safetensors", weights)
    maskwork.export(folder / "ours.safetensors", "onnx", folder / "portable")
    spec = importlib.util.spec_from_file_location("predict", folder / "portable/predict.py")
    script = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    return weights.spec.encoder, folder / "ours.safetensors", script


def pixels_of(encoder, item):
    shape, clips = Shape(*encoder.input_size, encoder.frames, 1), Clips(encoder.frame_stride, encoder.fps)
    seen, views = through(encoder.profile, item, "item"), EvaluationViews(shape, clips, encoder.eval_view == "whole")
    return np.moveaxis(views.choose(seen).of(seen), -1, 0).astype(np.float32)


def assert_same(found, wanted, encoder, name):
    """Floats may round to the next level, or the next float16. Without the kernels, torch 2.0 resizes otherwise."""
    assert found.dtype == np.float32 and found.shape == wanted.shape, name
    difference = abs(found - wanted)
    if native.resize or torch.__version__ >= "2.1":
        assert difference.max() <= (0.125 if encoder.pixel_range else 1) and difference.mean() < 0.02, name
    else:
        assert difference.max() <= 11 and difference.mean() < 0.2, name  # two levels, stretched by a range


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def no_data(value):
    return [(42113, "s", 0, str(value), True)]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    picture, rgb = scene(37, 53), np.asarray(scene(37, 53))
    rgba = np.dstack([rgb, np.asarray(scene(37, 53, seed=1))[:, :, 0]])
    deep, deep_rgba = np.uint16(rgb) * 15, np.uint16(rgba) * 257
    grey, stack = deep[:, :, 0], np.moveaxis(np.dstack([deep, deep[::-1]]), 2, 0)
    holed, gaps, white = grey.copy(), deep / np.float32(4000), rgb.copy()
    holed[10:20, 20:30], white[10:20, 20:30], white[20:25, 20:30, 0] = 65535, 255, 255
    gaps[10:15], gaps[15:18], gaps[18:20], gaps[20:22] = np.nan, 1e35, -9999, np.inf
    cut_out = np.zeros((73, 73, 4), np.uint8)
    cut_out[28:45, 28:45] = 128, 128, 128, 255
    xmp, jpeg = b'http://ns.adobe.com/xap/1.0/\0<x tiff:Orientation="8"/>', encode(picture)
    contents = {
        "cut_out.png": encode(Image.fromarray(cut_out), "PNG"),
        "turned.jpg": encode(picture, exif=turned(6)),
        "dim.tif": tiff(np.uint16(np.mgrid[:64, :80][1] * 50)),
        **{f"turned{n}.png": encode(picture, "PNG", exif=turned(n)) for n in range(2, 9)},
        "xmp.jpg": jpeg[:2] + b"\xff\xe1" + (len(xmp) + 2).to_bytes(2, "big") + xmp + jpeg[2:],
        "turned.tif": encode(picture, "TIFF", exif=turned(8)),
        "turned_deep.tif": tiff(grey, extratags=[(274, "H", 1, 5, True)]),
        **{f"{h}x{w}.png": encode(noise(h, w), "PNG") for h, w in ((1, 1), (18, 21), (18, 19), (400, 9), (150, 131))},
        "grey.jpg": encode(picture.convert("L")),
        "cmyk.jpg": encode(picture.convert("CMYK")),
        "cmyk.tif": encode(picture.convert("CMYK"), "TIFF"),
        "palette.gif": encode(picture.quantize(8), "GIF", transparency=2),
        "palette.tif": encode(picture.quantize(8), "TIFF"),
        "one_bit.tif": encode(picture.convert("1"), "TIFF"),
        "alpha.webp": encode(Image.fromarray(rgba), "WEBP"),
        "grey_alpha.png": encode(Image.fromarray(rgba[:, :, 2:]), "PNG"),
        "deep_grey.png": encode(Image.fromarray(holed), "PNG", transparency=int(grey[25, 25])),
        "deep_colour.png": imagecodecs.png_encode(deep),
        "deep_alpha.png": imagecodecs.png_encode(deep_rgba),
        "deep_alpha.tif": tiff(deep_rgba, photometric="rgb", extrasamples=["unassalpha"]),
        "infrared.tif": tiff(deep_rgba, photometric="rgb", extrasamples=["unspecified"]),
        "planar.tif": tiff(stack[:3], photometric="rgb", planarconfig="separate", compression="lzw", byteorder=">"),
        "plain.tif": tiff(rgb, compression="lzw"),
        "plain_grey.tif": tiff(rgb[:, :, 0]),
        "infrared_8.tif": tiff(rgba, photometric="rgb", extrasamples=["unspecified"]),
        "signed.tif": tiff(rgb[:, :, 0].astype(np.int8)),
        "ycbcr.tif": tiff(rgb, photometric="ycbcr", subsampling=(1, 1)),
        "one_entry_8.tif": tiff(np.moveaxis(rgb, 2, 0), imagej=True, truncate=True, metadata={"axes": "CYX"}),
        "plain.ppm": encode(picture, "PPM"),
        "deep.ppm": b"P6 53 37 4095\n" + deep.astype(">u2").tobytes(),
        "zstd.tif": tiff(rgb, compression="zstd"),
        "big_endian.tif": tiff(rgb, bigtiff=True, byteorder=">"),
        "pages.tif": tiff(stack, photometric="minisblack"),
        "imagej.tif": tiff(stack.reshape(2, 3, 37, 53), imagej=True, metadata={"axes": "ZCYX"}),
        "one_entry.tif": tiff(stack[:4], imagej=True, truncate=True, metadata={"axes": "CYX"}),
        "slices.tif": tiff(np.uint8(stack // 15), imagej=True, metadata={"axes": "ZYX"}),
        "no_data.tif": tiff(holed, extratags=no_data(65535)),
        "no_data_8.tif": tiff(white, extratags=no_data(255)),
        "gaps.npy": npy(gaps),
        "signed.npy": npy(grey.astype(np.int16) - 2000),
        "bands_first.npy": npy(stack[None]),
        "square.npy": npy(np.tile(deep[:8, :8], 4)),
        "bytes.npy": npy(rgb),
        "flags.npy": npy(grey > 2000),
        "ct.dcm": dicom(grey, padding=int(grey[18, 26]), RescaleSlope=2, RescaleIntercept=-1000),
        "inverted.dcm": dicom(stack[:2], PhotometricInterpretation="MONOCHROME1"),
    }
    folder = tmp_path_factory.mktemp("files")
    for name, content in contents.items():
        (folder / name).write_bytes(content)
    return folder


@pytest.mark.parametrize("profile", PROFILES)
def test_an_image_has_maskworks_pixels_or_both_refuse_its_bands(profile, files, tmp_path):
    encoder, _, script = exported(tmp_path, **PROFILES[profile])
    compared = 0
    for path in sorted(files.iterdir()):
        picture = open_picture(str(path))
        try:
            wanted = pixels_of(encoder, picture)
        except BadFile:
            with pytest.raises(ValueError, match=f"{path.name}: it has . band|{path.name}: it has .. band"):
                script.preprocess(path)
        else:
            assert_same(script.preprocess(path), wanted, encoder, path.name)
            compared += 1
    assert compared >= 5


def test_a_damaged_file_is_refused_with_its_cause(tmp_path):
    script = exported(tmp_path)[2]
    causes = {npy(np.zeros(5)): "two or three axes", encode(noise(64, 64))[:-900]: "truncated", b"text": "known format"}
    for content, cause in causes.items():
        (tmp_path / "odd").write_bytes(content)
        with pytest.raises(ValueError, match=f"^Cannot read [^:]*odd: .*{cause}"):
            script.preprocess(tmp_path / "odd")


def write_video(path, ticks=range(70)):
    """A drifting texture, so that no two frames are alike."""
    texture = np.asarray(scene(32, 480))
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=25, options={"g": "12"})
        stream.height, stream.width, stream.pix_fmt = 32, 48, "yuv420p"
        for number, tick in enumerate(ticks):
            frame = av.VideoFrame.from_ndarray(texture[:, 4 * number : 4 * number + 48].copy(), "rgb24")
            frame.pts, frame.time_base = tick, Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("videos")
    write_video(folder / "a.mp4")
    write_video(folder / "short.mp4", range(9))
    write_video(folder / "slowing.mp4", [*range(40), *range(40, 160, 3)])
    return folder


@pytest.mark.parametrize("changes", [{"frame_stride": 3}, channels(1, fps=6)], ids=["stride", "fps"])
def test_a_video_has_maskworks_middle_clip(changes, videos, tmp_path):
    encoder, _, script = exported(tmp_path, **VIDEO, **changes)
    for path in sorted(videos.iterdir()):
        assert_same(script.preprocess(path), pixels_of(encoder, VideoFile(str(path))), encoder, path.name)
    frames = [tmp_path / f"frame{number}.png" for number in range(31)]
    for seed, path in enumerate([*frames, tmp_path / ".hidden.png"]):
        Image.fromarray(np.asarray(scene(20, 27, seed), np.uint16)[:, :, 0] * 15).save(path)
    np.save(tmp_path / "mask.npy", np.zeros((20, 27)))
    assert_same(script.preprocess(tmp_path), pixels_of(encoder, FrameFiles(list(map(str, frames)))), encoder, "folder")
    scene(20, 28).save(frames[0])
    with pytest.raises(ValueError, match="Give all frames one size"):
        script.preprocess(tmp_path)


def test_without_maskwork_and_torch_it_prints_the_answers_of_predict(files, tmp_path):
    _, model, script = exported(tmp_path, "classifier")
    paths = [str(files / name) for name in ("cut_out.png", "turned.jpg", "plain.tif")]
    words = [sys.executable, "-c", WITHOUT_MASKWORK, script.__file__, "absent.jpg", *paths, files / "dim.tif"]
    done = subprocess.run(words, capture_output=True, encoding="utf-8", env={**os.environ, "PYTHONUTF8": "1"})
    absent, deep = (line for line in done.stderr.splitlines() if line.startswith("Cannot use"))
    assert done.returncode == 1 and "absent.jpg" in absent and "maskwork" not in absent
    assert "dim.tif: its depth, bands" in deep and "Install maskwork" in deep
    assert list(map(json.loads, done.stdout.splitlines())) == [
        {
            "path": wanted["path"],
            "class": wanted["class"],
            "probability": pytest.approx(wanted["probability"], abs=1e-4),
        }
        for wanted in maskwork.predict(model, paths)["predictions"]
    ]
    written = sorted(path.name for path in (tmp_path / "portable").glob("*.*"))
    assert written == ["answer.onnx", "model.json", "model.onnx", "predict.py"]


def test_several_labels_are_those_of_predict(files, tmp_path):
    _, model, script = exported(tmp_path, "classifier", several=True)
    for name in ("cut_out.png", "turned.jpg", "dim.tif"):
        found, (wanted,) = script.predict(files / name), maskwork.predict(model, files / name)["predictions"]
        assert found["labels"] == wanted["labels"] == ["daisy", "tulip"]
        assert found["probabilities"] == pytest.approx(wanted["probabilities"], abs=1e-4)
        certainties = [max(odds, 1 - odds) for odds in wanted["probabilities"].values()]
        assert found["probability"] == pytest.approx(np.prod(certainties), abs=1e-4)


def test_an_encoder_gives_the_features_of_embed(videos, tmp_path):
    _, model, script = exported(tmp_path, "jepa", **VIDEO)
    wanted = maskwork.embed(model, videos)
    found = [script.predict(path)["features"] for path in wanted["paths"]]
    np.testing.assert_allclose(found, wanted["features"], atol=1e-3)
