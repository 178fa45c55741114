"""An HTTP/1.1 connection, for uvicorn's server, on llhttp's parser.

uvicorn's own has no limits on what a connection may do, copies a body five times, and takes a fifth of a small
request's time.
"""

import asyncio
import logging
import time
from collections import deque
from typing import Any, cast
from urllib.parse import unquote

import httptools
import uvicorn
from starlette.types import Scope
from uvicorn.server import ServerState

from trtbuild_api.http.errors import as_response
from trtbuild_api.http.exchange import Exchange, Headers, response_head
from trtbuild_api.http.socket_exchange import SocketExchange
from trtbuild_api.service.inference.service import InferenceService
from trtbuild_api.service.problems import OverloadError, Problem, problem_for

_KEEP_ALIVE_SECONDS = 5
_STOPPING_SECONDS = 2
"""How long a server that is stopping waits for a client that does not read."""
_MOST_HEAD_BYTES, _MOST_HEADERS = 1 << 20, 1000
_UNCOUNTED_HEAD_BYTES = 1 << 16
_ASGI = {"version": "3.0", "spec_version": "2.3"}
# Each read is parsed before the next, so connections share these. A request's first is short, as its body may be
# wanted elsewhere.
_READ = memoryview(bytearray(1 << 18))
_FIRST_READ = _READ[: 1 << 16]
_log = logging.getLogger("trtbuild_api")


class Connection(asyncio.BufferedProtocol):
    """It answers requests in the order of their arrival, one at a time."""

    def __init__(
        self, service: InferenceService, config: uvicorn.Config, server_state: ServerState, **_: Any
    ) -> None:
        self._settings, self._config, self.server = service.settings, config, server_state
        self._heads = service.admit()
        self._loop, self._parser = asyncio.get_running_loop(), httptools.HttpRequestParser(self)
        self._exchanges: deque[Exchange] = deque()
        self.quiet_seconds = self._settings.max_quiet_seconds
        self.drained: asyncio.Event | None = None
        """What to wait for while the client is behind with reading."""
        self._arriving: Exchange | None = None
        self._socket: SocketExchange | None = None
        self._requests = self._head_bytes = 0
        self._is_in_head = self._is_broken = self._is_ending = self._is_stopping = self._is_lost = False
        self._next = self._loop.create_future()
        self._stalled: tuple[object, float] = (None, 0)

    def read_on(self) -> None:
        if len(self._exchanges) < 2 and not self._is_broken and not self.transport.is_closing():
            self.transport.resume_reading()

    def finish(self, exchange: Exchange) -> None:
        """Its answer has been written."""
        self._exchanges.popleft().is_over = True
        self._heads.release_memory()
        exchange.wake()
        if not exchange.keep_alive:
            if exchange.has_body:
                return self.transport.close()
            # Closing on a client that is still sending would reset it before it reads the answer.
            self._is_ending, exchange.space = True, None
            self.transport.write_eof()
        self.read_on()

    def shutdown(self) -> None:
        """uvicorn calls it when the server stops."""
        self._is_stopping = True
        if self._exchanges:
            self._exchanges[0].shutdown()
        else:
            self.transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._timer = self._loop.call_later(1, self._close_if_stalled)
        self.server.connections.add(cast(Any, self))
        self.server.tasks.add(task := self._loop.create_task(self._answer_each()))
        task.add_done_callback(self.server.tasks.discard)
        server, client = (
            (transport.get_extra_info(end) or ())[:2] or None for end in ("sockname", "peername")
        )
        self._scope = {"type": "http", "asgi": _ASGI, "scheme": "http", "server": server, "client": client}

    def connection_lost(self, error: Exception | None) -> None:
        self._timer.cancel()
        self.server.connections.discard(cast(Any, self))
        self.resume_writing()
        for exchange in self._exchanges:
            exchange.is_over = True
            exchange.wake()
        self._exchanges.clear()  # these are cycles, which only the garbage collector would free
        self._arriving, self._socket, self._is_lost = None, None, True
        self._heads.release_memory()
        del self._parser
        self._wake()

    def pause_writing(self) -> None:
        self.drained = asyncio.Event()

    def resume_writing(self) -> None:
        if self.drained:
            self.drained.set()
            self.drained = None

    def get_buffer(self, sizehint: int) -> memoryview:
        return (self._arriving.space or _READ) if self._arriving else _FIRST_READ

    def buffer_updated(self, nbytes: int) -> None:
        if self._is_ending:
            return
        if not (exchange := self._arriving) or not exchange.space:
            return self._parse(_READ[:nbytes])
        exchange.filled(nbytes)
        if not exchange.space:
            self._parser = httptools.HttpRequestParser(self)  # the last one still waits for this body
            self.on_message_complete()

    def on_message_begin(self) -> None:
        self._is_in_head, self._is_waiting, self._url = True, False, b""
        self._headers: Headers = []

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._is_in_head:  # and not a trailer
            self._headers.append((name := name.lower(), value.rstrip(b" \t")))
            if name == b"expect":
                self._is_waiting = value.lower().startswith(b"100-continue")

    def on_headers_complete(self) -> None:
        parser, self._is_in_head, self._head_bytes = self._parser, False, 0
        if parser.should_upgrade():
            return
        scope = self._request_scope()
        scope["method"] = parser.get_method().decode()
        keep_alive = scope["http_version"] != "1.0" and parser.should_keep_alive()
        self._arriving = Exchange(self, scope, keep_alive, self._is_waiting)
        self._queue(self._arriving)

    def on_body(self, piece: bytes) -> None:
        self._head_bytes = 0
        if self._arriving:
            self._arriving.add(piece)

    def on_message_complete(self) -> None:
        if exchange := self._arriving:
            self._arriving, exchange.has_body = None, True
            exchange.wake()

    def _request_scope(self) -> Scope:
        url = httptools.parse_url(self._url)
        return {
            **self._scope,
            "http_version": self._parser.get_http_version(),
            "path": unquote(path) if "%" in (path := url.path.decode("ascii")) else path,
            "raw_path": url.path,
            "query_string": url.query or b"",
            "headers": self._headers,
        }

    def _queue(self, exchange: Exchange) -> None:
        self._exchanges.append(exchange)
        self._requests += 1
        if len(self._exchanges) == 1:
            self._wake()
        else:
            self.transport.pause_reading()

    def _parse(self, data: bytes | memoryview) -> None:
        if self._socket:
            return self._socket.add(bytes(data))
        self._head_bytes += len(data)  # until a head ends or some body arrives, so that trailers count too
        try:
            self._parser.feed_data(data)
            if self._head_bytes > _UNCOUNTED_HEAD_BYTES:
                self._heads.hold(len(data))
        except httptools.HttpParserUpgrade as upgrade:
            self._upgrade(bytes(data[upgrade.args[0] :]))
        except httptools.HttpParserError:
            self._refuse(400, "The request is not valid HTTP.")
        except OverloadError as error:
            self._refuse(429, problem_for(error).detail)
        else:
            if self._head_bytes > _MOST_HEAD_BYTES:
                self._refuse(431, "The request's headers are over 1 MiB.")
            elif self._is_in_head and len(self._headers) > _MOST_HEADERS:
                self._refuse(431, f"The request has over {_MOST_HEADERS:,} headers.")

    def _upgrade(self, rest: bytes) -> None:
        """An offer of anything but a WebSocket is ignored, so its request is parsed again."""
        offer, method = dict(self._headers).get(b"upgrade", b"").lower(), self._parser.get_method()
        if not offer or (offer == b"websocket" and (self._exchanges or method != b"GET")):
            return self._refuse(400, "This connection cannot change its protocol.")
        if offer != b"websocket":
            lines = b"".join(b"%b: %b\r\n" % header for header in self._headers if header[0] != b"upgrade")
            self._parser = httptools.HttpRequestParser(self)
            return self._parse(b"%b %b HTTP/1.1\r\n%b\r\n%b" % (method, self._url, lines, rest))
        try:
            self._socket = SocketExchange(self, self._request_scope())
        except (ValueError, httptools.HttpParserError) as error:
            return self._refuse(400, f"The WebSocket's handshake is not valid: {str(error)[:200]}.")
        self._socket.add(rest)
        self._queue(self._socket)

    async def _answer_each(self) -> None:
        app, exchanges = self._config.loaded_app, self._exchanges
        while not self._is_lost:
            if not exchanges:
                self._next = self._loop.create_future()
                await self._next
                continue
            exchange = exchanges[0]
            try:
                await app(exchange.scope, exchange.receive, exchange.send)
            except Exception:
                _log.exception("A request failed")
            finally:
                if not exchange.is_over:
                    self._close(500, "The server could not finish this request.")
            if self.transport.is_closing():
                return
            del exchange  # an idle connection keeps nothing of its last request

    def _wake(self) -> None:
        if not self._next.done():
            self._next.set_result(None)

    def _close_if_stalled(self) -> None:
        """While the app reads a body, its `Exchange` keeps the time."""
        self._timer = self._loop.call_later(1, self._close_if_stalled)
        unsent, now = self.transport.get_write_buffer_size(), time.monotonic()
        state = None if self._exchanges and not unsent else (self._requests, unsent)
        is_idle = self._requests and not (unsent or self._is_in_head or self._arriving)
        patience = _KEEP_ALIVE_SECONDS if is_idle else self.quiet_seconds
        if state is None or state != self._stalled[0]:
            self._stalled = state, now
        elif now - self._stalled[1] > (_STOPPING_SECONDS if self._is_stopping else patience):
            if self._is_in_head and not unsent:
                limit = self._settings.describe("max_quiet_seconds")
                self._close(408, f"The request's headers took more seconds than {limit}.")
            else:
                self.transport.abort()

    def _refuse(self, status: int, detail: str) -> None:
        """Nothing more can be read. Whole requests that came before are answered first."""
        if whole := [exchange for exchange in self._exchanges if exchange.has_body]:
            whole[-1].keep_alive, self._is_broken = False, True
            self.transport.pause_reading()
        else:
            self._close(status, detail)

    def _close(self, status: int, detail: str) -> None:
        current = self._exchanges[0] if self._exchanges else self._arriving
        if not (self.transport.is_closing() or (current and current.has_begun)):
            answer = as_response(Problem.of(status, detail), {"Connection": "close"})
            self.transport.write(response_head(status, answer.raw_headers) + answer.body)
        self.transport.close()
