"""TIFF files in every layout, compression and colour space, against tifffile's values and the tags' definitions."""

import io
import tracemalloc
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from maskwork.datasets.decode.arrays import ArrayPicture
from maskwork.datasets.decode.base import BadFile
from maskwork.datasets.decode.codestreams import claimed_values
from maskwork.datasets.decode.images import decode_picture
from maskwork.datasets.decode.profiles import through
from maskwork.pixels import Profile
from tests.datasets.sample_files import scene, tiff, whole

RANDOM = np.random.default_rng(0)
PLANES = RANDOM.integers(0, 256, (4, 40, 48), np.uint8)
COLOUR = np.asarray(scene(40, 48))
PALETTE = RANDOM.integers(0, 2**16, (3, 2**16), np.uint16)
BIG_ENDIAN = {"bigtiff": True, "byteorder": ">"}


def seen(data, channels=3, **profile):
    return whole(through(Profile(channels, **profile), decode_picture(data, "x"), "x"))


def no_data(value):
    return {"extratags": [(42113, "s", 0, str(value), True)]}


def retagged(data, **tags):
    buffer = io.BytesIO(data)
    with tifffile.TiffFile(buffer) as file:
        for name, value in tags.items():
            file.pages[0].tags[name].overwrite(value, dtype="I" if name.startswith("Strip") else None)
    return buffer.getvalue()


@pytest.mark.parametrize(
    "options",
    [
        {"imagej": True, "colormap": PALETTE[:, :256]},
        {"imagej": True, "colormap": PALETTE[:, :256], "compression": "zlib"},
        {"imagej": True, "colormap": PALETTE[:, :256], "truncate": True},
        {"imagej": True, "truncate": True, "byteorder": ">"},
        {"ome": True, "photometric": "palette", "colormap": PALETTE[:, :256]},
        {"photometric": "minisblack", "truncate": True},
    ],
)
@pytest.mark.parametrize("channels", [3, 4])
def test_a_stack_gives_all_its_channels(options, channels):
    planes = PLANES[:channels]
    data = tiff(planes, metadata={"axes": "CYX"}, **options)
    assert np.array_equal(seen(data, channels), np.moveaxis(planes, 0, 2))
    if channels == 3:
        assert np.array_equal(whole(decode_picture(data, "x")), np.moveaxis(planes, 0, 2)), "as a pack stores it"


def test_one_directory_entry_for_a_deep_hyperstack():
    stack = RANDOM.integers(0, 2**16, (2, 3, 4, 10, 12), np.uint16)
    data = tiff(stack, imagej=True, truncate=True, byteorder=">", metadata={"axes": "TZCYX"})
    assert np.array_equal(decode_picture(data, "x").values, np.moveaxis(stack[0, 0], 0, 2))
    with pytest.raises(BadFile, match="truncated"):
        decode_picture(data[:-500], "x")
    slices = decode_picture(tiff(PLANES, imagej=True, truncate=True, metadata={"axes": "ZYX"}), "x")
    assert np.array_equal(slices.values[:, :, 0], PLANES[0]) and "Only the first page" in slices.note


@pytest.mark.parametrize("layout", [{"rowsperstrip": 20}, {"tile": (32, 32)}], ids=["strips", "tiles"])
@pytest.mark.parametrize(
    "options",
    [
        BIG_ENDIAN,
        {**BIG_ENDIAN, "compression": "jpeg"},
        *({"compression": name} for name in ("jpeg2000", "lerc", "jpegxl", "jpegxr", "webp", "png", "zstd", "lzma")),
        *({"compression": "lerc", "compressionargs": {"compression": name}} for name in ("deflate", "zstd")),
    ],
    ids=str,
)
def test_colour_in_any_compression_gives_tifffiles_pixels(options, layout):
    data = tiff(COLOUR, photometric="rgb", **options, **layout)
    assert np.array_equal(seen(data), tifffile.imread(io.BytesIO(data)))


@pytest.mark.parametrize(
    ("values", "options"),
    [
        (PLANES[0], {}),
        (PLANES[0], {"photometric": "miniswhite"}),
        (PLANES[0] > 99, {"photometric": "miniswhite"}),
        (PLANES[0] > 99, {"photometric": "minisblack"}),
        (PLANES[0], {"colormap": PALETTE[:, :256]}),
        (PLANES[:3], {"photometric": "rgb", "planarconfig": "separate"}),
        (np.moveaxis(PLANES, 0, 2), {"photometric": "separated"}),
        (COLOUR, {"photometric": "cielab"}),
        (COLOUR, {"photometric": "rgb", "extratags": [(274, "H", 1, 3)]}),
    ],
)
def test_a_file_that_pillow_cannot_open_has_the_colours_of_one_that_it_can(values, options):
    ordinary = decode_picture(tiff(values, **options), "x")
    assert isinstance(ordinary, ArrayPicture)
    assert np.array_equal(seen(tiff(values, **options, **BIG_ENDIAN)), whole(ordinary))


def test_ycbcr_is_converted_and_an_unknown_colour_space_is_named():
    stored = np.asarray(Image.fromarray(COLOUR).convert("YCbCr"))
    data = tiff(stored, photometric="ycbcr", subsampling=(1, 1))
    assert np.abs(seen(data).astype(int) - COLOUR).max() <= 3
    with pytest.raises(BadFile, match="colours, which are CFA"):
        seen(tiff(PLANES[0], photometric="cfa", compression="zstd"))


def test_cmyk_with_alpha_is_laid_over_white():
    cyan = np.uint8([[[255, 0, 0, 0, 255], [255, 0, 0, 0, 0]]])
    assert seen(tiff(cyan, photometric="separated", planarconfig="contig", extrasamples=[2])).tolist() == [
        [[0, 255, 255], [255, 255, 255]]
    ]


def test_a_palette_of_16_bits():
    indices = RANDOM.integers(0, 2**16, (9, 11), np.uint16)
    data, colours = tiff(indices, photometric="palette", colormap=PALETTE), np.moveaxis(PALETTE[:, indices], 0, 2)
    assert np.array_equal(decode_picture(data, "x").values, colours) and np.abs(seen(data) - colours / 257).max() <= 1
    short = decode_picture(retagged(data, ColorMap=PALETTE[:, :256].ravel().tolist()), "x")
    assert np.array_equal(short.values[:, :, 0], indices) and "taken as grey" in short.note


@pytest.mark.parametrize(("dtype", "top"), [("f4", 1), ("f2", 1), (">f8", 1), ("i2", -1), ("u2", 65535)])
def test_white_as_0_is_mirrored_with_its_no_data(dtype, top):
    data = tiff(np.array([[0, 1, 7]], dtype), photometric="miniswhite", **no_data(7))
    low, high = sorted((top, top - 1))
    assert seen(data, 1, ranges=((low, high),), depth="deep").ravel().tolist() == [255, 0, 0]
    assert seen(data, 1, ranges=((top - 20, top),), depth="deep")[0, 2] == 0


def test_white_as_0_for_a_model_of_8_bits_in_a_stack_and_beside_alpha():
    assert seen(tiff(np.float32([[0, 0.2, 1]]), photometric="miniswhite"))[0, :, 0].tolist() == [255, 204, 0]
    stack = tiff(PLANES, photometric="miniswhite", metadata={"axes": "CYX"})
    assert np.array_equal(seen(stack, 4), 255 - np.moveaxis(PLANES, 0, 2))
    pair = tiff(np.uint8([[[200, 255], [200, 0]]]), photometric="miniswhite", extrasamples=[2])
    assert seen(pair, 1).ravel().tolist() == [55, 255]


@pytest.mark.parametrize(
    ("values", "options", "wanted"),
    [
        ([[255, 254]], {}, [[0], [254]]),
        ([[255, 9]], {"colormap": np.full((3, 256), 9 << 8, np.uint16)}, [[0, 0, 0], [9, 9, 9]]),
        ([[[255, 255, 255], [255, 0, 9]]], {"photometric": "rgb"}, [[0, 0, 0], [255, 0, 9]]),
        ([[[255] * 5, [1, 255, 3, 4, 5]]], {"planarconfig": "contig"}, [[0] * 5, [1, 0, 3, 4, 5]]),
    ],
)
def test_no_data_in_8_bits_is_black(values, options, wanted):
    data = tiff(np.uint8(values), **options, **no_data(255))
    assert seen(data, len(wanted[0]))[0].tolist() == wanted and "no data" in decode_picture(data, "x").note


def test_no_data_is_black_for_a_model_of_8_bits_and_ignored_where_no_sample_can_have_it():
    assert seen(tiff(np.float32([[9999, 0.2]]), **no_data(9999)))[0, :, 0].tolist() == [0, 51]
    assert isinstance(decode_picture(tiff(COLOUR, **no_data(-9999)), "x"), ArrayPicture)


def test_a_model_of_format_1_keeps_the_pixels_that_it_was_trained_on():
    assert seen(tiff(np.uint8([[255, 9]]), **no_data(255)), depth="high_byte")[0, :, 0].tolist() == [255, 9]


ENCODERS = {
    "jpeg": imagecodecs.jpeg8_encode,
    "jpeg2000": imagecodecs.jpeg2k_encode,
    "jpegxl": imagecodecs.jpegxl_encode,
    "jpegxr": imagecodecs.jpegxr_encode,
    "lerc": imagecodecs.lerc_encode,
    "png": imagecodecs.png_encode,
    "webp": imagecodecs.webp_encode,
}


@pytest.mark.parametrize("size", [(16, 24), (40, 40), (37, 600), (90, 160)])
def test_the_size_of_a_codestream_is_read_from_its_header(size):
    colour, pixels = np.zeros((*size, 3), np.uint8), size[0] * size[1]
    for name, encode in ENCODERS.items():
        assert claimed_values(encode(colour)) == pixels * (3 if name in ("jpeg", "jpeg2000", "lerc") else 1), name
    others = [imagecodecs.webp_encode(np.zeros((*size, bands), np.uint8), 50, lossless=False) for bands in (3, 4)]
    others += [imagecodecs.jpegls_encode(colour[:, :, 0].copy()), imagecodecs.jpegxl_encode(np.zeros(size, np.uint16))]
    assert [claimed_values(data) for data in others] == [pixels] * 4


def holding(segment, compression, dtype=np.uint8):
    """A small picture whose one strip is `segment`."""
    data = tiff(np.zeros((16, 16, 3), dtype), photometric="rgb", compression=compression, **BIG_ENDIAN)
    return retagged(data, StripOffsets=len(data), StripByteCounts=len(segment)) + segment


@pytest.mark.parametrize("compression", ENCODERS)
def test_a_strip_that_is_larger_than_its_picture_is_not_decoded(compression):
    with pytest.raises(BadFile, match="where its header says 768"):
        decode_picture(holding(ENCODERS[compression](np.zeros((200, 200, 3), np.uint8)), compression), "x")


def test_sizes_that_a_small_file_only_states_are_refused_in_little_memory():
    tiled = tiff(COLOUR, tile=(16, 16), compression="zlib")
    wide = tiff(np.zeros((2, 2, 3)), photometric="rgb", compression="zlib")
    ome = tiff(PLANES, ome=True, metadata={"axes": "CYX"})
    description = tifffile.TiffFile(io.BytesIO(ome)).pages[0].description.replace('SizeT="1"', 'SizeT="9000000"')
    strips = tiff(np.zeros((40, 4000), np.uint16), compression="zlib", rowsperstrip=1, **BIG_ENDIAN)
    cases = {
        retagged(tiled, TileWidth=24000, TileLength=24000): "tiles of 24,000 x 24,000",
        retagged(wide, ImageWidth=16000, ImageLength=16000): "2 GB of pixels",
        retagged(ome, ImageDescription=description): "36,000,000 planes",
        retagged(strips, StripByteCounts=[2**26] * 40): "larger than the file",
        holding(zlib.compress(bytes(2**24)), "lerc"): "Cannot read",
        holding(zlib.compress(bytes(2**24)), "zlib"): "Cannot read",
        tiff(COLOUR, compression="jpeg2000")[:-50]: "truncated",
    }
    tracemalloc.start()
    try:
        for data, reason in cases.items():
            with pytest.raises(BadFile, match=reason):
                decode_picture(data, "x")
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()
