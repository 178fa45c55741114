"""Video files as people save them."""

import functools
import http.server
import threading

import av
import numpy as np
import pytest

from tests.support import videos
from trtbuild import InputError
from trtbuild.runtime.video.addresses import Address, names_video
from trtbuild.runtime.video.colours import to_rgb
from trtbuild.runtime.video.sources import VideoSource
from trtbuild.runtime.video.writing import VideoWriter

FAST_START = {"movflags": "faststart"}


def frames_of(path):
    return VideoSource(Address.of(path)).frames()


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.mp4", "h264"),
        ("rtsp: é %d.mov", "h264"),
        ("a.mkv", "h264"),
        ("a.ts", "h264"),
        ("a.avi", "h264"),
        ("b.avi", "mpeg4"),
        ("a.webm", "libvpx"),
        ("a.h264", "h264"),
    ],
)
def test_every_frame_comes_with_its_time(tmp_path, name, codec):
    path = videos.write(tmp_path / name, videos.moving(12), codec=codec)
    frames = list(frames_of(path))
    assert [frame.number for frame in frames] == list(range(12))
    assert [frame.time for frame in frames] == pytest.approx(np.arange(12) / 25)
    np.testing.assert_array_equal([frame.image for frame in frames], videos.read(path))


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
def test_a_variable_frame_rate_keeps_its_times(tmp_path, suffix):
    times = [0, 20, 100, 110, 900, 940, 2000]
    path = videos.write(tmp_path / f"a{suffix}", videos.moving(7), times=times)
    assert [frame.time * 1000 for frame in frames_of(path)] == pytest.approx(times)


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
def test_sound_that_outlasts_the_frames_is_no_damage(tmp_path, suffix):
    assert len(list(frames_of(videos.write(tmp_path / f"a{suffix}", videos.moving(5), sound_seconds=2)))) == 5


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
@pytest.mark.parametrize("mirrored", [False, True])
def test_frames_are_upright(tmp_path, degrees, mirrored):
    path = videos.write(tmp_path / "a.mp4", videos.moving(2), turn=(degrees, mirrored, False))
    expected = np.rot90(videos.read(path), degrees // 90, axes=(1, 2))
    np.testing.assert_array_equal(
        [x.image for x in frames_of(path)], expected[:, :, :: -1 if mirrored else 1]
    )


@pytest.mark.parametrize(("name", "options"), [("a.mp4", FAST_START), ("a.mkv", None), ("a.avi", None)])
@pytest.mark.parametrize("into_packet", [0, 9])
@pytest.mark.parametrize("kept", [17, 18, 19, 30])
def test_a_truncated_video_gives_its_good_frames_and_then_an_error(
    tmp_path, name, options, into_packet, kept
):
    path = videos.write(tmp_path / name, videos.moving(40), options=options)
    whole = videos.read(path)
    with av.open(str(path)) as container:
        cut = list(container.demux())[kept].pos + into_packet
    path.write_bytes(path.read_bytes()[:cut])
    good = []
    with pytest.raises(InputError, match="truncated or damaged") as raised:
        good.extend(frame.image for frame in frames_of(path))
    assert kept - 2 <= len(good) <= kept and f"only {len(good)} frames" in str(raised.value)
    np.testing.assert_array_equal(good, whole[: len(good)])


def test_what_is_no_video_is_named(tmp_path):
    whole = videos.write(tmp_path / "a.mp4", videos.moving(5)).read_bytes()
    for content in (b"", b"some words\n" * 50, whole[: len(whole) // 2]):
        (tmp_path / "b.mp4").write_bytes(content)
        with pytest.raises(InputError, match=r"b\.mp4 is not a video, or is truncated"):
            list(frames_of(tmp_path / "b.mp4"))
    with pytest.raises(InputError, match=r"missing\.mp4 is not a video file"):
        frames_of(tmp_path / "missing.mp4")
    with pytest.raises(InputError, match="Cannot open camera 987"):
        list(frames_of(987))


def test_a_file_over_http_gives_every_frame(tmp_path):
    videos.write(tmp_path / "a.mp4", videos.moving(12), options=FAST_START)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            frames = list(frames_of(f"http://127.0.0.1:{server.server_port}/a.mp4"))
        finally:
            server.shutdown()
    assert [(frame.number, frame.dropped) for frame in frames] == [(n, 0) for n in range(12)]


def test_a_saved_video_keeps_times_and_takes_any_size(tmp_path):
    writer = VideoWriter(tmp_path / "new/a.mp4")
    pictures = [*videos.moving(2, height=95, width=161), *videos.moving(1)]
    for picture, seconds in zip(pictures, [0, 0.04, 1.5], strict=True):
        writer.write(picture, seconds)
    writer.close()
    frames = list(frames_of(tmp_path / "new/a.mp4"))
    assert [(x.time, x.image.shape) for x in frames] == [(t, (96, 162, 3)) for t in (0, 0.04, 1.5)]
    assert np.abs(frames[0].image[:95, :161].astype(int) - pictures[0]).mean() < 4


@pytest.mark.parametrize(
    ("url", "label"),
    [
        ("rtsp://me:secret@cam:554/a", "rtsp://cam:554"),
        ("RTSP:/me:se@cret@[::1]/a", "rtsp://[::1]"),
        ("rtsp://me:se/cr#et@cam/a", "rtsp://..."),
        ("rtsp://cam/user=me&password=secret", "rtsp://cam"),
        ("http://cam/a.mjpg?password=se@cret", "http://..."),
        ("rtsp://me:secret", "rtsp://..."),
    ],
)
def test_an_address_shows_no_password(url, label):
    assert names_video(url) and Address.of(url).label == label and "cret" not in repr(Address.of(url))


@pytest.mark.parametrize("text", ["me:secret@cam/a.mp4", "rtps://me:secret@cam/a", "cam/a?password=secret"])
def test_a_mistyped_url_shows_no_password(text):
    with pytest.raises(InputError) as raised:
        Address.of(text)
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(
    ("both", "second"),
    [
        ({}, {}),
        ({"sound_seconds": 1}, {}),
        ({"codec": "mpeg2video"}, {}),
        ({"codec": "hevc"}, {}),
        ({}, {"options": {"output_ts_offset": "100"}}),
    ],
    ids=str,
)
def test_joined_recordings_give_every_frame(tmp_path, both, second):
    first = videos.write(tmp_path / "a.ts", videos.moving(13), **both)
    parts = [first, videos.write(tmp_path / "b.ts", videos.moving(16, height=128), **both, **second), first]
    (tmp_path / "all.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    frames = list(frames_of(tmp_path / "all.ts"))
    for frame, expected in zip(frames, [x for part in parts for x in videos.read(part)], strict=True):
        np.testing.assert_array_equal(frame.image, expected)
    assert (np.diff([frame.time for frame in frames]) > 0).all()


@pytest.mark.parametrize("third", [[], [{}], [{"output_ts_offset": "100"}]], ids=str)
def test_joined_recordings_whose_streams_differ_say_so(tmp_path, third):
    numbers = [{}, {"mpegts_start_pid": "300"}, *third]
    parts = [videos.write(tmp_path / "a.ts", videos.moving(9), options=x).read_bytes() for x in numbers]
    (tmp_path / "all.ts").write_bytes(b"".join(parts))
    with pytest.raises(InputError, match=rf"only {9 + 9 * len(third)} frames.* goes on in another stream"):
        list(frames_of(tmp_path / "all.ts"))


def test_a_second_channel_is_no_other_recording(tmp_path):
    with av.open(str(path := tmp_path / "a.ts"), "w") as container:
        streams = [container.add_stream("mpeg2video", 25, width=160, height=96) for _ in range(2)]
        for number, picture in enumerate([*videos.moving(20), None]):
            for stream in streams[: 1 + (number > 9)]:
                frame = None if picture is None else av.VideoFrame.from_ndarray(picture, "rgb24")
                if frame:
                    frame.pts = number
                container.mux(stream.encode(frame))
    path.write_bytes(2 * path.read_bytes())
    assert len(list(frames_of(path))) == 40


def test_a_packet_that_is_lost_from_a_recording_is_still_damage(tmp_path):
    path = videos.write(tmp_path / "a.ts", videos.moving(30))
    with av.open(str(path)) as container:
        lost = list(container.demux())[12].pos
    path.write_bytes(path.read_bytes()[:lost] + path.read_bytes()[lost + 188 :])
    with pytest.raises(InputError, match="truncated or damaged"):
        list(frames_of(path))


def pq(light):
    power = light ** (1305 / 8192)
    return ((107 + 2413 * power) / (128 + 2392 * power)) ** (2523 / 32)


def encoded_by_h273(matrix, rgb):
    """Luma from 0 to 1, and chroma around 0."""
    r, g, b = rgb
    if matrix == 8:
        return g / 2 + (r + b) / 4, (g / 2 - (r + b) / 4) * 219 / 224, (r - b) / 2 * 219 / 224
    if matrix == 10:
        light = np.dot([0.2627, 0.678, 0.0593], ((rgb + 0.0993) / 1.0993) ** (1 / 0.45))
        y = 1.0993 * light**0.45 - 0.0993
        return y, (b - y) / (1.9404 if b <= y else 1.5816), (r - y) / (1.7184 if r <= y else 0.9936)
    if matrix == 14:
        light = np.interp(rgb, pq(grid := np.geomspace(1e-6, 1, 9999)), grid)
        lms = pq(np.dot([[1688, 2146, 262], [683, 2951, 462], [99, 309, 3688]], light) / 4096)
        return np.dot([[2048, 2048, 0], [6610, -13613, 7003], [17933, -17390, -543]], lms) / 4096
    red, blue = (0.2126, 0.0722) if matrix == 12 else (0.299, 0.114)
    y = red * r + (1 - red - blue) * g + blue * b
    return y, (b - y) / (2 - 2 * blue), (r - y) / (2 - 2 * red)


def test_full_range_ycgco_in_8_bits_gives_its_colours():
    frame = av.VideoFrame.from_ndarray(np.uint8([125, 123, 158]).repeat(64).reshape(3, 8, 8), "yuv444p")
    frame.colorspace, frame.color_range = 8, 2
    assert to_rgb(frame)[4, 4].tolist() == [160, 120, 100]


@pytest.mark.parametrize("matrix", [8, 10, 12, 14, 15])
def test_a_matrix_that_ffmpeg_cannot_convert_gives_its_colours(tmp_path, matrix):
    colours = np.array([(170, 120, 100), (110, 150, 120), (120, 130, 180), (128, 128, 128)])
    planes = [
        np.array([64, 512, 512]) + np.multiply([876, 896, 896], encoded_by_h273(matrix, x / 255))
        for x in colours
    ]
    with av.open(str(tmp_path / "a.mkv"), "w") as container:
        stream = container.add_stream("ffv1", 25, width=64, height=16, pix_fmt="yuv444p10le")
        tags = {
            "colorspace": matrix,
            "color_range": 1,
            "color_primaries": 1,
            "color_trc": 16 if matrix == 14 else 1,
        }
        frame = av.VideoFrame(64, 16, "yuv444p10le")
        for plane, values in zip(frame.planes, np.transpose(planes), strict=True):
            np.frombuffer(plane, np.uint16).reshape(16, -1)[:, :64] = values.round().repeat(16)
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
            setattr(frame, name, value)
        container.mux([*stream.encode(frame), *stream.encode(None)])
    (frame,) = frames_of(tmp_path / "a.mkv")
    np.testing.assert_allclose(frame.image[8, 8::16], colours, atol=2)
