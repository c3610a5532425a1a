import os
import struct

import av
import numpy as np
import pytest
from PIL import Image

from maskwork.datasets.decode.base import BadFile, Box
from maskwork.datasets.decode.resize import resize
from maskwork.datasets.decode.video import files as video
from maskwork.datasets.decode.video import timeline
from maskwork.datasets.decode.video.files import FrameFiles, VideoFile
from maskwork.datasets.transforms.clips import clip_frames, stride_for

HEIGHT, WIDTH, COUNT = 32, 48, 70
CODECS = {
    "a.mp4": "libx264",
    "a.mkv": "libx264",
    "a.ts": "libx264",
    "a.flv": "libx264",
    "a.h264": "libx264",
    "reordered.avi": "libx264",
    "a.avi": "mpeg4",
    "a.mpg": "mpeg2video",
    "a.webm": "libvpx-vp9",
}


def write_video(path, codec="libx264", times=range(COUNT), options=None):
    """A drifting texture, so that no two frames are alike, with a keyframe about every 12 frames."""
    texture = resize(np.random.default_rng(0).integers(0, 256, (8, 40, 3), np.uint8), (HEIGHT, 160))
    with av.open(str(path), "w", options=options or {}) as container:
        tuning = {"x264-params": "b-adapt=0:scenecut=0"} if codec == "libx264" else {"cpu-used": "8"}
        stream = container.add_stream(codec, rate=25, options={"g": "12", **tuning})
        stream.height, stream.width, stream.pix_fmt = HEIGHT, WIDTH, "yuv420p"
        for number, time in enumerate(times):
            frame = av.VideoFrame.from_ndarray(texture[:, number : number + WIDTH].copy(), "rgb24")
            frame.pts = time
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def decode_all(path, wanted=None):
    with av.open(str(path)) as container:
        frames = enumerate(container.decode(video=0))
        return [frame.to_ndarray(format="rgb24") if wanted is None or n in wanted else None for n, frame in frames]


def whole_frames(opened, frames):
    return opened.crop(frames, Box(0, 0, opened.height, opened.width), (opened.height, opened.width))


def assert_matches_full_decode(path):
    expected, opened = np.stack(decode_all(path)), VideoFile(str(path))
    last = len(expected) - 1
    assert opened.frame_count == len(expected)
    for frames in [[n] for n in range(0, last, 5)] + [[0, 0, last, last], list(range(last // 3, last + 1, 3))]:
        np.testing.assert_array_equal(whole_frames(opened, frames), expected[frames], str(frames))


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("videos")
    files = {name: write_video(folder / name, codec) for name, codec in CODECS.items()}
    return {**files, "indexed.mp4": write_video(folder / "indexed.mp4", options={"movflags": "faststart"})}


@pytest.fixture
def decoded(monkeypatch):
    """The timestamps of the frames that get decoded."""
    times, decode = [], video._decode

    def recording(*arguments):
        for frame in decode(*arguments):
            times.append(frame.pts)
            yield frame

    monkeypatch.setattr(video, "_decode", recording)
    return times


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("name", CODECS)
def test_seeking_gives_the_frames_of_a_full_decode(made, name, large, monkeypatch):
    if large:
        monkeypatch.setattr(timeline, "MAX_SCANNED_BYTES", 0)
    assert_matches_full_decode(made[name])


@pytest.mark.parametrize("name", ["flower.mp4", "flower.webm", "friday.mp4"])
def test_real_videos_match_a_full_decode(real_data, name):
    path = real_data / "video" / name
    opened = VideoFile(str(path))
    frames = clip_frames(opened.frame_count, 4, 9, 0.999)
    expected = decode_all(path, frames)
    assert opened.frame_count == len(expected)
    assert opened.fps == pytest.approx(30, abs=0.1)
    np.testing.assert_array_equal(whole_frames(opened, frames), [expected[n] for n in frames])


@pytest.mark.parametrize(
    "times", [[0], [0, 1, 2], [n * n for n in range(30)], range(-5, 40)], ids=["one", "short", "uneven", "trimmed"]
)
def test_short_uneven_and_trimmed_videos(tmp_path, times):
    assert_matches_full_decode(write_video(tmp_path / "a.mp4", times=times))


def test_frames_far_from_the_clip_are_not_decoded(made, decoded):
    whole_frames(VideoFile(str(made["a.mp4"])), [13, 61])
    assert 2 <= len(decoded) <= 6


def test_frames_that_nothing_depends_on_are_passed_over(made, decoded):
    whole_frames(VideoFile(str(made["a.mp4"])), [11])
    assert 1 <= len(decoded) < 10


def test_the_box_is_cut_and_resized(made):
    opened = VideoFile(str(made["a.mp4"]))
    assert (opened.height, opened.width, opened.fps) == (HEIGHT, WIDTH, 25)
    expected = resize(np.stack(decode_all(made["a.mp4"]))[[3, 9], 4:24, 10:40], (8, 16))
    np.testing.assert_array_equal(opened.crop([3, 9], Box(4, 10, 20, 30), (8, 16)), expected)


@pytest.mark.parametrize(("cos", "sin", "clockwise_turns"), [(0, 1, 1), (-1, 0, 2), (0, -1, 3)])
def test_rotation_is_honoured(made, tmp_path, cos, sin, clockwise_turns):
    data = bytearray(made["a.mp4"].read_bytes())
    matrix = data.index(b"tkhd") + 44
    struct.pack_into(">5i", data, matrix, *(value << 16 for value in (cos, sin, 0, -sin, cos)))
    (tmp_path / "phone.mp4").write_bytes(data)
    upright = np.rot90(decode_all(made["a.mp4"])[20], -clockwise_turns)
    opened = VideoFile(str(tmp_path / "phone.mp4"))
    assert (opened.height, opened.width) == upright.shape[:2]
    np.testing.assert_array_equal(opened.crop([20], Box(2, 5, 20, 10), (20, 10))[0], upright[2:22, 5:15])


@pytest.mark.parametrize("claimed", [0, 10, 5000])
def test_the_frame_count_in_the_header_is_not_believed(made, tmp_path, claimed):
    data = bytearray(made["a.avi"].read_bytes())
    struct.pack_into("<I", data, data.index(b"avih") + 24, claimed)
    struct.pack_into("<I", data, data.index(b"strh") + 40, claimed)
    (tmp_path / "a.avi").write_bytes(data)
    assert VideoFile(str(tmp_path / "a.avi")).frame_count == COUNT
    assert_matches_full_decode(tmp_path / "a.avi")


def test_a_live_recording_and_a_trailer_are_not_truncation(made, tmp_path):
    assert_matches_full_decode(write_video(tmp_path / "live.webm", "libvpx-vp9", options={"live": "1"}))
    (tmp_path / "a.mp4").write_bytes(made["a.mp4"].read_bytes() + b"a phone's own trailer")
    assert VideoFile(str(tmp_path / "a.mp4")).frame_count == COUNT


@pytest.mark.parametrize("name", ["a.mp4", "indexed.mp4", "a.mkv", "a.webm", "a.avi"])
@pytest.mark.parametrize("share", [0.3, 0.99])
def test_a_truncated_file_is_named(made, tmp_path, name, share):
    data = made[name].read_bytes()
    (tmp_path / name).write_bytes(data[: int(share * len(data))])
    with pytest.raises(BadFile, match=f"{name}.*truncated"):
        VideoFile(str(tmp_path / name))


@pytest.mark.parametrize(("content", "reason"), [(b"", "empty"), (b"not a video" * 50, "Invalid"), (None, "No such")])
def test_an_unreadable_file_is_named(tmp_path, content, reason):
    if content is not None:
        (tmp_path / "bad.mp4").write_bytes(content)
    with pytest.raises(BadFile, match=f"bad.mp4: .*{reason}"):
        VideoFile(str(tmp_path / "bad.mp4"))


def test_a_file_that_vanishes_after_opening_is_named(tmp_path):
    opened = VideoFile(str(write_video(tmp_path / "gone.mp4", times=range(3))))
    (tmp_path / "gone.mp4").unlink()
    with pytest.raises(BadFile, match=r"gone\.mp4: No such file"):
        whole_frames(opened, [0])


@pytest.mark.parametrize("name", ["indexed.mp4", "a.webm", "a.avi", "a.ts"])
def test_random_damage_gives_frames_or_a_bad_file(made, tmp_path, name):
    rng = np.random.default_rng(0)
    for _ in range(25):
        data = np.frombuffer(made[name].read_bytes(), np.uint8).copy()
        data[(rng.random(12) ** 3 * len(data)).astype(int)] = rng.integers(0, 256, 12)
        (tmp_path / name).write_bytes(data.tobytes())
        try:
            opened = VideoFile(str(tmp_path / name))
            clip = opened.crop(clip_frames(opened.frame_count, 4, 8, 0.5), Box(0, 0, 1, 1), (4, 4))
            assert clip.shape == (4, 4, 4, 3)
        except BadFile as error:
            assert name in str(error)


def test_a_playlist_is_not_followed(made, tmp_path):
    (tmp_path / "real.mp4").write_bytes(made["a.mp4"].read_bytes())
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile real.mp4\n")
    with pytest.raises(BadFile, match=r"list\.mp4"):
        VideoFile(str(tmp_path / "list.mp4"))


@pytest.mark.parametrize("name", ["concat:a.mp4", "caf\u00e9 100%d #1?.MP4", os.fsdecode(b"\xff.mp4")])
def test_any_name_is_a_local_file(made, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_bytes(made["a.mp4"].read_bytes())
    assert VideoFile(name).frame_count == COUNT


@pytest.mark.parametrize(("module", "limit"), [(video, "MAX_FRAME_PIXELS"), (timeline, "MAX_FRAMES")])
def test_videos_past_a_limit_are_refused(made, monkeypatch, module, limit):
    monkeypatch.setattr(module, limit, 50)
    with pytest.raises(BadFile, match="limit of 50"):
        VideoFile(str(made["a.mp4"]))


def test_no_file_stays_open(made):
    before = len(os.listdir("/dev/fd"))
    opened = VideoFile(str(made["a.mp4"]))
    whole_frames(opened, [5])
    assert len(os.listdir("/dev/fd")) == before


def test_ordered_images_are_a_video(tmp_path):
    paths = [str(tmp_path / f"{n}.png") for n in range(4)]
    for shade, path in enumerate(paths[:3]):
        Image.new("RGB", (12, 8) if shade < 2 else (8, 12), (shade, 0, 0)).save(path)
    opened = FrameFiles(paths)
    assert (opened.height, opened.width, opened.frame_count, opened.fps) == (8, 12, 4, None)
    clip = opened.crop([0, 1, 1], Box(0, 0, 8, 8), (4, 4))
    assert clip.shape == (3, 4, 4, 3)
    assert clip[:, 0, 0, 0].tolist() == [0, 1, 1]
    with pytest.raises(BadFile, match=r"2\.png.*one size"):
        whole_frames(opened, [2])
    with pytest.raises(BadFile, match=r"3\.png"):
        whole_frames(opened, [3])


def test_a_clip_is_spread_from_the_first_frame_of_its_span_to_the_last():
    offsets = [0, 4, 8, 12, 17, 21, 25, 29, 34, 38, 42, 46, 51, 55, 59, 63]
    assert clip_frames(300, 16, 4, 0.0) == offsets
    assert clip_frames(300, 16, 4, 0.9999) == [236 + offset for offset in offsets]
    assert clip_frames(300, 16, 4, 0.0, clip=2, clips=3) == [200 + offset for offset in offsets]
    assert clip_frames(9, 4, 1, 0.5) == [3, 4, 5, 6]


def test_a_short_segment_repeats_its_last_frame():
    assert clip_frames(12, 6, 4, 0.7) == [0, 6, 11, 11, 11, 11]
    assert clip_frames(1, 3, 4, 0.7, clip=2, clips=3) == [0, 0, 0]


def test_clips_stay_in_order_and_inside_the_video():
    for count, frames, stride, clips in np.random.default_rng(0).integers(1, [80, 9, 6, 5], (500, 4)).tolist():
        taken = [clip_frames(count, frames, stride, 0.999, clip, clips) for clip in range(clips)]
        joined = np.ravel(taken)
        assert np.shape(taken) == (clips, frames)
        assert joined[0] >= 0 and joined[-1] < count and (np.diff(joined) >= 0).all()


def test_stride_follows_the_frame_rate():
    assert [stride_for(fps, 4) for fps in (29.97, 23.976, 60, 2)] == [7, 6, 15, 1]
