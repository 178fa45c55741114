"""Uploaded videos, the WebSocket, and `trtbuild predict` on a video."""

import base64
import json
import shutil
import socket
from contextlib import contextmanager

import cv2
import numpy as np
import pytest
from starlette.testclient import TestClient
from typer.testing import CliRunner
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from tests.support import shapes, videos
from tests.support.server import Server, assert_problem, wait_for
from trtbuild_api.http.app import Application
from trtbuild_api.service.settings import Settings

KEY, BUILD_KEY, FRAMES = "k/e=y+?", "builder", 8
LIMITS = {
    "max_video_mb": 1,
    "max_video_frames": 10,
    "max_frame_mb": 1,
    "max_streams": 2,
    "max_pixels": 60_000,
}
PNGS = [shapes.encode(picture) for picture in videos.moving(3)]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("video"), api_keys=f"{KEY},{BUILD_KEY}:build", **LIMITS) as running:
        running.http.headers["Authorization"] = f"Bearer {KEY}"
        running.build(name="live", max_batch=2)
        yield running


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    path = tmp_path_factory.mktemp("clip") / "clip.mp4"
    return videos.write(path, videos.moving(FRAMES), options={"movflags": "faststart"})


def upload(server, content, **query):
    return server.http.post("/v1/engines/live/video", params=query, content=content)


def lines_of(response):
    assert response.status_code == 200, response.text
    assert response.headers["content-type"] == "application/x-ndjson"
    return [json.loads(line) for line in response.text.splitlines()]


def ids_by_name(line):
    return {x["name"]: x["track_id"] for x in line["detections"]}


@contextmanager
def stream(server, path="live/stream", key=KEY, **more):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    url = f"{server.url.replace('http', 'ws')}/v1/engines/{path}"
    with connect(url, additional_headers=headers, proxy=None, **more) as connection:
        connection.next = lambda: json.loads(connection.recv(120))
        yield connection


def assert_ended(connection, status, phrase, code=None):
    message = connection.next()
    assert message["status"] == status and phrase in message["error"] and "frame" not in message
    with pytest.raises(ConnectionClosed) as closed:
        connection.next()
    assert closed.value.rcvd.code == (code or 4000 + status)


def test_an_upload_gives_a_line_for_each_frame(server, clip, model):
    response = upload(server, clip.read_bytes(), track=True)
    *lines, last = lines_of(response)
    assert last == {"done": True, "frames": FRAMES} and response.headers["x-device"] == "cpu"
    assert [(x["frame"], x["time"]) for x in lines] == [(n, n / 25) for n in range(FRAMES)]
    assert all(ids_by_name(x) == ids_by_name(lines[0]) for x in lines)
    assert sorted(ids_by_name(lines[0]).values()) == [1, 2]
    for line, result in zip(lines, model.predict(videos.read(clip)), strict=True):
        np.testing.assert_allclose([x["box"] for x in line["detections"]], result.boxes, atol=0.02)


def test_a_weak_detection_continues_a_track(server, model):
    clear, faint = (cv2.imencode(".png", x[..., ::-1])[1].tobytes() for x in videos.fading(model))
    for query, last in (("", [1]), ("?conf=0.25", [])):
        with stream(server, f"live/stream{query}") as connection:
            connection.next()
            for image, ids in ((clear, [1]), (faint, last)):
                connection.send(image)
                assert [x["track_id"] for x in connection.next()["detections"]] == ids


def test_an_upload_may_be_a_form_and_takes_thresholds(server, clip):
    files = {"video": ("list.m3u8", clip.read_bytes())}
    lines = lines_of(server.http.post("/v1/engines/live/video?classes=circle", files=files))[:-1]
    assert [[(x["name"], "track_id" in x) for x in line["detections"]] for line in lines] == [
        [("circle", False)]
    ] * FRAMES
    assert_problem(server.http.post("/v1/engines/live/video", files={"image": b"a"}), 422, "`video`")
    assert_problem(upload(server, b""), 422, "no video")
    assert_problem(upload(server, b"a", render=True), 422, "not a query parameter")
    assert_problem(upload(server, b"a", imgsz=320), 422, "Use size.")
    form = {"files": {"dataset": b"a"}, "data": {"imgsz": "320"}}
    assert_problem(server.http.post("/v1/engines/live/evaluations", **form), 422, "Use size.")


def test_a_video_can_be_tiled(server, clip, model):
    *frames, last = lines_of(upload(server, clip.read_bytes(), tile=96, overlap=0.4, conf=0.05))
    tiled, plain = (list(model.stream(clip, conf=0.05, **x)) for x in ({"tile": 96, "overlap": 0.4}, {}))
    assert last == {"done": True, "frames": FRAMES}
    for line, result in zip(frames, tiled, strict=True):
        np.testing.assert_allclose([x["box"] for x in line["detections"]], result.boxes, atol=0.01)
    assert not np.array_equal(tiled[0].scores, plain[0].scores)
    assert_problem(upload(server, clip.read_bytes(), tile=16, overlap=0.9), 413, "tiles, over the limit")


def test_a_fault_after_the_first_frame_is_the_last_line(server, clip, tmp_path):
    *lines, last = lines_of(upload(server, clip.read_bytes()[:-5]))
    assert last["status"] == 422 and f"truncated or damaged: only {len(lines)} frames" in last["error"]
    *lines, last = lines_of(upload(server, videos.write(tmp_path / "a.mkv", videos.moving(11)).read_bytes()))
    assert len(lines) == 10 and last["status"] == 413 and "TRTBUILD_MAX_VIDEO_FRAMES" in last["error"]


def test_an_upload_is_bounded(server, tmp_path):
    assert_problem(upload(server, bytes(2**20 + 1)), 413, "TRTBUILD_MAX_VIDEO_MB")
    for side in (256, 1024):
        large = videos.write(tmp_path / "a.mp4", videos.moving(1, height=side, width=side))
        assert_problem(upload(server, large.read_bytes()), 413, "TRTBUILD_MAX_PIXELS")
    for key, status in (("wrong", 401), (BUILD_KEY, 403)):
        refused = server.http.post("/v1/engines/live/video", headers={"Authorization": f"Bearer {key}"})
        assert_problem(refused, status)


def test_an_upload_cannot_make_the_server_read_a_url_or_a_file(server, clip):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/a.mp4"
        for target in (url, str(clip)):
            playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{target}\n#EXT-X-ENDLIST\n"
            for text in (target, playlist, f"ffconcat version 1.0\nfile '{target}'\n"):
                assert_problem(upload(server, text), 422, "is not an MP4")
                as_form = server.http.post(
                    "/v1/engines/live/video", files={"video": ("a.m3u8", text.encode())}
                )
                assert_problem(as_form, 422, "is not an MP4")
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_each_socket_tracks_its_own_frames_and_outlives_a_bad_one(server):
    with stream(server) as first, stream(server, "live/stream?classes=square") as second:
        assert first.next() == second.next()
        for content in (PNGS[0], b"junk", "a.jpg", *PNGS[1:]):
            first.send(content)
        second.send(PNGS[0])
        answers = [first.next() for _ in range(5)]
        assert ids_by_name(second.next()) == {"square": 1}
        with stream(server) as third:
            assert_ended(third, 429, "TRTBUILD_MAX_STREAMS")
        assert_problem(upload(server, b"a"), 429, "TRTBUILD_MAX_STREAMS")
    assert [(x["frame"], x.get("status")) for x in answers] == list(enumerate([None, 422, 422, None, None]))
    assert ids_by_name(answers[0]) == ids_by_name(answers[4]) and len(ids_by_name(answers[0])) == 2
    wait_for(lambda: upload(server, b"a").status_code == 422)


def test_a_socket_needs_a_key_which_a_browser_offers_as_a_subprotocol(server):
    encoded = base64.urlsafe_b64encode(KEY.encode()).decode().rstrip("=")
    with stream(server, key=None, subprotocols=["trtbuild", f"bearer.{encoded}"]) as connection:
        assert connection.subprotocol == "trtbuild" and connection.next()["device"] == "cpu"
    for more in ({"key": None}, {"key": "wrong"}, {"key": None, "subprotocols": ["trtbuild", "bearer.x"]}):
        with stream(server, **more) as connection:
            assert_ended(connection, 401, "API key")
    with stream(server, key=BUILD_KEY) as connection:
        assert_ended(connection, 403, "infer scope")
    assert encoded not in server.log.read_text()


def test_a_socket_is_told_what_is_wrong(server):
    for path, status, phrase in (
        ("absent/stream", 404, "absent"),
        ("live/stream?conf=2", 422, "conf"),
        ("live/stream?key=a", 422, "not a query parameter"),
    ):
        with stream(server, path) as connection:
            assert_ended(connection, status, phrase)
    with stream(server) as connection:
        connection.next()
        connection.send(bytes(2**20 + 1))
        assert_ended(connection, 413, "TRTBUILD_MAX_FRAME_MB", 1009)
    assert "Traceback" not in server.log.read_text()


def test_without_keys_another_site_cannot_open_a_socket_and_silence_ends_one(server, tmp_path):
    copy = shutil.copytree(server.data_dir, tmp_path / "data")
    application = Application(Settings(data_dir=copy, max_quiet_seconds=0.2, access_log=False))
    with TestClient(application.app) as client:
        for origin, status in (("http://other.example", 403), ("http://localhost", 408)):
            url = "ws://localhost/v1/engines/live/stream"
            with client.websocket_connect(url, headers={"Origin": origin}) as connection:
                assert status == 403 or "engine_id" in connection.receive_json()
                assert connection.receive_json()["status"] == status
        client.portal.call(application.stop)


def test_the_command_prints_lines_and_saves_an_annotated_video(bundle, clip, tmp_path):
    from trtbuild_api.cli import app

    bundle.save(tmp_path / "bundle")
    (cut := tmp_path / "cut.mp4").write_bytes(clip.read_bytes()[:-5])
    before = cut.read_bytes()
    (neighbour := tmp_path / "cut-2.mp4").write_bytes(b"not an input")
    arguments = ["predict", tmp_path / "bundle", clip, cut, "--track", "--json", "--save", tmp_path]
    run = CliRunner().invoke(app, list(map(str, arguments)))
    assert run.exit_code == 1 and "cut.mp4 is truncated" in run.stderr, run.output
    lines = [json.loads(line) for line in run.stdout.splitlines()]
    whole = [x for x in lines if x["video"] == str(clip)]
    assert [(x["frame"], len(ids_by_name(x))) for x in whole] == [(n, 2) for n in range(FRAMES)]
    assert cut.read_bytes() == before and len(videos.read(tmp_path / "cut-3.mp4")) == len(lines) - FRAMES
    assert neighbour.read_bytes() == b"not an input"
    changed = np.abs(np.subtract(videos.read(tmp_path / "clip.mp4"), videos.read(clip), dtype=int)).max(
        axis=3
    )
    assert ((changed > 60).sum(axis=(1, 2)) > 200).all()
