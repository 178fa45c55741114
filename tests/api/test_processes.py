"""One server in two processes."""

import asyncio
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress

import httpx
import psutil
import pytest

from tests.support.load import post
from tests.support.running import MODEL, WIDTH
from tests.support.server import Server, assert_problem, cli, paused, wait_for
from trtbuild_api.http.processes.link import FIRST, Peers
from trtbuild_api.service.problems import UnavailableError

REQUEST = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, WIDTH], "data": [-2] * WIDTH}]}
IMPATIENT = """
import signal, threading, time
from trtbuild_api.cli import main
from trtbuild_api.http.processes import supervisor

def compute(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        pass

def poll():
    while True:
        compute(0.15)
        time.sleep(0.5)

supervisor._HUNG_SECONDS, supervisor._RESTART_SECONDS = 1, 0
signal.signal(signal.SIGUSR1, lambda *_: compute(1.5) or print("computed", flush=True))
signal.signal(signal.SIGUSR2, lambda *_: threading.Thread(target=poll).start() or time.sleep(900))
main()
"""
"""The command, with less patience. Signals make an event loop busy, or stuck beside a thread that polls."""
BARE = """
import os, time
from trtbuild_api.http.processes import supervisor

supervisor._HUNG_SECONDS = 0.5
peers, _ = supervisor.fork_processes(supervisor.Settings(processes=2), [])
os.write(1, b"%d\\n" % os.getpid())
while True:
    peers.beats[peers.number] += 1
    time.sleep(0.02)
"""
"""A supervisor whose processes only show that they are alive."""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    running = Server(tmp_path_factory.mktemp("processes"), processes=2)
    running.command = [sys.executable, "-c", IMPATIENT]
    with running:
        yield running


def process_of(server, number):
    def find():
        with suppress(psutil.NoSuchProcess):
            children = psutil.Process(server.process.pid).children()
            return next((x for x in children if x.name() == f"trtbuild-{number}" and not has_ended(x)), None)

    return wait_for(find)


def follower_of(server):
    return process_of(server, 1)


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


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
    first, follower = process_of(server, FIRST), follower_of(server)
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


def test_another_server_cannot_join_the_port_or_the_data_folder(server, tmp_path):
    done = cli("serve", "--port", server.http.base_url.port, "--processes", 2, "--data-dir", tmp_path)
    assert done.returncode and "Cannot listen" in done.stderr
    done = cli("serve", "--port", 0, "--processes", 2, "--data-dir", server.data_dir)
    assert done.returncode == 1 and done.stderr.count("Another trtbuild server") == 1


def test_a_process_that_dies_is_replaced_and_its_counts_stay(server):
    before, killed = answered(server), follower_of(server)
    killed.kill()
    wait_for(lambda: "will be started again" in server.log.read_text())
    assert answered(server) == before
    with connected_to(server, follower_of(server)) as client:
        assert answer(client) == 2
    assert answered(server) == before + 1


def assert_all_are_answered(server, before):
    for _ in range(20):  # each on a new connection, and the first before the replacement has started
        assert server.http.get("/readyz").status_code == 200
        assert answer(server.http) == 2
    assert answered(server) == before + 20


@pytest.mark.parametrize("hang", [signal.SIGSTOP, signal.SIGUSR2])
def test_a_process_that_hangs_is_replaced_and_every_request_is_answered(server, hang):
    before, hung, first = answered(server), follower_of(server), process_of(server, FIRST)
    hung.send_signal(hang)
    wait_for(lambda: has_ended(hung), 60)
    assert_all_are_answered(server, before)
    assert not has_ended(first)


def test_a_build_outlives_a_frozen_first_process_and_every_process_follows_it(server):
    older, newer = server.http.get("/v1/builds").json()["items"][::-1]
    before, follower = answered(server), follower_of(server)
    with server.building() as builder:
        build = server.submit(
            ("a.json", MODEL.replace(b'"y"', b'"z"')), wait=False, name="next", verify=False
        )
        child, first = builder(), process_of(server, FIRST)
        first.suspend()
        wait_for(lambda: has_ended(first) and has_ended(child), 60)
    assert_all_are_answered(server, before)
    assert server.ended(build.json()["id"])["status"] == "succeeded"
    with connected_to(server, follower) as client:
        for build, expected in ((older, 0), (newer, 2)):
            server.http.put("/v1/names/live", json={"build_id": build["id"]}).raise_for_status()
            assert answer(client) == expected


def test_a_process_that_is_only_busy_is_left_alone(server):
    busy = follower_of(server)
    busy.send_signal(signal.SIGUSR1)
    wait_for(lambda: "computed" in server.log.read_text() or has_ended(busy))
    with connected_to(server, follower_of(server)) as client:
        assert answer(client) == 2 and not has_ended(busy)


def test_a_pause_of_the_whole_server_kills_nothing(server):
    server.http.get("/readyz").raise_for_status()
    processes = [process_of(server, number) for number in range(2)]
    with paused(processes[0].pid), paused(processes[1].pid), paused(server.process.pid):  # it wakes first
        time.sleep(1.5)
    for process in processes:
        with connected_to(server, process) as client:
            assert answer(client) == 2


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
    assert server.process.wait(180) == 0
    assert not follower.is_running()
    assert "Traceback" not in server.log.read_text()


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGINT, 1), (signal.SIGKILL, -signal.SIGKILL)])
def test_frozen_processes_end_with_their_supervisor_whose_status_is_a_failure(stop, status):
    with subprocess.Popen([sys.executable, "-c", BARE], stdout=subprocess.PIPE) as supervisor:
        try:
            processes = [psutil.Process(int(supervisor.stdout.readline())) for _ in range(2)]
            with paused(supervisor.pid):
                for process in processes:
                    process.suspend()
                supervisor.send_signal(stop)
            assert supervisor.wait(60) == status
            wait_for(lambda: all(map(has_ended, processes)), 60)
        finally:
            supervisor.kill()


def test_only_the_servers_own_user_may_call_its_processes(monkeypatch):
    async def call(*users):
        monkeypatch.setattr(os, "geteuid", iter(users).__next__)  # the caller asks first
        return await peers.call(FIRST, "note", users)

    async def note(_, users):
        called.append(users)

    async def scenario():
        async with await peers.answer({"note": note}):
            await call(own, own)
            with pytest.raises(UnavailableError):
                await call(own, own + 1)

    peers, own, called = Peers(1), os.geteuid(), []
    asyncio.run(scenario())
    os.close(peers.metrics_file)
    assert called == [(own, own)]
