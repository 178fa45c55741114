"""uvicorn, with limits on what a connection may do before and after its request reaches the app."""

import asyncio
import gc
import logging
import socket
import threading
import time
from collections.abc import Callable
from typing import Any, Protocol, cast

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from trtbuild import DeviceError, InputError, TrtbuildError
from trtbuild_api.service.inference.service import InferenceService
from trtbuild_api.service.problems import problem
from trtbuild_api.service.settings import Settings

_MOST_HEAD_BYTES = 1 << 20
_GPU_CHECK_SECONDS = 0.5
_log = logging.getLogger("trtbuild_api")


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


class _Connection(HttpToolsProtocol):
    _head_bytes = 0
    _stalled: tuple[Any, float] = (None, 0)

    @property
    def _is_in_head(self) -> bool:
        return not self.scope or "method" not in self.scope

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.transport = cast(asyncio.Transport, _JoinedWrites(transport, self.loop))

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._head_bytes = self._head_bytes + len(data) if self._is_in_head else 0
        if self._head_bytes > _MOST_HEAD_BYTES:
            self._refuse(431, "The request's headers are over 1 MiB.")

    def close_if_stalled(self, settings: Settings) -> None:
        """While the app reads a body, the gate keeps the time."""
        unsent, now = self.transport.get_write_buffer_size(), time.monotonic()
        is_answering = self.cycle is not None and not self.cycle.response_complete
        state = None if is_answering and not unsent else (self.cycle, unsent)
        if state is None or state != self._stalled[0]:
            self._stalled = state, now
        elif now - self._stalled[1] > settings.max_quiet_seconds:
            if self.scope and self._is_in_head and not unsent:
                limit = settings.describe("max_quiet_seconds")
                self._refuse(408, f"The request's headers took more seconds than {limit}.")
            elif unsent or not self.timeout_keep_alive_task:
                self.transport.abort()

    def _refuse(self, status: int, detail: str) -> None:
        answer = problem(status, detail, {"Connection": "close"})
        headers = b"".join(b"%s: %s\r\n" % header for header in answer.raw_headers)
        self.transport.write(b"HTTP/1.1 %d \r\n%s\r\n%s" % (status, headers, answer.body))
        self.transport.close()


class Process(Protocol):
    """What a server runs: the first process's application, or a follower."""

    @property
    def app(self) -> ASGIApp: ...

    @property
    def inference(self) -> InferenceService: ...

    async def start(self) -> None: ...

    def drain(self) -> None: ...

    async def stop(self) -> None: ...


class Server(uvicorn.Server):
    """It starts and stops the process itself: ASGI's lifespan would turn an error at the start into a traceback."""

    exit_status = 0

    def __init__(self, process: Process, on_ready: Callable[[], None] = lambda: None) -> None:
        self._process, self._on_ready = process, on_ready
        self._settings, self._gpus = process.inference.settings, process.inference.gpus
        config = uvicorn.Config(
            process.app,
            http=_Connection,
            interface="asgi3",
            lifespan="off",
            proxy_headers=False,
            timeout_graceful_shutdown=self._settings.drain_seconds,
            log_config=None,
            access_log=False,
            server_header=False,
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        gc.freeze()  # what is imported stays, so no collection need walk it
        try:
            await self._process.start()
        except TrtbuildError:
            await self._process.stop()
            raise
        await super().startup(sockets)
        self._on_ready()
        if self._gpus:
            threading.Thread(target=self._stop_on_fatal_error, name="gpu-health", daemon=True).start()

    async def on_tick(self, counter: int) -> bool:
        if counter % 10 == 0:
            for connection in list(self.server_state.connections):
                if isinstance(connection, _Connection):
                    connection.close_if_stalled(self._settings)
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._process.drain()
        await super().shutdown(sockets)
        if not self.force_exit:
            await self._process.stop()

    def _stop_on_fatal_error(self) -> None:
        """Only a new process clears one, and a supervisor restarts only a process that exits."""
        while not self.should_exit:
            # A check would make the context of a GPU that is not in use yet, which takes its memory.
            for gpu in (gpu for gpu in self._gpus if "context" in vars(gpu)):
                try:
                    gpu.check_health()
                except DeviceError as error:
                    if "OUT_OF_MEMORY" not in str(error):  # the first check makes a stream
                        _log.error("This process stops, after a fatal error on cuda:%d. %s", gpu.index, error)
                        self.exit_status, self.should_exit = 1, True
            time.sleep(_GPU_CHECK_SECONDS)


def bind(settings: Settings, port: int, *, joining: bool = False) -> socket.socket:
    """A socket that is not listening yet. Linux spreads connections over the processes that share a port."""
    listener = socket.socket(socket.AF_INET6 if ":" in settings.host else socket.AF_INET)
    try:
        if hasattr(socket, "SO_REUSEPORT"):  # on Windows, the option would let others take the port
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if listener.family == socket.AF_INET6:
            listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
        if joining:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        listener.bind((settings.host, port))
        if settings.processes > 1:  # only now, so that a port which another server has is refused
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    except OSError as error:
        listener.close()
        raise InputError(f"Cannot listen on {settings.host}:{port}: {error.strerror}.") from error
    return listener
