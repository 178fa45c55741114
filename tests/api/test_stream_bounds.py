"""Clients that send too much or stop reading, and streams that are open when the server stops."""

import asyncio
import gc
import json
import select
import socket
import threading
import tracemalloc
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import numpy as np
import psutil
import pytest
import uvloop
from websockets.exceptions import ConnectionClosed
from websockets.frames import Frame, Opcode
from websockets.sync.client import connect

import trtbuild_client
from tests.api.test_connection import connect as connect_http
from tests.api.test_connection import listening
from tests.api.test_processes import process_of
from tests.support import shapes, videos
from tests.support.load import post
from tests.support.server import Server, paused, wait_for
from trtbuild_api.http.app import Application
from trtbuild_api.service.settings import Settings

MIB, LIMIT_MB = 1 << 20, 16
PNG = shapes.encode(next(iter(videos.moving(1))))
STREAM, VIDEO, LONG_ANSWERS = "/v1/engines/live/stream", "/v1/engines/live/video", "?conf=0&iou=1"
HANDSHAKE = (
    b"GET %b HTTP/1.1\r\nHost: localhost\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
    b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
)


@pytest.fixture(scope="module")
def live(bundle, tmp_path_factory):
    return bundle.save(tmp_path_factory.mktemp("bounds") / "live.trt")


@pytest.fixture(scope="module")
def endless(live):
    """A video that no machine gets through in a test."""
    frames = [np.zeros((16, 16, 3), np.uint8)] * 6000
    return videos.write(live.with_name("endless.mp4"), frames)


@pytest.fixture(scope="module")
def server(live):
    with Server(
        live.parent, live, max_queued_mb=LIMIT_MB, max_quiet_seconds=900, drain_seconds=900
    ) as running:
        running.predict("live", PNG).raise_for_status()
        yield running
        assert "Traceback" not in running.log.read_text()


def in_this_process(bundle, use, **settings):
    async def scenario():
        async with listening(Application(Settings(access_log=False, **settings), [bundle])) as port:
            await asyncio.to_thread(use, port)

    uvloop.run(scenario())


def opened(server):
    return connect(server.url.replace("http", "ws") + STREAM, proxy=None, compression="deflate")


def framed(content, opcode=Opcode.BINARY):
    return Frame(opcode, content).serialize(mask=True)


@contextmanager
def deaf(port, first, repeated=b""):
    """A client that sends, and reads nothing after its status. Gives its address."""

    def keep_sending():
        with suppress(OSError):
            while repeated:
                client.sendall(repeated)

    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 512)  # the server's buffer then stays small
        client.connect(("127.0.0.1", port))
        client.sendall(first)
        assert client.recv(12) in (b"HTTP/1.1 101", b"HTTP/1.1 200")
        address, sender = client.getsockname(), threading.Thread(target=keep_sending)
        sender.start()
        try:
            yield address
        finally:
            with suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)
            sender.join()


@contextmanager
def deaf_clients(port, video):
    handshake = HANDSHAKE % (STREAM + LONG_ANSWERS).encode()
    with (
        deaf(port, handshake) as silent,
        deaf(port, handshake, framed(PNG)) as camera,
        deaf(port, handshake, framed(bytes(125), Opcode.PING) * 100) as pinger,
        deaf(port, post(VIDEO + LONG_ANSWERS, video.read_bytes(), "video/mp4")) as viewer,
    ):
        yield silent, camera, pinger, viewer


def test_sockets_share_the_memory_limit_and_outlive_a_refused_frame(server):
    large, process = PNG.ljust(12 * MIB, b"\0"), psutil.Process(server.process.pid)
    before = peak = process.memory_info().rss

    def send_ahead(connection):
        assert "engine_id" in json.loads(connection.recv(120))
        assert connection.protocol.extensions == []  # although it offered compression
        for _ in range(3):
            connection.send(large)
        answers = [json.loads(connection.recv(120)) for _ in range(3)]
        assert [x["frame"] for x in answers] == [0, 1, 2]
        assert all(len(x.get("detections", "")) == 2 or "MAX_QUEUED_MB" in x["error"] for x in answers)
        return [x.get("status", 200) for x in answers]

    def use_socket():
        with opened(server) as connection:
            return send_ahead(connection)

    with ThreadPoolExecutor(8) as pool:
        senders = [pool.submit(use_socket) for _ in range(8)]
        while not all(x.done() for x in senders):
            server.http.get("/healthz").raise_for_status()
            peak = max(peak, process.memory_info().rss)
    assert Counter(status for x in senders for status in x.result()).keys() == {200, 429}
    assert peak - before < 3 * LIMIT_MB * MIB  # one frame alone counts as 24 MiB, and one from each is 96
    assert use_socket() == [200] * 3


def test_a_frame_may_come_in_fragments_with_pings_between(server):
    def fragments():
        yield PNG[:7]
        assert connection.ping().wait(120)
        yield PNG[7:].ljust(300_001, b"\0")

    with opened(server) as connection:
        connection.recv(120)
        connection.send(fragments())
        connection.send("é" * 200_000)
        whole, text = (json.loads(connection.recv(120)) for _ in range(2))
    assert len(whole["detections"]) == 2 and "Frame 1 is text" in text["error"]
    assert connection.close_code == 1000


def test_a_wrong_handshake_or_a_compressed_frame_is_refused(server):
    def answer(sent):
        with socket.create_connection(("127.0.0.1", server.http.base_url.port), timeout=120) as client:
            client.sendall(sent)
            return client.makefile("rb").read()

    handshake = HANDSHAKE % STREAM.encode()
    assert b"Sec-WebSocket-Version" in answer(handshake.replace(b"13", b"12")).partition(b"400 Bad")[2]
    assert answer(HANDSHAKE % b"/absent").startswith(b"HTTP/1.1 403")
    assert answer(handshake + b"\xc2" + framed(PNG)[1:]).endswith(b"\x03\xeareserved bits must be 0")


def test_an_unread_answer_and_long_headers_count_against_the_limit(server):
    def is_full():
        return server.predict("live", PNG.ljust(8 * MIB, b"\0")).status_code == 429

    noise = shapes.encode(np.random.default_rng(0).integers(0, 256, (1000, 1000, 3), np.uint8), "BMP")
    with deaf(server.http.base_url.port, post("/v1/images/decode", noise, "image/bmp")):
        assert is_full()
    wait_for(lambda: not is_full())

    def long_head():
        client = stack.enter_context(socket.create_connection(("127.0.0.1", server.http.base_url.port)))
        with suppress(OSError):
            client.sendall(b"GET /healthz HTTP/1.1\r\nX-Long: ".ljust(MIB - 1, b"a"))
        return client

    with ExitStack() as stack:
        refused = select.select([long_head() for _ in range(2 * LIMIT_MB)], [], [], 120)[0]
        assert refused[0].recv(12) == b"HTTP/1.1 429"
    wait_for(lambda: not is_full())


def test_a_request_leaves_nothing_for_the_collector_which_a_server_seldom_runs(live):
    padding = bytes(4 * MIB)
    good, large = PNG + padding, shapes.encode(np.zeros((1500, 1500, 3), np.uint8)) + padding

    def use(port):
        def frame(content):
            with connect(f"ws://127.0.0.1:{port}{STREAM}", proxy=None) as connection:
                connection.recv(120)
                connection.send(content)
                return json.loads(connection.recv(120)).get("status", 200)

        def form(*images, cut=None):
            part = b'--b\r\nContent-Disposition: form-data; name="image"; filename="a"\r\n\r\n%b\r\n'
            body = b"".join(part % image for image in images) + b"--b--\r\n"
            with connect_http(port) as (client, answer):
                client.sendall(
                    post("/v1/engines/live/predict", body[:cut], "multipart/form-data; boundary=b")
                )
                return answer()[0]

        assert form(PNG) == 200
        tracemalloc.start()
        assert [frame(x) for x in (good, large, padding)] == [200, 200, 422]
        assert [form(good), form(large), form(good, padding, padding), form(good, cut=-9)] == [
            200,
            200,
            422,
            400,
        ]
        wait_for(lambda: tracemalloc.get_traced_memory()[0] < len(padding), 10)

    gc.disable()
    try:
        in_this_process(live, use)
    finally:
        gc.enable()
        tracemalloc.stop()


def test_clients_that_stop_reading_do_not_delay_the_stop(server, endless):
    with deaf_clients(server.http.base_url.port, endless):
        server.process.terminate()
        server.process.wait(90)


def test_clients_that_stop_reading_are_closed(live, endless, caplog):
    def use(port):
        with deaf_clients(port, endless) as addresses:
            wait_for(
                lambda: {x.raddr for x in psutil.Process().net_connections()}.isdisjoint(addresses), 60, 0.2
            )

    in_this_process(live, use, max_quiet_seconds=1)
    assert not any(record.exc_info for record in caplog.records)


def test_a_stopping_server_answers_the_frames_that_it_has_and_says_why_it_ends(live, endless, tmp_path):
    def reach_both():
        connection = stack.enter_context(opened(server))
        connection.recv(120)
        (holder,) = (
            x for x in processes if connection.local_address in [y.raddr for y in x.net_connections()]
        )
        if cameras.setdefault(holder.pid, connection) is not connection:
            connection.close()
        return len(cameras) == 2

    with (
        Server(tmp_path, live, drain_seconds=4, processes=2) as server,
        trtbuild_client.Client(server.url, retries=0, trust_env=False) as client,
        client.stream("live") as idle,
        ExitStack() as stack,
    ):
        processes, cameras = [process_of(server, number) for number in range(2)], {}
        wait_for(reach_both)
        numbers = [next(results := client.video("live", endless)).frame]
        with paused(processes[0].pid):
            for camera in [*cameras.values()] * 5:
                camera.send(PNG)
            server.process.terminate()

        for camera in cameras.values():
            *answers, last = (json.loads(camera.recv(120)) for _ in range(6))
            assert [(x["frame"], len(x["detections"])) for x in answers] == [(n, 2) for n in range(5)]
            assert last["status"] == 503 and "frame" not in last
            with pytest.raises(ConnectionClosed, match="4503"):
                camera.recv(120)
        with pytest.raises(trtbuild_client.UnavailableError, match="The server is stopping"):
            idle.receive()
        with pytest.raises(trtbuild_client.UnavailableError, match="The server is stopping"):
            numbers.extend(result.frame for result in results)
        assert numbers == list(range(len(numbers)))
    assert '"ERROR"' not in server.log.read_text()
