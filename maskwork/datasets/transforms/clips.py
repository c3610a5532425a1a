"""Which frames of a video make a clip."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from maskwork.datasets.decode.base import Video

LONGEST_PAUSE = 10.0  # seconds; a break in a recording would otherwise fill most clips with one still frame
_LONGEST_STRIDE = 2**53  # longer than any video, and finite


class Clips(NamedTuple):
    """How frames are taken from a video."""

    stride: int = 1
    fps: float | None = None
    per_video: int = 1

    def frames(self, video: Video, length: int, clip: int, place: float) -> list[int]:
        if self.fps and video.frame_times is not None:
            return timed_frames(video.frame_times, length, self.fps, place, clip, self.per_video)
        stride = stride_for(video.fps, self.fps) if self.fps and video.fps else self.stride
        return clip_frames(video.frame_count, length, stride, place, clip, self.per_video)


def clip_frames(frame_count: int, frames: int, stride: int, place: float, clip: int = 0, clips: int = 1) -> list[int]:
    """The frame numbers of one of a video's `clips`, each of which has an equal segment to itself.

    The clip spans `frames * stride` frames, and `place` in [0, 1) moves it from the segment's start to its end.
    A shorter segment is sampled whole at about the same stride, and then its last frame repeats.
    """
    length = max(1, frame_count // clips)
    span = min(frames * stride, length)
    room = length - span
    first = clip * frame_count // clips + min(int(place * (room + 1)), room)
    taken = max(1, span // stride)
    offsets = [min(i * span // max(1, taken - 1), span - 1) for i in range(taken)] + [span - 1] * (frames - taken)
    return [first + offset for offset in offsets]


def timed_frames(times: np.ndarray, frames: int, fps: float, place: float, clip: int = 0, clips: int = 1) -> list[int]:
    """`clip_frames` for frames shown at uneven `times`: the clip of a steady recording of the video as it plays.

    A pause counts for LONGEST_PAUSE at most, or for the clip's span if that is longer, so no clip is sped up.
    """
    gaps = np.diff(times)
    period = _usual_period(gaps)
    rate = 1 / period
    stride = _stride(round(rate) if math.isclose(rate, round(rate), rel_tol=0.02) else rate, fps)
    shown = np.append(0, np.minimum(gaps, max(LONGEST_PAUSE, frames * stride * period)).cumsum())
    ticks = clip_frames(round(float(shown[-1]) / period) + 1, frames, stride, place, clip, clips)
    return (np.searchsorted(shown, (np.array(ticks, float) + 0.5) * period, side="right") - 1).tolist()


def _usual_period(gaps: np.ndarray) -> float:
    """The time between frames where the video runs at full rate, averaged over rounding and jitter."""
    short = np.quantile(gaps[gaps > 0], 0.25, method="lower")
    return float(gaps[abs(gaps - short) < 0.6 * short].mean())


def stride_for(video_fps: float, wanted_fps: float) -> int:
    """The stride that gives at least about `wanted_fps`. A rate such as 29.97 counts as the next whole number."""
    return _stride(math.ceil(video_fps), wanted_fps)


def _stride(rate: float, wanted_fps: float) -> int:
    return max(1, math.floor(min(rate / wanted_fps, _LONGEST_STRIDE)))
