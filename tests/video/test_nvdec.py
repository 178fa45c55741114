"""Video on a GPU: NVDEC where it is right, and the CPU from wherever it is not. Every frame is FFmpeg's own."""

import json
from contextlib import closing
from types import SimpleNamespace

import av
import cv2
import numpy as np
import pytest

import trtbuild
from tests.support import videos
from tests.support.detections import json_rows, rows
from tests.support.server import Server
from trtbuild.builder.tools import diagnosis
from trtbuild.runtime.device.gpu import gpus
from trtbuild.runtime.device.staging import Staging
from trtbuild.runtime.user_code import UserCode
from trtbuild.runtime.video import nvdec
from trtbuild.runtime.video.addresses import Address
from trtbuild.runtime.video.sources import VideoSource

pytestmark = pytest.mark.gpu
OPEN_GOPS = {"x264-params": "open-gop=1:keyint=8:min-keyint=8:bframes=3:b-adapt=0:scenecut=0"}


def write(path, count=6, width=256, **keywords):
    """A real NVDEC takes no HEVC under 144 pixels."""
    return videos.write(path, videos.moving(count, height=160, width=width), **keywords)


def frames_of(path):
    return VideoSource(Address.of(path)).frames(SimpleNamespace(gpu=gpus()[0], user_code=UserCode()))


def assert_as_on_the_cpu(frames, path):
    """Returns how many were on the GPU."""
    for ours, theirs in zip(frames, VideoSource(Address.of(path)).frames(), strict=True):
        assert ours[1:] == theirs[1:]
        np.testing.assert_array_equal(getattr(ours.image, "pixels", lambda x=ours: x.image)(), theirs.image)
    return sum(bool(getattr(x.image, "gpu", None)) for x in frames)


def assert_same(streamed, predicted):
    for ours, theirs in zip(streamed, predicted, strict=True):
        assert len(ours)
        np.testing.assert_allclose(ours, rows(theirs), atol=0.05)


@pytest.mark.parametrize(
    ("name", "keywords"),
    [
        ("a.mp4", {"turn": (90, True, False), "colorspace": 1, "color_range": 2}),
        ("a.h264", {}),
        ("a.avi", {}),
        ("a.mkv", {"codec": "hevc"}),
        ("a.webm", {"codec": "libvpx", "colorspace": 5}),
        ("a.webm", {"codec": "libvpx-vp9", "colorspace": 1}),
        ("a.mp4", {"codec": "libsvtav1", "settings": {"preset": "12"}}),
    ],
    ids=str,
)
def test_frames_are_on_the_gpu_and_outlive_their_decoder_however_many_are_kept(tmp_path, name, keywords):
    path = write(tmp_path / name, 40, **keywords)
    assert assert_as_on_the_cpu(list(frames_of(path)), path) == 40


@pytest.mark.parametrize(
    ("keywords", "reason"),
    [
        ({"pix_fmt": "yuv420p10le"}, "its pixels are yuv420p10le"),
        ({"pix_fmt": "yuv444p"}, "its pixels are yuv444p"),
        ({"codec": "mpeg4"}, "its codec is mpeg4"),
        ({"colorspace": 8}, "a colour matrix"),
        ({"settings": {"flags": "+ildct"}}, "interlaced"),
    ],
    ids=str,
)
def test_other_streams_are_decoded_on_the_cpu_and_the_log_says_why(tmp_path, caplog, keywords, reason):
    path = write(tmp_path / "a.mkv", **keywords)
    assert assert_as_on_the_cpu(list(frames_of(path)), path) == 0
    assert "a.mkv is decoded on the CPU" in caplog.text and reason in caplog.text


def test_it_can_be_turned_off(tmp_path, monkeypatch):
    monkeypatch.setenv("TRTBUILD_NVDEC", "off")
    path = write(tmp_path / "a.mp4")
    assert assert_as_on_the_cpu(list(frames_of(path)), path) == 0


@pytest.mark.parametrize("wrong_from", [0, 2])
def test_a_wrong_decoder_gives_no_frame_and_is_not_trusted_again(simulated, tmp_path, caplog, wrong_from):
    path = write(tmp_path / "a.mp4")
    reading = frames_of(path)
    frames = [next(reading) for _ in range(wrong_from)]
    simulated.change(nvdec_swaps_chroma=True)
    assert assert_as_on_the_cpu([*frames, *reading], path) == wrong_from
    assert "NVDEC's pixels differ from the CPU's" in caplog.text
    simulated.change(nvdec_swaps_chroma=False)
    assert assert_as_on_the_cpu(list(frames_of(path)), path) == 0
    other = write(tmp_path / "b.mp4", width=192)
    assert assert_as_on_the_cpu(list(frames_of(other)), other) == 6


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("name", ["a.mp4", "a.h264"])
def test_when_the_gpu_is_full_the_cpu_goes_on_from_that_very_frame(
    simulated, tmp_path, monkeypatch, name, threads
):
    monkeypatch.setattr("cv2.getNumThreads", lambda: threads)
    path = write(tmp_path / name, 20, settings=OPEN_GOPS)
    for room in (0, 3, 6, 7, 8, 9, 13, 17, 19):
        simulated.change(memory=room * 512 * 240)
        frames = list(frames_of(path))
        assert room - 2 <= assert_as_on_the_cpu(frames, path) <= room
        del frames
        assert simulated.counts()["device bytes held"] == 0


def test_the_size_may_change_even_to_one_that_nvdec_lacks(simulated, tmp_path):
    simulated.change(nvdec_width=300)
    parts = [write(tmp_path / "part.ts", 7, width).read_bytes() for width in (256, 192, 320, 256)]
    (path := tmp_path / "a.ts").write_bytes(b"".join(parts))
    assert assert_as_on_the_cpu(list(frames_of(path)), path) == 14


def test_packets_are_kept_only_since_a_key_frame_and_only_so_many(tmp_path, monkeypatch):
    monkeypatch.setattr(nvdec, "_MOST_KEPT_BYTES", 25 << 10)
    often, seldom = write(tmp_path / "a.mp4", 40, key_every=5), write(tmp_path / "b.mp4", 40)
    assert assert_as_on_the_cpu(list(frames_of(often)), often) == 40
    assert 0 < assert_as_on_the_cpu(list(frames_of(seldom)), seldom) < 25


def test_a_truncated_video_gives_its_good_frames_and_then_an_error(tmp_path):
    path = write(tmp_path / "a.mp4", 30, options={"movflags": "faststart"})
    whole, good = videos.read(path), []
    with av.open(str(path)) as container:
        cut = list(container.demux())[18].pos + 9
    path.write_bytes(path.read_bytes()[:cut])
    with pytest.raises(trtbuild.InputError, match="truncated or damaged"):
        good.extend(frame.image.pixels() for frame in frames_of(path))
    assert len(good) >= 16 and np.array_equal(good, whole[: len(good)])


@pytest.mark.parametrize("mode", ["on", "off"])
def test_a_stream_equals_predict_on_its_frames(bundle, tmp_path, monkeypatch, mode):
    monkeypatch.setenv("TRTBUILD_NVDEC", mode)
    path = write(tmp_path / "a.mp4", 5, turn=(-90, False, False))
    with trtbuild.load(bundle, "cuda") as model:
        results, frames = zip(*model.stream(path, with_frames=True, channels="bgr"), strict=True)
        np.testing.assert_array_equal(frames, np.rot90(videos.read(path), -1, axes=(1, 2)))
        assert_same(map(rows, results), model.predict(frames))
        with closing(model.stream(path, tile=160)) as tiled:
            assert_same([rows(next(tiled))], model.predict(frames[0], tile=160))


def test_frames_that_wait_for_a_batch_are_answered_before_an_error(bundle, tmp_path):
    path = write(tmp_path / "a.mp4", 12, options={"movflags": "faststart"}, settings={"bf": "0"})
    with av.open(str(path)) as container:
        cut = list(container.demux())[6].pos
    path.write_bytes(path.read_bytes()[:cut])
    numbers = []
    with trtbuild.load(bundle, "cuda") as model, pytest.raises(trtbuild.InputError, match="only 6 frames"):
        numbers.extend(x.frame for x in model.stream(path))
    assert numbers == list(range(6))


def test_on_a_second_gpu_no_pixel_goes_through_the_host(simulated, bundle, tmp_path, monkeypatch):
    simulated.change(gpus=["L4", "L4"])
    path, staged = write(tmp_path / "a.mp4", 8), []
    put = Staging._put
    with trtbuild.load(bundle, "cuda:1") as model:
        expected = model.predict(videos.read(path))
        list(model.stream(path))  # the trial of this kind of stream
        monkeypatch.setattr(Staging, "_put", lambda *x: staged.append(x) or put(*x))
        before = simulated.counts()
        assert_same([rows(x) for x in model.stream(path)], expected)
        work = simulated.counts() - before
    assert (work["NVDEC frames"], work["bytes device to host"]) == (8, 0)
    assert not work["bytes host to device"] and not staged


def test_each_upload_runs_on_the_gpu_that_decoded_it(simulated, tmp_path):
    simulated.change(gpus=["L4", "L4"])
    path, devices = write(tmp_path / "a.mp4", 3), set()
    with Server(tmp_path) as server:
        server.build(name="live")
        for query in ({}, {"tile": 160}):
            answer = server.http.post("/v1/engines/live/video", params=query, content=path.read_bytes())
            *lines, last = map(json.loads, answer.text.splitlines())
            assert last == {"done": True, "frames": 3}
            devices.add(answer.headers["x-device"])
            png = cv2.imencode(".png", videos.read(path)[2][..., ::-1])[1].tobytes()
            (alone,) = server.predict("live", png, **query).json()["results"]
            np.testing.assert_allclose(json_rows(lines[2]), json_rows(alone), atol=0.05)
    assert devices == {"cuda:0", "cuda:1"} and simulated.counts()["NVDEC frames"] == 6


def test_doctor_says_whether_nvdec_works(simulated):
    assert list(diagnosis._video())[-1][:2] == ("ok", "NVDEC 0")
    simulated.change(nvdec_width=0)
    assert "libnvcuvid" in list(diagnosis._video())[-1].detail
