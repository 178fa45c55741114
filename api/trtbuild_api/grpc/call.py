"""One unary call on a connection: a message in, and a message and a status out."""

import asyncio
import struct
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from trtbuild import InputError
from trtbuild_api.service.problems import MalformedError

if TYPE_CHECKING:
    from trtbuild_api.grpc.connection import Connection

Headers = list[tuple[bytes, bytes]]
FRAME_BYTES = 1 << 20
_PREFIX = struct.Struct(">BI")
_HEAD = [(b":status", b"200"), (b"content-type", b"application/grpc"), (b"grpc-accept-encoding", b"identity")]
_SMALL_BYTES = 1 << 14
_CUT_SHORT = "The call ended before its message did."


class CompressedError(InputError):
    pass


class Call:
    """Flow control lets its client send 64 KiB, and the rest only once `read_into` has room for it."""

    def __init__(self, connection: "Connection", stream_id: int, headers: dict[bytes, bytes]) -> None:
        self._connection, self._h2, self._id, self.headers = connection, connection.h2, stream_id, headers
        self.answer_headers: Headers = []
        self.is_over = self.is_sending = self._has_ended = self._has_begun = self._has_failed = False
        self.waiting_since: float | None = None
        """When the client last sent or read anything, while the call waits for it to."""
        self._early = bytearray()
        self._space: memoryview | None = None
        self._waiter: asyncio.Future[None] | None = None

    async def message_size(self) -> int:
        is_compressed, size = _PREFIX.unpack(await self.peek(_PREFIX.size))
        del self._early[: _PREFIX.size]
        if is_compressed:
            raise CompressedError("Compressed requests are not supported. Send the message as it is.")
        return int(size)

    async def peek(self, size: int) -> bytes:
        """The next bytes, which must be well under 64 KiB."""
        while len(self._early) < size:
            if self._has_ended:
                raise MalformedError(_CUT_SHORT)
            await self._wait()
        return bytes(self._early[:size])

    async def read_into(self, buffer: memoryview) -> None:
        early, self._early, self._space = self._early, bytearray(), buffer
        try:
            self._fill(early)
            if self._space and not self._has_ended:
                self._h2.increment_flow_control_window(len(self._space), self._id)
                self._connection.flush()
            while not self._has_ended:
                await self._wait()
            if self._space:
                raise MalformedError(_CUT_SHORT)
        finally:
            self._space = None

    async def send(self, parts: Sequence[bytes | memoryview]) -> None:
        """The message, as fast as the client reads it."""
        h2, size = self._h2, sum(map(len, parts))
        parts = [_PREFIX.pack(0, size), *parts]
        h2.send_headers(self._id, _HEAD + self.answer_headers)
        self._has_begun = self.is_sending = True
        for whole in [b"".join(parts)] if size < _SMALL_BYTES else parts:
            part = memoryview(whole)
            while part:
                room = min(h2.local_flow_control_window(self._id), h2.max_outbound_frame_size, FRAME_BYTES)
                if room <= 0 or self._connection.is_behind:
                    self._connection.flush()
                    await self._wait()
                    continue
                piece, part = part[:room], part[room:]
                if len(piece) < _SMALL_BYTES:
                    h2.send_data(self._id, piece)
                else:
                    self._connection.write_data(self._id, piece)

    def end(self, trailers: Headers) -> None:
        if self.is_over:
            return
        self.is_over = True
        head = [] if self._has_begun else _HEAD + self.answer_headers
        self._h2.send_headers(self._id, head + trailers, end_stream=True)
        if not self._has_ended:
            self._h2.reset_stream(self._id)  # with no error, which tells the client to stop sending
        self._connection.flush()

    def add(self, piece: bytes) -> None:
        if self._has_failed:
            return
        if self._space is None:
            self._early += piece
            return self.wake()
        try:
            self._fill(piece)
        except MalformedError as error:
            self.fail(error)

    def end_request(self) -> None:
        self._has_ended = True
        self.wake()

    def wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def fail(self, error: Exception) -> None:
        """Raise `error` where the call waits, and keep no more of its message."""
        if self._waiter and not self._waiter.done():
            self._waiter.set_exception(error)
            self._has_failed = True

    def _fill(self, piece: bytes | bytearray) -> None:
        assert self._space is not None
        if len(piece) > len(self._space):
            raise MalformedError("This method takes one message, and the call has more.")
        self._space[: len(piece)] = piece
        self._space = self._space[len(piece) :]
        if self._waiter:
            self.waiting_since = time.monotonic()

    async def _wait(self) -> None:
        self._waiter, self.waiting_since = asyncio.get_running_loop().create_future(), time.monotonic()
        try:
            await self._waiter
        finally:
            self._waiter = self.waiting_since = None
