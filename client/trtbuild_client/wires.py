"""The wires: the I/O, sleeping and threading that differ between the blocking client and the async one.

The rest of the package is written once, as coroutines that wait only on a wire. `BlockingWire` never
suspends, so `Client` runs those coroutines to their end on the caller's thread, with no event loop.
"""

import asyncio
import socket
import threading
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any, NamedTuple, TypeVar

import httpx

T = TypeVar("T")


class Socket(NamedTuple):
    """An open WebSocket. Both raise `TimeoutError` after the time limit."""

    send: Callable[[bytes], Awaitable[None]]
    receive: Callable[[], Awaitable[str | bytes]]


class AsyncWire:
    def __init__(self, **settings: Any) -> None:
        self.http = httpx.AsyncClient(**settings)

    async def close(self) -> None:
        await self.http.aclose()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def run(self, work: Callable[[], T]) -> T:
        return await asyncio.to_thread(work)

    def open(self, method: str, path: str, **request: Any) -> AbstractAsyncContextManager[httpx.Response]:
        return self.http.stream(method, path, **request)

    def chunks(self, response: httpx.Response) -> AsyncIterator[bytes]:
        return response.aiter_bytes()

    @asynccontextmanager
    async def connect(self, url: str, timeout: float | None, **settings: Any) -> AsyncGenerator[Socket]:
        from websockets.asyncio.client import connect

        async with connect(url, open_timeout=timeout, **settings) as connection:

            async def send(message: bytes) -> None:
                try:
                    await asyncio.wait_for(connection.send(message), timeout)
                except TimeoutError:
                    connection.transport.abort()  # closing in good order would wait behind the message
                    raise

            yield Socket(send, lambda: asyncio.wait_for(connection.recv(), timeout))


class BlockingWire:
    def __init__(self, **settings: Any) -> None:
        self.http = httpx.Client(**settings)

    async def close(self) -> None:
        self.http.close()

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def run(self, work: Callable[[], T]) -> T:
        return work()

    @asynccontextmanager
    async def open(self, method: str, path: str, **request: Any) -> AsyncGenerator[httpx.Response]:
        with self.http.stream(method, path, **request) as response:
            yield response

    async def chunks(self, response: httpx.Response) -> AsyncIterator[bytes]:
        for chunk in response.iter_bytes():
            yield chunk

    @asynccontextmanager
    async def connect(self, url: str, timeout: float | None, **settings: Any) -> AsyncGenerator[Socket]:
        from websockets.sync.client import connect

        with connect(url, open_timeout=timeout, **settings) as connection:
            is_late = threading.Event()

            def cut() -> None:
                is_late.set()
                with suppress(OSError):
                    connection.socket.shutdown(socket.SHUT_RDWR)

            async def send(message: bytes) -> None:
                # The library's `send` has no time limit.
                (timer := threading.Timer(timeout or threading.TIMEOUT_MAX, cut)).start()
                try:
                    connection.send(message)
                finally:
                    timer.cancel()
                    if is_late.is_set():
                        raise TimeoutError

            async def receive() -> str | bytes:
                message: str | bytes = connection.recv(timeout)
                return message

            yield Socket(send, receive)


Wire = AsyncWire | BlockingWire
