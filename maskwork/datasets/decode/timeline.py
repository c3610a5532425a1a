"""When each frame of a video is shown, found without decoding and without believing the header's frame count."""

from __future__ import annotations

from typing import TYPE_CHECKING, Iterator, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from av import Packet
    from av.container import InputContainer
    from av.video.stream import VideoStream

MAX_FRAMES = 5_000_000  # 23 hours at 60 frames/s
MAX_SCANNED_BYTES = 32 << 20  # reading more than this for one clip costs more than decoding the clip


class Timeline(NamedTuple):
    """Frames are numbered in the order shown. Times are in the stream's time base."""

    times: np.ndarray  # per frame, ascending: the frame is the first whose timestamp is at least this
    keyframes: np.ndarray  # the numbers of the frames known to need no earlier one
    seekable: bool = True  # False without usable timestamps: then `times` counts frames from the start
    exact: bool = True  # whether `times` are the timestamps themselves


def read_timeline(container: InputContainer, stream: VideoStream) -> Timeline:
    """Raises ValueError, with the reason, for a video without frames or with too many."""
    timed = _can_seek(container, stream)
    rate, large = stream.average_rate, (container.size or 0) > MAX_SCANNED_BYTES
    if timed and large and rate and rate == stream.base_rate and container.duration:
        second = ticks_per_second(stream)
        return _from_both_ends(container, stream, second / rate, int((container.duration / 1e6 + 1) * second))
    times, keyframes = [], []
    for packet in _shown_packets(container, stream):
        timed = timed and packet.pts is not None
        times.append(packet.pts or 0)
        if packet.is_keyframe:
            keyframes.append(times[-1])
        if len(times) > MAX_FRAMES:
            break
    _check_length(len(times))
    if not timed:
        return Timeline(np.arange(len(times)), np.zeros(0), seekable=False, exact=False)
    ascending = np.unique(times)
    return Timeline(ascending, np.searchsorted(ascending, keyframes))


def ticks_per_second(stream: VideoStream) -> float:
    return float(1 / (stream.time_base or 1))


def _can_seek(container: InputContainer, stream: VideoStream) -> bool:
    if container.format.name == "avi":  # stores the order of decoding only, which is wrong for reordered frames
        return not stream.codec_context.has_b_frames
    return container.format.name.split(",")[0] in ("mov", "matroska", "mpegts", "mpeg")


def _from_both_ends(container: InputContainer, stream: VideoStream, period: float, past_end: int) -> Timeline:
    """A large file with a steady rate: its first and last timestamps give all the others."""
    first = stream.start_time or 0
    container.seek(first + past_end, stream=stream)
    last = max((packet.pts or 0 for packet in _shown_packets(container, stream)), default=None)
    if last is None:  # formats without an index seek past their last frame
        container.seek(first, stream=stream)
        last = max((packet.pts or 0 for packet in _shown_packets(container, stream)), default=first - 1)
    count = round((last - first) / period) + 1
    _check_length(count)
    return Timeline(np.ceil(first + (np.arange(count) - 0.5) * period).astype(np.int64), np.zeros(0), exact=False)


def _shown_packets(container: InputContainer, stream: VideoStream) -> Iterator[Packet]:
    """Leaves out the empty packet that ends the stream, and frames that an edit has trimmed off."""
    return (packet for packet in container.demux(stream) if packet.size and not packet.is_discard)


def _check_length(count: int) -> None:
    if count < 1:
        raise ValueError("it has no frames")
    if count > MAX_FRAMES:
        raise ValueError(f"it has more than the limit of {MAX_FRAMES:,} frames; split it into parts")
