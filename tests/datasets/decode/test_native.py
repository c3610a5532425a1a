"""Each C kernel against the library that stands in for it. .ci/run repeats these under the sanitisers."""

import contextlib

import numpy as np
import pytest
import simplejpeg
import torch
from PIL import Image

from maskwork.config.schema.tasks import AugmentSettings
from maskwork.datasets.decode import native
from maskwork.datasets.decode.base import Box
from maskwork.datasets.decode.images import open_picture
from maskwork.datasets.decode.profiles import through
from maskwork.datasets.decode.raster import Raster
from maskwork.datasets.decode.resize import mirror, resize
from maskwork.datasets.draws import Draws
from maskwork.datasets.transforms.augment import Augment
from maskwork.datasets.transforms.warps import fast_operations
from maskwork.geometry import IMAGENET_MEAN, IMAGENET_STD
from maskwork.pixels import Profile
from tests.datasets.sample_files import encode, noise, random_box, scene

pytestmark = pytest.mark.skipif(not native.cut_jpeg, reason="the C kernels are not built")
needs_avx2 = pytest.mark.skipif(not native.resize, reason="these kernels need AVX2")

# Noise at quality 100 has full blocks and long codes; a flat picture's own tables lack most DC differences.
PICTURES = {
    "noise": noise(75, 90),
    "scene": scene(75, 90),
    "ramp": Image.linear_gradient("L").rotate(90).resize((90, 75)).convert("RGB"),
    "grey": noise(75, 90).convert("L"),
}
CODINGS = [
    {},
    {"quality": 100},
    {"quality": 5, "optimize": True},
    {"quality": 95, "optimize": True},
    {"restart_marker_blocks": 1},
    {"restart_marker_blocks": 5, "optimize": True},
    {"restart_marker_rows": 2},
]


def decode(data):
    """Without interpolated colour, a pixel depends on its own unit alone. Any flaw in the stream is an error."""
    return simplejpeg.decode_jpeg(data, fastupsample=True, strict=True)


def cut(data, box):
    """From an array, which unlike bytes has no spare byte at its end to hide an overrun."""
    return native.cut_jpeg(np.frombuffer(data, np.uint8).copy(), *box)


def assert_cuts_are_exact(data, rng, count):
    whole = decode(data)
    for box in [Box(0, 0, *whole.shape[:2]), *(random_box(rng, *whole.shape[:2]) for _ in range(count))]:
        part, (top, left, height, width) = cut(data, box)
        assert 0 <= box.top - top < 16 and 0 <= top + height - box.top - box.height < 16
        assert 0 <= box.left - left < 32 and 0 <= left + width - box.left - box.width < 32
        assert np.array_equal(decode(part), whole[top : top + height, left : left + width])


@pytest.mark.parametrize("picture", PICTURES)
@pytest.mark.parametrize("coding", CODINGS, ids=str)
def test_a_cut_decodes_to_that_part_of_the_whole(picture, coding):
    for subsampling in ("4:4:4", "4:2:2", "4:2:0"):
        data = encode(PICTURES[picture], subsampling=subsampling, **coding)
        assert_cuts_are_exact(data, np.random.default_rng(0), 15)


@pytest.mark.parametrize("subsampling", ["440", "411"])
def test_rarer_subsamplings_are_cut_too(subsampling):
    data = simplejpeg.encode_jpeg(np.array(PICTURES["noise"]), colorsubsampling=subsampling)
    assert_cuts_are_exact(data, np.random.default_rng(0), 30)


def test_a_cut_keeps_the_colour_space_and_drops_the_metadata():
    data = encode(PICTURES["scene"], keep_rgb=True, comment=b"a remark")
    assert_cuts_are_exact(data, np.random.default_rng(0), 3)
    assert b"a remark" not in cut(data, Box(0, 0, 8, 8))[0]


def test_a_scan_header_with_zeros_for_its_range_is_mended():
    data, box = encode(PICTURES["scene"]), Box(8, 8, 40, 40)
    end = data.index(b"\xff\xda") + 14
    assert data[end - 3 : end] == bytes([0, 63, 0])
    assert cut(data[: end - 3] + bytes(3) + data[end:], box) == cut(data, box) is not None


def test_real_photographs_are_cut_exactly(real_data):
    for path in sorted((real_data / "photos").iterdir()):
        assert_cuts_are_exact(path.read_bytes(), np.random.default_rng(0), 2)


def test_what_cannot_be_cut_is_declined():
    picture, box = PICTURES["scene"], Box(8, 8, 40, 40)
    plain, tiled = encode(picture), encode(picture, restart_marker_blocks=1)
    others = [encode(picture, progressive=True), encode(picture.convert("CMYK")), encode(picture, "PNG"), b""]
    short_scan = plain[: plain.index(b"\xff\xda") + 60] + b"\xff\xd9"
    for data in [*others, short_scan, tiled.replace(b"\xff\xd3", b"\xff\xd4")]:
        assert cut(data, box) is None
    assert not any(cut(data[:length], box) for data in (plain, tiled) for length in range(len(data)))
    for outside in [(-1, 0, 8, 8), (0, 0, 76, 8), (0, 89, 8, 2), (0, 0, 0, 8), (2**31 - 1, 0, 2**31 - 1, 8)]:
        assert cut(plain, outside) is None


@pytest.mark.parametrize("coding", CODINGS, ids=str)
def test_a_damaged_file_is_declined_or_cut_as_it_is(coding):
    rng, data = np.random.default_rng(0), encode(scene(40, 56), **coding)
    declined = compared = 0
    for _ in range(1500):
        damaged = np.frombuffer(data, np.uint8).copy()
        damaged[rng.integers(len(data), size=2)] = rng.choice([0, 1, 0xFF, rng.integers(256)], 2)
        if not (found := cut(damaged, random_box(rng, 40, 56))):
            declined += 1
            continue
        top, left, height, width = found[1]
        with contextlib.suppress(ValueError):  # the damage may lie outside the cut, or in what only a decoder reads
            if np.prod(simplejpeg.decode_jpeg_header(damaged)[:2]) < 10**5:
                assert np.array_equal(decode(damaged)[top : top + height, left : left + width], decode(found[0]))
                compared += 1
    assert declined > 20 and compared > 20


@needs_avx2
def test_resizing_gives_torchs_pixels(drop_kernels):
    rng, pixels = np.random.default_rng(0), np.array(noise(300, 300))
    cases = [(pixels[:1, :1], (5, 7)), (pixels, (1, 1)), (pixels[::-1, ::-1], (224, 224)), (pixels[:, :9], (300, 40))]
    for _ in range(150):
        height, width, *size = (2 ** rng.uniform(0, 8.2, 4)).astype(int).tolist()
        cases.append((pixels[-height:, -width:], tuple(size)))  # at the array's end, so that an overrun leaves it
    ours = [resize(*case) for case in cases]
    drop_kernels()
    allowed = 0 if torch.__version__ >= "2.1" else 2  # older torch has no such resize, and Pillow rounds differently
    assert max(abs(resize(*case) - found.astype(int)).max() for case, found in zip(cases, ours)) <= allowed


@needs_avx2
def test_mirroring_at_every_width():
    for width in range(1, 40):
        pixels = np.array(noise(3, width))
        assert np.array_equal(mirror(pixels), pixels[:, ::-1])


@needs_avx2
@pytest.mark.parametrize("name", ["ShearX", "ShearY", "TranslateXRel", "TranslateYRel", "Rotate"])
def test_warps_give_timms_pixels(name):
    from timm.data.auto_augment import NAME_TO_OP

    options = {"fillcolor": (124, 116, 104), "resample": Image.BICUBIC}
    for image in (noise(45, 35), scene(32, 32), noise(1, 2)):
        for amount in (0, 0.013, -0.27, 0.5, 1.7, -27.3, 90):
            ours, theirs = (ops[name](image, amount, **options) for ops in (fast_operations(), NAME_TO_OP))
            assert np.array_equal(ours, theirs)


@needs_avx2
def test_arrays_that_a_kernel_cannot_take_are_refused():
    good = np.zeros((4, 6, 3), np.uint8)
    for bad in (good[:, ::2], good[..., ::-1], good[:0], good[0], good[..., :2], good.astype(np.int8)):
        for arrays in ((bad, good), (good, bad)):
            with pytest.raises(ValueError, match="uint8"):
                native.resize(*arrays)
    with pytest.raises(ValueError, match="read-only"):
        native.resize(good, np.broadcast_to(good, good.shape))
    with pytest.raises(ValueError, match="size"):
        native.mirror(good, good[1:].copy())
    native.warp(good, nowhere := good.copy(), [float("nan"), 0, 0, 0, float("inf"), 0], (1, 2, 3))
    assert (nowhere == (1, 2, 3)).all()


@pytest.mark.skipif(torch.__version__ < "2.1", reason="there Pillow resizes, and rounds differently")
def test_augmented_crops_do_not_depend_on_the_kernels(tmp_path, drop_kernels):
    def crops():
        rng, found = np.random.default_rng(0), []
        for coding in CODINGS:
            for subsampling in ("4:4:4", "4:2:0"):
                (tmp_path / "x.jpg").write_bytes(encode(noise(150, 200), subsampling=subsampling, **coding))
                picture = open_picture(str(tmp_path / "x.jpg"))
                found += [picture.crop(random_box(rng, 150, 200), (side, side)) for side in (8, 16, 32, 64) * 2]
        return Augment(AugmentSettings(), IMAGENET_MEAN, IMAGENET_STD)(found, Draws(range(len(found))))

    ours = crops()
    drop_kernels()
    assert all(np.array_equal(a, b) for a, b in zip(ours, crops()))


@pytest.mark.parametrize("seed", range(40))
def test_deep_crops_do_not_depend_on_the_kernel(seed, drop_kernels):
    generator, bands = np.random.default_rng(seed), [1, 2, 3, 8, 13][seed % 5]
    height, width, *size = generator.integers(1, 90, 4).tolist()
    values = generator.integers(0, 5000, (height, width, bands)).astype(["uint16", "float32", ">i4"][seed % 3])
    if seed % 3 == 1:
        values.flat[::7] = generator.choice([np.nan, np.inf, -np.inf, 3e38, -3e38], values.flat[::7].shape)
    unaligned = np.frombuffer(b"0" + values.tobytes(), values.dtype, offset=1).reshape(values.shape)
    ranges = tuple((100.0 * band, 4000.0) for band in range(bands))
    picture = through(Profile(bands, None, ranges, "deep"), Raster(unaligned, "x"), "x")
    box = random_box(generator, height, width)
    fast = [picture.crop(box, wanted) for wanted in (size, box[2:])]
    drop_kernels()
    for found, wanted in zip(fast, (size, box[2:])):
        np.testing.assert_allclose(found, picture.crop(box, wanted), rtol=1e-3, atol=2e-3)
