"""How a server's processes talk: pickles, over Unix sockets in a folder that only their user can enter."""

import asyncio
import mmap
import pickle
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path
from typing import Any

from trtbuild import TrtbuildError
from trtbuild_api.service.problems import UnavailableError

FIRST = 0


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
    """A server's processes. Each listens on a socket in `folder` that is named by its number."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        with (folder / "revision").open("a+b") as file:
            file.truncate(8)
            self.revision = memoryview(mmap.mmap(file.fileno(), 8)).cast("q")
            """The store's, in shared memory, as item 0."""

    async def answer(self, number: int, handlers: Mapping[str, Handler]) -> asyncio.Server:
        async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            with closing(Link(reader, writer)) as link, suppress(OSError, asyncio.CancelledError):
                name, arguments = await link.receive()
                try:
                    outcome = await handlers[name](link, *arguments)
                except TrtbuildError as error:
                    outcome = error
                await link.send(outcome)

        return await asyncio.start_unix_server(serve, self.folder / str(number), backlog=2048)

    @asynccontextmanager
    async def calling(self, number: int, name: str, *arguments: Any) -> AsyncIterator[Link]:
        try:
            with closing(Link(*await asyncio.open_unix_connection(self.folder / str(number)))) as link:
                await link.send((name, arguments))
                yield link
        except OSError as error:
            raise UnavailableError("Another of the server's processes does not answer.") from error

    async def call(self, number: int, name: str, *arguments: Any) -> Any:
        async with self.calling(number, name, *arguments) as link:
            if isinstance(outcome := await link.receive(), TrtbuildError):
                raise outcome
            return outcome
