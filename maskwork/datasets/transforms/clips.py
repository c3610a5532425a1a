"""Which frames of a video make a clip."""

from __future__ import annotations

import math
from typing import NamedTuple

from maskwork.datasets.decode.base import Video


class Clips(NamedTuple):
    """How frames are taken from a video."""

    stride: int = 1
    fps: float | None = None
    per_video: int = 1

    def frames(self, video: Video, length: int, clip: int, place: float) -> list[int]:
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


def stride_for(video_fps: float, wanted_fps: float) -> int:
    """The stride that gives at least about `wanted_fps`. A rate such as 29.97 counts as the next whole number."""
    return max(1, math.floor(math.ceil(video_fps) / wanted_fps))
