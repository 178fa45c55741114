"""A real RTSP or RTMP server (MediaMTX) on loopback, and cameras that publish to it."""

import json
import threading
from contextlib import contextmanager

import av
import psutil
import pytest

from tests.support import videos
from tests.support.server import wait_for
from tests.support.services import PASSWORD, program, tethered


@contextmanager
def media_server(folder, scheme):
    """Gives its URL, with the password that it asks for."""
    try:
        mediamtx = program("mediamtx")
    except FileNotFoundError:
        pytest.skip("needs conda-forge's mediamtx, on PATH or in TRTBUILD_TEST_SERVICES")
    off = ("rtsp", "rtmp", "hls", "webrtc", "srt", "api", "metrics", "pprof", "playback")
    user = {"user": "viewer", "pass": PASSWORD, "permissions": [{"action": x} for x in ("publish", "read")]}
    settings = dict.fromkeys(off, False) | {
        scheme: True,
        f"{scheme}Address": "127.0.0.1:0",
        "rtspTransports": ["tcp"],
        "authInternalUsers": [user],
        "paths": {"all_others": {}},
    }
    (folder / "mediamtx.yml").write_text(json.dumps(settings))
    with (folder / "log").open("w") as log, tethered([mediamtx], log, cwd=folder) as process:

        def listening():
            assert process.poll() is None, (folder / "log").read_text()
            return psutil.Process(process.pid).net_connections()

        (only,) = wait_for(listening)
        assert only.laddr.ip == "127.0.0.1"
        yield f"{scheme}://viewer:{PASSWORD}@127.0.0.1:{only.laddr.port}"


class Camera:
    """It sends ten frames a second between `start` and `stop`."""

    def __init__(self, url, shapes):
        self.url, self.shapes = url, shapes

    def start(self):
        self._stopped = threading.Event()
        format = "rtsp" if self.url.startswith("rtsp") else "flv"
        container = av.open(self.url, "w", format, {"rtsp_transport": "tcp"})
        stream = container.add_stream("h264", 10, {"preset": "ultrafast", "tune": "zerolatency", "g": "5"})
        stream.height, stream.width, stream.codec_context.thread_count = videos.HEIGHT, videos.WIDTH, 1
        container.start_encoding()

        def send():
            with container:
                for picture in videos.moving(10**6, self.shapes, sway=4):
                    container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))
                    if self._stopped.wait(0.1):
                        return

        self._thread = threading.Thread(target=send, daemon=True)
        self._thread.start()

    def stop(self):
        self._stopped.set()
        self._thread.join(60)
