import struct
from fractions import Fraction
from types import SimpleNamespace

import av
import numpy as np
import pytest
from PIL import Image

from maskwork.datasets.decode.base import Box
from maskwork.datasets.decode.video import timeline
from maskwork.datasets.decode.video.files import FrameFiles, VideoFile
from maskwork.datasets.transforms.clips import Clips, clip_frames, stride_for

CODECS = {
    "a.mp4": "libx264",
    "a.mkv": "libx264",
    "a.ts": "libx264",
    "a.flv": "libx264",
    "a.avi": "mpeg4",
    "a.wmv": "wmv2",
    "a.webm": "libvpx",
}
NTSC = Fraction(30000, 1001)
SLOWING = [*range(60), *range(60, 180, 3), 179]  # in 30ths of a second: two seconds at full rate, four at a third


def write(path, ticks, rate=30, codec=None, start=0, tick=None):
    """Each frame shows its own tick as ten black or white bars. H.264 frames are reordered."""
    codec, tick = codec or CODECS[path.name], tick or 1 / Fraction(rate)
    with av.open(str(path), "w") as container:
        options = {"x264-params": "b-adapt=0:scenecut=0", "g": "12"} if codec == "libx264" else {}
        stream = container.add_stream(codec, rate=rate, options=options)
        stream.height, stream.width, stream.pix_fmt = 16, 80, "rgb8" if codec == "gif" else "yuv420p"
        stream.codec_context.time_base = tick
        for time in ticks:
            bars = (255 * (time >> np.arange(10) & 1)).astype(np.uint8).repeat(8)
            frame = av.VideoFrame.from_ndarray(np.tile(bars[:, None], (16, 1, 3)), "rgb24")
            frame.pts, frame.time_base = start + time, tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return VideoFile(str(path))


def ticks_seen(video, clips, length=4, clip=0, place=0.0):
    pixels = video.crop(clips.frames(video, length, clip, place), Box(0, 0, 16, 80), (16, 80))
    return ((pixels[:, 8, 4::8, 0] > 127) @ (1 << np.arange(10))).tolist()


def assert_goes_by_number(video):
    for fps, length, place in [(4, 4, 0.0), (7.5, 5, 0.37), (30, 8, 0.999), (1, 3, 0.5)]:
        expected = clip_frames(video.frame_count, length, stride_for(video.fps, fps), place, 1, 2)
        assert Clips(3, fps, 2).frames(video, length, 1, place) == expected


@pytest.mark.parametrize("name", CODECS)
def test_an_uneven_video_is_divided_placed_and_sampled_by_the_clock(tmp_path, name):
    video = write(tmp_path / name, SLOWING)
    assert ticks_seen(video, Clips(fps=2), 6) == [0, 18, 36, 54, 72, 87]
    assert ticks_seen(video, Clips(fps=5), place=0.5) == [78, 84, 93, 99]
    assert ticks_seen(video, Clips(fps=5), place=0.999) == [156, 162, 171, 179]
    parts = [ticks_seen(video, Clips(fps=5, per_video=3), clip=clip) for clip in range(3)]
    assert parts == [[0, 8, 16, 23], [60, 66, 75, 81], [120, 126, 135, 141]]


def test_without_fps_an_uneven_video_goes_by_frame_number(tmp_path):
    video = write(tmp_path / "a.mp4", SLOWING)
    assert ticks_seen(video, Clips(stride=6)) == [0, 8, 16, 23]
    assert ticks_seen(video, Clips(stride=6), place=0.999) == [SLOWING[n] for n in (77, 85, 93, 100)]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
def test_the_clock_starts_at_the_first_frame(tmp_path, name):
    video = write(tmp_path / name, SLOWING, start=30 * 3600)
    assert ticks_seen(video, Clips(fps=5, per_video=3), clip=1) == [60, 66, 75, 81]


@pytest.mark.parametrize(
    ("trimmed", "expected"), [(30, [30, 50, 69, 87]), (90, [90, 108, 129, 147])], ids=["uneven", "steady"]
)
def test_frames_trimmed_by_an_edit_list_do_not_count(tmp_path, trimmed, expected):
    video = write(tmp_path / "a.mp4", SLOWING[:-1], start=-trimmed)
    assert ticks_seen(video, Clips(fps=2)) == expected


def test_a_lingering_last_frame_does_not_slow_the_rate(tmp_path):
    write(tmp_path / "a.mp4", range(60), codec="mpeg4")
    data = bytearray((tmp_path / "a.mp4").read_bytes())
    table = data.index(b"stts")
    (period,) = struct.unpack_from(">I", data, table + 16)
    data[table + 8 : table + 20] = struct.pack(">5I", 2, 59, period, 1, 60 * period)
    for box in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stts"):
        size = data.index(box) - 4
        struct.pack_into(">I", data, size, struct.unpack_from(">I", data, size)[0] + 8)
    for box, duration in [(b"mdhd", 20), (b"elst", 12)]:
        at = data.index(box) + duration
        struct.pack_into(">I", data, at, 2 * struct.unpack_from(">I", data, at)[0])
    (tmp_path / "a.mp4").write_bytes(data)
    video = VideoFile(str(tmp_path / "a.mp4"))
    assert video.fps == pytest.approx(15, abs=0.5)
    assert ticks_seen(video, Clips(fps=5)) == [0, 8, 16, 23]


def test_jitter_does_not_change_the_stride(tmp_path):
    ticks = 10 * np.array(SLOWING[:80]) + np.random.default_rng(0).integers(0, 3, 80)
    video = write(tmp_path / "a.mp4", ticks.tolist(), tick=Fraction(1, 300))
    assert [tick // 10 for tick in ticks_seen(video, Clips(fps=5))] == [0, 8, 16, 23]


def test_a_pause_holds_its_frame(tmp_path):
    video = write(tmp_path / "a.mp4", [*range(30), *range(90, 120)])
    assert ticks_seen(video, Clips(fps=2), 8) == [0, 17, 29, 29, 29, 29, 102, 119]


def test_a_break_counts_for_ten_seconds_or_one_clip(tmp_path):
    hour = 1024 * 105  # shown as tick 0
    video = write(tmp_path / "a.mkv", [*range(300), *range(hour + 300, hour + 601)])
    parts = [ticks_seen(video, Clips(fps=5, per_video=3), clip=clip, place=0.5) for clip in range(3)]
    assert parts == [[138, 146, 154, 161], [299] * 4, [439, 447, 455, 462]]
    assert ticks_seen(video, Clips(fps=0.2), place=0.2) == [120, 299, 299, 299]


@pytest.mark.parametrize("name", ["a.mkv", "a.flv"])
def test_frames_with_one_timestamp_take_one_moment(tmp_path, name):
    write(tmp_path / f"in{name}", range(90), codec="mpeg4" if name == "a.mkv" else "flv")
    with av.open(str(tmp_path / f"in{name}")) as source, av.open(str(tmp_path / name), "w") as copy:
        old = source.streams.video[0]
        recent = hasattr(copy, "add_stream_from_template")
        new = copy.add_stream_from_template(old) if recent else copy.add_stream(template=old)
        for number, packet in enumerate(packet for packet in source.demux(old) if packet.size):
            packet.pts = packet.dts = round((number - number % 3 * (number >= 45)) * 1000 / 30)
            packet.stream = new
            copy.mux(packet)
    seen = ticks_seen(VideoFile(str(tmp_path / name)), Clips(fps=2), place=0.999)
    assert [tick // 3 for tick in seen] == [9, 16, 22, 29]


def seconds_of(kind, shown, decoded):
    """The times of a stream whose packets have these stamps, which no muxer can be made to write."""
    pairs = zip(shown, decoded)
    packets = [SimpleNamespace(pts=pts, dts=dts, size=1, is_discard=False, is_keyframe=False) for pts, dts in pairs]
    container = SimpleNamespace(format=SimpleNamespace(name=kind), size=1, demux=lambda stream: packets)
    return timeline.read_timeline(container, SimpleNamespace(average_rate=30, time_base=Fraction(1, 30))).seconds


def test_timestamps_that_the_demuxer_misplaces_or_guesses_do_not_make_a_video_uneven():
    sparse = [None if n % 10 else n for n in range(61)]
    sparse[31] = 30
    assert seconds_of("mpeg", sparse, sparse) is None
    assert seconds_of("asf", [1, 4, 2, 3, 4], range(5)) is None


def test_missing_timestamps_are_filled_in():
    stamps = [None, None, *SLOWING[2:30], None, None, *SLOWING[32:70], None, *SLOWING[71:]]
    seconds = seconds_of("mpeg", stamps, stamps)
    np.testing.assert_allclose(30 * seconds, SLOWING, atol=2)
    np.testing.assert_allclose(30 * (seconds[2:] - seconds[2]), np.array(SLOWING[2:]) - 2, atol=1e-6)


def test_a_large_file_that_states_a_steady_rate_is_held_to_it(tmp_path, monkeypatch):
    monkeypatch.setattr(timeline, "MAX_SCANNED_BYTES", 0)
    video = write(tmp_path / "a.mkv", SLOWING)
    assert ticks_seen(video, Clips(fps=5, per_video=3), clip=2) == [120, 129, 138, 144]


@pytest.mark.parametrize(
    ("name", "codec", "rate"),
    [(name, codec, NTSC) for name, codec in CODECS.items()]
    + [("a.mkv", "libx264", 240), ("a.mkv", "libx264", 720), ("a.gif", "gif", 30), ("a.avi", "libx264", 25)]
    + [("a.h264", "libx264", 30), ("a.mpg", "libx264", 30), ("a.mpg", "mpeg2video", NTSC)],
)
def test_a_steady_video_goes_by_frame_number(tmp_path, name, codec, rate):
    video = write(tmp_path / name, range(90), rate, codec)
    assert video.frame_times is None
    assert_goes_by_number(video)


def test_holes_left_by_a_cut_do_not_make_a_video_uneven(tmp_path):
    assert_goes_by_number(write(tmp_path / "a.mp4", [0, *range(2, 88), 89, 93]))


def test_a_dropped_frame_is_made_up_by_the_one_before(tmp_path):
    video = write(tmp_path / "a.avi", [*range(45), *range(46, 90)])
    assert ticks_seen(video, Clips(fps=30), place=0.5) == [43, 44, 44, 46]


@pytest.mark.parametrize(("count", "expected"), [(1, [0, 0, 0]), (2, [0, 1, 1])])
def test_the_shortest_videos(tmp_path, count, expected):
    assert ticks_seen(write(tmp_path / "a.mp4", range(count)), Clips(fps=30), 3) == expected


def test_a_folder_of_frames_keeps_its_stride(tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    assert Clips(6, fps=2).frames(FrameFiles([str(tmp_path / "a.png")] * 40), 4, 0, 0.0) == [0, 8, 16, 23]


@pytest.mark.parametrize("ticks", [range(180), SLOWING], ids=["steady", "uneven"])
def test_any_fps_gives_a_clip(tmp_path, ticks):
    video = write(tmp_path / "a.mp4", ticks)
    for fps in (1e-320, 0.001):
        assert ticks_seen(video, Clips(fps=fps), place=0.5) == [0, 179, 179, 179]
    for fps in (10_000, 1e308):
        assert ticks_seen(video, Clips(fps=fps)) == [0, 1, 2, 3]
