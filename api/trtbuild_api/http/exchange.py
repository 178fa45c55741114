"""One request and its answer on a connection, as ASGI's `receive` and `send`."""

import asyncio
from http import HTTPStatus
from typing import TYPE_CHECKING

from starlette.types import Message, Scope

if TYPE_CHECKING:
    from trtbuild_api.http.connection import Connection

Headers = list[tuple[bytes, bytes]]
_STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}".encode() for status in HTTPStatus}
_MOST_UNREAD_BYTES = 1 << 15


def response_head(status: int, headers: Headers) -> bytes:
    head = b"\r\n".join(
        [_STATUS_LINES.get(status) or b"HTTP/1.1 %d " % status, *map(b": ".join, headers), b"\r\n"]
    )
    if not head.count(b"\n") == head.count(b"\r") == len(headers) + 2:
        raise RuntimeError("A header has a line break.")
    return head


class Exchange:
    """The connection gives it the request's body, and the app takes that and answers."""

    def __init__(self, connection: "Connection", scope: Scope, keep_alive: bool, is_waiting: bool) -> None:
        """`is_waiting` if the client waits for leave to send the body."""
        self.scope, self.keep_alive = scope, keep_alive
        self.has_body = self.has_begun = self.is_over = False
        """All of the request has arrived; the answer has begun; it has ended, or the client has left."""
        self.space: memoryview | None = None
        """What is still to be filled of the buffer that `receive` was given."""
        self._connection, self._is_waiting = connection, is_waiting
        self._unread: list[bytes] = []
        self._event: asyncio.Event | None = None
        self._gave_body = self._is_chunked = False
        self._unread_bytes, self._unsent_bytes = 0, -1

    def add(self, piece: bytes) -> None:
        if not self.is_over:
            self._unread.append(piece)
            self._unread_bytes += len(piece)
            if self._unread_bytes > _MOST_UNREAD_BYTES:
                self._connection.transport.pause_reading()
            self.wake()

    def filled(self, size: int) -> None:
        assert self.space is not None
        self.space = self.space[size:] or None
        self._unread_bytes += size
        self.wake()

    def shutdown(self) -> None:
        """The server is stopping."""
        self.keep_alive = False

    def wake(self) -> None:
        if self._event:
            self._event.set()

    async def receive(self, into: memoryview | None = None) -> Message:
        """A first call may give a buffer of the Content-Length, which the socket then fills with no copy between.

        Each message then has the `size` that has arrived since the last, and an empty `body`. One that has `stalled`
        says that the body has stopped arriving.
        """
        if into is not None:
            early, self._unread = b"".join(self._unread), []
            into[: len(early)] = early
            self.space = into[len(early) :] or None
        while not (self.is_over or self._unread_bytes or (self.has_body and not self._gave_body)):
            if self._is_waiting:
                self._is_waiting = False
                self._connection.transport.write(response_head(100, []))
            self._connection.read_on()
            self._event = self._event or asyncio.Event()
            self._event.clear()
            try:
                async with asyncio.timeout(None if self.has_body else self._connection.quiet_seconds):
                    await self._event.wait()
            except TimeoutError:
                return {"type": "http.disconnect", "stalled": True}
        if self.is_over:
            return {"type": "http.disconnect"}
        body, size = b"".join(self._unread), self._unread_bytes
        self._unread, self._unread_bytes, self._gave_body = [], 0, self.has_body
        if size > _MOST_UNREAD_BYTES:
            self._connection.read_on()
        return {"type": "http.request", "body": body, "size": size, "more_body": not self.has_body}

    async def send(self, message: Message) -> None:
        """A first message may have the whole body, as `parts`. Those may be memoryviews, and are not copied."""
        connection = self._connection
        if connection.drained:
            await connection.drained.wait()
        if self.is_over or connection.transport.is_closing():
            return
        if not self.has_begun:
            head = self._begin(message["status"], message["headers"])
            if "parts" not in message:
                return connection.transport.write(head)
            connection.transport.writelines([head, *message["parts"]])
        else:
            self._write(message.get("body", b""), is_last=not message.get("more_body"))
        if not message.get("more_body"):
            connection.finish(self)
            if connection.drained:  # the answer's memory is counted for as long as the app runs
                await connection.drained.wait()

    def _write(self, body: bytes, *, is_last: bool) -> None:
        self._unsent_bytes -= len(body)
        if self.scope.get("method") == "HEAD":
            body = b""
        elif self._is_chunked:
            body = (b"%x\r\n%b\r\n" % (len(body), body) if body else b"") + b"0\r\n\r\n" * is_last
        elif is_last and self._unsent_bytes:
            self.keep_alive = False  # only the connection's end can tell the client where this one ends
        self._connection.transport.write(body)

    def _begin(self, status: int, headers: Headers) -> bytes:
        own = dict(headers)
        length, headers = own.get(b"content-length"), [*self._connection.server.default_headers, *headers]
        if own.get(b"connection") == b"close":
            self.keep_alive = False
        elif not self.keep_alive or (not self.has_body and (self._is_waiting or self.space)):
            self.keep_alive = False
            headers.append((b"connection", b"close"))
        if length is not None or status in (204, 304):
            self._unsent_bytes = int(length or 0)
        elif self.scope["http_version"] != "1.0":
            self._is_chunked = True
            headers.append((b"transfer-encoding", b"chunked"))
        head, self.has_begun, self._is_waiting = response_head(status, headers), True, False
        return head
