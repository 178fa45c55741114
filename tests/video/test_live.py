"""Live sources, against a real RTSP server."""

import functools
import http.server
import itertools
import logging
import socket
import threading
import time
import traceback
from contextlib import ExitStack, closing

import av.logging
import pytest

import trtbuild
from tests.support import videos
from tests.support.rtsp import Camera, media_server
from tests.support.server import wait_for
from tests.support.services import PASSWORD
from trtbuild import InputError
from trtbuild.runtime.video import decoding
from trtbuild.runtime.video.sources import sources_of


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with media_server(tmp_path_factory.mktemp("rtsp"), "rtsp") as address:
        yield address


@pytest.fixture
def camera(url, request):
    with ExitStack() as stack:

        def start(shapes):
            started = Camera(f"{url}/{request.node.name}-{''.join(map(str, shapes))}", shapes)
            started.start()
            stack.callback(started.stop)
            return started

        yield start


def test_eight_streams_keep_their_own_results_and_ids_while_one_is_cut(model, camera, caplog):
    cameras = [camera(shapes) for shapes in itertools.product((0, 1), repeat=3)]
    seen, cut, others = [[] for _ in cameras], 3, [0, 1, 2, 4, 5, 6, 7]

    def read_until(condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline
            seen[(result := next(stream)).source].append(result)

    def read_more(sources):
        before = list(map(len, seen))
        read_until(lambda: all(len(seen[x]) >= before[x] + 3 for x in sources))

    with closing(model.stream([x.url for x in cameras], track=True)) as stream:
        read_more(range(8))
        cameras[cut].stop()
        read_until(lambda: "Source 3" in caplog.text)
        before_the_cut = len(seen[cut])
        read_more(others)
        assert len(seen[cut]) <= before_the_cut + 2  # one that was running, and the newest
        cameras[cut].start()
        read_more(range(8))
        read_until(lambda: "is back" in caplog.text)
        read_more([cut])

    for own, source in zip(seen, cameras, strict=True):
        assert {tuple(x.labels[x.boxes[:, 0].argsort()]) for x in own} == {source.shapes}
        (ids,) = {tuple(x.track_ids[x.boxes[:, 0].argsort()]) for x in own}
        assert sorted(ids) == [1, 2, 3]
        assert [x.frame - x.dropped for x in own] == list(range(len(own)))
        assert all(a.time < b.time for a, b in itertools.pairwise(own))
    assert PASSWORD not in caplog.text


def test_a_slow_reader_gets_the_newest_frame_and_a_count_of_the_rest(camera):
    (source,) = sources_of(camera((0,)).url).values()
    with closing(source.frames()) as frames:
        first = next(frames)
        wait_for(lambda: source._newest and source._newest[2] > first.number + 5)
        later = next(frames)
    assert later.number > first.number + 5 and later.dropped == later.number - 1


@pytest.mark.gpu
def test_nvdec_decodes_a_camera_before_and_after_a_loss(bundle, camera, caplog):
    only = camera((0, 1))
    with trtbuild.load(bundle, "cuda") as model, closing(model.stream(only.url)) as stream:
        results = [next(stream)]
        only.stop()
        wait_for(lambda: "Reconnecting" in caplog.text)
        only.start()
        results += itertools.islice(stream, 4)
    assert {tuple(sorted(x.labels)) for x in results} == {(0, 1)}
    assert "is back" in caplog.text and "decoded on the CPU" not in caplog.text


def test_a_source_that_stays_away_ends_in_an_error(model, camera):
    only = camera((1,))
    with pytest.raises(InputError, match=r"rtsp://127\.0\.0\.1:\d+.* not back in 0.3 seconds"):
        for _ in model.stream(only.url, reconnect=0.3):
            only.stop()


def test_a_wrong_password_is_in_no_error_or_log(model, url, caplog, capfd):
    caplog.set_level(logging.DEBUG)
    wrong = url.replace(PASSWORD, "hunter2") + "/a?token=hunter2"
    av.logging.set_level(av.logging.TRACE)
    try:
        with pytest.raises(InputError, match="401 Unauthorized") as raised:
            next(model.stream(wrong))
    finally:
        av.logging.set_level(None)
    told = "".join([*traceback.format_exception(raised.value), caplog.text, *capfd.readouterr()])
    assert "hunter2" not in told and raised.value.__context__ is None


def test_a_server_that_says_nothing_is_given_up(model, monkeypatch):
    monkeypatch.setattr(decoding, "WAIT_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        for scheme in ("rtsp", "http"):
            with pytest.raises(InputError, match=r"no answer in 0\.2 seconds"):
                next(model.stream(f"{scheme}://127.0.0.1:{silent.getsockname()[1]}/a", reconnect=0))


def test_a_camera_that_is_down_at_the_start_is_tried_again(model, url, caplog):
    late = Camera(f"{url}/late", (0,))
    starter = threading.Thread(target=lambda: (wait_for(lambda: "Reconnecting" in caplog.text), late.start()))
    starter.start()
    try:
        with closing(model.stream(late.url)) as stream:
            assert list(next(stream).labels) == [0] and "is back" in caplog.text
    finally:
        starter.join()
        late.stop()


def test_an_http_source_that_is_down_at_the_start_is_tried_again_but_a_missing_file_is_not(
    model, tmp_path, caplog
):
    videos.write(tmp_path / "a.ts", videos.moving(3))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler, bind_and_activate=False) as server:
        server.server_bind()

        def come_up():
            wait_for(lambda: "Connection refused. Reconnecting" in caplog.text)
            server.server_activate()
            server.serve_forever(0.01)

        threading.Thread(target=come_up, daemon=True).start()
        with closing(model.stream(f"http://127.0.0.1:{server.server_port}/a.ts")) as stream:
            assert len(next(stream)) == 2
        with pytest.raises(InputError, match=r"404 Not Found\.$"):
            next(model.stream(f"http://127.0.0.1:{server.server_port}/b.mp4"))
        server.shutdown()
