"""Slides and other pyramids give the right pixels at each level, and only their empty glass is skipped."""

import functools
import io
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

import maskwork
from maskwork.config.schema.training import BandSettings
from maskwork.datasets.decode import images
from maskwork.datasets.decode.base import BadFile, Box
from maskwork.datasets.decode.mask_images import as_mask
from maskwork.datasets.decode.tiff.regions import TiffRegions
from maskwork.datasets.sources.splitting.select_splits import open_files
from maskwork.datasets.tiles.canvas import Canvas
from maskwork.datasets.tiles.grid import TileGrid
from maskwork.datasets.tiles.source import Tiled
from maskwork.datasets.transforms.views import EvaluationViews
from maskwork.errors import UserError
from maskwork.geometry import IGNORED, Shape, Tiling
from maskwork.jobs.models import open_model
from maskwork.jobs.prepare.pixels import tiling_of
from maskwork.pixels import Profile
from tests import runs
from tests.datasets import made_slides as made
from tests.tasks.masks.shapes import whole

PIXELS = made.slide()[0]
LEVELS, GRID = made.levels_of(PIXELS), TileGrid((512, 640), (32, 32))
WRITERS = {
    "jpeg.svs": functools.partial(
        made.aperio, compression="jpeg", compressionargs={"outcolorspace": "rgb", "level": 98}
    ),
    "33005.svs": functools.partial(made.aperio, compression=33005),
    "33003.svs": made.aperio_ycbcr,
    "renamed.tif": made.aperio,
    "a.ome.tif": made.ome,
    "channels.ome.tif": made.ome_channels,
    "a.scn": made.leica,
    "a.bif": made.ventana,
    "a.ndpi": made.hamamatsu,
    "cloud.tif": made.overviews,
}


def tiled(*paths, level=0, glass="auto"):
    return Tiled(open_files(paths), Profile(), Tiling(32, level, glass))


def tiles_touching(is_tissue):
    return [number for number in range(len(GRID)) if GRID.box(number).of(is_tissue).any()]


@pytest.mark.parametrize("name", WRITERS)
def test_each_level_is_read_and_no_label_takes_its_place(name, tmp_path, caplog):
    WRITERS[name](path := tmp_path / name, LEVELS)
    if name == "a.ndpi":  # whose real offsets have 64 bits, which tifffile expects of that suffix
        path = path.rename(tmp_path / "ndpi.tif")
    for level, wanted in enumerate(LEVELS):
        assert np.abs(whole(tiled(path, level=level).open(0)) - wanted.astype(int)).mean() < 1.5
    assert np.abs(whole(images.open_picture(str(path))) - PIXELS.astype(int)).mean() < 1.5
    assert (tiled(path).tissue(0, GRID) is None) == (name == "cloud.tif")
    with pytest.raises(UserError, match=r"no level 3: 0 is 640 px wide, 1 is 160 .* Give --level 2 or less"):
        tiled(path, level=3).open(0)
    assert "several scans" not in caplog.text


def test_further_focal_planes_are_left_out_with_a_warning(tmp_path, caplog):
    path = made.aperio(tmp_path / "a.svs", [PIXELS, PIXELS // 2, LEVELS[1]])
    assert np.array_equal(whole(tiled(path).open(0)), PIXELS) and "several scans or focal planes" in caplog.text


def test_a_level_needs_tiles_and_pyramids_of_one_scale(tmp_path):
    first, second = made.aperio(tmp_path / "a.svs", LEVELS), made.aperio(tmp_path / "b.svs", LEVELS[::2])
    source = tiled(first, second, level=1)
    with pytest.raises(UserError, match=r"4 times smaller in .*a.svs, and 8 times in .*b.svs.*--level 0"):
        source.open(0), source.open(1)
    assert tiled(first, second).open(1).width == 640
    Image.fromarray(PIXELS).save(plain := tmp_path / "c.png")
    with pytest.raises(UserError, match="png has no level 1"):
        tiled(plain, level=1).open(0)
    with pytest.raises(UserError, match="Give --tile too"):
        maskwork.embed(runs.TEACHER, tmp_path, level=1)


@pytest.mark.parametrize("glass", [205, 238, 255])
def test_glass_is_skipped_and_faint_tissue_is_not(glass, tmp_path, monkeypatch):
    pixels, is_tissue = made.slide(glass)[0], np.zeros((512, 640), bool)
    pale, speck = np.s_[400:464, 48:160], np.s_[40:48, 560:568]
    pixels[pale], pixels[speck] = min(glass, 245) - np.array([8, 18, 6]), (120, 60, 140)
    is_tissue[made.TISSUE] = is_tissue[pale] = is_tissue[speck] = True
    path = made.aperio(tmp_path / "a.svs", made.levels_of(pixels))
    source, widths, stored = tiled(path), [], TiffRegions.stored
    monkeypatch.setattr(
        TiffRegions, "stored", lambda own, box, *more: widths.append(box.width) or stored(own, box, *more)
    )
    kept, needed = source.tissue(0, GRID), tiles_touching(is_tissue)
    assert set(needed) <= set(kept) and len(kept) < 2 * len(needed) < len(GRID) / 2
    assert max(widths) == 80  # the smallest level was enough


def test_white_is_kept_in_what_is_no_slide_unless_that_is_asked_for(tmp_path):
    Image.fromarray(PIXELS).save(product := tmp_path / "product.png")
    snow, slide = made.overviews(tmp_path / "snow.tif", LEVELS), made.aperio(tmp_path / "a.svs", LEVELS)
    dark = made.aperio(tmp_path / "fluorescence.svs", made.levels_of(255 - PIXELS))
    assert [tiled(path).tissue(0, GRID) for path in (product, snow, dark)] == [None] * 3
    assert tiled(slide, glass="keep").tissue(0, GRID) is None
    assert all(len(tiled(path, glass="skip").tissue(0, GRID)) < len(GRID) / 5 for path in (product, snow))


def test_a_model_that_was_trained_with_glass_goes_on_seeing_it():
    untiled = open_model(runs.TEACHER).spec.encoder
    old = untiled.replace(tile=24)
    assert tiling_of(BandSettings(), old, is_new=False).glass is None
    assert tiling_of(BandSettings(), old).glass == tiling_of(BandSettings(tile=24), untiled, False).glass == "auto"


def test_pre_training_draws_tissue_and_counts_the_glass(tmp_path, caplog):
    made.aperio(tmp_path / "slide.svs", LEVELS)
    with caplog.at_level("INFO", "maskwork"):
        job = runs.job("mae", data_path=tmp_path, tile=32, global_batch_size=20)
    count = len(job.feed.collate.source)
    assert 20 <= count <= 42 and f"Skipping {320 - count} of 320 tiles" in caplog.text and "1 sample" in caplog.text
    assert (job.feed.example(job.feed.shapes[0])["pixels"].flatten(1).amin(1) < 100).sum() >= 17


def test_features_are_the_mean_over_the_tissue_at_that_level(tmp_path):
    path = made.aperio(tmp_path / "a.svs", LEVELS)
    encoder, transform = maskwork.load_encoder(runs.TEACHER, eval_view="whole")
    side = open_model(runs.TEACHER).spec.encoder.input_size[0]
    numbers = tiled(path, level=1).tissue(0, grid := TileGrid((128, 160), (side, side)))
    wanted = encoder(torch.stack([transform(grid.box(number).of(LEVELS[1])) for number in numbers])).mean(0)
    found = maskwork.embed(runs.TEACHER, tmp_path, tile=side, level=1, num_workers=0)["features"]
    assert np.allclose(found[0], wanted.detach(), atol=1e-4)


@pytest.mark.parametrize("seed", range(6))
def test_a_canvas_with_skipped_tiles_equals_a_plain_sum(seed):
    draws, size, views = np.random.default_rng(seed), (90, 75), EvaluationViews(Shape(16, 16, 0, 1), zoom=1)
    grid = views.grid(size)
    numbers = np.sort(draws.permutation(len(grid))[: 1 + 8 * seed])
    canvas, total, rows = Canvas(views, size, numbers), np.zeros((*size, 3), np.float32), []
    for number in numbers.tolist():
        logits, (row, column) = draws.normal(size=(16, 16, 3)).astype("f4"), divmod(number, len(grid.columns))
        grid.box(number).of(total)[:] += (
            logits * np.outer(grid.rows.weights()[row], grid.columns.weights()[column])[..., None]
        )
        for top, classes in canvas.classes(torch.from_numpy(logits).permute(2, 0, 1)):
            assert top == len(rows)
            rows.extend(classes)
    assert np.array_equal(rows, np.where(total.any(2), total.argmax(2), IGNORED))


def test_a_slide_beyond_a_limit_is_refused_by_its_header(tmp_path):
    def write(side):
        options = {**made.TILES, "tile": (1024, 1024), "description": made.APERIO, "compression": "zlib"}
        tiles = (b"" if n else zlib.compress(bytes(3 * 1024**2)) for n in range((side // 1024) ** 2))
        tifffile.imwrite(path := tmp_path / "a.svs", tiles, shape=(side, side, 3), dtype="u1", **options)
        return str(path)

    with pytest.raises(BadFile, match="limit of 68,719,476,736 pixels"):
        images.tiled_tiff_at(write(2**18 + 1024))
    with pytest.raises(BadFile, match="give --tile"):
        images.open_picture(write(40960))
    assert tiled(write(40960)).open(0).crop(Box(9, 2000, 4, 4), (4, 4)).min() == 255  # tiles that are left out


@pytest.mark.parametrize(
    ("dtype", "bands", "form"), [("u1", 3, "jp2"), ("u1", 1, "j2k"), ("u2", 3, "jp2"), ("u2", 4, "j2k")]
)
def test_jpeg_2000_keeps_its_bits_and_bands(dtype, bands, form):
    values = np.random.default_rng(0).integers(np.iinfo(dtype).max, size=(20, 1, bands), dtype=dtype).repeat(30, 1)
    data = imagecodecs.jpeg2k_encode(values, codecformat=form, planar=False)
    assert np.array_equal(images.decode_picture(data, "a").values, values)
    assert np.array_equal(as_mask(data, "a").stored(Box(0, 0, 20, 30)), values)
    with pytest.raises(BadFile, match="Cannot read a"):
        images.decode_picture(data[: len(data) // 2], "a")
    start = data.index(b"\xff\x4f\xff\x51") + 8
    with pytest.raises(BadFile, match="megapixels"):
        images.decode_picture(data[:start] + b"\0\1\0\0" * 2 + data[start + 8 :], "a")


def test_a_transparent_jpeg_2000_lies_over_white():
    Image.new("RGBA", (9, 9), (10, 20, 30, 0)).save(file := io.BytesIO(), "JPEG2000")
    assert whole(images.decode_picture(file.getvalue(), "a")).min() == 255
