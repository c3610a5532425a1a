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

# How far the timestamps of a steady video may stray, in frames.
_SLACK = 0.4  # more than a coarse time base adds, and less than a dropped frame
_SPARSE_SLACK = 2  # where only some frames have a timestamp, it can be a neighbour's
_END_SLACK = 8  # for the first and last _END_FRAMES, among which a cut through reordered frames leaves holes
_END_FRAMES = 3


class Timeline(NamedTuple):
    """Frames are numbered in the order shown. Times are in the stream's time base."""

    times: np.ndarray  # per frame, ascending: the frame is the first whose timestamp is at least this
    keyframes: np.ndarray  # the numbers of the frames known to need no earlier one
    seekable: bool = True  # False without usable timestamps: then `times` counts frames from the start
    exact: bool = True  # whether `times` are the timestamps themselves
    seconds: np.ndarray | None = None  # per frame, from the first; None if the rate is steady or cannot be told


def read_timeline(container: InputContainer, stream: VideoStream) -> Timeline:
    """Raises ValueError, with the reason, for a video without frames or with too many."""
    timed = _can_seek(container, stream)
    rate, large = stream.average_rate, (container.size or 0) > MAX_SCANNED_BYTES
    if timed and large and rate and rate == stream.base_rate and container.duration:
        second = ticks_per_second(stream)
        return _from_both_ends(container, stream, second / rate, int((container.duration / 1e6 + 1) * second))
    stamps, decode_stamps, keyframes = [], [], []
    for packet in _shown_packets(container, stream):
        stamps.append(packet.pts)
        decode_stamps.append(packet.dts)
        if packet.is_keyframe:
            keyframes.append(packet.pts or 0)
        if len(stamps) > MAX_FRAMES:
            break
    _check_length(len(stamps))
    complete = None not in stamps
    if timed and complete:
        times = np.unique(np.array(stamps, np.int64))
        seconds = _uneven_seconds(container, stream, times, _SLACK)
        return Timeline(times, np.searchsorted(times, keyframes), seconds=seconds)
    if not complete or container.format.name in ("avi", "asf"):  # these store the times of decoding only
        stamps = decode_stamps
    seconds = _uneven_seconds(container, stream, _filled_in(stamps), _SPARSE_SLACK if None in stamps else _SLACK)
    return Timeline(np.arange(len(stamps)), np.zeros(0), seekable=False, exact=False, seconds=seconds)


def ticks_per_second(stream: VideoStream) -> float:
    return float(1 / (stream.time_base or 1))


def _can_seek(container: InputContainer, stream: VideoStream) -> bool:
    if container.format.name == "avi":  # stores the order of decoding only, which is wrong for reordered frames
        return not stream.codec_context.has_b_frames
    return container.format.name.split(",")[0] in ("mov", "matroska", "mpegts", "mpeg")


def _from_both_ends(container: InputContainer, stream: VideoStream, period: float, past_end: int) -> Timeline:
    """A large file that states a steady rate: its first and last timestamps give all the others.

    Should the rate vary after all, frames are skipped or repeated to keep to the stated one.
    """
    first = stream.start_time or 0
    container.seek(first + past_end, stream=stream)
    last = max((packet.pts or 0 for packet in _shown_packets(container, stream)), default=None)
    if last is None:  # formats without an index seek past their last frame
        container.seek(first, stream=stream)
        last = max((packet.pts or 0 for packet in _shown_packets(container, stream)), default=first - 1)
    count = round((last - first) / period) + 1
    _check_length(count)
    return Timeline(np.ceil(first + (np.arange(count) - 0.5) * period).astype(np.int64), np.zeros(0), exact=False)


def _filled_in(stamps: list[int | None]) -> np.ndarray:
    """Ascending, with missing stamps spread evenly between the others. With too few to go by, the rate is steady."""
    times, numbers = np.array(stamps, float), np.arange(len(stamps))
    known = numbers[~np.isnan(times)]
    if len(known) < 2:
        return numbers
    ascending = np.sort(times[known])
    period = (ascending[-1] - ascending[0]) / (known[-1] - known[0])
    return np.interp(numbers, known, ascending) + period * (numbers - numbers.clip(known[0], known[-1]))


def _uneven_seconds(
    container: InputContainer, stream: VideoStream, times: np.ndarray, slack: float
) -> np.ndarray | None:
    """The ascending `times` as seconds from the first, or None if the stated rate describes them."""
    seconds, count = (times - float(times[0])) / ticks_per_second(stream), len(times)
    if seconds[-1] <= 0:
        return None
    first = _END_FRAMES if count > 4 * _END_FRAMES else 0
    last = count - 1 - first
    period = (seconds[last] - seconds[first]) / (last - first)
    error = abs(seconds - seconds[first] - period * (np.arange(count) - first))
    allowed = max(slack * period, 0.001)  # timestamps are often rounded to milliseconds
    if error[first : last + 1].max() > allowed or error.max() > _END_SLACK * period:
        return seconds
    if container.format.name.startswith("mov") and stream.average_rate:  # the mean includes frames trimmed off
        miscounted = count * abs(period * float(stream.average_rate) - 1)
        return seconds if miscounted > max(_END_SLACK, 0.05 * count) else None
    return None


def _shown_packets(container: InputContainer, stream: VideoStream) -> Iterator[Packet]:
    """Leaves out the empty packet that ends the stream, and frames that an edit has trimmed off."""
    return (packet for packet in container.demux(stream) if packet.size and not packet.is_discard)


def _check_length(count: int) -> None:
    if count < 1:
        raise ValueError("it has no frames")
    if count > MAX_FRAMES:
        raise ValueError(f"it has more than the limit of {MAX_FRAMES:,} frames; split it into parts")
