"""Caddy with the committed Caddyfile, between a client and stand-ins for Docker's DNS and the replicas."""

import json
import socket
import socketserver
import struct
import subprocess
import threading
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from tests.deploy.tools import ROOT, program
from tests.support.server import wait_for
from tests.support.services import reserved_port, tethered

CADDYFILE = ROOT / "deploy/Caddyfile"
FIRST, SECOND, DEAD = "127.0.0.2", "127.0.0.3", "127.0.0.4"


class Dns(socketserver.BaseRequestHandler):
    """Answers any question with the server's `addresses`."""

    def handle(self):
        query, connection = self.request
        question, addresses = query[12 : query.index(0, 12) + 5], self.server.addresses
        header = query[:2] + struct.pack("!5H", 0x8180, 1, len(addresses), 0, 0)
        records = (struct.pack("!3HIH", 0xC00C, 1, 1, 0, 4) + socket.inet_aton(a) for a in addresses)
        connection.sendto(header + question + b"".join(records), self.client_address)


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


@contextmanager
def serving(server):
    with server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def proxy(tmp_path):
    """A client, and the DNS server. Only addresses and the time between look-ups are changed."""
    caddy, environment = program("caddy"), {"HOME": str(tmp_path)}
    subprocess.run([caddy, "validate", "--config", CADDYFILE], env=environment, check=True)
    with ExitStack() as stack:
        port, replica_port = stack.enter_context(reserved_port()), stack.enter_context(reserved_port())
        for address in (FIRST, SECOND):
            stack.enter_context(serving(ThreadingHTTPServer((address, replica_port), Replica)))
        dns = stack.enter_context(serving(socketserver.UDPServer(("127.0.0.1", 0), Dns)))
        dns.addresses, text = [FIRST], CADDYFILE.read_text()
        for old, new in {
            ":8000 {": f":{port} {{\nbind 127.0.0.1",
            "api 8000 {": f"api {replica_port} {{\nresolvers 127.0.0.1:{dns.server_address[1]}",
            "refresh 2s": "refresh 10ms",
        }.items():
            assert old in text
            text = text.replace(old, new)
        (tmp_path / "Caddyfile").write_text(text)
        log = stack.enter_context((tmp_path / "log").open("w"))
        stack.enter_context(tethered([caddy, "run"], log, cwd=tmp_path, env=environment))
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
