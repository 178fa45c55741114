"""Limits on what a connection may do before and after its request is with the app. uvicorn has none of its own."""

import asyncio
import time
from typing import Any, cast

import httptools
from starlette.types import ASGIApp, Receive, Scope, Send

from trtbuild_api.http.errors import as_response
from trtbuild_api.service.problems import Problem
from trtbuild_api.service.settings import Settings

KEEP_ALIVE_SECONDS = 5
_MOST_HEAD_BYTES = 1 << 20


class LimitedConnection(asyncio.Protocol):
    """Stands in front of uvicorn's protocol, and knows it only as an `asyncio.Protocol`.

    A parser of its own tells where each request's headers end, and `counting_requests` tells when the app is at work.
    """

    running = 0
    _requests = _head_bytes = 0
    _is_in_head = False
    _stalled: tuple[object, float] = (None, 0)

    def __init__(
        self, protocol: type[Any], settings: Settings, app_state: dict[str, Any], **arguments: Any
    ) -> None:
        self._inner: asyncio.Protocol = protocol(app_state=app_state | {"connection": self}, **arguments)
        self._settings, self._parser = settings, httptools.HttpRequestParser(self)
        self._loop = asyncio.get_running_loop()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._timer = self._loop.call_later(1, self._close_if_stalled)
        self._inner.connection_made(cast(asyncio.Transport, _JoinedWrites(self._transport, self._loop)))

    def connection_lost(self, error: Exception | None) -> None:
        self._timer.cancel()
        self._inner.connection_lost(error)
        del self._inner, self._parser  # cycles, which only the garbage collector would free

    def pause_writing(self) -> None:
        self._inner.pause_writing()

    def resume_writing(self) -> None:
        self._inner.resume_writing()

    def data_received(self, data: bytes) -> None:
        self._inner.data_received(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):  # uvicorn has dealt with it
            return
        self._head_bytes = self._head_bytes + len(data) if self._is_in_head else 0
        if self._head_bytes > _MOST_HEAD_BYTES:
            self._refuse(431, "The request's headers are over 1 MiB.")

    def on_message_begin(self) -> None:
        self._is_in_head = True

    def on_headers_complete(self) -> None:
        self._is_in_head = False
        self._requests += 1

    def _close_if_stalled(self) -> None:
        """While the app reads a body, `RequestContext` keeps the time."""
        if self._transport.get_protocol() is not self:  # it has become a WebSocket
            return
        self._timer = self._loop.call_later(1, self._close_if_stalled)
        unsent, now = self._transport.get_write_buffer_size(), time.monotonic()
        state = None if self.running and not unsent else (self._requests, unsent)
        if state is None or state != self._stalled[0]:
            self._stalled = state, now
        elif (seconds := now - self._stalled[1]) > self._settings.max_quiet_seconds:
            if self._is_in_head and not unsent:
                limit = self._settings.describe("max_quiet_seconds")
                self._refuse(408, f"The request's headers took more seconds than {limit}.")
            elif unsent or not self._requests or seconds > KEEP_ALIVE_SECONDS:
                self._transport.abort()

    def _refuse(self, status: int, detail: str) -> None:
        answer = as_response(Problem.of(status, detail), {"Connection": "close"})
        headers = b"".join(b"%s: %s\r\n" % header for header in answer.raw_headers)
        self._transport.write(b"HTTP/1.1 %d \r\n%s\r\n%s" % (status, headers, answer.body))
        self._transport.close()


def counting_requests(app: ASGIApp) -> ASGIApp:
    """Keeps `running` up to date in the connection of each request."""

    async def counted(scope: Scope, receive: Receive, send: Send) -> None:
        connection = scope["state"].pop("connection")
        connection.running += 1
        try:
            await app(scope, receive, send)
        finally:
            connection.running -= 1

    return counted


class _JoinedWrites:
    """A transport that sends a small answer's head and body in one system call. uvicorn writes each alone."""

    def __init__(self, transport: asyncio.Transport, loop: asyncio.AbstractEventLoop) -> None:
        self._transport, self._loop, self._head = transport, loop, b""
        self.is_closing = transport.is_closing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if head := self._head:
            self._head = b""
            self._transport.writelines((head, data))
        elif data[:12] == b"HTTP/1.1 200":
            self._head = data
            self._loop.call_soon(self._flush)  # the body may be long in coming
        else:
            self._transport.write(data)

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def _flush(self) -> None:
        if self._head and not self.is_closing():
            self.write(b"")
