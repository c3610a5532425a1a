"""For predict.py: the middle clip of a video file or of a folder of frames, as maskwork takes it."""

from __future__ import annotations

import math
import re
from pathlib import Path
from typing import Any, BinaryIO, Callable, Iterator

import numpy as np

IMAGES = r"\.(avif|bmp|gif|jfif|jpe|jpeg|jpg|pbm|pgm|png|pnm|ppm|tif|tiff|webp)$"
ARRAYS = r"\.(dcm|dicom|ima|npy)$"
OPTIONS = {  # FFmpeg goes by a file's content, and some formats are playlists that point to other files or hosts
    "protocol_whitelist": "file",
    "format_whitelist": "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,gif,h264,hevc,m4v,mpegvideo",
}


def middle_clip(path: Path, facts: dict[str, Any], read: Callable, from_rgb: Callable) -> Iterator[Any]:
    """The frames as predict.py's pictures, which `read` makes of a file, and `from_rgb` of an array."""
    if not path.is_dir():
        yield from map(from_rgb, _from_file(path, facts))
        return
    names = [file.name for file in path.iterdir() if not file.name.startswith(".")]
    images, arrays = ([name for name in names if re.search(kind, name.lower())] for kind in (IMAGES, ARRAYS))
    if not (names := sorted(images + arrays if len(arrays) > len(images) else images, key=_natural_order)):
        raise ValueError("the folder holds no frames")
    size = read(path / names[0]).values.shape[:2]
    for number in _middle(len(names), facts["frames"], facts["frame_stride"]):
        if (picture := read(path / names[number])).values.shape[:2] != size:
            raise ValueError(f"{names[number]} has another size than the first frame")
        yield picture


def _natural_order(name: str) -> tuple[list[str | int], str]:
    return [int(piece) if i % 2 else piece for i, piece in enumerate(re.split(r"([0-9]+)", name))], name


def _middle(count: int, frames: int, stride: int) -> list[int]:
    """A video shorter than the clip is sampled whole, and then its last frame repeats."""
    span = min(frames * stride, count)
    taken = max(1, span // stride)
    offsets = [min(i * span // max(1, taken - 1), span - 1) for i in range(taken)] + [span - 1] * (frames - taken)
    return [(count - span + 1) // 2 + offset for offset in offsets]


def _from_file(path: Path, facts: dict[str, Any]) -> Iterator[np.ndarray]:
    import av

    with path.open("rb") as file:
        if _stated_size(file) > path.stat().st_size:
            raise ValueError("the file is truncated")

    def opened() -> Any:
        return av.open(f"file:{path.absolute()}", container_options=OPTIONS, metadata_errors="ignore")

    with opened() as container:
        if not container.streams.video:
            raise ValueError("it has no video stream")
        stream, kind = container.streams.video[0], container.format.name.split(",")[0]
        codec = stream.codec_context
        if codec.color_trc in (16, 18):
            raise ValueError("this script does not read HDR video")
        width, height = codec.width, codec.height
        packets = [(p.pts, p.is_keyframe) for p in container.demux(stream) if p.size and not p.is_discard]
        stamps = [pts for pts, _ in packets]
        if not stamps:
            raise ValueError("it has no frames")
        timed = kind in ("mov", "matroska", "mpegts", "mpeg") or (kind == "avi" and not codec.has_b_frames)
        if timed := timed and None not in stamps:
            wanted = _wanted_times(container, stream, np.unique(stamps), facts)
        elif facts["fps"] or (kind in ("mpegts", "mpeg") and container.size > 2**25):
            raise ValueError("this script cannot place a clip in a video without timestamps; save it as MP4")
        else:
            wanted = _middle(len(stamps), facts["frames"], facts["frame_stride"])
    start = max((pts for pts, is_key in packets if timed and is_key and pts <= wanted[0]), default=None)
    with opened() as container:
        stream = container.streams.video[0]
        angle = getattr(stream, "side_data", {}).get("DISPLAYMATRIX", 0)  # newer PyAV has it on the frames
        for count, frame in enumerate(_decoded(container, stream, start)):
            while wanted and wanted[0] <= (frame.pts if timed and frame.pts is not None else count):
                # Older PyAV heeds the frame's matrix and range only when it is given two ranges that differ.
                is_full = frame.color_range == 2 or frame.format.name.startswith(("yuvj", "gray"))
                rgb = frame.reformat(width, height, "rgb24", **{"src_color_range" if is_full else "dst_color_range": 2})
                angle = getattr(frame, "rotation", angle) if kind in ("mov", "matroska") else 0
                yield np.rot90(rgb.to_ndarray(), round(angle / 90))
                del wanted[0]
            if not wanted:
                return
    raise ValueError("some of its frames cannot be decoded")


def _decoded(container: Any, stream: Any, start: int | None) -> Iterator[Any]:
    """The frames from the keyframe whose timestamp is `start`, or else all."""
    for packet in container.demux(stream):
        if start is None or (packet.is_keyframe and packet.pts == start):
            start = None
            yield from packet.decode()


def _wanted_times(container: Any, stream: Any, times: np.ndarray, facts: dict[str, Any]) -> list[int]:
    """Each frame of the clip is the first whose timestamp is at least its time."""
    frames, fps, rate = facts["frames"], facts["fps"], stream.average_rate or stream.guessed_rate
    second = float(1 / stream.time_base)
    seconds = (times - float(times[0])) / second
    if container.size > 2**25 and stream.average_rate and rate == stream.base_rate and container.duration:
        first, period = stream.start_time or 0, second / rate  # a large file is taken to keep the rate that it states
        times = np.ceil(first + (np.arange(round((times[-1] - first) / period) + 1) - 0.5) * period).astype(np.int64)
    elif fps and _is_uneven(seconds, stream.average_rate if container.format.name.startswith("mov") else None):
        return times[_as_it_plays(np.diff(seconds), frames, fps)].tolist()
    stride = max(1, math.floor(math.ceil(rate) / fps)) if fps and rate else facts["frame_stride"]
    return times[_middle(len(times), frames, stride)].tolist()


def _is_uneven(seconds: np.ndarray, stated_rate: Any) -> bool:
    """The first and last three frames may stray further, since a cut leaves holes among them."""
    if (count := len(seconds)) < 2:
        return False
    first, last = (3, count - 4) if count > 12 else (0, count - 1)
    period = (seconds[last] - seconds[first]) / (last - first)
    error = abs(seconds - seconds[first] - period * (np.arange(count) - first))
    miscounted = count * abs(period * float(stated_rate) - 1) if stated_rate else 0
    strays = error[first : last + 1].max() > max(0.4 * period, 0.001) or error.max() > 8 * period
    return strays or miscounted > max(8, 0.05 * count)


def _as_it_plays(gaps: np.ndarray, frames: int, fps: float) -> np.ndarray:
    """The frames that a steady recording of the video would show, with long pauses cut short."""
    short = np.quantile(gaps, 0.25, method="lower")
    period = float(gaps[abs(gaps - short) < 0.6 * short].mean())
    rate = 1 / period
    stride = max(1, math.floor((round(rate) if math.isclose(rate, round(rate), rel_tol=0.02) else rate) / fps))
    shown = np.append(0, np.minimum(gaps, max(10, frames * stride * period)).cumsum())
    ticks = np.array(_middle(round(float(shown[-1]) / period) + 1, frames, stride))
    return np.searchsorted(shown, (ticks + 0.5) * period, side="right") - 1


def _stated_size(file: BinaryIO) -> int:
    """How long an MP4, Matroska or AVI file says it is. FFmpeg plays a shorter one without complaint."""
    head, position, stated = file.read(12), 0, 0
    if head[:4] == b"RIFF" and head[4:8] != b"\xff" * 4:
        return 8 + int.from_bytes(head[4:8], "little")
    if head[:4] == b"\x1a\x45\xdf\xa3":
        for _ in range(2):  # the header, and the element that holds all the rest
            file.seek(position + 4)
            field = file.read(8).ljust(8, b"\0")
            width = 9 - field[0].bit_length()
            unknown = (1 << 7 * width) - 1
            if width > 8 or (length := int.from_bytes(field[:width], "big") & unknown) == unknown:
                return 0
            position += 4 + width + length
        return position
    while head[4:8] == b"ftyp" and position < file.seek(0, 2):
        file.seek(position)
        box = file.read(16)
        if (length := int.from_bytes(box[8:] if box[:4] == b"\0\0\0\1" else box[:4], "big")) < 8:
            break
        position += length
        stated = position if box[4:8] in (b"moov", b"moof", b"mdat") else stated
    return stated
