import av
import numpy as np
import pytest

from maskwork.datasets.decode.base import Box
from maskwork.datasets.decode.video.colour import HLG, PQ, to_sdr
from maskwork.datasets.decode.video.files import VideoFile

COLOURS = np.array([(200, 40, 40), (60, 160, 80), (70, 90, 210), (128, 128, 128), (30, 30, 30), (0, 0, 0)])
BT709, UNSTATED, BT601, BT2020, P3 = 1, 2, 6, 9, 12
LUMA = {BT709: (0.2126, 0.7152, 0.0722), BT601: (0.299, 0.587, 0.114), BT2020: (0.2627, 0.678, 0.0593)}
FROM_BT709 = {
    BT709: np.eye(3),
    BT2020: np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]),
    P3: np.array([[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]]),
}


def read_back(path, signals, bits, matrix, full=False, transfer=UNSTATED, primaries=UNSTATED):
    """Stores one flat frame without loss for each RGB signal in [0, 1], and gives the colours that are read."""
    weights = LUMA.get(matrix, LUMA[BT601])
    y = signals @ weights
    u, v = (signals[:, 2] - y) / (2 - 2 * weights[2]), (signals[:, 0] - y) / (2 - 2 * weights[0])
    step, layout = 2 ** (bits - 8), "yuv420p" if bits == 8 else "yuv420p10le"
    black, luma_span, chroma_span = (0, 2**bits - 1, 2**bits - 1) if full else (16 * step, 219 * step, 224 * step)
    with av.open(str(path), "w") as container:
        codec, options = ("libvpx-vp9", {"lossless": "1"}) if path.suffix == ".webm" else ("libx264", {"qp": "0"})
        stream = container.add_stream(codec, rate=30, options=options)
        stream.height, stream.width, stream.pix_fmt = 32, 32, layout
        tags = stream.codec_context
        tags.colorspace, tags.color_range, tags.color_trc, tags.color_primaries = matrix, 1 + full, transfer, primaries
        for codes in zip(black + luma_span * y, 128 * step + chroma_span * u, 128 * step + chroma_span * v):
            frame = av.VideoFrame(32, 32, layout)
            for plane, code in zip(frame.planes, codes):
                plane.update(
                    np.full(plane.buffer_size, round(code), "u1" if bits == 8 else "<u2").tobytes()[: plane.buffer_size]
                )
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return VideoFile(str(path)).crop(range(len(signals)), Box(0, 0, 32, 32), (4, 6))[:, 2, 3].astype(int)


def hdr_signals(nits, transfer):
    if transfer == PQ:
        power = (nits / 10_000) ** (2610 / 16384)
        return ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)
    scene = nits / 1000 * np.maximum(nits @ LUMA[BT2020] / 1000, 1e-9)[:, None] ** (1 / 1.2 - 1)
    bright = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), bright)


@pytest.mark.parametrize("full", [False, True], ids=["limited", "full"])
@pytest.mark.parametrize("matrix", [BT709, BT601, BT2020, UNSTATED])
@pytest.mark.parametrize(("name", "bits"), [("a.mp4", 8), ("a.mp4", 10), ("a.webm", 8)])
def test_ordinary_video_has_its_own_colours(tmp_path, name, bits, matrix, full):
    np.testing.assert_allclose(read_back(tmp_path / name, COLOURS / 255, bits, matrix, full), COLOURS, atol=4)


@pytest.mark.parametrize("layout", ["gray", "bgr0"])
def test_grey_and_rgb_video_keep_their_levels(tmp_path, layout):
    with av.open(str(tmp_path / "a.avi"), "w") as container:
        stream = container.add_stream("ffv1", rate=30)
        stream.height, stream.width, stream.pix_fmt = 16, 16, layout
        container.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((16, 16, 3), 30, np.uint8), "rgb24")))
        container.mux(stream.encode(None))
    assert (VideoFile(str(tmp_path / "a.avi")).crop([0], Box(0, 0, 16, 16), (4, 4)) == 30).all()


@pytest.mark.parametrize(
    ("transfer", "primaries", "full"),
    [(HLG, BT2020, False), (HLG, BT2020, True), (PQ, BT2020, False), (PQ, P3, False), (PQ, BT709, True)],
)
def test_hdr_has_the_colours_of_ordinary_video(tmp_path, transfer, primaries, full):
    signals = hdr_signals(203 * (COLOURS / 255) ** 2.4 @ FROM_BT709[primaries].T, transfer)
    seen = read_back(tmp_path / "a.mov", signals, 10, BT2020, full, transfer, primaries)
    np.testing.assert_allclose(seen, COLOURS, atol=4)


@pytest.mark.parametrize("transfer", [HLG, PQ])
def test_highlights_stay_apart_and_keep_their_hue(tmp_path, transfer):
    nits = np.array([[203] * 3, [400] * 3, [1000] * 3, FROM_BT709[BT2020] @ (800, 200, 50)])
    *greys, orange = read_back(tmp_path / "a.mov", hdr_signals(nits, transfer), 10, BT2020, False, transfer, BT2020)
    np.testing.assert_allclose(greys, [[241] * 3, [250] * 3, [253] * 3], atol=1)
    np.testing.assert_allclose(orange, 253 * np.array([1, 1 / 4, 1 / 16]) ** (1 / 2.4), atol=4)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("transfer", [HLG, PQ])
def test_colours_outside_the_ordinary_gamut_are_clipped(transfer):
    pure = 255 * np.eye(3, dtype=np.uint8)[None]
    np.testing.assert_allclose(to_sdr(pure, transfer, BT2020), pure, atol=3)
