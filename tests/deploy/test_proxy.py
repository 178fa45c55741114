"""Caddy with the committed Caddyfile, between a client and stand-ins for Docker's DNS and the replicas."""

import json
import subprocess
import threading
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from tests.deploy.proxy import proxying, serving
from tests.deploy.tools import ROOT, program
from tests.support.server import wait_for
from tests.support.services import reserved_port

CADDYFILE = ROOT / "deploy/Caddyfile"
FIRST, SECOND, DEAD = "127.0.0.2", "127.0.0.3", "127.0.0.4"


class Replica(BaseHTTPRequestHandler):
    event_was_read = threading.Event()

    def do_POST(self):
        size = len(self.rfile.read(int(self.headers["Content-Length"])))
        seen = {"replica": self.server.server_address[0], "bytes": size, **self.headers}
        self.answer("application/json", json.dumps(seen).encode())

    def do_GET(self):
        self.answer("text/event-stream", b"data: first\n\n")
        self.event_was_read.wait()

    def answer(self, kind, content):
        self.send_response(200)
        self.send_header("Content-Type", kind)
        self.end_headers()
        self.wfile.write(content)


@pytest.fixture
def proxy(tmp_path):
    """A client, and the DNS server."""
    subprocess.run([program("caddy"), "validate", "--config", CADDYFILE], env={"HOME": tmp_path}, check=True)
    with ExitStack() as stack:
        port, replica_port, *grpc_ports = (stack.enter_context(reserved_port()) for _ in range(4))
        for address in (FIRST, SECOND):
            stack.enter_context(serving(ThreadingHTTPServer((address, replica_port), Replica)))
        ports = {8000: (port, replica_port), 8001: grpc_ports}
        dns = stack.enter_context(proxying(CADDYFILE, tmp_path, ports, [FIRST]))
        client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False)
        stack.enter_context(client)

        def answers():
            with suppress(httpx.ConnectError):
                return client.post("/")

        wait_for(answers).raise_for_status()
        yield client, dns


def test_uploads_events_and_the_sites_headers_pass_through(proxy):
    client, _ = proxy
    headers = {"Host": "localhost:8123", "Origin": "http://localhost:8123"}
    seen = client.post("/", headers=headers, content=bytes(32 << 20)).json()
    assert seen.items() >= (headers | {"bytes": 32 << 20}).items()
    try:
        with client.stream("GET", "/") as events:
            assert next(events.iter_lines()) == "data: first"
    finally:
        Replica.event_was_read.set()


def test_a_new_replica_is_found_and_a_dead_one_passed_over(proxy):
    client, dns = proxy
    dns.addresses = [DEAD, SECOND]
    wait_for(lambda: client.post("/").json()["replica"] == SECOND)
    assert {client.post("/", content=b"12345").json()["bytes"] for _ in range(20)} == {5}
