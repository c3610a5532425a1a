"""Videos from files, through PyAV, and from ordered images. No file stays open between calls."""

from __future__ import annotations

import contextlib
import os
import stat
from itertools import chain, groupby
from typing import TYPE_CHECKING, Callable, Iterator, Sequence

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from maskwork.datasets.decode.base import BadFile, Box, Picture
from maskwork.datasets.decode.images import open_picture
from maskwork.datasets.decode.resize import resize
from maskwork.datasets.decode.video.colour import to_rgb, to_sdr
from maskwork.datasets.decode.video.timeline import read_timeline, ticks_per_second
from maskwork.datasets.decode.video.truncation import missing_bytes
from maskwork.geometry import Size

if TYPE_CHECKING:
    from av.container import InputContainer
    from av.video.stream import VideoStream

MAX_FRAME_PIXELS = 8192 * 4608  # a little over 8K

# FFmpeg goes by a file's content, and some formats are playlists that point to other files or hosts.
_OPEN_OPTIONS = {
    "protocol_whitelist": "file",
    "format_whitelist": "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,gif,h264,hevc,m4v,mpegvideo",
}


class FrameFiles:
    """Images of one size, as the frames of a video. Only those that a clip uses are read."""

    def __init__(self, paths: Sequence[str], read: Callable[[str], Picture] = open_picture) -> None:
        self._paths, self._read, self.first = paths, read, read(paths[0])
        self._view: Callable[[Picture, str], Picture] = lambda picture, path: picture
        self.height, self.width, self.frame_count = self.first.height, self.first.width, len(paths)
        self.fps: float | None = None
        self.frame_times: np.ndarray | None = None

    def seen_as(self, view: Callable[[Picture, str], Picture]) -> FrameFiles:
        self._view = view
        return self

    def crop(self, frames: Sequence[int], box: Box, size: Size) -> np.ndarray:
        crops = {}
        for number in dict.fromkeys(frames):
            picture = self._read(self._paths[number]) if number else self.first
            if (picture.height, picture.width) != (self.height, self.width):
                raise BadFile(
                    f"Cannot read {self._paths[number]}: it is {picture.width}x{picture.height}, and the first frame "
                    f"of its video is {self.width}x{self.height}. Give all frames one size."
                )
            crops[number] = self._view(picture, self._paths[number]).crop(box, size)
        return np.stack([crops[number] for number in frames])


class VideoFile:
    """A local file. Raises BadFile if it is damaged or past the limits."""

    def __init__(self, path: str) -> None:
        self._path = path
        with self._opened() as (container, stream):
            height, width = self._stored_size = stream.codec_context.height, stream.codec_context.width
            if not 0 < height * width <= MAX_FRAME_PIXELS:
                raise ValueError(f"its frames are damaged, or over the limit of {MAX_FRAME_PIXELS:,} pixels")
            rate = stream.average_rate or stream.guessed_rate
            self._transfer, self._primaries = stream.codec_context.color_trc, stream.codec_context.color_primaries
            self._timeline = read_timeline(container, stream)
            self._turns = round(_rotation(container, stream) / 90) % 4
        self.height, self.width = (width, height) if self._turns % 2 else (height, width)
        self.frame_count = len(self._timeline.times)
        self.fps = float(rate) if rate else None
        self.frame_times = self._timeline.seconds

    def crop(self, frames: Sequence[int], box: Box, size: Size) -> np.ndarray:
        wanted, positions = np.unique(frames, return_inverse=True)
        converter = VideoReformatter()  # one for the clip: setting it up costs more than converting a frame
        crops = []
        with self._opened() as (container, stream):
            for frame in self._frames(container, stream, wanted):
                pixels = to_rgb(converter, frame, self._stored_size, self._transfer)
                cut = np.rot90(pixels, self._turns)[box.top : box.top + box.height, box.left : box.left + box.width]
                crops.append(to_sdr(resize(cut, size), self._transfer, self._primaries))
        return np.stack([crops[position] for position in positions])

    def _frames(self, container: InputContainer, stream: VideoStream, wanted: np.ndarray) -> Iterator[av.VideoFrame]:
        """One frame for each of the ascending numbers, seeking whenever a keyframe offers a shorter way."""
        timeline = self._timeline
        for _, numbers in groupby(wanted, lambda number: np.searchsorted(timeline.keyframes, number, side="right")):
            times = timeline.times[list(numbers)].tolist()
            packets = _packets_from(container, stream, times[0]) if timeline.seekable else container.demux(stream)
            frame = None
            for count, frame in enumerate(_decode(packets, stream, set(times) if timeline.exact else None)):
                now = frame.pts if timeline.seekable and frame.pts is not None else count
                while times and times[0] <= now:
                    del times[0]
                    yield frame
                if not times:
                    break
            if frame is None:
                raise ValueError("its frames cannot be decoded")
            yield from [frame] * len(times)  # the stream's last packets held no picture

    @contextlib.contextmanager
    def _opened(self) -> Iterator[tuple[InputContainer, VideoStream]]:
        """Whatever goes wrong with the file inside the block becomes a BadFile."""
        try:
            _check_file(self._path)
            local = "file:" + os.path.abspath(self._path)
            with av.open(local, container_options=_OPEN_OPTIONS, metadata_errors="ignore") as container:
                streams = [stream for stream in container.streams.video if stream.codec_context is not None]
                if not streams:
                    raise ValueError("it has no video stream that can be decoded")
                streams[0].codec_context.thread_count = 1  # the loader's workers already fill the cores
                streams[0].codec_context.options = {"max_pixels": str(2 * MAX_FRAME_PIXELS)}  # headers can lie
                yield container, streams[0]
        except (av.FFmpegError, OSError, ValueError, IndexError, OverflowError) as error:  # PyAV raises them all
            raise BadFile(f"Cannot read {self._path}: {getattr(error, 'strerror', None) or error}.") from None


def _check_file(path: str) -> None:
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("it is not a regular file")
    if not status.st_size:
        raise ValueError("the file is empty")
    with open(path, "rb") as file:
        missing = missing_bytes(file)
    if missing:
        raise ValueError(f"the file is truncated, with {missing:,} bytes missing")


def _rotation(container: InputContainer, stream: VideoStream) -> float:
    """Degrees anticlockwise that turn the frames upright."""
    if not hasattr(av.VideoFrame, "rotation"):  # older PyAV reports it on the stream, newer on decoded frames only
        return getattr(stream, "side_data", {}).get("DISPLAYMATRIX", 0)
    if not container.format.name.startswith(("mov", "matroska")):
        return 0
    keyframe = next(_packets_from(container, stream, stream.start_time or 0), None)
    frames = stream.decode(keyframe) or stream.decode(None) if keyframe is not None else []
    return frames[0].rotation if frames else 0


def _packets_from(container: InputContainer, stream: VideoStream, time: int) -> Iterator[av.Packet]:
    """The packets from a keyframe at or before `time`. Seeking can land late, so back off until it does not."""
    back = 0
    while True:
        container.seek(max(time, stream.start_time or 0) - back, stream=stream)
        packets = container.demux(stream)
        keyframe = next((packet for packet in packets if packet.is_keyframe), None)
        early_enough = keyframe is not None and (keyframe.pts or 0) <= time
        if early_enough or (back and time - back < (stream.start_time or 0)):
            return chain([keyframe], packets) if keyframe is not None else iter(())
        back = 4 * back or max(1, int(ticks_per_second(stream)))


def _decode(packets: Iterator[av.Packet], stream: VideoStream, wanted: set[int] | None) -> Iterator[av.VideoFrame]:
    """H.264 marks the frames that no other depends on, and those are passed over unless their time is wanted."""
    skippable = stream.codec_context.name == "h264"
    for packet in packets:
        if skippable and wanted:
            stream.codec_context.skip_frame = "DEFAULT" if packet.pts in wanted else "NONREF"
        yield from packet.decode()
