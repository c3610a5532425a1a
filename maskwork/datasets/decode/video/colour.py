"""Decoded video frames as ordinary RGB, whatever their matrix, range and transfer curve."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from av import VideoFrame
    from av.video.reformatter import VideoReformatter

    from maskwork.geometry import Size

PQ, HLG = 16, 18  # transfer curves, numbered as in ITU-T H.273
_FULL_RANGE = 2
_WHITE_NITS = 203  # reference white, by ITU-R BT.2408
_HLG_PEAK_NITS, _HLG_GAMMA = 1000, 1.2  # the reference display of ITU-R BT.2100
_SDR_GAMMA = 2.4  # ITU-R BT.1886, so that a scene has the same pixels in HDR as in ordinary video
_KNEE = 0.75  # light up to this share of white is kept, and all that is brighter shares the rest

# Linear light to the primaries of BT.709 and sRGB, by the H.273 number of the video's own.
_FROM_BT2020 = np.array([[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]])
_FROM_P3 = np.array([[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]])
_TO_BT709 = {1: np.eye(3), 9: _FROM_BT2020, 12: _FROM_P3}
_BT709_LUMINANCE = np.array([0.2126, 0.7152, 0.0722], np.float32)


def to_rgb(converter: VideoReformatter, frame: VideoFrame, size: Size, transfer: int) -> np.ndarray:
    """uint8 `[*size, 3]` by the frame's own matrix and range, still on its own transfer curve."""
    height, width = size
    layout = "gbrp" if transfer in _LIGHT else "rgb24"  # rgb24 comes out a little dark, which HDR's curves magnify
    # Older PyAV heeds the frame's matrix and range only when it is given two ranges that differ.
    if frame.color_range == _FULL_RANGE or frame.format.name.startswith(("yuvj", "gray")):
        return converter.reformat(frame, width, height, layout, src_color_range=_FULL_RANGE).to_ndarray()
    return converter.reformat(frame, width, height, layout, dst_color_range=_FULL_RANGE).to_ndarray()


def to_sdr(pixels: np.ndarray, transfer: int, primaries: int) -> np.ndarray:
    """uint8 `[H, W, 3]` with PQ or HLG turned into ordinary pixels. Any other comes back as it is."""
    if transfer not in _LIGHT:
        return pixels
    channels = _LIGHT[transfer].take(pixels.reshape(-1, 3).T)  # [3, H * W]: long rows keep NumPy fast
    light = _mix(_TO_BT709.get(primaries, _FROM_BT2020).astype(np.float32), channels)
    if transfer == HLG:  # it holds the scene's light, to which the display adds contrast
        luminance = np.maximum(_mix(_BT709_LUMINANCE, light), 0)
        light *= luminance ** (_HLG_GAMMA - 1) * (_HLG_PEAK_NITS / _WHITE_NITS)
    light = _roll_off(np.maximum(light, 0))
    codes = (255 * light ** (1 / _SDR_GAMMA) + 0.5).astype(np.uint8)
    return np.stack(list(codes), axis=-1).reshape(pixels.shape)


def _mix(weights: np.ndarray, channels: np.ndarray) -> np.ndarray:
    """`weights @ channels`, without the threads that BLAS would start in every worker."""
    return np.einsum("...c,cn->...n", weights, channels)


def _roll_off(light: np.ndarray) -> np.ndarray:
    """Brings highlights below 1 without clipping them. A pixel's channels are scaled alike, which keeps its hue."""
    brightest = np.maximum(light.max(axis=0), _KNEE)
    excess, room = brightest - _KNEE, 1 - _KNEE
    return light * ((_KNEE + room * excess / (excess + room)) / brightest)


def _pq_light(signal: np.ndarray) -> np.ndarray:
    """The display's light by BT.2100, where reference white is 1."""
    root = signal ** (1 / 78.84375)
    nits = 10_000 * (np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593017578125)
    return nits / _WHITE_NITS


def _hlg_light(signal: np.ndarray) -> np.ndarray:
    """The scene's light by BT.2100, where the peak is 1."""
    return np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)


_SIGNALS = np.arange(256) / 255
_LIGHT = {PQ: _pq_light(_SIGNALS).astype(np.float32), HLG: _hlg_light(_SIGNALS).astype(np.float32)}
