"""uvicorn, with the process's start and stop, and its exit after a fatal CUDA error."""

import functools
import gc
import logging
import socket
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from trtbuild import DeviceError, InputError, TrtbuildError
from trtbuild_api.grpc.connection import serve_grpc
from trtbuild_api.http.connection import Connection
from trtbuild_api.service.inference.service import InferenceService
from trtbuild_api.service.settings import Settings

BACKLOG = 2048
_GPU_CHECK_SECONDS = 0.5
_log = logging.getLogger("trtbuild_api")


class Process(ABC):
    """What one of a server's processes runs."""

    app: ASGIApp
    inference: InferenceService

    @abstractmethod
    async def start(self) -> None: ...

    def drain(self) -> None:  # noqa: B027
        """The server has stopped taking requests, and is about to wait for those that it has."""

    @abstractmethod
    async def stop(self) -> None: ...


class Server(uvicorn.Server):
    """It starts and stops the process itself: ASGI's lifespan would turn an error at the start into a traceback."""

    exit_status = 0

    def __init__(
        self,
        process: Process,
        on_ready: Callable[[], None] = lambda: None,
        grpc_listener: socket.socket | None = None,
    ) -> None:
        self._process, self._on_ready, self._grpc_listener = process, on_ready, grpc_listener
        self._settings, self._gpus = process.inference.settings, process.inference.gpus
        connection: Any = functools.partial(Connection, process.inference)
        config = uvicorn.Config(
            process.app,
            http=connection,
            ws="none",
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
        gc.set_threshold(5000)  # at 700, the requests in progress alone set off collections
        try:
            await self._process.start()
        except TrtbuildError:
            await self._process.stop()
            raise
        await super().startup(sockets)
        if self._grpc_listener:
            self.servers.append(
                await serve_grpc(self._grpc_listener, self._process.inference, self.server_state)
            )
        self._on_ready()
        if self._gpus:
            threading.Thread(target=self._stop_on_fatal_error, name="gpu-health", daemon=True).start()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._process.inference.drain()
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
    """A listening socket. Linux spreads connections over the processes that share a port."""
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
        listener.listen(BACKLOG)
    except OSError as error:
        listener.close()
        raise InputError(f"Cannot listen on {settings.host}:{port}: {error.strerror}.") from error
    return listener
