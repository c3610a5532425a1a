import os
import struct
import zlib

import numpy as np
import pytest
import simplejpeg
from PIL import Image, ImageFile

from maskwork.datasets.decode import images
from maskwork.datasets.decode.base import BadFile
from maskwork.datasets.decode.images import decode_picture, load_image, open_picture
from maskwork.datasets.decode.pillow import to_rgb
from tests.datasets.sample_files import difference, encode, noise, scene, whole

pytestmark = pytest.mark.filterwarnings("error")


def pixels_of(image, format, **options):
    return whole(decode_picture(encode(image, format, **options), "x"))


def png_claiming(side):
    data = bytearray(encode(scene(8, 8), "PNG"))
    struct.pack_into(">II", data, 16, side, side)
    struct.pack_into(">I", data, 29, zlib.crc32(data[12:29]))
    return bytes(data)


@pytest.mark.parametrize("format", ["PNG", "BMP", "TIFF", "PPM", "WEBP"])
def test_lossless_formats_give_their_pixels(format):
    assert np.array_equal(pixels_of(scene(), format, lossless=True), scene())


@pytest.mark.parametrize(("mode", "format"), [("L", "PNG"), ("1", "PNG"), ("P", "PNG"), ("P", "GIF"), ("CMYK", "TIFF")])
def test_other_colour_modes_become_rgb(mode, format):
    image = scene().convert(mode)
    assert np.array_equal(pixels_of(image, format), image.convert("RGB"))


def test_cmyk_jpegs_are_not_inverted():
    assert difference(pixels_of(scene().convert("CMYK"), "JPEG", quality=95), scene()) < 3


@pytest.mark.parametrize(
    ("format", "dtype", "scale"),
    [("PNG", "<u2", 257), ("TIFF", "<u2", 257), ("TIFF", ">u2", 257), ("TIFF", "i4", 257), ("TIFF", "f4", 1 / 255)],
)
def test_deep_grey_is_scaled_rather_than_clipped(format, dtype, scale):
    grey = scene().convert("L")
    deep = Image.fromarray((np.asarray(grey, float) * scale).astype(dtype))
    assert np.array_equal(pixels_of(deep, format), grey.convert("RGB"))


def test_transparency_is_laid_over_white():
    rgba = Image.fromarray(np.array([[[10, 20, 30, 255], [10, 20, 30, 0], [0, 0, 0, 128]]], np.uint8))
    assert pixels_of(rgba, "PNG").tolist() == [[[10, 20, 30], [255, 255, 255], [127, 127, 127]]]
    palette = Image.new("P", (1, 1))
    palette.putpalette([9, 9, 9])
    assert pixels_of(palette, "PNG", transparency=0).tolist() == [[[255, 255, 255]]]


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP"])
def test_orientation_is_applied_once_in_any_format(format, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    (tmp_path / "x").write_bytes(encode(scene().transpose(Image.Transpose.ROTATE_90), format, exif=exif, lossless=True))
    image = load_image(str(tmp_path / "x"))
    assert np.array_equal(image, scene()) and np.array_equal(to_rgb(image), scene())


@pytest.mark.parametrize("name", ["really a png.JPG", "é 猫 #%*'\n.jpeg", os.fsdecode(b"\xff\xfe.png")], ids=ascii)
def test_the_name_does_not_matter(name, tmp_path):
    (tmp_path / name).write_bytes(encode(scene(), "PNG"))
    assert np.array_equal(whole(open_picture(str(tmp_path / name))), scene())


@pytest.mark.parametrize("opener", [open_picture, load_image])
@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.write_bytes(b""), "empty"),
        (lambda path: path.write_bytes(b"<html>Not found</html>"), "not an image"),
        (lambda path: path.write_bytes(encode(noise(64, 64))[:1500]), "truncated"),
        (lambda path: path.write_bytes(encode(noise(64, 64), "PNG")[:1500]), "truncated"),
        (lambda path: path.write_bytes(png_claiming(20_000)), "limit of 268 megapixels"),
        (lambda path: path.mkdir(), "not a regular file"),
        (os.mkfifo, "not a regular file"),
    ],
)
def test_a_bad_file_is_named_with_its_reason(opener, make, reason, tmp_path, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)  # as other libraries set it
    make(tmp_path / "bad.jpg")
    with pytest.raises(BadFile, match=rf"bad\.jpg: .*{reason}"):
        opener(str(tmp_path / "bad.jpg"))
    assert ImageFile.LOAD_TRUNCATED_IMAGES is True


def test_the_pixel_limit_lies_above_the_largest_phones():
    data = bytearray(encode(scene()))
    size_at = data.index(b"\xff\xc0") + 5
    struct.pack_into(">HH", data, size_at, 12240, 16320)
    assert decode_picture(bytes(data), "phone").width == 16320
    struct.pack_into(">HH", data, size_at, 60000, 60000)
    with pytest.raises(BadFile, match="megapixels"):
        decode_picture(bytes(data), "x")


def test_pillows_own_limit_is_neither_used_nor_changed(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert np.array_equal(pixels_of(scene(), "TIFF"), scene())
    assert Image.MAX_IMAGE_PIXELS == 10


@pytest.mark.parametrize(("size", "reason"), [(10**9, "megapixels"), (3 * 10**9, "limit of 2 GB")])
def test_a_huge_file_is_refused_before_it_is_read(size, reason, tmp_path, monkeypatch):
    monkeypatch.delattr(os, "pread")
    (tmp_path / "huge.png").write_bytes(png_claiming(20_000))
    os.truncate(tmp_path / "huge.png", size)  # sparse
    with pytest.raises(BadFile, match=reason):
        open_picture(str(tmp_path / "huge.png"))


def test_a_large_file_within_the_limits_is_read_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "_LARGE_FILE_BYTES", 100)
    scene().save(tmp_path / "large.png")
    assert np.array_equal(whole(open_picture(str(tmp_path / "large.png"))), scene())


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_ctrl_c_is_not_swallowed(format, monkeypatch):
    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    monkeypatch.setattr(simplejpeg, "decode_jpeg", interrupt)
    monkeypatch.setattr(Image, "open", interrupt)
    with pytest.raises(KeyboardInterrupt):
        pixels_of(scene(), format)


def test_every_real_format_decodes_alike_on_both_paths(real_data):
    paths = [path for path in (real_data / "formats").glob("*/*") if path.name != "LICENSE"]
    assert len(paths) > 80
    for path in paths:
        assert np.array_equal(whole(open_picture(str(path))), load_image(str(path))), path


def test_real_variants_of_a_picture_agree(real_data):
    def load(name):
        return whole(open_picture(str(real_data / "formats" / name)))

    upright = load("exif/Portrait_1.jpg")[::8, ::8]
    assert max(difference(load(f"exif/Portrait_{n}.jpg")[::8, ::8], upright) for n in range(2, 9)) < 4
    assert difference(load("pillow/hopper_16bit.pgm"), load("pillow/hopper_gray.jpg")) < 4
    assert difference(load("pillow/hopper.webp"), load("pillow/hopper.ppm")) < 6
    for interlaced in (real_data / "formats" / "pngsuite").glob("basi*"):
        assert np.array_equal(load(interlaced), load(f"pngsuite/basn{interlaced.name[4:]}"))
