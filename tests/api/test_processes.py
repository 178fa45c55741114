"""One server in two processes."""

import json
import re
import socket
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import psutil
import pytest

from tests.support.load import post
from tests.support.running import MODEL, WIDTH
from tests.support.server import Server, assert_problem, cli, wait_for

REQUEST = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, WIDTH], "data": [-2] * WIDTH}]}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with tempfile.TemporaryDirectory() as meetings:  # a Unix socket's path must be short
        running = Server(tmp_path_factory.mktemp("processes"), processes=2)
        running.environment["TMPDIR"] = running.meetings = meetings
        with running:
            yield running


def follower_of(server):
    children = psutil.Process(server.process.pid).children()
    return next((x for x in children if "trtbuild_api.http.processes.follower" in x.cmdline()), None)


@contextmanager
def connected_to(server, process):
    """A client whose one connection that process has. The kernel chooses, so it may take several tries."""

    def attempt():
        client = stack.enter_context(httpx.Client(base_url=server.url, timeout=180, trust_env=False))
        client.socket = client.get("/healthz").extensions["network_stream"].get_extra_info("socket")
        return client.socket.getsockname() in [x.raddr for x in process.net_connections()] and client

    with ExitStack() as stack:
        yield wait_for(attempt)


def answer(client):
    return client.post("/v2/models/live/infer", json=REQUEST).json()["outputs"][0]["data"][0]


def answered(server):
    pattern = r'inference_seconds_count\{name="live",status="200"\} (\S+)'
    return float(re.search(pattern, server.http.get("/metrics").text)[1])


def test_builds_names_and_metrics_are_one_servers(server):
    first, follower = psutil.Process(server.process.pid), follower_of(server)
    builds = []
    for model in (MODEL, MODEL.replace(b"relu", b"abs")):
        with connected_to(server, follower) as client:
            data = {"name": "live", "verify": False}
            builds.append(client.post("/v1/builds?wait=true", files={"model": model}, data=data).json()["id"])
            assert "succeeded" in client.get(f"/v1/builds/{builds[-1]}/events").text
            assert_problem(client.get("/v1/builds?lmit=1"), 422, "'lmit'")
            assert_problem(client.post("/v2/models/absent/infer", json=REQUEST), 404, "'absent'")
    assert len(server.http.get("/v1/builds").json()["items"]) == 2
    assert len(server.http.get("/v1/workers").json()["items"]) == 1

    server.http.get("/v2/models/live/ready").raise_for_status()
    assert "trtbuild_loaded_engines 2.0" in server.http.get("/metrics").text
    with connected_to(server, first) as one, connected_to(server, follower) as other:
        for turn in range(6):
            (one, other)[turn // 3].put("/v1/names/live", json={"build_id": builds[turn % 2]})
            assert [answer(other), answer(one)] == [2 * (turn % 2)] * 2
    assert answered(server) == 12


def test_another_server_cannot_join_the_port(server, tmp_path):
    done = cli("serve", "--port", server.http.base_url.port, "--processes", 2, "--data-dir", tmp_path)
    assert done.returncode and "Cannot listen" in done.stderr


def test_a_process_that_dies_is_replaced_and_its_counts_stay(server):
    before, killed = answered(server), follower_of(server)
    killed.kill()
    wait_for(lambda: "will be started again" in server.log.read_text())
    assert answered(server) == before
    with connected_to(server, wait_for(lambda: follower_of(server))) as client:
        assert answer(client) == 2
    assert answered(server) == before + 1


def test_stopping_finishes_requests_and_leaves_nothing(server):
    follower = follower_of(server)
    request = post("/v2/models/live/infer", json.dumps(REQUEST).encode(), "application/json")
    with (
        connected_to(server, follower) as client,
        socket.socket(fileno=socket.dup(client.socket.fileno())) as raw,
    ):
        raw.settimeout(180)
        raw.sendall(request[:-5])
        wait_for(lambda: 'queue="requests"} 1.0' in server.http.get("/metrics").text)
        server.process.terminate()
        wait_for(lambda: all(x.status != "LISTEN" for x in follower.net_connections()))
        raw.sendall(request[-5:])
        assert raw.recv(12) == b"HTTP/1.1 200"
    server.process.wait(180)
    assert not follower.is_running()
    assert list(Path(server.meetings).glob("trtbuild-*")) == []
    assert "Traceback" not in server.log.read_text()
