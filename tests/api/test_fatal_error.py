"""A fatal CUDA error lasts as long as its process, so that process ends."""

import json
import socket

from tests.api.test_processes import REQUEST, answer, connected_to, follower_of, process_of
from tests.support.load import post
from tests.support.running import MODEL
from tests.support.server import Server, assert_problem, wait_for

INFER = "/v2/models/live/infer"


def test_a_dead_context_ends_its_process_and_a_full_gpu_does_not(simulated, tmp_path):
    """One story, because a server takes seconds to start. Nothing in it asks `/readyz`."""

    def checks():
        return simulated.counts()["cuStreamSynchronize"]

    with Server(tmp_path, processes=2, gpu_jpeg=False) as server:
        server.build(("model.json", MODEL), name="live", verify=False)
        first, follower = process_of(server, 0), follower_of(server)

        with connected_to(server, follower) as client:
            simulated.change(memory=0)
            assert_problem(client.post(INFER, json=REQUEST), 503, "OUT_OF_MEMORY")
        before = checks()
        wait_for(lambda: checks() >= before + 2, 30)
        simulated.change(memory=1 << 30)
        with connected_to(server, follower) as client:
            assert answer(client) == 0

        # With no JPEG decoder, only the follower has a context so far, so it alone is replaced.
        simulated.change(fatal=True)
        wait_for(lambda: "ended with status 1, and will be started again" in server.log.read_text(), 60)
        simulated.change(fatal=False)
        with connected_to(server, follower := follower_of(server)) as client:
            assert client.get("/v1/engines/live").is_success

        taken = post(INFER, json.dumps(REQUEST).encode(), "application/json")
        with (
            connected_to(server, first) as client,
            socket.socket(fileno=socket.dup(client.socket.fileno())) as raw,
        ):
            assert answer(client) == 0
            raw.settimeout(180)
            raw.sendall(taken[:-5])
            wait_for(lambda: 'queue="requests"} 1.0' in server.http.get("/metrics").text)
            simulated.change(fatal=True)
            wait_for(lambda: all(x.status != "LISTEN" for x in first.net_connections()), 60)
            raw.sendall(taken[-5:])
            with raw.makefile("rb") as reader:
                reply = reader.read()
        assert reply.startswith(b"HTTP/1.1 503") and b"ILLEGAL_ADDRESS" in reply
        assert server.process.wait(180) == 1
    assert not follower.is_running()
    causes = [line for line in server.log.read_text().splitlines() if "fatal error on cuda:0" in line]
    assert len(causes) == 2 and all("ILLEGAL_ADDRESS" in line for line in causes)
    assert "Traceback" not in server.log.read_text()
