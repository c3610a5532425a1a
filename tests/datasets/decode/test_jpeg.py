"""The fast path against the plain one: decode everything with Pillow, then crop."""

import io

import numpy as np
import pytest
import simplejpeg
from PIL import Image, ImageOps

from maskwork.datasets.decode.arrays import ArrayPicture
from maskwork.datasets.decode.base import BadFile, Box
from maskwork.datasets.decode.images import decode_picture, load_image, open_picture
from maskwork.datasets.decode.jpeg.picture import JpegPicture
from tests.datasets.sample_files import difference, encode, noise, random_box, scene, whole

pytestmark = pytest.mark.usefixtures("either_way")

ENCODINGS = [
    {"subsampling": "4:4:4"},
    {"subsampling": "4:2:2"},
    {"subsampling": "4:2:0"},
    {"progressive": True},
    {"restart_marker_blocks": 1},
    {"restart_marker_blocks": 2, "subsampling": "4:2:2"},
    {"restart_marker_blocks": 5},
    {"restart_marker_rows": 1, "subsampling": "4:4:4"},
    {"restart_marker_blocks": 1, "progressive": True},
]


def oriented(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def pillow_crop(image, box, size):
    region = image.crop((box.left, box.top, box.left + box.width, box.top + box.height))
    return region.resize(size[::-1], Image.Resampling.BICUBIC)


@pytest.fixture
def decoded_shapes(monkeypatch):
    shapes, decode = [], simplejpeg.decode_jpeg

    def spy(*args, **kwargs):
        pixels = decode(*args, **kwargs)
        shapes.append(pixels.shape[:2])
        return pixels

    monkeypatch.setattr(simplejpeg, "decode_jpeg", spy)
    return shapes


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("options", ENCODINGS, ids=str)
def test_exact_crops_equal_the_lossless_copy(options, mode, decoded_shapes):
    rng = np.random.default_rng(0)
    for orientation, shape in enumerate(
        [(67, 81), (64, 96), (33, 18), (50, 3), (1, 1), (81, 67), (17, 49), (40, 98)], 1
    ):
        data = encode(noise(*shape).convert(mode), exif=oriented(orientation), **options)
        picture = decode_picture(data, "x")
        copy = ArrayPicture(np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")))
        assert (picture.height, picture.width) == (copy.height, copy.width)
        for _ in range(12):
            box = random_box(rng, copy.height, copy.width)
            assert np.array_equal(picture.crop(box, (12, 20), exact=True), copy.crop(box, (12, 20)))
            assert np.array_equal(picture.crop(box, box[2:], exact=True), copy.crop(box, box[2:]))
    assert len(decoded_shapes) == 8 * 24, "some crops fell back to Pillow"


@pytest.mark.parametrize("options", ENCODINGS, ids=str)
def test_fast_crops_are_close_to_pillows_at_every_scale(options):
    rng = np.random.default_rng(1)
    for orientation in range(1, 9):
        data = encode(scene(250, 315), quality=95, exif=oriented(orientation), **options)
        picture, image = decode_picture(data, "x"), ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
        for side in (8, 24, 64):
            box = random_box(rng, picture.height, picture.width)
            assert difference(picture.crop(box, (side, side)), pillow_crop(image, box, (side, side))) < 3.5


@pytest.mark.parametrize(
    ("options", "box", "side", "with_kernels", "without"),
    [
        ({}, Box(0, 0, 256, 320), 128, (256, 320), (256, 320)),
        ({}, Box(0, 0, 256, 320), 64, (128, 160), (128, 160)),
        ({}, Box(0, 0, 256, 320), 8, (32, 40), (32, 40)),
        ({}, Box(40, 40, 60, 60), 60, (80, 80), (102, 320)),
        ({}, Box(20, 20, 200, 280), 200, (222, 320), (222, 320)),
        ({"subsampling": "4:4:4"}, Box(40, 40, 64, 64), 60, (64, 64), (104, 320)),
        ({"restart_marker_rows": 1}, Box(40, 40, 60, 60), 60, (80, 80), (80, 320)),
        ({"restart_marker_blocks": 1}, Box(40, 40, 60, 60), 60, (80, 80), (80, 80)),
    ],
)
def test_no_more_is_decoded_than_the_crop_needs(options, box, side, with_kernels, without, either_way, decoded_shapes):
    decode_picture(encode(scene(256, 320), **options), "x").crop(box, (side, side))
    assert decoded_shapes == [with_kernels if either_way else without]


def test_crops_of_real_photographs_are_close_to_pillows(real_data):
    rng = np.random.default_rng(0)
    errors = {224: [], 48: []}
    for path in sorted((real_data / "photos").iterdir())[::5]:
        picture = open_picture(str(path))
        assert isinstance(picture, JpegPicture)
        box = Box(int(rng.integers(15)), int(rng.integers(200)), 200, 290)
        for side, found in errors.items():
            found.append(difference(picture.crop(box, (side, side)), pillow_crop(load_image(path), box, (side, side))))
    assert max(errors[224]) < 2
    assert np.mean(errors[48]) < 4


@pytest.mark.parametrize("options", ENCODINGS, ids=str)
def test_truncation_is_found_even_by_a_crop_of_the_top(options):
    thumbnail = encode(scene(8, 8))  # has an end marker of its own
    data = encode(noise(64, 64), comment=thumbnail, **options)
    for length in [*range(1, len(data), 97), len(data) - 2]:
        for tail in (b"", bytes(100)):
            with pytest.raises(BadFile, match=r"cut\.jpg"):
                decode_picture(data[:length] + tail, "cut.jpg").crop(Box(0, 0, 4, 4), (4, 4))


@pytest.mark.parametrize("options", [{}, {"restart_marker_blocks": 1}])
def test_data_after_the_end_and_stray_bytes_between_markers_are_harmless(options):
    data = encode(scene(), **options)
    expected = whole(decode_picture(data, "x"))
    tables = data.index(b"\xff\xdb")
    for variant in (data + b"\xff\xd0 a video", data[:tables] + b"\0\0" + data[tables:], data[:-2] + b"junk\xff\xd9"):
        assert np.array_equal(whole(decode_picture(variant, "x")), expected)


def test_orientation_comes_from_xmp_when_exif_is_silent_and_broken_exif_is_ignored():
    data = encode(scene(48, 64))

    def with_metadata(content):
        return decode_picture(data[:2] + b"\xff\xe1" + (len(content) + 2).to_bytes(2, "big") + content + data[2:], "x")

    assert with_metadata(b'http://ns.adobe.com/xap/1.0/\0<x tiff:Orientation="6"/>').height == 64
    assert with_metadata(b"Exif\0\0II*\0\xff\xff\xff\x7f").height == 48


@pytest.mark.parametrize("options", [{}, {"restart_marker_blocks": 1}, {"progressive": True}], ids=str)
def test_damaged_files_give_repeatable_pixels_or_a_bad_file(options):
    rng, data, outcomes = np.random.default_rng(0), encode(scene(), **options), set()
    for _ in range(150):
        damaged = np.frombuffer(data, np.uint8).copy()
        damaged[rng.integers(len(data), size=2)] = rng.choice([0, 1, 0x40, 0xFF], 2)
        try:
            picture = decode_picture(damaged.tobytes(), "x")
            box = random_box(rng, min(picture.height, 48), min(picture.width, 64))
            first = picture.crop(box, (8, 8))
            assert first.shape == (8, 8, 3) and np.array_equal(first, picture.crop(box, (8, 8)))
            outcomes.add("pixels")
        except BadFile:
            outcomes.add("bad")
    assert outcomes == {"pixels", "bad"}
