"""Views keep an image and its mask together, and tiles give back the image."""

import runpy

import numpy as np
import pytest
import tifffile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import maskwork
from maskwork.datasets.decode import images
from maskwork.datasets.decode.arrays import ArrayPicture
from maskwork.datasets.decode.base import BadFile, Box
from maskwork.datasets.decode.jpeg.picture import JpegPicture
from maskwork.datasets.decode.mask_images import MaskImage
from maskwork.datasets.decode.profiles import through
from maskwork.datasets.targets.masks.codes import Coding
from maskwork.datasets.targets.masks.layers import Layer, Layers
from maskwork.datasets.targets.masks.targets import Mask
from maskwork.datasets.tiles.canvas import Canvas
from maskwork.datasets.transforms.views import CROP_DRAWS, EvaluationViews, TrainingViews
from maskwork.errors import UserError
from maskwork.geometry import IGNORED, Shape
from maskwork.pixels import Profile
from tests import runs
from tests.tasks.masks.shapes import folders, scene

quick = settings(max_examples=150, deadline=None, derandomize=True, database=None)
sizes = st.tuples(st.integers(1, 120), st.integers(1, 120))
inputs = st.tuples(st.integers(4, 40), st.integers(4, 40))


@quick
@given(sizes, inputs, st.sampled_from([0, 0.5, 1, 1.7]), st.booleans(), st.integers(0, 2**32))
def test_image_and_mask_stay_aligned_under_every_view(size, wanted, zoom, whole, seed):
    """The image holds each pixel's row and column, and so does a pair of masks."""
    places, draws, shape = np.indices(size, np.uint8), np.random.default_rng(seed), Shape(*wanted, 0, 1)
    image, numbers = ArrayPicture(np.dstack([*places, places[0]])), {code: code for code in range(120)}
    training = TrainingViews(vflip=0.5, rot90=0.5, whole=whole, zoom=zoom)
    evaluation = EvaluationViews(shape, whole=whole, zoom=zoom)
    tile = int(draws.integers(len(evaluation.grid(size))))
    for view in (training.choose(image, shape, draws.random(CROP_DRAWS)), evaluation.choose(image, tile)):
        for axis in (0, 1):
            layers = Layers([Layer("", MaskImage.of(places[axis][:, :, None]))], Coding())
            seen = view.of(Mask(layers, Coding(), numbers), IGNORED)[:, :, 0]
            is_known, reduction = seen != IGNORED, max(1, view.box[2 + axis] / view.size[axis])
            assert seen.shape == wanted and is_known.sum() == (np.prod(view.size) if zoom else seen.size)
            assert np.abs(view.of(image)[:, :, axis] - seen.astype(int))[is_known].max() <= 1 + reduction / 10


@quick
@given(sizes, inputs)
def test_tiles_rebuild_an_image_exactly(size, wanted):
    pixels = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
    views = EvaluationViews(Shape(*wanted, 0, 1), zoom=1)
    canvas, bands = Canvas(views, size), []
    for number in range(len(views.grid(size))):
        tile = views.for_size(size, number).of(ArrayPicture(pixels))
        assert tile.shape[:2] == wanted and not canvas.is_complete
        for top, band in canvas.add(torch.from_numpy(tile).permute(2, 0, 1).float()):
            assert top == sum(map(len, bands))
            bands.append(band.permute(1, 2, 0).numpy().copy())
    assert canvas.is_complete and np.abs(np.concatenate(bands) - pixels).max() < 1e-3


def test_tiles_that_disagree_are_blended_without_a_seam():
    views = EvaluationViews(Shape(64, 64, 0, 1), zoom=1)
    canvas, count = Canvas(views, (200, 330)), len(views.grid((200, 330)))
    tiles = (torch.full((1, 64, 64), float(number % 2)) for number in range(count))
    joined = torch.cat([band for tile in tiles for _, band in canvas.add(tile)], 1)
    assert joined.min() == 0 and max(joined.diff(dim=axis).abs().max() for axis in (1, 2)) < 0.08


def values(dtype, bands):
    return (np.random.default_rng(0).random((75, 100, bands)) * (250 if dtype == "u1" else 3000)).astype(dtype)


TIFFS = {
    "rgb": (values("u1", 3), {"compression": "zlib", "predictor": True}),
    "jpeg": (values("u1", 3), {"compression": "jpeg"}),
    "grey": (values("u2", 1)[:, :, 0], {"compression": "lzw", "byteorder": ">"}),
    "planes": (values("f4", 5).transpose(2, 0, 1), {"planarconfig": "separate", "photometric": "minisblack"}),
    "pages": (
        values("u2", 5).transpose(2, 0, 1),
        {"photometric": "minisblack", "ome": True, "metadata": {"axes": "CYX"}},
    ),
    "no data": (values("i2", 1)[:, :, 0] // 500, {"extratags": [(42113, "s", 0, "2", True)], "bigtiff": True}),
    "alpha": (values("u1", 4), {"photometric": "rgb", "extrasamples": [2]}),
    "palette": (values("u1", 1)[:, :, 0], {"colormap": np.arange(768, dtype="u2").reshape(3, 256) * 85}),
}


@pytest.mark.parametrize("kind", TIFFS)
def test_a_region_of_a_tiled_tiff_is_that_part_of_the_whole_file(kind, tmp_path):
    stored, options = TIFFS[kind]
    tifffile.imwrite(path := str(tmp_path / "a.tif"), stored, tile=(16, 32), **options)
    channels, draws = 5 if len(stored) == 5 else 3, np.random.default_rng(0)
    for profile in (Profile(channels), Profile(channels, None, ((0, 2000),) * channels, "deep")):
        ours, plain = (through(profile, item, path) for item in (images.tiled_tiff_at(path), images.open_picture(path)))
        for top, left in draws.integers(0, 40, (5, 2)).tolist():
            box = Box(top, left, 75 - top - left // 4, 100 - left - top // 4)
            difference = ours.crop(box, box[2:]).astype(float) - plain.crop(box, box[2:])
            assert np.abs(difference).max() <= (2 if kind == "jpeg" else 0)
    thinned, whole = (images.tiled_tiff_at(path).stored(Box(3, 5, 70, 90), step) for step in (7, 1))
    assert np.array_equal(thinned, whole[::7, ::7])


def test_a_tiff_beyond_the_limit_for_whole_files_is_read_by_region(tmp_path):
    """It is sparse: only a few tiles have data, and the loader finds them."""
    side, count = 512, 36
    tiles = (scene(n, side, side)[0] if n % 9 == 0 else None for n in range(count**2))
    shape = (side * count, side * count, 3)
    tifffile.imwrite(tmp_path / "a.tif", tiles, shape=shape, dtype="u1", tile=(side, side), compression="zstd")
    with pytest.raises(BadFile, match="--tile"):
        images.open_picture(str(tmp_path / "a.tif"))
    job = runs.job("mae", data_path=tmp_path, tile=32, global_batch_size=100)
    pixels = job.feed.example(job.feed.shapes[0])["pixels"]
    assert len(job.feed.collate.source) == (side * count // 32) ** 2
    assert (pixels.flatten(1).amax(1) == 0).sum() < 10
    with open(tmp_path / "a.tif", "r+b") as file:
        file.truncate(10**6)
    with pytest.raises(BadFile, match="truncated"):
        images.tiled_tiff_at(str(tmp_path / "a.tif"))


@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_a_large_file_is_decoded_once_and_gives_the_same_tiles(suffix, tmp_path, monkeypatch):
    data, decoded = folders(tmp_path / "data", 3, "images/{}." + suffix, height=700, width=800), []
    owner, name = (JpegPicture, "_decode") if suffix == "jpg" else (images, "from_pillow")
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: decoded.append(1) or real(*given))
    masks = {
        "target": "mask",
        "aa": None,
        "mixup": 0,
        "cutmix": 0,
        "tile": 48,
        "input_size": 32,
        "global_batch_size": 24,
    }

    def batch(**more):
        job = runs.job("classifier", data_path=data, cache_dir=tmp_path / "cache", **masks, **more)
        decoded.clear()
        return job.feed.example(job.feed.shapes[0])

    stored = batch()
    assert not decoded
    torch.testing.assert_close(batch(cache_size=0, max_bad_share=0), stored, rtol=0, atol=0)
    for block in list((tmp_path / "cache/features").glob("*/*"))[::2]:
        block.write_bytes(b"damaged")
    torch.testing.assert_close(batch(), stored, rtol=0, atol=0)


def test_pre_training_on_one_mosaic_and_features_of_whole_images(tmp_path, cli):
    (tmp_path / "data").mkdir()
    pixels = scene(0, 150, 200)[0]
    Image.fromarray(pixels).save(mosaic := tmp_path / "data/mosaic.png")
    runs.train("mae", tmp_path / "run", data_path=tmp_path / "data", tile=32, input_size=None, eval_every=3)
    assert len(runs.records(tmp_path / "run", "evaluations.jsonl")) == 2
    encoder, transform = maskwork.load_encoder(tmp_path / "run")
    grid = EvaluationViews(Shape(32, 32, 0, 1), zoom=1).grid((150, 200))
    expected = encoder(torch.stack([transform(grid.box(number).of(pixels)) for number in range(len(grid))])).mean(0)
    found = maskwork.embed(tmp_path / "run", tmp_path / "data", batch_size=5)["features"]
    assert np.allclose(found[0], expected.detach(), atol=1e-4)
    with pytest.raises(UserError, match="tiles of 32 px"):
        transform(mosaic)
    assert cli("reconstruct", tmp_path / "run", mosaic, "--output", tmp_path / "drawn.png")[0] == 0
    assert cli("export", tmp_path / "run", "--format", "onnx", "--output", tmp_path / "onnx")[0] == 0
    script = runpy.run_path(str(tmp_path / "onnx/predict.py"))
    assert np.allclose(script["predict"](mosaic)["features"], found[0], atol=1e-3)


def test_classes_are_learned_from_tiles_and_the_tile_is_inherited(tmp_path):
    data = runs.make_classes(tmp_path / "data")
    runs.train("mae", tmp_path / "mae", data_path=data, tile=32)
    summary = runs.train("classifier", tmp_path / "run", data_path=data, finetune=tmp_path / "mae", max_steps=30)
    assert summary["count"] == 11 and summary["top1"] == 1
    assert maskwork.fit(tmp_path / "mae", data, output=tmp_path / "fit", num_workers=0)["score"] == 1
    assert maskwork.probe(tmp_path / "mae", data)["linear_top1"] == 1
    tiled, whole = (maskwork.predict(tmp_path / "run", data / "train/red/0.jpg", **more) for more in ({}, {"tile": 0}))
    assert tiled["predictions"][0]["probabilities"] != whole["predictions"][0]["probabilities"]
