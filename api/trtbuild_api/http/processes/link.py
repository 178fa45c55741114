"""How a server's processes talk: pickles, over Unix sockets that answer only their own user."""

import asyncio
import mmap
import os
import pickle
import socket
import struct
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, closing, suppress
from typing import Any

from trtbuild import TrtbuildError
from trtbuild_api.http.server import BACKLOG
from trtbuild_api.service.problems import UnavailableError

FIRST = 0
ABSENT, STARTING = 0, 1
_BEAT_SECONDS = 0.1
_CREDENTIALS = struct.Struct("iII")  # pid, uid and gid


class Link:
    """One connection between two processes, which carries Python objects."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self.close = writer.close

    async def send(self, message: Any) -> None:
        if self._writer.is_closing():
            raise ConnectionResetError
        content = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self._writer.writelines([len(content).to_bytes(8), content])
        await self._writer.drain()

    async def receive(self) -> Any:
        try:
            size = int.from_bytes(await self._reader.readexactly(8))
            return pickle.loads(await self._reader.readexactly(size))
        except EOFError:
            raise ConnectionResetError from None


Handler = Callable[..., Awaitable[Any]]
"""It is given the link, and then the call's arguments."""


class Peers:
    """What a server's processes share. It is made before they are forked, and leaves no file behind."""

    number = FIRST
    """This process's."""

    def __init__(self, count: int) -> None:
        shared = memoryview(mmap.mmap(-1, 8 * (1 + count))).cast("q")
        self.revision = shared[:1]
        """Item 0 changes when the catalog does."""
        self.beats = shared[1:]
        """For each process: `ABSENT`, `STARTING`, or a larger count that its event loop keeps raising."""
        self.supervisor_pid = os.getpid()
        self.metrics_file = os.memfd_create("metrics")
        self.inboxes = [socket.socket(socket.AF_UNIX) for _ in range(count)]
        for inbox in self.inboxes:
            inbox.bind("")  # Linux picks an abstract address
            inbox.listen(BACKLOG)
        self._addresses = [inbox.getsockname() for inbox in self.inboxes]

    async def answer(self, handlers: Mapping[str, Handler]) -> asyncio.Server:
        """Take the others' calls, and show the supervisor from now on that this process serves."""

        async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            with closing(Link(reader, writer)) as link, suppress(OSError, asyncio.CancelledError):
                _check_user(writer.get_extra_info("socket"))
                name, arguments = await link.receive()
                try:
                    outcome = await handlers[name](link, *arguments)
                except TrtbuildError as error:
                    outcome = error
                await link.send(outcome)

        answering = await asyncio.start_unix_server(serve, sock=self.inboxes[self.number], backlog=BACKLOG)
        self._beat()
        return answering

    def _beat(self) -> None:
        self.beats[self.number] += 1
        asyncio.get_running_loop().call_later(_BEAT_SECONDS, self._beat)

    async def _connect(self, number: int) -> Link:
        with socket.socket(socket.AF_UNIX) as own:
            own.setblocking(False)
            own.connect(self._addresses[number])
            _check_user(own)
            return Link(*await asyncio.open_unix_connection(sock=own.dup()))

    @asynccontextmanager
    async def calling(self, number: int, name: str, *arguments: Any) -> AsyncIterator[Link]:
        try:
            with closing(await self._connect(number)) as link:
                await link.send((name, arguments))
                yield link
        except OSError as error:
            raise UnavailableError("Another of the server's processes does not answer.") from error

    async def call(self, number: int, name: str, *arguments: Any) -> Any:
        async with self.calling(number, name, *arguments) as link:
            if isinstance(outcome := await link.receive(), TrtbuildError):
                raise outcome
            return outcome


def _check_user(connected: socket.socket) -> None:
    """An abstract address has no permissions, and whoever sends a pickle runs code."""
    credentials = connected.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    if _CREDENTIALS.unpack(credentials)[1] != os.geteuid():
        raise PermissionError
