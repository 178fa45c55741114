"""Caddy on loopback, with a stand-in for Docker's DNS."""

import socket
import socketserver
import struct
import threading
from contextlib import contextmanager

from tests.deploy.tools import program
from tests.support.services import tethered


class Dns(socketserver.BaseRequestHandler):
    """Answers any question with the server's `addresses`."""

    def handle(self):
        query, connection = self.request
        question, addresses = query[12 : query.index(0, 12) + 5], self.server.addresses
        header = query[:2] + struct.pack("!5H", 0x8180, 1, len(addresses), 0, 0)
        records = (struct.pack("!3HIH", 0xC00C, 1, 1, 0, 4) + socket.inet_aton(a) for a in addresses)
        connection.sendto(header + question + b"".join(records), self.client_address)


@contextmanager
def serving(server):
    with server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def proxying(caddyfile, folder, ports, addresses):
    """Yields the DNS server. Only addresses and the time between look-ups are changed.

    `ports` has, for each port in the file, the one to listen on and the replicas'.
    """
    with (
        serving(socketserver.UDPServer(("127.0.0.1", 0), Dns)) as dns,
        (folder / "proxy.log").open("w") as log,
    ):
        dns.addresses, text = addresses, caddyfile.read_text()
        changes = {"refresh 2s": f"refresh 10ms\nresolvers 127.0.0.1:{dns.server_address[1]}"}
        for port, (own, replicas) in ports.items():
            changes[f"\n:{port} {{"] = f"\n:{own} {{\nbind 127.0.0.1"
            changes[f"replicas {port} "] = f"replicas {replicas} "
        for old, new in changes.items():
            assert old in text
            text = text.replace(old, new)
        (folder / "Caddyfile").write_text(text)
        with tethered([program("caddy"), "run"], log, cwd=folder, env={"HOME": str(folder)}):
            yield dns
