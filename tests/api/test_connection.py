"""HTTP itself, as bytes on a socket, and the way of a large tensor from there to the GPU."""

import asyncio
import gc
import http.client
import json
import socket
import threading
import weakref
from collections import Counter
from contextlib import asynccontextmanager, closing, contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import uvloop
from uvicorn.server import ServerState

import trtbuild
from tests.support.graphs import document, node
from tests.support.server import Server, wait_for
from trtbuild.model import open_runner
from trtbuild.runtime import input_pool
from trtbuild.runtime.device.gpu import gpus
from trtbuild.runtime.tensorrt import slot
from trtbuild.runtime.tensors import Joined
from trtbuild_api.http.app import Application
from trtbuild_api.http.connection import Connection
from trtbuild_api.http.exchange import Exchange, response_head
from trtbuild_api.service.settings import Settings

WIDTH = 300_000
HEALTH = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n"
INDEX = b"POST /v2/repository/index HTTP/1.1\r\nHost: localhost\r\n"


def build(folder, **options):
    (path := folder / "relu.json").write_text(json.dumps(document({"x": [-1, WIDTH]}, node("relu", "x"))))
    return trtbuild.build(path, max_batch=4, precision="fp32", verify=False, **options).save(
        folder / "relu.trt"
    )


def tensor(seed):
    return np.random.default_rng(seed).standard_normal((1, WIDTH), np.float32)


def infer(x, *headers, spaces=0):
    entry = {"name": "x", "datatype": "FP32", "shape": x.shape, "parameters": {"binary_data_size": x.nbytes}}
    text = json.dumps({"inputs": [entry], "parameters": {"binary_data_output": True}}) + " " * spaces
    lines = ["POST /v2/models/relu/infer HTTP/1.1", "Host: localhost", *headers]
    lines += [f"Content-Length: {len(text) + x.nbytes}", f"Inference-Header-Content-Length: {len(text)}"]
    return "\r\n".join([*lines, "", text]).encode() + x.tobytes()


@contextmanager
def connect(port):
    """The socket, and a function that reads its next answer."""
    with socket.create_connection(("127.0.0.1", port), timeout=180) as client, client.makefile("rb") as file:
        kept_open = SimpleNamespace(readline=file.readline, read=file.read, close=bool, flush=bool)

        def answer(method="GET"):
            response = http.client.HTTPResponse(SimpleNamespace(makefile=lambda _: kept_open), method=method)
            response.begin()
            return response.status, response.read()

        yield client, answer


@asynccontextmanager
async def listening(application):
    """Its port, on the running loop."""
    await application.start()
    arguments = application.inference, SimpleNamespace(loaded_app=application.app), ServerState()
    loop = asyncio.get_running_loop()
    async with await loop.create_server(lambda: Connection(*arguments), "127.0.0.1", 0) as own:
        yield own.sockets[0].getsockname()[1]
    await application.stop()


def assert_relu(answer, x):
    status, body = answer
    assert status == 200, body
    np.testing.assert_array_equal(np.frombuffer(body[-x.nbytes :], np.float32), np.maximum(x, 0).ravel())


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("connection")
    with Server(folder, build(folder), max_quiet_seconds=3, max_queued_mb=2) as running:
        yield running


@pytest.fixture
def line(server):
    with connect(server.http.base_url.port) as both:
        yield both


def test_requests_sent_together_are_answered_in_order(line):
    client, answer = line
    chunked = INDEX + b"Transfer-Encoding: chunked\r\n\r\n1\r\n{\r\n1\r\n}\r\n0\r\nHost: elsewhere\r\n\r\n"
    missing = b"POST /v2/models/none/infer HTTP/1.1\r\nContent-Length: %d\r\n\r\n%b" % (len(HEALTH), HEALTH)
    client.sendall(b"HEAD /none HTTP/1.1\r\n\r\n" + chunked + missing + HEALTH + b"nonsense\r\n\r\n")
    assert answer("HEAD") == (404, b"")
    assert json.loads(answer()[1])[0]["name"] == "relu"
    assert [answer()[0], answer()[0], client.recv(1)] == [404, 200, b""]


@pytest.mark.parametrize("spaces", [0, 1, 10_000])
def test_a_large_tensor_ends_where_the_next_request_starts(line, spaces):
    client, answer = line
    for seed in range(2):
        client.sendall(infer(x := tensor(seed), spaces=spaces) + HEALTH)
        assert_relu(answer(), x)
        assert json.loads(answer()[1])["status"] == "ok"


def test_a_client_may_wait_for_leave_to_send(line):
    client, answer = line
    head, _, body = infer(x := tensor(0), "Expect: 100-continue").partition(b"\r\n\r\n")
    client.sendall(head + b"\r\n\r\n")
    assert client.recv(99) == b"HTTP/1.1 100 Continue\r\n\r\n"
    client.sendall(body)
    assert_relu(answer(), x)
    client.sendall(head.replace(b"relu", b"none") + b"\r\n\r\n")
    assert [answer()[0], client.recv(1)] == [404, b""]


def test_an_offer_of_http2_is_ignored_and_its_body_is_read(line):
    client, answer = line
    client.sendall(infer(x := tensor(0), "Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c"))
    assert_relu(answer(), x)


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (b"nonsense\r\n\r\n", 400),
        (b"CONNECT localhost:1 HTTP/1.1\r\n\r\n", 400),
        (INDEX + b"Content-Length: 2\r\nTransfer-Encoding: chunked\r\n\r\n", 400),
        (INDEX + b"Transfer-Encoding: chunked\r\n\r\nnonsense\r\n", 400),
        (b"GET /healthz HTTP/1.0\r\n\r\n", 200),
        (HEALTH.replace(b"\r\n\r\n", b"\r\nConnection: close\r\n\r\n") + HEALTH, 200),
        pytest.param(infer(tensor(0))[:-5], 408, id="a tensor that stops arriving"),
    ],
)
def test_what_ends_a_connection(line, sent, status):
    client, answer = line
    client.sendall(sent)
    assert [answer()[0], client.recv(1)] == [status, b""]


@pytest.mark.parametrize("header", ["Connection: close", "Expect: 100-continue"])
def test_a_client_that_is_still_sending_hears_its_refusal(line, header):
    client, answer = line
    client.sendall(infer(np.tile(tensor(0), (16, 1)), header).replace(b"relu", b"none", 1))
    assert [answer()[0], client.recv(1)] == [404, b""]


def test_a_tensor_is_refused_halfway_while_another_waits_which_holds_nothing_once_it_leaves(server, line):
    def waiting():
        return 'queue_depth{queue="requests"} 1' in server.http.get("/metrics").text

    with connect(server.http.base_url.port) as (first, _):
        first.sendall(infer(tensor(0))[:-5])
        wait_for(waiting)
        client, answer = line
        client.sendall(infer(np.tile(tensor(0), (16, 1))))
        status, body = answer()
        assert status == 429 and b"MAX_QUEUED_MB" in body.upper()
    wait_for(lambda: not waiting())
    assert "Traceback" not in server.log.read_text()


def test_a_header_cannot_split_an_answer():
    with pytest.raises(RuntimeError, match="line break"):
        response_head(200, [(b"location", b"/\r\nset-cookie: a")])


def test_a_buffer_is_reused_only_when_its_last_view_is_gone(monkeypatch):
    monkeypatch.setattr(input_pool, "MOST_BYTES", 2 << 20)
    blocks = []
    pool = input_pool.InputPool(lambda size: blocks.append(np.empty(size, np.uint8)) or blocks[-1])
    views = [pool.take(100)[4:].view(np.float32).reshape(2, -1) for _ in range(3)]
    assert [[np.shares_memory(x, block) for block in blocks] for x in views] == [[1, 0], [0, 1], [0, 0]]
    del views[0]
    assert np.shares_memory(pool.take(200), blocks[0])


def test_a_tensor_is_copied_once_between_the_socket_and_a_gpu(simulated, tmp_path, monkeypatch):
    simulated.change(gpus=["L4", "L4"])
    copied, tensors = Counter(), [tensor(seed) for seed in range(7)]
    application = Application(Settings(device="cuda"), [build(tmp_path)])
    add, to_host = Exchange.add, slot.to_host

    def ask(port, x):
        with connect(port) as (client, answer):
            client.sendall(infer(x))
            assert_relu(answer(), x)

    async def scenario():
        async with listening(application) as port:
            monkeypatch.setattr(Exchange, "add", lambda own, x: copied.update(parsed=len(x)) or add(own, x))
            monkeypatch.setattr(slot, "to_host", lambda x: copied.update(staged=x.nbytes) or to_host(x))
            before = simulated.counts()
            await asyncio.gather(*(asyncio.to_thread(ask, port, x) for x in tensors))
        return Counter(simulated.counts()) - Counter(before)

    moved = uvloop.run(scenario())
    assert copied["staged"] == 0 and 0 < copied["parsed"] <= len(tensors) << 17
    assert 7 <= moved["bytes host to device"] / (4 * WIDTH) <= 9  # a batch of three has a spare row


def test_a_buffer_comes_back_after_an_answer_a_refusal_or_a_disconnect(simulated, tmp_path, monkeypatch):
    application, lent = Application(Settings(device="cuda"), [build(tmp_path)]), []
    take, is_running, may_end = input_pool.InputPool.take, threading.Event(), threading.Event()

    def watched(pool, size):
        lent.append(weakref.ref((buffer := take(pool, size)).base))
        return buffer

    def slow(*arguments, run=slot.ExecutionSlot.run):
        is_running.set()
        may_end.wait(20)
        run(*arguments)

    def use(port):
        def is_back(count):
            wait_for(lambda: len(lent) == count and lent[-1]() is None, 5)

        whole = infer(tensor(0))
        with connect(port) as (client, answer):
            client.sendall(whole)
            assert answer()[0] == 200
            is_back(1)
            client.sendall(whole.replace(b'"x"', b'"z"', 1))
            assert answer()[0] == 422
            is_back(2)
            client.sendall(whole[:-5])
        is_back(3)
        monkeypatch.setattr(slot.ExecutionSlot, "run", slow)
        with connect(port) as (client, _):
            client.sendall(whole)
            assert is_running.wait(20)
        wait_for(lambda: not application.inference._capacity.requests)
        is_held = lent[-1]() is not None  # the GPU may still be reading it
        may_end.set()
        assert is_held
        is_back(4)

    async def scenario():
        async with listening(application) as port:
            await asyncio.to_thread(use, port)

    monkeypatch.setattr(input_pool.InputPool, "take", watched)
    gc.disable()  # a server seldom collects
    try:
        uvloop.run(scenario())
    finally:
        gc.enable()


def test_a_batch_may_mix_pinned_and_ordinary_tensors(simulated, tmp_path):
    tensors = [tensor(seed) for seed in range(4)]
    with closing(open_runner(trtbuild.Bundle.open(build(tmp_path)), gpus()[0])) as runner:
        parts = [tensors[0], runner.input_pool.take(4 * WIDTH).view(np.float32)[None], *tensors[2:]]
        parts[1][:] = tensors[1]
        np.testing.assert_array_equal(
            runner.infer({"x": Joined(parts)})["y"], np.concatenate(tensors).clip(0)
        )
