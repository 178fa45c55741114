"""A WebSocket on a connection, as ASGI's `receive` and `send`.

uvicorn's own takes in whole messages, and inflates them, before the app can count their memory.
"""

import asyncio
import socket
import struct
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import TYPE_CHECKING

from starlette.types import Message, Scope
from websockets.datastructures import Headers
from websockets.exceptions import InvalidHandshake
from websockets.frames import DATA_OPCODES, Frame, Opcode
from websockets.http11 import Request
from websockets.protocol import Protocol, Side, State
from websockets.server import ServerProtocol

from trtbuild_api.http.exchange import Exchange, response_head

if TYPE_CHECKING:
    from trtbuild_api.http.connection import Connection

_PIECE_BYTES = 1 << 17  # a multiple of the mask's length
_MOST_KERNEL_BYTES = 1 << 25
_FINAL = _MASKED = 0x80
_LENGTH_BYTES = {126: 2, 127: 8}


class SocketExchange(Exchange):
    """A message comes in pieces, as a request's body does: all but the last have `more_body`.

    When the server stops, the messages that have arrived are followed by one that has only `stopping`.
    """

    def __init__(self, connection: "Connection", scope: Scope) -> None:
        """Raises `ValueError` if the request is no valid handshake."""
        try:
            headers = Headers((name.decode(), value.decode("latin-1")) for name, value in scope["headers"])
            self._proof = ServerProtocol().process_request(Request("/", headers))[0]
        except InvalidHandshake as error:
            raise ValueError(str(error)) from None
        offered = [x.strip() for line in headers.get_all("sec-websocket-protocol") for x in line.split(",")]
        scope = {**scope, "type": "websocket", "scheme": "ws", "subprotocols": offered}
        super().__init__(connection, scope, keep_alive=False, is_waiting=False)
        self._protocol = Protocol(Side.SERVER, max_size=None)
        self._reader = asyncio.StreamReader()
        self._reader.set_transport(connection.transport)
        self._reading: asyncio.Task[None] | None = None
        self._bytes_to_take: int | None = None
        self._messages = asyncio.Queue[Message]()
        self._messages.put_nowait({"type": "websocket.connect"})

    def add(self, piece: bytes) -> None:
        if self._bytes_to_take is None:
            self._reader.feed_data(piece)
        elif self._bytes_to_take:
            self._reader.feed_data(piece[: self._bytes_to_take])
            self._take_only(max(self._bytes_to_take - len(piece), 0))

    def shutdown(self) -> None:
        """What the client has sent ahead waits in the kernel."""
        arrived = 0
        with suppress(OSError), self._connection.transport.get_extra_info("socket").dup() as own:
            arrived = len(own.recv(_MOST_KERNEL_BYTES, socket.MSG_PEEK))
        self._take_only(arrived)

    def wake(self) -> None:
        if self.is_over:
            self._messages.put_nowait(
                {"type": "websocket.disconnect", "code": self._protocol.close_code or 1006}
            )
            if self._reading:
                self._reading.cancel()
                self._reading = None

    async def receive(self, into: memoryview | None = None) -> Message:
        message = await self._messages.get()
        self._messages.task_done()
        return message

    async def send(self, message: Message) -> None:
        connection, kind = self._connection, message["type"]
        if connection.drained:
            await connection.drained.wait()
        if self.is_over or connection.transport.is_closing():
            return
        if kind == "websocket.accept":
            self._accept(message.get("subprotocol"))
        elif kind.startswith("websocket.http"):
            await super().send(message)
        elif not self.has_begun:
            await super().send({"status": 403, "headers": [(b"content-length", b"0")], "parts": []})
        elif kind == "websocket.close":
            self._protocol.send_close(message["code"])
            self._flush()
        else:
            self._protocol.send_text(message["text"].encode())
            self._flush()

    def _accept(self, subprotocol: str | None) -> None:
        headers = [(b"upgrade", b"websocket"), (b"connection", b"Upgrade")]
        headers += [(b"sec-websocket-accept", self._proof.encode())]
        headers += [(b"sec-websocket-protocol", subprotocol.encode())] if subprotocol else []
        self._connection.transport.write(response_head(101, headers))
        self.has_begun, self._reading = True, asyncio.create_task(self._read())

    def _take_only(self, count: int) -> None:
        self._bytes_to_take = count
        if not count:
            self._reader.feed_eof()

    def _flush(self) -> None:
        if self._connection.transport.is_closing():
            return
        self._connection.transport.write(b"".join(self._protocol.data_to_send()))
        if self._protocol.state is not State.OPEN:
            self._connection.finish(self)

    async def _read(self) -> None:
        """It stays one piece ahead of the app, and so answers pings while the app works."""
        is_text = False
        try:
            async for fragment in _fragments(self._reader):
                self._protocol.receive_data(fragment)
                for frame in self._protocol.events_received():
                    if isinstance(frame, Frame) and frame.opcode in DATA_OPCODES:
                        is_text = is_text if frame.opcode is Opcode.CONT else frame.opcode is Opcode.TEXT
                        data = bytes(frame.data)
                        content = {"text": data.decode(errors="replace")} if is_text else {"bytes": data}
                        self._messages.put_nowait(
                            {"type": "websocket.receive", "more_body": not frame.fin} | content
                        )
                self._flush()
                await asyncio.sleep(0)  # or a flood of pings would have the event loop to itself
                await self._messages.join()
                if drained := self._connection.drained:
                    await drained.wait()
        except asyncio.IncompleteReadError:
            self._messages.put_nowait({"type": "websocket.receive", "stopping": True})


async def _fragments(reader: asyncio.StreamReader) -> AsyncIterator[bytes]:
    """The client's frames, with a long one cut into fragments (RFC 6455, 5.4), since the parser needs each whole."""
    while True:
        kind, second = await reader.readexactly(2)
        if (size := second & ~_MASKED) in _LENGTH_BYTES:
            size = int.from_bytes(await reader.readexactly(_LENGTH_BYTES[size]))
        mask = await reader.readexactly(4 if second & _MASKED else 0)
        while size > _PIECE_BYTES:
            head = struct.pack("!BBQ", kind & ~_FINAL, second | 127, _PIECE_BYTES)
            yield head + mask + await reader.readexactly(_PIECE_BYTES)
            kind, size = kind & _FINAL | Opcode.CONT, size - _PIECE_BYTES
        yield struct.pack("!BBQ", kind, second | 127, size) + mask + await reader.readexactly(size)
