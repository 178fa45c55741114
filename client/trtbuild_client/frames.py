"""Frames in and results out, over a WebSocket."""

import json
from collections.abc import Generator
from contextlib import contextmanager, suppress
from typing import Any, Self

from trtbuild_client import errors
from trtbuild_client.results import Result
from trtbuild_client.session import Session, checked, understanding
from trtbuild_client.uploads import Image, image_file
from trtbuild_client.wires import Socket


class AsyncStream:
    """One camera's frames and their results.

    It does not reconnect, because a new connection has a new tracker, whose ids start again.
    """

    engine_id: str
    device: str
    _secondary_id: str

    def __init__(self, session: Session, socket: Socket, track: bool, channels: str) -> None:
        self._session, self._socket, self._track, self._channels = session, socket, track, channels
        self.outstanding = 0
        """Frames that were sent, and whose results have not been received."""

    async def predict(self, frame: Image) -> Result:
        """Send a frame, and wait for its result."""
        if self.outstanding:
            raise RuntimeError(
                f"{self.outstanding} earlier frames have results to come. Call receive() first."
            )
        await self.send(frame)
        return await self.receive()

    async def send(self, frame: Image) -> None:
        from websockets.exceptions import ConnectionClosed

        _, content = await self._session.wire.run(lambda: image_file(frame, self._channels))
        # If the server has closed the connection, `receive` gives the results that remain, and then its reason.
        with self._failures(), suppress(ConnectionClosed):
            await self._socket.send(content)
        self.outstanding += 1

    async def receive(self) -> Result:
        """The next result, in order. After an error about one frame, the stream can go on."""
        message = await self._message()
        with understanding():
            self.outstanding -= "frame" in message
            return Result.from_dict(
                checked(message),
                self.engine_id,
                self.device,
                tracked=self._track,
                secondary_id=self._secondary_id,
            )

    @classmethod
    async def _greeted(cls, session: Session, socket: Socket, track: bool, channels: str) -> Self:
        stream = cls(session, socket, track, channels)
        message = await stream._message()
        with understanding():
            stream.engine_id, stream.device = checked(message)["engine_id"], message["device"]
            stream._secondary_id = message.get("secondary_id", "")
        return stream

    async def _message(self) -> Any:
        with self._failures():
            text = await self._socket.receive()
        with understanding():
            return json.loads(text)

    @contextmanager
    def _failures(self) -> Generator[None]:
        from websockets.exceptions import ConnectionClosed
        from websockets.frames import CloseCode

        try:
            yield
        except TimeoutError as error:
            raise self._session.silence() from error
        except ConnectionClosed as error:
            if error.rcvd and error.rcvd.code == CloseCode.MESSAGE_TOO_BIG:
                raise errors.LimitError(
                    413, "The frame is over the server's TRTBUILD_MAX_FRAME_MB."
                ) from error
            raise self._session.cut(error) from error
