"""Deep and many-banded files: every way of storing the same values gives those values."""

import io
import sys

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

from maskwork.datasets.decode.base import BadFile, Box
from maskwork.datasets.decode.images import as_picture, decode_picture
from maskwork.datasets.decode.profiles import through
from maskwork.datasets.decode.resize_floats import resize_floats
from maskwork.pixels import Profile
from tests.datasets.sample_files import dicom, encode, npy, tiff, whole

VALUES = np.random.default_rng(0).integers(0, 4096, (20, 28, 13)).astype(np.uint16)
PLANES = VALUES.transpose(2, 0, 1)
BANDS = {"photometric": "minisblack", "planarconfig": "contig"}


def seen(data, channels, low=0, high=4095, bands=None):
    return whole(through(Profile(channels, bands, ((low, high),) * channels, "deep"), decode_picture(data, "x"), "x"))


@pytest.mark.parametrize(
    "make",
    [
        lambda: tiff(VALUES, **BANDS),
        lambda: tiff(VALUES, **BANDS, byteorder=">", bigtiff=True),
        lambda: tiff(VALUES, **BANDS, compression="lzw", predictor=True, rowsperstrip=7),
        lambda: tiff(VALUES.astype(np.float64), **BANDS, compression="zstd", tile=(16, 16)),
        lambda: tiff(PLANES.astype(np.int16), photometric="minisblack", planarconfig="separate"),
        lambda: tiff(PLANES.astype(np.float32), photometric="minisblack", planarconfig="separate", compression="zlib"),
        lambda: tiff(PLANES),
        lambda: tiff(VALUES),
        lambda: tiff(np.stack([PLANES, PLANES * 0]), imagej=True, metadata={"axes": "ZCYX"}),
        lambda: tiff(VALUES[::-1, ::-1], **BANDS, extratags=[(274, "H", 1, 3)]),
        lambda: npy(VALUES),
        lambda: npy(np.asfortranarray(PLANES.astype(">i4"))[None]),
    ],
)
def test_thirteen_bands_however_they_are_stored(make):
    found = seen(make(), 13)
    assert found.dtype == np.float16 and np.abs(found - VALUES / 4095 * 255).max() < 0.07
    assert np.array_equal(seen(make(), 3, bands=(3, 2, 1)), found[:, :, [3, 2, 1]])


@pytest.mark.parametrize(
    "make",
    [
        imagecodecs.png_encode,
        lambda values: tiff(values, photometric="rgb"),
        lambda values: b"P6\n# by hand\n28 20\n65535\n" + values.astype(">u2").tobytes(),
    ],
)
def test_colour_keeps_its_twelve_bits(make):
    values = VALUES[:, :, :3].copy()
    assert np.abs(seen(bytes(make(values)), 3) - values / 4095 * 255).max() < 0.07


def test_grey_and_colour_stand_for_each_other_and_other_counts_are_refused():
    grey, colour = encode(Image.fromarray(VALUES[:, :, 0]), "PNG"), encode(Image.new("RGB", (4, 4), "red"), "PNG")
    assert np.array_equal(seen(grey, 3), seen(grey, 1).repeat(3, 2))
    assert np.array_equal(seen(tiff(65535 - VALUES[:, :, 0], photometric="miniswhite"), 1), seen(grey, 1))
    assert whole(through(Profile(1), decode_picture(colour, "x"), "x")).tolist() == [[[76]] * 4] * 4
    assert seen(colour, 3)[0, 0].tolist() == [255, 0, 0], "8 bits keep their levels in a deep profile"
    for data, channels in ((grey, 13), (colour, 2), (npy(VALUES), 3)):
        with pytest.raises(BadFile, match=f"the model takes {channels}"):
            seen(data, channels)


def test_no_data_becomes_black_and_spreads_to_no_neighbour():
    values = np.full((16, 16), 50, np.float32)
    values[0, :4] = np.nan, np.inf, 9.96921e36, 777
    data = tiff(values, extratags=[(42113, "s", 0, "777")])
    assert seen(data, 1, 0, 100)[0, :5, 0].tolist() == [0, 0, 0, 0, 127.5]
    picture = through(Profile(1, None, ((0, 100),), "deep"), decode_picture(data, "x"), "x")
    assert np.isfinite(picture.crop(Box(0, 0, 16, 16), (7, 9))).all()


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_only_a_true_alpha_is_laid_over_white_and_only_if_it_is_not_asked_for(dtype):
    values = np.zeros((8, 8, 4), dtype) + np.array([10, 20, 30, 0], dtype)
    alpha, infrared = (tiff(values, photometric="rgb", extrasamples=[kind]) for kind in (2, 0))
    assert seen(alpha, 3, 0, 255)[0, 0].tolist() == [255] * 3
    assert seen(alpha, 3, 0, 255, (0, 1, 2))[0, 0].tolist() == [10, 20, 30]
    assert seen(alpha, 4, 0, 255)[0, 0].tolist() == seen(infrared, 4, 0, 255)[0, 0].tolist() == [10, 20, 30, 0]


def test_dicom_is_rescaled_inverted_and_padded(monkeypatch):
    stored = np.array([[0, 1000], [4095, 7]], np.uint16)
    rescaled = dicom(stored, RescaleSlope=2, RescaleIntercept=-1000)
    assert decode_picture(rescaled, "x").values[:, :, 0].tolist() == [[-1000, 1000], [7190, -986]]
    inverted = dicom(stored, PhotometricInterpretation="MONOCHROME1", padding=7)
    assert seen(inverted, 1)[:, :, 0].round().tolist() == [[255, 193], [0, 0]]
    signed = decode_picture(dicom(np.array([[[-5, 9]], [[0, 0]]], np.int16)), "x")
    assert signed.values.ravel().tolist() == [-5, 9] and "first frame" in signed.note
    monkeypatch.setitem(sys.modules, "pydicom", None)
    with pytest.raises(BadFile, match=r"maskwork\[dicom\]"):
        decode_picture(rescaled, "x")


def test_what_is_past_the_limits_is_refused_from_its_header():
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": (10**6, 10**6)})
    cube = tiff(np.zeros((2, 2, 513), np.uint8), **BANDS)
    huge = io.BytesIO(tiff(np.zeros((2, 2), np.uint16), compression="zlib"))
    with tifffile.TiffFile(huge) as file:
        for tag in ("ImageWidth", "ImageLength"):
            file.pages[0].tags[tag].overwrite(60_000)
    cases = {header.getvalue(): "smaller", cube: "limit is 512", huge.getvalue(): "megapixels"}
    cases.update({npy(np.zeros(5)): "two or three axes", npy(np.zeros((5, 5), complex)): "real numbers"})
    for data, reason in {**cases, npy(np.array([{}])): "OBJECT", tiff(VALUES, **BANDS)[:900]: "Cannot read"}.items():
        with pytest.raises(BadFile, match=reason):
            decode_picture(data, "x")


def test_damage_is_a_bad_file_or_a_picture_and_nothing_else():
    generator, outcomes = np.random.default_rng(0), set()
    for data in (tiff(VALUES, **BANDS, compression="lzw"), tiff(PLANES), npy(VALUES), dicom(VALUES[:, :, 0])):
        for _ in range(60):
            damaged = bytearray(data)
            damaged[generator.integers(400)] = generator.integers(256)
            try:
                outcomes.add(seen(bytes(damaged), 1, bands=(0,)).dtype.name)
            except BadFile:
                outcomes.add("bad")
    assert outcomes == {"float16", "bad"}


@pytest.mark.parametrize("seed", range(12))
def test_the_float_resize_equals_torchs(seed):
    generator = np.random.default_rng(seed)
    height, width, *size = generator.integers(2, 150, 4).tolist()
    pixels = torch.from_numpy(generator.random((height, width, 1 + seed % 5), np.float32))
    plain = torch.nn.functional.interpolate(pixels.movedim(2, 0)[None], size, mode="bicubic", antialias=True)
    torch.testing.assert_close(resize_floats(pixels, size), plain[0].movedim(0, 2), atol=1e-4, rtol=0)


def test_pictures_in_memory():
    colour = VALUES[:, :, :3].astype(np.uint8)
    things = [colour, Image.fromarray(colour), torch.from_numpy(colour).permute(2, 0, 1), npy(colour)]
    things.append(things[2] / 255)
    assert all(np.array_equal(whole(as_picture(thing, "x")), colour) for thing in things)


def test_sharp_black_and_white_survives_the_training_decode():
    bars = np.kron(np.random.default_rng(0).random((40, 40)) > 0.5, np.ones((4, 4))) * 255
    picture = decode_picture(encode(Image.fromarray(bars.astype(np.uint8)), quality=75), "x")
    assert np.abs(whole(picture, exact=False)[:, :, 0] - bars).max() < 100
