"""Certificates, and loopback servers that show them."""

import select
import socket
import socketserver
import ssl
import subprocess
import threading
from contextlib import contextmanager, suppress


def certificate(folder, name, hosts="IP:127.0.0.1,DNS:localhost"):
    """Self-signed. Its key is beside it."""
    path = folder / f"{name}.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj"
    files = ["-out", path, "-keyout", path.with_suffix(".key")]
    arguments = [*command.split(), f"/CN={name}", "-addext", f"subjectAltName={hosts}", *files]
    subprocess.run(arguments, check=True, capture_output=True)
    return path


@contextmanager
def running(server):
    server.daemon_threads = True
    with server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class Front(socketserver.ThreadingTCPServer):
    """TLS before a plain server. Each connection takes the next certificate, and the last one stays."""

    def __init__(self, plain_port, *certificates):
        super().__init__(("127.0.0.1", 0), None)
        self.port, self._plain_port = self.server_address[1], plain_port
        self.certificates, self.shown, self.told, self.cut = list(certificates), [], set(), threading.Event()
        """`told` has the certificates under which a client sent anything."""

    def finish_request(self, request, _):
        self.shown.append(shown := self.certificates[min(len(self.shown), len(self.certificates) - 1)])
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(shown, shown.with_suffix(".key"))
        with (
            suppress(OSError),
            context.wrap_socket(request, server_side=True) as client,
            socket.create_connection(("127.0.0.1", self._plain_port)) as plain,
        ):
            while not self.cut.is_set():
                for source in select.select([client, plain], [], [], 0.05)[0]:
                    if not (content := source.recv(1 << 16)):
                        if source is plain:
                            client.unwrap()
                        return
                    if source is client:
                        self.told.add(shown)
                    (plain if source is client else client).sendall(content)
            self.cut.clear()
