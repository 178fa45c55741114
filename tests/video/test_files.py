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
