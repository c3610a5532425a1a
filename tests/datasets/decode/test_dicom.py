"""Compressed DICOM files give what pydicom gives for the same values uncompressed, and stay within the limits."""

import io
import struct
import tracemalloc
import zlib

import imagecodecs
import numpy as np
import pytest

from maskwork.datasets.decode.base import BadFile
from maskwork.datasets.decode.images import decode_picture

pydicom = pytest.importorskip("pydicom")

PLAIN, DEFLATED, JPEG = "1.2.840.10008.1.2.1", "1.2.840.10008.1.2.1.99", "1.2.840.10008.1.2.4."
RANDOM = np.random.default_rng(0)
GREY = RANDOM.integers(0, 4096, (20, 28), np.uint16)
COLOUR = RANDOM.integers(0, 256, (20, 28, 3), np.uint8)


def meta(syntax):
    uid = syntax.encode() + b"\0" * (len(syntax) % 2)
    return bytes(128) + b"DICM" + struct.pack("<HH2sH", 2, 0x10, b"UI", len(uid)) + uid


def tags_for(values, **changes):
    tags, buffer = pydicom.Dataset(), pydicom.filebase.DicomBytesIO()
    tags.update({"Rows": values.shape[0], "Columns": values.shape[1], "SamplesPerPixel": values[0, 0].size})
    tags.update({"BitsAllocated": 8 * values.itemsize, "BitsStored": min(12, 8 * values.itemsize)})
    tags.update({"PixelRepresentation": int(values.dtype.kind == "i"), "PlanarConfiguration": 0})
    tags.update({"PhotometricInterpretation": "RGB" if values.ndim == 3 else "MONOCHROME2", **changes})
    buffer.is_little_endian, buffer.is_implicit_VR = True, False
    pydicom.filewriter.write_dataset(buffer, tags)
    return buffer.getvalue()


def element(length, group=0x7FE0):
    return struct.pack("<HH2s2xI", group, 0x10, b"OW", length)


def plain(values, **tags):
    return meta(PLAIN) + tags_for(values, **tags) + element(values.nbytes) + values.tobytes()


def compressed(syntax, values, *frames, **tags):
    items = pydicom.encaps.encapsulate([bytes(frame) for frame in frames], fragments_per_frame=2)
    start = meta(f"{JPEG}{syntax}") + tags_for(values, NumberOfFrames=len(frames), **tags)
    return start + element(2**32 - 1) + items + struct.pack("<HHI", 0xFFFE, 0xE0DD, 0)


def deflated(start, megabytes=0):
    """`start`, and then so many zeros. After a full flush, a block can be repeated."""
    packer = zlib.compressobj(wbits=-zlib.MAX_WBITS)
    first, zeros = (packer.compress(part) + packer.flush(zlib.Z_FULL_FLUSH) for part in (start, bytes(10**6)))
    return meta(DEFLATED) + first + zeros * megabytes + packer.flush()


def values_of(data):
    return decode_picture(data, "x").values


def jpeg(values, **options):
    spaces = {"colorspace": "RGB", "outcolorspace": "RGB"} if values.ndim == 3 else {}
    return imagecodecs.jpeg8_encode(values, bitspersample=min(12, 8 * values.itemsize), **spaces, **options)


LOSSLESS = {
    57: lambda values: jpeg(values, lossless=True, predictor=4),
    70: lambda values: jpeg(values, lossless=True),
    80: imagecodecs.jpegls_encode,
    201: lambda values: imagecodecs.jpeg2k_encode(values, reversible=True, codecformat="j2k"),
}


@pytest.mark.parametrize("syntax", LOSSLESS)
@pytest.mark.parametrize(
    ("values", "tags"),
    [
        (GREY, {"RescaleSlope": 2, "RescaleIntercept": -1000}),
        (GREY, {"PhotometricInterpretation": "MONOCHROME1"}),
        (GREY.astype(np.int16) - 2048, {}),
        (COLOUR[:, :, 0].copy(), {}),
        (COLOUR, {}),
        (COLOUR, {"PhotometricInterpretation": "YBR_FULL"}),
    ],
)
def test_lossless_frames_give_the_values_of_the_plain_file(syntax, values, tags):
    stored = values.view(np.uint16) & 4095 if values.itemsize == 2 else values
    frames = [LOSSLESS[syntax](frame) for frame in (stored, stored * 0)]
    found, wanted = decode_picture(compressed(syntax, values, *frames, **tags), "x"), values_of(plain(values, **tags))
    assert found.values.dtype == wanted.dtype and "first frame" in found.note
    np.testing.assert_allclose(found.values, wanted, atol="YBR_FULL" in tags.values(), rtol=0)


def test_lossy_frames_and_deep_colour():
    deep = COLOUR.astype(np.uint16) * 16
    cases = [
        (51, GREY, jpeg(GREY, level=100), 4),
        (51, deep, jpeg(deep, level=100, subsampling="444"), 4),
        (81, GREY, imagecodecs.jpegls_encode(GREY, level=2), 2),
        (90, deep, LOSSLESS[201](deep), 0),
    ]
    for syntax, values, frame, error in cases:
        assert np.abs(values_of(compressed(syntax, values, frame)).squeeze().astype(int) - values).max() <= error


@pytest.mark.parametrize("syntax", [50, 70, 80, 90])
def test_a_frame_that_is_larger_than_its_header_says_is_not_decoded(syntax):
    encode = {50: jpeg, 90: LOSSLESS[201], **LOSSLESS}[syntax]
    with pytest.raises(BadFile, match="holds 40,000 values, where its header says 560"):
        values_of(compressed(syntax, COLOUR[:, :, 0], encode(np.zeros((200, 200), np.uint8))))


def test_a_frame_that_is_cut_short_or_unlike_its_header_is_refused():
    frame = LOSSLESS[70](GREY)
    cases = {
        compressed(70, GREY, frame[:-300]): "truncated",
        compressed(70, GREY.T, frame): r"has the shape \[20, 28\]",
        compressed(70, GREY.astype(np.uint8), frame): "deeper samples",
        deflated(plain(GREY)[len(meta(PLAIN)) :])[:-20]: "truncated",
    }
    for data, reason in cases.items():
        with pytest.raises(BadFile, match=reason):
            values_of(data)


@pytest.fixture
def little_memory():
    values_of(plain(GREY))  # so that imports do not count
    tracemalloc.start()
    yield
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 70 * 10**6


def test_a_deflated_file_gives_pydicoms_values():
    for values in (GREY, np.tile(GREY, (110, 110))):  # the second is larger than the limit for tags
        data = deflated(plain(values)[len(meta(PLAIN)) :])
        assert np.array_equal(values_of(data)[:, :, 0], pydicom.dcmread(io.BytesIO(data)).pixel_array)


def test_only_the_first_of_many_deflated_frames_is_kept(little_memory):
    first = np.tile(GREY, (50, 20))[:, :500]
    start = tags_for(first, NumberOfFrames=101) + element(101 * first.nbytes) + first.tobytes()
    found = decode_picture(deflated(start, 100), "x")
    assert np.array_equal(found.values[:, :, 0], first) and "first frame" in found.note


HUGE = 3500 * 10**6


@pytest.mark.parametrize(
    ("start", "reason"),
    [
        (lambda: tags_for(GREY, Rows=50000, Columns=35000) + element(HUGE), "megapixels"),
        (lambda: element(HUGE, group=9), "8 MB beside its pixels"),
        (bytes, "8 MB beside its pixels"),
    ],
)
def test_a_small_deflated_file_that_holds_gigabytes_is_refused(start, reason, little_memory):
    with pytest.raises(BadFile, match=reason):
        values_of(deflated(start(), HUGE // 10**6))


def test_gigabytes_after_the_first_deflated_frame_are_never_inflated(little_memory):
    start = tags_for(GREY) + element(GREY.nbytes) + GREY.tobytes()
    assert np.array_equal(values_of(deflated(start, HUGE // 10**6))[:, :, 0], GREY)


def test_a_deflated_file_of_countless_tags_is_refused(monkeypatch):
    monkeypatch.setattr("maskwork.datasets.decode.dicom.deflated._MOST_READS", 1000)
    sequence = struct.pack("<HH2s2xI", 9, 0x10, b"SQ", 2**32 - 1)
    with pytest.raises(BadFile, match="far more tags"):
        values_of(deflated(sequence + struct.pack("<HHI", 0xFFFE, 0xE000, 0) * 2000))
